"""LoRA on real weights from the Hugging Face Hub."""

from pathlib import Path

import peft
import pytest
import torch
import transformers

import longctx
from longctx.data.chat_labels import ChatLabeller
from tests.tuning import read_lines

pytestmark = pytest.mark.slow
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATS = Path(__file__).parents[1] / "docs" / "examples" / "countries.jsonl"
RECIPE = ["data.val_fraction=0.2", "data.global_batch_size=4", "trainer.max_steps=20", "optim.lr=1e-3"]
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}


def test_conversations_get_the_ids_of_transformers():
    ours, theirs = ChatLabeller(longctx.load_tokenizer(MODEL)), transformers.AutoTokenizer.from_pretrained(MODEL)
    for record in read_lines(CHATS):
        ids, scored = ours.encode(record["messages"])
        assert ids == theirs.apply_chat_template(record["messages"])["input_ids"]
        replies = [f"{each['content']}<|im_end|>" for each in record["messages"] if each["role"] == "assistant"]
        assert theirs.decode([token for token, label in zip(ids, scored, strict=True) if label]) == "".join(replies)


@pytest.mark.parametrize("four_bit", [False, True], ids=["full precision", "four bits"])
def test_lora_lowers_the_held_out_loss_and_the_result_travels(cli, four_bit, record_property):
    base = [f"model.load_in_4_bit={four_bit}"]
    settings = ["task=lora", f"checkpoint={MODEL}", f"data.path={CHATS}", "trainer.precision=fp32", "run_dir=run"]
    result = cli("train", *settings, *RECIPE, *base, "--json").json
    score = ["eval", "generation", "--method", "perplexity", "--data", "run/validation_records.jsonl", "--json"]
    before = cli(*score, "--checkpoint", MODEL, *base).json["metrics"]["loss"]
    record_property("held-out loss", f"{before:.3f} -> {result['val_loss']:.3f}")
    assert result["val_loss"] < before / 2

    ids = torch.tensor([ChatLabeller(longctx.load_tokenizer("run")).encode(read_lines(CHATS)[-1]["messages"])[0]])
    assert cli("convert", "native-to-hf", "run", "merged").status == 0
    load = transformers.AutoModelForCausalLM.from_pretrained
    quantised = {"quantization_config": transformers.BitsAndBytesConfig(**NF4), "device_map": "cpu"} if four_bit else {}
    with torch.no_grad():
        model = longctx.load("run", ["adapter.merge=false"])
        ours, cache = model(ids), model.new_cache()
        # In eval mode, bitsandbytes' own layers turn to bf16 on some CPUs. Nothing here has dropout.
        adapted = peft.PeftModel.from_pretrained(load(MODEL, dtype=torch.float32, **quantised), result["checkpoint"])
        first = model.prefill(ids[:, :-8], cache=cache)[:, None]
        decoded = torch.cat([first, *(model(token, cache=cache) for token in ids[:, -8:].split(1, 1))], 1)
        others = {"peft": adapted.train()(ids).logits, "merged": load("merged")(ids).logits, "decoded": decoded}
    for name, logits in others.items():
        expected = ours[:, -logits.shape[1] :]
        record_property(name, f"{(logits - expected).abs().max():.1e}")
        # Logits reach 40 and pass through 30 layers, each of which adds in another order.
        torch.testing.assert_close(logits, expected, atol=5e-4, rtol=0)
