"""transformers is the oracle."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import longctx
from longctx.errors import CheckpointError
from tests.helpers import assert_close, prose, random_ids, shaken

pytestmark = pytest.mark.filterwarnings("ignore::longctx.models.base.LengthWarning")

_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 64}
_LLAMA = _SIZES | {"intermediate_size": 48, "num_key_value_heads": 2}
_SHORT = {"original_max_position_embeddings": 16}


def _scaled(rope_type, **rope):
    return "llama", _LLAMA | {"rope_parameters": {"rope_type": rope_type, "rope_theta": 5e5, "factor": 4.0, **rope}}


CASES = {
    "gpt2": ("gpt2", _SIZES),
    "gpt2_untied": ("gpt2", _SIZES | {"n_inner": 40, "activation_function": "gelu", "tie_word_embeddings": False}),
    "opt": ("opt", _SIZES | {"ffn_dim": 48}),
    "opt_350m": ("opt", _SIZES | {"ffn_dim": 48, "word_embed_proj_dim": 16, "do_layer_norm_before": False}),
    "llama": ("llama", _LLAMA),
    "llama_tied": (
        "llama",
        _LLAMA | {"tie_word_embeddings": True, "head_dim": 16, "attention_bias": True, "mlp_bias": True},
    ),
    "mistral": ("mistral", _LLAMA | {"sliding_window": 7}),
    "mistral_full": ("mistral", _LLAMA | {"sliding_window": None}),
    "qwen2": ("qwen2", _LLAMA),
    "qwen2_window": ("qwen2", _LLAMA | {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}),
    "linear": _scaled("linear"),
    "dynamic": ("llama", _scaled("dynamic")[1] | {"max_position_embeddings": 16}),
    "yarn": _scaled("yarn", **_SHORT),
    "yarn_tuned": _scaled(
        "yarn", beta_fast=2.0, beta_slow=0.01, truncate=False, mscale=1.0, mscale_all_dim=0.5, **_SHORT
    ),
    "llama3": _scaled("llama3", low_freq_factor=0.05, high_freq_factor=4.0, **_SHORT),
}


def saved(case, dtype=torch.float32, **options):
    model_type, settings = CASES[case]
    config = transformers.AutoConfig.for_model(model_type, vocab_size=96, bos_token_id=1, eos_token_id=None, **settings)
    model = shaken(transformers.AutoModelForCausalLM.from_config(config)).to(dtype).eval()
    model.save_pretrained("hf", **options)
    return model


def reloaded(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def edit_config(**changes):
    Path("hf/config.json").write_text(json.dumps(json.loads(Path("hf/config.json").read_text()) | changes))


def edit_weights(change):
    save_file(
        change({name: tensor.clone() for name, tensor in load_file("hf/model.safetensors").items()}),
        "hf/model.safetensors",
    )


@pytest.mark.parametrize("case", CASES)
def test_logits_and_greedy_tokens_match(case):
    theirs, ids = saved(case), random_ids(2, 40)
    ours = longctx.load("hf")
    torch.testing.assert_close(ours(ids), theirs(ids).logits, atol=1e-4, rtol=0)
    expected = theirs.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=12, do_sample=False)
    assert ours.generate(ids, max_new_tokens=12).equal(expected[:, 40:])


@pytest.mark.parametrize("case", CASES)
def test_there_and_back_returns_every_tensor_bit_for_bit(case, cli):
    theirs, ids = saved(case, torch.bfloat16), random_ids(1, 40)
    assert cli("convert", "hf-to-native", "hf").status == 0
    assert cli("convert", "native-to-hf", "hf-native", "back").status == 0
    torch.testing.assert_close(load_file("back/model.safetensors"), load_file("hf/model.safetensors"), atol=0, rtol=0)
    assert type(reloaded("back")) is type(theirs)
    assert reloaded("back")(ids).logits.equal(reloaded("hf")(ids).logits)


@pytest.mark.parametrize("form", ["sharded", "bin", "sharded_bin", "legacy_bin"])
def test_every_form_of_weights_file(form):
    theirs, ids = saved("llama_tied", max_shard_size="20KB"), random_ids(1, 9)
    assert len(list(Path("hf").glob("*.safetensors"))) > 1
    if form != "sharded":
        for path in Path("hf").glob("model*"):
            path.unlink()
        state = theirs.state_dict()  # with the tied matrix twice
        files = {
            name: f"part{i % 2}.bin" if form == "sharded_bin" else "pytorch_model.bin" for i, name in enumerate(state)
        }
        for file in set(files.values()):
            part = {name: state[name] for name in state if files[name] == file}
            torch.save(part, f"hf/{file}", _use_new_zipfile_serialization=form != "legacy_bin")
        if form == "sharded_bin":
            Path("hf/pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    ours = longctx.load("hf")
    assert ours.head.weight is ours.embedding.weight
    assert_close(ours(ids), theirs(ids).logits)


@pytest.mark.parametrize(("case", "prefix"), [("gpt2", "transformer."), ("opt_350m", "model.")])
def test_a_bare_decoder_loads(case, prefix):
    theirs, ids = saved(case), random_ids(1, 9)
    edit_weights(lambda weights: {name.removeprefix(prefix): tensor for name, tensor in weights.items()})
    assert_close(longctx.load("hf")(ids), theirs(ids).logits)


def test_buffers_are_ignored_and_any_other_difference_is_named():
    theirs, ids = saved("gpt2"), random_ids(1, 9)
    edit_weights(lambda weights: weights | {"transformer.h.0.attn.bias": torch.ones(1, 1, 64, 64, dtype=torch.bool)})
    assert_close(longctx.load("hf")(ids), theirs(ids).logits)
    edit_weights(lambda weights: {name.replace("h.1.attn.c_attn.bias", "score"): x for name, x in weights.items()})
    with pytest.raises(
        CheckpointError, match=r"missing transformer\.h\.1\.attn\.c_attn\.bias; unused transformer\.score"
    ):
        longctx.load("hf")


def test_a_head_that_differs_is_kept_though_the_config_says_tied(logged):
    theirs, ids = saved("llama"), random_ids(1, 9)
    edit_config(tie_word_embeddings=True)
    assert_close(longctx.load("hf")(ids), theirs(ids).logits)
    assert "different head" in logged.text


def test_the_old_spelling_of_rope_gives_the_same_logits():
    theirs, ids = saved("linear"), random_ids(1, 40)
    edit_config(rope_parameters=None, rope_theta=5e5, rope_scaling={"type": "linear", "factor": 4.0})
    assert_close(longctx.load("hf")(ids), theirs(ids).logits)


def test_a_scaling_factor_from_the_command_line_survives_saving(cli):
    saved("llama")
    ids, logits = random_ids(1, 40), {}
    for factor in (8, 32):
        overrides = ["model.rope_method=yarn", f"model.rope_factor={factor}"]
        logits[factor] = longctx.load("hf", overrides)(ids)
        assert cli("convert", "hf-to-native", "hf", "native", *overrides, "--force").status == 0
        assert cli("convert", "native-to-hf", "native", "back", "--force").status == 0
        assert longctx.load("native")(ids).equal(logits[factor])
        assert_close(reloaded("back")(ids).logits, logits[factor])
    assert not logits[8].allclose(logits[32], atol=1e-2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "bert"}, "bert is not supported.*gpt2, opt, llama, mistral, qwen2"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope.*linear, dynamic, yarn, llama3"),
        ({"hidden_act": "gelu"}, "hidden_act=gelu"),
        ({"quantization_config": {"bits": 4}}, "quantised"),
        ({"intermediate_size": 10**9}, r"is \[32, 48\], not \[32, 1000000000\]"),
        ({"num_hidden_layers": 10**9}, "n_layers=1000000000 .* 1024"),
    ],
)
def test_what_cannot_be_loaded_faithfully_is_refused(changes, message):
    saved("llama")
    edit_config(**changes)
    with pytest.raises(CheckpointError, match=message):
        longctx.load("hf")


@pytest.mark.parametrize("tokenizer", ["bytes", "sentencepiece"])
@pytest.mark.parametrize("preset", ["llama_tiny", "mistral_tiny", "qwen2_tiny", "gpt2_tiny", "opt_tiny"])
def test_a_model_trained_here_loads_in_transformers_with_its_tokenizer(preset, tokenizer, cli, quick):
    overrides = [f"model={preset}", f"tokenizer={tokenizer}", "model.tie_embeddings=true", "trainer.max_steps=5"]
    assert cli("train", *quick, *overrides, "run_dir=run").status == 0
    warned = "PreTrainedTokenizerFast" in cli("convert", "native-to-hf", "run", "hf").err
    assert warned == (preset == "qwen2_tiny")
    reader = transformers.PreTrainedTokenizerFast if warned else transformers.AutoTokenizer
    theirs, text = reloaded("hf"), prose(3)
    ids = reader.from_pretrained("hf")(text, return_tensors="pt").input_ids
    assert ids[0].tolist() == longctx.load_tokenizer("run").encode(text)
    assert theirs.config.tie_word_embeddings
    assert theirs.get_output_embeddings().weight is theirs.get_input_embeddings().weight
    assert_close(theirs(ids).logits, longctx.load("run")(ids))


@pytest.mark.parametrize("model", [["model=yoco_tiny"], ["model=gpt2_tiny", "model.variant=fairseq"]])
def test_a_model_that_transformers_lacks_is_not_exported(model, cli):
    assert cli("init", "--out", "native", "tokenizer=bytes", *model).status == 0
    assert "transformers has no class" in cli("convert", "native-to-hf", "native", "hf").error
    assert [path.name for path in Path().iterdir()] == ["native"]


def test_the_hub_gets_the_options_and_the_token_goes_nowhere_else(cli, monkeypatch):
    saved("llama")
    Path("hf/generation_config.json").write_text('{"eos_token_id": [5, 6], "temperature": 0.6, "do_sample": true}')
    calls = []
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda repo, **options: calls.append(options) or "hf")
    outcome = cli(
        "convert", "hf-to-native", "owner/name", "--token", "hf_secret", "--revision", "v2", "--cache-dir", "kept"
    )
    assert {(call["token"], call["revision"], call["cache_dir"]) for call in calls} == {
        ("hf_secret", "v2", Path("kept"))
    }
    assert "hf_secret" not in outcome.out + outcome.err
    assert not any(b"hf_secret" in path.read_bytes() for path in Path("name-native").iterdir())
    assert longctx.load("name-native").config.eos_token_ids == (5, 6)
    assert cli("convert", "native-to-hf", "name-native", "back").status == 0
    assert reloaded("back").generation_config.temperature == 0.6
