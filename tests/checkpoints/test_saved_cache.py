import json
from pathlib import Path

import pytest
import torch

import longctx
from longctx.checkpoints.migrations import differences_v1, identity_v1
from longctx.errors import CheckpointError, ConfigError
from longctx.loading import build
from longctx.loading.sources import open_with
from longctx.tokenizers.streaming import encode_long
from tests.helpers import VARIANTS, prose, random_ids, saved, tiny_model
from tests.models.test_adapted import adapted
from tests.tuning import base_model, chat_tokenizer


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_saved_cache_goes_on_as_a_fresh_prefill_does(variant):
    model, document, mask = tiny_model(variant), random_ids(2, 45), torch.arange(45) >= torch.tensor([[0], [17]])
    model.prefill(document, mask, cache=(cache := model.new_cache()))
    longctx.save_cache(model, cache, "file")
    torch.testing.assert_close(longctx.load_cache(model, "file").state_dict(), cache.state_dict(), atol=0, rtol=0)
    for question in (random_ids(2, 1), random_ids(2, 11)):
        fresh = model.generate(torch.cat([document, question], 1), torch.cat([mask, question >= 0], 1))
        assert model.generate(question, cache=longctx.load_cache(tiny_model(variant), "file")).equal(fresh)


def test_a_repetition_penalty_counts_the_cached_text(cli):
    header = json.loads((path := Path(base_model(), "config.json")).read_text())
    path.write_text(json.dumps(header | {"generation": {"repetition_penalty": 50.0, "top_k": 1}}))
    generate = ["generate", "--checkpoint", "base", "--do-sample", "--no-stop-at-eos", "--json"]
    document = "".join(map(chr, range(33, 127))) + " " + prose(60)
    whole = cli(*generate, "--prompt", document).json["token_ids"]
    assert cli(*generate, "--prompt", document, "--save-cache", "file").json["token_ids"] == whole
    assert cli(*generate, "--cache", "file").json["token_ids"] == whole


def test_notes_that_json_changes_pass_the_checksum():
    model = tiny_model("llama")
    model.prefill(random_ids(1, 30), cache=(cache := model.new_cache()))
    longctx.save_cache(model, cache, "file", notes={"pages": {2: "a", 10: "b"}})
    torch.testing.assert_close(longctx.load_cache(model, "file").state_dict(), cache.state_dict())


def test_the_file_refuses_another_model_and_shows_damage():
    model = tiny_model("llama")
    model.prefill(random_ids(1, 30), cache=(cache := model.new_cache()))
    longctx.save_cache(model, cache, "file")
    nudged = tiny_model("llama")
    nudged.lm_head.weight.data[5, 7] += 1e-6
    swapped = tiny_model("llama")
    swapped.embedding.weight.data[[2, 3]] = swapped.embedding.weight.data[[3, 2]]
    with pytest.raises(CheckpointError, match="differ in weights"):
        longctx.load_cache(swapped, "file")
    others = {
        "weights": nudged,
        "rope_theta": tiny_model("llama", rope_theta=9),
        "compute_dtype": tiny_model("llama", compute_dtype="bf16"),
    }
    for cause, other in others.items():
        with pytest.raises(CheckpointError, match=f"differ in {cause}"):
            longctx.load_cache(other, "file")
    with pytest.raises(ConfigError, match="capacity 20"):
        longctx.load_cache(model, "file", capacity=20)
    with pytest.raises(CheckpointError, match="already exists"):
        longctx.save_cache(model, cache, "file")

    whole = Path("file").read_bytes()
    damaged = {
        "fails its checksum": whole[:-3000] + bytes([whole[-3000] ^ 1]) + whole[-2999:],
        "is damaged, or not": whole[:-9],
        "format version 3": whole.replace(b'format_version\\": 2', b'format_version\\": 3'),
    }
    for message, content in damaged.items():
        Path("file").write_bytes(content)
        with pytest.raises(CheckpointError, match=message):
            longctx.load_cache(model, "file")


@pytest.mark.parametrize("mode", [[], ["--chat"]])
@pytest.mark.parametrize("words", [2, 70])
def test_the_command_reads_once_and_is_asked_many_times(cli, mode, words):
    """The document ends inside a word, whose tokens change with what follows."""
    generate, document = (
        ["generate", "--checkpoint", base_model("yoco"), "--json", "--max-new-tokens", 12, *mode],
        prose(words) + " capt",
    )

    def answer(*arguments):
        result = cli(*generate, *arguments).json
        return result["token_ids"], result["prompt_tokens"]

    assert (
        answer("--prompt", document, "--save-cache", "one") == answer("--prompt", document) == answer("--cache", "one")
    )
    for question in ("ain?", "\n" + prose(40, seed=1)):
        assert answer("--cache", "one", "--prompt", question) == answer("--prompt", document + question)
    answer("--cache", "one", "--prompt", question, "--save-cache", "two")
    assert answer("--cache", "two", "--prompt", "?") == answer("--prompt", f"{document}{question}?")
    assert longctx.load_cache(longctx.load("base"), "two").lengths[0] > 2 * words


def test_commands_that_cannot_use_the_file(cli):
    generate = ["generate", "--checkpoint", base_model(), "--prompt", prose(60), "--max-new-tokens", 0]
    assert cli(*generate, "--save-cache", "file").status == 0
    assert "--force" in cli(*generate, "--save-cache", "file").error
    assert "without --chat" in cli(*generate, "--cache", "file", "--chat").error
    assert "another tokenizer" in cli(*generate, "--cache", "file", "--chat-template", "mistral").error
    assert "one device" in cli(*generate, "--cache", "file", "--world-size", 2).error
    assert "is not a file" in cli(*generate, "--cache", "missing").error


def test_a_long_prompt_is_encoded_in_pieces_to_the_same_ids():
    tokenizer, text = chat_tokenizer(bos=True), prose(40_000)
    assert encode_long(tokenizer, text, as_prompt=True) == tokenizer.encode_prompt(text)


def test_a_change_in_the_header_is_damage_too():
    model = tiny_model("llama")
    model.prefill(random_ids(1, 8), cache=(cache := model.new_cache()))
    longctx.save_cache(model, cache, "file", notes={"unread": "the whale"})
    whole = Path("file").read_bytes()
    for old, new in ((b"the whale", b"the shale"), (b"[2,2,8,8]", b"[2,8,2,8]"), (b"layers.1.", b"layers.3.")):
        Path("file").write_bytes(whole.replace(old, new))
        with pytest.raises(CheckpointError, match="fails its checksum"):
            longctx.load_cache(model, "file")


def test_the_file_knows_an_adapters_alpha_and_the_scales_of_four_bits():
    base = open_with(saved(tiny_model("llama"), "base"), ["model.quantization=nf4"])

    def with_alpha(alpha):
        torch.manual_seed(0)
        return build(adapted(base, alpha=alpha), torch.device("cpu"))

    model, rescaled = with_alpha(16), with_alpha(16)
    model.prefill(random_ids(1, 8), cache=(cache := model.new_cache()))
    longctx.save_cache(model, cache, "file")
    assert longctx.load_cache(rescaled, "file").lengths == [8]
    rescaled.model.layers[0].mlp.up_proj.absmax[0] ^= 1
    for cause, other in {"lora_alpha": with_alpha(32), "weights": rescaled}.items():
        with pytest.raises(CheckpointError, match=f"differ in {cause}"):
            longctx.load_cache(other, "file")
    released = {name: value for name, value in identity_v1(model).items() if name not in ("lora_alpha", "nf4_scales")}
    assert differences_v1(released, identity_v1(model)) == []
