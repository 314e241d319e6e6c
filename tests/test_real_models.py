"""Real weights from the Hugging Face Hub."""

import hashlib
import json

import pytest
import torch
import transformers

import longctx
from longctx.data.readers import read_plain_text
from longctx.tokenizers.streaming import split_into_chunks
from tests.helpers import REFERENCE

pytestmark = pytest.mark.slow
EXPECTED = json.loads((REFERENCE / "perplexity.json").read_text())["models"]
TEXT = "Call me Ishmael. Some years ago, never mind how long precisely, having little or no money in my purse,"


@pytest.mark.parametrize("name", EXPECTED)
def test_logits_tokens_and_the_way_back_match_transformers(name, cli):
    assert cli("convert", "hf-to-native", name, "native").status == 0
    assert cli("convert", "native-to-hf", "native", "back").status == 0
    theirs, back = (transformers.AutoModelForCausalLM.from_pretrained(source) for source in (name, "back"))
    torch.testing.assert_close(back.state_dict(), theirs.state_dict(), atol=0, rtol=0)

    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ours, ids = (
        longctx.load("native"),
        transformers.AutoTokenizer.from_pretrained("back")(TEXT, return_tensors="pt").input_ids,
    )
    assert longctx.load_tokenizer(name).encode_prompt(TEXT) == ids[0].tolist()
    with torch.no_grad():
        # Real logits reach 100, where the last bit of an fp32 is 1e-5, so the bound is relative too.
        torch.testing.assert_close(ours(ids), theirs(ids).logits, atol=1e-4, rtol=1e-5)
    expected = theirs.generate(ids, max_new_tokens=32, do_sample=False)[:, ids.shape[1] :]
    assert ours.generate(ids, max_new_tokens=32).equal(expected)


@pytest.mark.parametrize("name", EXPECTED)
def test_streamed_tokens_of_wikitext(name, real_data):
    tokenizer, text = longctx.load_tokenizer(name), read_plain_text(real_data / "wikitext2" / "wiki.test.raw")
    ids = [token for piece in split_into_chunks(text, tokenizer) for token in piece.encode(tokenizer)]
    assert len(ids) == EXPECTED[name]["file_tokens"]
    assert hashlib.sha256(",".join(map(str, ids[:8192])).encode()).hexdigest() == EXPECTED[name]["ids_sha256"]


@pytest.mark.parametrize("stride", ["1024", "512"])
@pytest.mark.parametrize("name", EXPECTED)
def test_perplexity_of_wikitext(name, stride, real_data, cli):
    options = [
        "--data",
        real_data / "wikitext2" / "wiki.test.raw",
        "--window",
        1024,
        "--stride",
        stride,
        "--max-tokens",
        8192,
    ]
    result = cli("eval", "perplexity", "--checkpoint", name, *options, "--json").json
    assert result["scored_tokens"] == 8191
    assert result["perplexity"] == pytest.approx(EXPECTED[name]["perplexity_by_stride"][stride], rel=1e-4)


def test_chat(cli):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "What is the capital of France?"},
    ]
    expected = transformers.AutoTokenizer.from_pretrained(name).apply_chat_template(
        messages, add_generation_prompt=True
    )
    assert longctx.load_tokenizer(name).encode_chat(messages) == expected["input_ids"]
    reply = cli(
        "generate", "--checkpoint", name, "--system", "Be brief.", "--prompt", messages[1]["content"], "--json"
    ).json
    assert ("Paris" in reply["text"], reply["finish_reason"]) == (True, "stop")


@pytest.mark.parametrize("name", ["ibm-granite/granite-4.0-350m", "ibm-granite/granite-3.1-1b-a400m-instruct"])
def test_granite_has_transformers_logits_and_prompts_and_is_fused(name):
    messages = [{"role": "user", "content": TEXT}]
    ids = transformers.AutoTokenizer.from_pretrained(name).apply_chat_template(messages, add_generation_prompt=True)
    assert longctx.load_tokenizer(name).encode_chat(messages) == ids["input_ids"]
    ours, theirs = (
        longctx.load(name),
        transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, experts_implementation="eager"),
    )
    ids = torch.tensor([ids["input_ids"]])
    expected = theirs.generate(ids, max_new_tokens=16, do_sample=False)[:, ids.shape[1] :]
    with torch.no_grad():
        actual, rounded, exact = ours(ids), theirs(ids).logits, theirs.double()(ids).logits
    # On some CPUs transformers' own fp32 logits are 1e-4 from those in fp64, so its error sets the scale.
    assert (actual - exact).abs().max() < max(1e-4, 2 * (rounded - exact).abs().max())
    assert ours.generate(ids, max_new_tokens=16, stop_at_eos=True).equal(expected)
    assert "every layer in the fused kernel" in ours.explain()
