"""peft, on the transformers model, is the oracle."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import longctx
from longctx.errors import CheckpointError
from longctx.files.hub import Hub
from tests.helpers import assert_close, shaken
from tests.tuning import QUICK, base_model, chats, logits_of, newest, write_records

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
AUTO = transformers.AutoModelForCausalLM
EXTRAS = "task.lora.extra_params=[embed_tokens,norm]"


def hf_base(cli, variant, **settings):
    assert cli("convert", "native-to-hf", base_model(variant, **settings), "hf").status == 0
    return "hf"


def tuned(cli, base, *overrides):
    data = write_records("chats.jsonl", chats())
    arguments = ["task=lora", f"checkpoint={base}", f"data.path={data}", "task.lora.rank=3", "run_dir=run"]
    return cli("train", *QUICK, *arguments, *overrides, "--json").json["checkpoint"]


@pytest.mark.parametrize(
    ("variant", "settings", "overrides"),
    [
        ("llama", {}, []),
        ("llama", {"tie_embeddings": True}, [EXTRAS, "task.lora.targets=all-linear"]),
        ("qwen2", {}, ["task.lora.extra_params=[lm_head,k_proj]", "task.lora.targets=layers.1.self_attn.q_proj"]),
        ("gpt2", {}, [EXTRAS]),
        ("gpt2", {}, ["task.lora.targets=[q_proj,v_proj,fc2]"]),
        ("opt_350m", {}, [EXTRAS]),
    ],
)
def test_our_adapter_loads_in_peft_and_its_merged_export_in_transformers(cli, variant, settings, overrides):
    adapter = tuned(cli, hf_base(cli, variant, **settings), *overrides)
    ours = logits_of(longctx.load("run", ["adapter.merge=false"]))
    assert (ours - logits_of(longctx.load("hf"))).abs().max() > 0.1
    assert_close(logits_of(longctx.load("run")), ours)
    assert_close(logits_of(peft.PeftModel.from_pretrained(AUTO.from_pretrained("hf"), adapter)), ours)
    assert cli("convert", "native-to-hf", "run", "merged").status == 0
    assert_close(logits_of(AUTO.from_pretrained("merged")), ours)


def made_by_peft(base, **settings):
    model = peft.get_peft_model(AUTO.from_pretrained(base), peft.LoraConfig(r=4, task_type="CAUSAL_LM", **settings))
    shaken(torch.nn.ParameterList(each for each in model.parameters() if each.requires_grad))
    model.eval().save_pretrained("adapter")
    return model


@pytest.mark.parametrize(
    ("variant", "settings", "lora"),
    [
        ("llama", {}, {"target_modules": "all-linear", "use_rslora": True, "rank_pattern": {"up_proj": 2}}),
        ("llama", {"tie_embeddings": True}, {"modules_to_save": ["embed_tokens"], "alpha_pattern": {"v_proj": 3}}),
        ("llama", {"tie_embeddings": True}, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("gpt2", {}, {"target_modules": ["c_attn", "c_proj"], "modules_to_save": ["ln_f"], "bias": "lora_only"}),
        ("opt_350m", {}, {}),
    ],
)
def test_an_adapter_of_peft_loads_here(cli, variant, settings, lora):
    expected = logits_of(made_by_peft(hf_base(cli, variant, **settings), **lora))
    assert (expected - logits_of(longctx.load("hf"))).abs().max() > 0.1
    assert_close(logits_of(longctx.load("adapter")), expected)
    assert_close(logits_of(longctx.load("base", ["adapter.path=adapter", "adapter.merge=false"])), expected)
    assert longctx.load_tokenizer("adapter").encode("the sea") == longctx.load_tokenizer("base").encode("the sea")


BOTH = {"modules_to_save": ["embed_tokens", "lm_head"]}


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    ("lora", "grown", "save_embedding_layers"),
    [(BOTH, True, "auto"), (BOTH, True, False), (BOTH, False, True), ({}, True, True), ({}, False, True)],
)
def test_an_adapter_with_its_own_vocabulary_loads_on_either_base(cli, tied, lora, grown, save_embedding_layers):
    base = AUTO.from_pretrained(hf_base(cli, "llama", tie_embeddings=tied))
    base.resize_token_embeddings(304 if grown else 300, mean_resizing=False)
    base.save_pretrained("resized")
    model = peft.get_peft_model(base, peft.LoraConfig(r=4, task_type="CAUSAL_LM", **lora))
    shaken(torch.nn.ParameterList(each for each in model.parameters() if each.requires_grad))
    model.eval().save_pretrained("adapter", save_embedding_layers=save_embedding_layers)
    ids = torch.tensor([[5, 299, 303 if grown else 7, 9]])
    assert_close(longctx.load("adapter")(ids), model(ids).logits)
    assert_close(longctx.load("resized", ["adapter.path=adapter", "adapter.merge=false"])(ids), model(ids).logits)


def test_a_grown_embedding_without_its_head_is_refused(cli):
    base = AUTO.from_pretrained(hf_base(cli, "llama"))
    base.resize_token_embeddings(304, mean_resizing=False)
    model = peft.get_peft_model(base, peft.LoraConfig(r=4, modules_to_save=["embed_tokens"]))
    model.save_pretrained("adapter", save_embedding_layers=False)
    with pytest.raises(CheckpointError, match=r"vocabulary of 304 .* does not hold lm_head"):
        longctx.load("adapter")


def test_the_base_is_fetched_at_the_revision_that_the_adapter_names(cli, monkeypatch):
    expected = logits_of(made_by_peft(hf_base(cli, "llama")))
    config = Path("adapter/adapter_config.json")
    named = {"base_model_name_or_path": "someone/base", "revision": "v2"}
    config.write_text(json.dumps(json.loads(config.read_text()) | named))
    revisions = set()
    monkeypatch.setattr(Hub, "fetch", lambda hub, repo, names: revisions.add(hub.revision) or Path("hf"))
    assert_close(logits_of(longctx.load("adapter")), expected)
    assert revisions == {"v2"}


def test_an_adapter_on_the_hub(cli, monkeypatch):
    expected = logits_of(made_by_peft(hf_base(cli, "llama")))

    def fetch(hub, repo, patterns):
        Path("snapshot").mkdir(exist_ok=True)
        for file in Path("adapter").iterdir():
            if file.name in patterns:
                shutil.copy(file, "snapshot")
        return Path("snapshot")

    monkeypatch.setattr(Hub, "fetch", fetch)
    assert_close(logits_of(longctx.load("someone/adapter")), expected)
    assert cli("plan", "--checkpoint", "someone/adapter").status == 0


def test_what_is_not_plain_lora_on_its_own_base_is_refused(cli):
    made_by_peft(hf_base(cli, "llama"))
    config, weights = Path("adapter/adapter_config.json"), "adapter/adapter_model.safetensors"
    settings, tensors = json.loads(config.read_text()), load_file(weights)
    for change, message in [
        ({"use_dora": True}, "use_dora=True"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights=pissa"),
        ({"lora_alpha": "high"}, "lora_alpha=high is not valid"),
        ({"alpha_pattern": {"(": 1}}, "regular expression"),
        ({"peft_type": "IA3"}, "only LORA"),
        ({"base_model_name_or_path": "./gone"}, "adapter.path=adapter"),
        ({"base_model_name_or_path": "adapter"}, "adapter.path=adapter"),
        ({"base_model_name_or_path": base_model(folder="wider", dim=64)}, r"is \[4, 32\], not \[4, 64\]"),
    ]:
        config.write_text(json.dumps(settings | change))
        with pytest.raises(CheckpointError, match=message):
            longctx.load("adapter")
    config.write_text(json.dumps(settings))
    for changed, message in [
        (dict(list(tensors.items())[1:]), "missing .*lora_A"),
        (tensors | {"base_model.model.lm_head.lora_A.weight": torch.zeros(4, 32)}, "holds lm_head.lora_A"),
    ]:
        save_file({name: tensor.clone() for name, tensor in changed.items()}, Path("other"))
        Path("other").replace(weights)
        with pytest.raises(CheckpointError, match=message):
            longctx.load("adapter")


def test_a_base_that_has_moved_or_changed_is_noticed(cli):
    tuned(cli, base_model())
    expected = logits_of(longctx.load("run"))
    assert not (newest("run") / "model.safetensors").exists()
    Path("base").rename("moved")
    with pytest.raises(CheckpointError, match="its base cannot be opened"):
        longctx.load("run")
    assert_close(logits_of(longctx.load("moved", ["adapter.path=run"])), expected)
    assert (
        cli("train", *QUICK, "task=finetune", "checkpoint=moved", "data.path=chats.jsonl", "run_dir=base").status == 0
    )
    with pytest.raises(CheckpointError, match="no longer has the weights"):
        longctx.load("run")
