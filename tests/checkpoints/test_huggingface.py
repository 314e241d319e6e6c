"""transformers is the oracle."""

import json
import pickle
from copy import deepcopy
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub.errors import LocalEntryNotFoundError
from safetensors.torch import load_file, save_file

import longctx
from longctx.checkpoints.huggingface import key_table_for, read_hf
from longctx.checkpoints.key_tables import export_weights
from longctx.checkpoints.weights import LazyTensor
from longctx.errors import CheckpointError
from longctx.inference import GenerationConfig, NativeEngine, Stops
from longctx.runtime.sampling import Sampling
from tests.helpers import assert_close, prose, random_ids, shaken
from tests.inference.scheduling import ask, scheduler_for
from tests.tuning import chat_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::longctx.models.base.LengthWarning")

_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 64}
_LLAMA = _SIZES | {"intermediate_size": 48, "num_key_value_heads": 2}
_SHORT = {"original_max_position_embeddings": 16}


_DEEP = _LLAMA | {"num_hidden_layers": 4}
_MIXED = _DEEP | {
    "sliding_window": 9,
    "layer_types": [f"{kind}_attention" for kind in ("sliding", "full", "sliding", "sliding")],
}
_GEMMA = _MIXED | {"head_dim": 12, "query_pre_attn_scalar": 20}
_GEMMA_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e4},
    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
}
_GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.6, "attention_multiplier": 0.2, "logits_scaling": 2.0}
_GRANITE_4 = _LLAMA | _GRANITE | {"layer_types": ["attention"] * 2, "shared_intermediate_size": 40}
_GRANITE_4 |= {"num_local_experts": 0, "num_experts_per_tok": 0, "mamba_n_heads": 4}
_GRANITE_EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.3}
_MAMBA = _GRANITE_4 | {"layer_types": ["mamba", "attention"], "mamba_d_state": 6, "mamba_chunk_size": 16}
_QWEN_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "router_aux_loss_coef": 0.3}
_QWEN3_5 = _LLAMA | {"head_dim": 16, "layer_types": ["linear_attention", "full_attention"]}
_QWEN3_5 |= {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 6,
    "linear_value_head_dim": 20,
}
_QWEN3_5["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.5}
_QWEN3_5["rope_parameters"] |= {"mrope_section": [2, 1, 1], "mrope_interleaved": True}
_GEMMA_4 = _DEEP | {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"] * 2, "head_dim": 8}
_GEMMA_4 |= {"global_head_dim": 16, "final_logit_softcapping": 3.0, "vocab_size_per_layer_input": 96}
_GEMMA_4_EXPERTS = {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 24}
_LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.2, 1.5], "long_factor": [1.1, 3.0, 9.0]}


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
    "qwen2_mixed": ("qwen2", _MIXED | {"use_sliding_window": True}),
    "ministral": ("ministral", _MIXED | {"head_dim": 8}),
    "qwen3": ("qwen3", _LLAMA | {"head_dim": 12, "tie_word_embeddings": True}),
    "qwen3_mixed": ("qwen3", _MIXED | {"head_dim": 4, "use_sliding_window": True, "attention_bias": True}),
    "smollm3": ("smollm3", _DEEP | {"no_rope_layer_interval": 3}),
    "smollm3_window": (
        "smollm3",
        _DEEP | {"no_rope_layers": [0, 1, 0, 1], "use_sliding_window": True, "sliding_window": 5},
    ),
    "gemma3": ("gemma3_text", _GEMMA | {"rope_parameters": _GEMMA_ROPE}),
    "phi3": ("phi3", _LLAMA | {"sliding_window": 11}),
    "phi4_mini": (
        "phi3",
        _LLAMA | _SHORT | {"partial_rotary_factor": 0.75, "rope_parameters": _LONGROPE, "tie_word_embeddings": True},
    ),
    "granite": ("granite", _LLAMA | _GRANITE | {"attention_bias": True, "mlp_bias": True}),
    "granite_4": ("granitemoehybrid", _GRANITE_4 | {"position_embedding_type": "rope", "tie_word_embeddings": True}),
    "granite_4_nope": ("granitemoehybrid", _GRANITE_4),
    "granite_moe": ("granitemoe", _LLAMA | _GRANITE | _GRANITE_EXPERTS | {"tie_word_embeddings": True}),
    "granite_4_h": ("granitemoehybrid", _MAMBA | _GRANITE_EXPERTS),
    "granite_4_h_options": (
        "granitemoehybrid",
        _MAMBA | {"mamba_n_groups": 2, "mamba_proj_bias": True, "mamba_conv_bias": False, "mamba_d_conv": 3},
    ),
    "qwen3_moe": ("qwen3_moe", _LLAMA | _QWEN_EXPERTS | {"head_dim": 12, "norm_topk_prob": True}),
    "qwen3_moe_dense_layer": ("qwen3_moe", _LLAMA | _QWEN_EXPERTS | {"decoder_sparse_step": 2}),
    "qwen3_5": ("qwen3_5_text", _QWEN3_5 | {"tie_word_embeddings": True}),
    "qwen3_5_moe": ("qwen3_5_moe_text", _QWEN3_5 | _QWEN_EXPERTS | {"shared_expert_intermediate_size": 40}),
    "gemma4": (
        "gemma4_text",
        _GEMMA_4 | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "hidden_size_per_layer_input": 8},
    ),
    "gemma4_moe": (
        "gemma4_text",
        _GEMMA_4
        | _GEMMA_4_EXPERTS
        | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
    ),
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
    ids = {"bos_token_id": 1, "eos_token_id": None} | ({} if model_type == "opt" else {"pad_token_id": None})
    config = transformers.AutoConfig.for_model(model_type, vocab_size=96, **ids, **deepcopy(settings))
    model = shaken(transformers.AutoModelForCausalLM.from_config(config)).to(dtype).eval()
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.5, 1.5)
    model.save_pretrained("hf", **options)
    return model


def reloaded(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def as_stored(name):
    """transformers renames Granite's experts as it loads them."""
    renamed = {"experts.gate_up_proj": "input_linear.weight", "experts.down_proj": "output_linear.weight"}
    owner, moe, rest = name.partition("block_sparse_moe.")
    return owner + moe + (renamed | {"router.weight": "router.layer.weight"}).get(rest, rest)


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


RECENT = ["ministral", "qwen3", "qwen3_mixed", "smollm3", "smollm3_window", "gemma3", "phi3", "phi4_mini"]
RECENT += [case for case in CASES if case.startswith(("granite", "qwen3_moe", "qwen3_5", "gemma4"))]


@pytest.mark.parametrize("case", RECENT)
def test_every_gradient_matches_and_none_is_zero(case):
    theirs, ids = saved(case), random_ids(2, 40)
    ours = longctx.load("hf")
    theirs(ids, labels=ids).loss.backward()
    torch.div(*ours.loss(ids[:, :-1], ids[:, 1:])).backward()
    found = {name: LazyTensor.of(parameter.grad) for name, parameter in ours.named_parameters()}
    found = export_weights(found, key_table_for(ours.config), ours.config.n_layers)
    found = {name: lazy for name, lazy in found.items() if not name.endswith("layer_scalar")}  # their buffer
    expected = {as_stored(name): parameter.grad for name, parameter in theirs.named_parameters()}
    torch.testing.assert_close({name: lazy.read() for name, lazy in found.items()}, expected, atol=1e-5, rtol=1e-4)
    assert min(gradient.abs().max() for gradient in expected.values()) > 1e-4


@pytest.mark.parametrize("case", RECENT)
def test_logits_match_token_by_token_in_chunks_padded_and_packed(case):
    theirs, ids = saved(case), random_ids(2, 30)
    ours, their_cache = longctx.load("hf"), transformers.DynamicCache(config=theirs.config)
    cache = ours.new_cache()
    with torch.no_grad():
        for token in ids.split(1, 1):
            expected = theirs(token, cache=their_cache).logits
            torch.testing.assert_close(ours(token, cache=cache), expected, atol=1e-4, rtol=0)
    if not ours.config.depends_on_call_length:
        cache = ours.new_cache()
        chunks = torch.cat([ours(chunk, cache=cache) for chunk in ids.split([11, 2, 17], 1)], 1)
        torch.testing.assert_close(chunks, theirs(ids).logits, atol=1e-4, rtol=0)
    mask = torch.arange(30) >= torch.tensor([[0], [7]])
    expected = torch.cat([theirs(ids[:1]).logits[0], theirs(ids[1:, 7:]).logits[0]])
    torch.testing.assert_close(ours(ids, mask)[mask], expected, atol=1e-4, rtol=0)
    packed = ours(ids[mask][None], document_ids=(torch.arange(53) >= 30)[None].long())
    torch.testing.assert_close(packed[0], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("case", ["granite_moe", "qwen3_moe_dense_layer", "qwen3_5_moe"])
def test_training_adds_the_gradient_of_transformers_load_balancing_loss(case):
    theirs, ids = saved(case), random_ids(1, 40)
    ours, targets = longctx.load("hf"), torch.nn.functional.pad(ids[:, 1:], (0, 1), value=-100)
    plain = ours.loss(ids, targets)[0]
    total, count = ours.train().loss(ids, targets)
    (total / count).backward()
    theirs(ids, labels=ids, output_router_logits=True).loss.backward()
    assert total == plain
    assert_close(ours.embedding.weight.grad, theirs.get_input_embeddings().weight.grad)
    assert not ours.embedding.weight.grad.allclose(
        torch.autograd.grad(plain / count, ours.embedding.weight)[0], atol=1e-3
    )


@pytest.mark.parametrize("case", ["qwen3_5", "qwen3_5_moe", "gemma4"])
def test_the_text_model_comes_out_of_a_multimodal_folder(case):
    (model_type, text), ids = deepcopy(CASES[case]), random_ids(1, 30)
    vision = {"hidden_size": 16, "intermediate_size": 8, "depth": 1, "num_heads": 2, "out_hidden_size": 32}
    if case == "gemma4":
        vision = _SIZES | {
            "num_key_value_heads": 4,
            "head_dim": 8,
            "intermediate_size": 8,
            "position_embedding_size": 8,
        }
        text |= {"use_bidirectional_attention": "vision"}
    parts = {"text_config": text | {"vocab_size": 96}, "vision_config": vision}
    config = transformers.AutoConfig.for_model(model_type.removesuffix("_text"), **parts)
    theirs = shaken(transformers.AutoModelForImageTextToText.from_config(config)).eval()
    theirs.save_pretrained("hf")
    unused = ["model.language_model.layers.3.self_attn.k_proj.weight" if case == "gemma4" else "mtp.fc.weight"]
    edit_weights(lambda weights: weights | dict.fromkeys(unused, torch.ones(2, 2)))  # as the published files have
    assert_close(longctx.load("hf")(ids), theirs(ids).logits)


def test_an_expert_that_is_missing_is_named():
    saved("qwen3_moe")
    edit_weights(lambda weights: {name: x for name, x in weights.items() if "1.mlp.experts.2.up_proj" not in name})
    with pytest.raises(CheckpointError, match=r"experts\.2\.up_proj"):
        longctx.load("hf")


@pytest.mark.parametrize(
    ("case", "changes"),
    [
        ("ministral", {"model_type": "mistral"}),
        ("llama", {"hidden_act": "gelu_pytorch_tanh"}),
        ("yarn", {"original_max_position_embeddings": 400}),
        ("yarn", {"rope_parameters": {"rope_type": "yarn", "factor": None, **_SHORT}}),
        ("smollm3", {"no_rope_layers": None, "no_rope_layer_interval": 2, "rope_parameters": {}}),
        ("smollm3_window", {"layer_types": None}),
        ("smollm3_window", {"use_sliding_window": False}),
        ("gemma3", {"layer_types": None, "sliding_window_pattern": 2}),
        ("gemma3", {"rope_parameters": None, "rope_scaling": {"rope_type": "linear", "factor": 2.0}}),
        ("gemma3", {"rope_parameters": None, "rope_theta": 300.0, "rope_local_base_freq": 20.0}),
        ("granite_4_h", {"time_step_limit": [0.3, 0.9]}),
        ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 5}),
        ("qwen3_5", {"layer_types": None, "full_attention_interval": 2}),
        ("gemma4", {"layer_types": ["sliding_attention", "full_attention", "sliding_attention", "sliding_attention"]}),
        ("phi4_mini", {"original_max_position_embeddings": 48}),
        ("phi4_mini", {"rope_scaling": _LONGROPE | _SHORT | {"rope_type": "su", "attention_factor": 1.5}}),
        ("phi4_mini", {"rope_scaling": _LONGROPE | {"factor": 32.0}}),
    ],
)
def test_a_field_that_changes_transformers_result_changes_ours(case, changes):
    saved(case)
    edit_config(**changes)
    ids = random_ids(1, 40)
    torch.testing.assert_close(longctx.load("hf")(ids), reloaded("hf")(ids).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("original_names", [True, False])
def test_the_text_model_comes_out_of_a_multimodal_gemma(original_names, cli):
    vision = _SIZES | {"num_hidden_layers": 1, "intermediate_size": 8, "image_size": 8, "patch_size": 4}
    text = _GEMMA | {"vocab_size": 96, "eos_token_id": 7}
    config = transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    theirs, ids = shaken(transformers.AutoModelForCausalLM.from_config(config)).eval(), random_ids(1, 30)
    theirs.save_pretrained("hf", save_original_format=original_names)
    assert_close(longctx.load("hf")(ids), theirs(ids).logits)
    assert longctx.load("hf").config.eos_token_ids == (7,)
    assert "without its vision_tower" in cli("convert", "hf-to-native", "hf").err
    assert cli("convert", "native-to-hf", "hf-native", "back").status == 0
    assert_close(reloaded("back")(ids).logits, theirs(ids).logits)


def test_generation_past_longropes_original_length_reads_the_sequence_again():
    theirs, ids = saved("phi4_mini"), random_ids(1, 10)
    ours, expected = (
        longctx.load("hf"),
        theirs.generate(ids, max_new_tokens=20, do_sample=False, use_cache=False)[:, 10:],
    )
    assert ours.generate(ids, max_new_tokens=20).equal(expected)
    padded = torch.nn.functional.pad(ids, (1, 2), value=-1)
    assert ours.generate(padded, padded >= 0, max_new_tokens=20, cache=ours.new_cache(29)).equal(expected)
    assert ask(scheduler_for(ours), ids[0].tolist(), 20).tokens == expected[0].tolist()
    ours.prefill(ids[:, :5], cache=(cache := ours.new_cache()))
    with pytest.warns(UserWarning, match="Past 16 tokens"):
        assert not ours.generate(ids[:, 5:], max_new_tokens=20, cache=cache).equal(expected)


def test_the_publishers_repetition_penalty_is_that_of_transformers():
    saved("llama")
    Path("hf/generation_config.json").write_text('{"do_sample": true, "top_k": 1, "repetition_penalty": 1.7}')
    ours, theirs, prompts = longctx.load("hf"), reloaded("hf"), [random_ids(1, 9), random_ids(1, 30)]
    expected = [theirs.generate(ids, max_new_tokens=20)[0, -20:].tolist() for ids in prompts]
    config = GenerationConfig.with_defaults(read_hf(Path("hf")).generation, 20, Sampling(), True, Stops())
    assert (
        torch.tensor(list(NativeEngine(ours).stream([ids[0].tolist() for ids in prompts], config))).T.tolist()
        == expected
    )
    assert ask(scheduler_for(ours), prompts[1][0].tolist(), 20, repetition_penalty=1.7).tokens == expected[1]
    assert ours.generate(prompts[1], max_new_tokens=20)[0].tolist() != expected[1]


def test_a_mix_of_settings_that_no_type_has_is_not_exported(cli):
    assert cli("init", "--out", "native", "tokenizer=bytes", "model=qwen2_tiny", "model.qk_norm=true").status == 0
    assert "no qwen2: it differs in model.qk_norm" in cli("convert", "native-to-hf", "native", "hf").error


@pytest.mark.parametrize("case", CASES)
def test_there_and_back_returns_every_tensor_bit_for_bit(case, cli):
    theirs, ids = saved(case, torch.bfloat16), random_ids(1, 40)
    assert cli("convert", "hf-to-native", "hf").status == 0
    assert cli("convert", "native-to-hf", "hf-native", "back").status == 0
    torch.testing.assert_close(load_file("back/model.safetensors"), load_file("hf/model.safetensors"), atol=0, rtol=0)
    assert type(reloaded("back")) is type(theirs)
    assert reloaded("back")(ids).logits.equal(reloaded("hf")(ids).logits)


def torch_reads_safely(path):
    try:
        torch.load(path, weights_only=True)
    except pickle.UnpicklingError:
        return False
    return True


@pytest.mark.parametrize("form", ["sharded", "bin", "sharded_bin", "legacy_bin"])
def test_every_form_of_weights_file(form, monkeypatch):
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
    if form == "legacy_bin" and not torch_reads_safely("hf/pytorch_model.bin"):
        with pytest.raises(CheckpointError, match=r"format from before PyTorch 1\.6"):
            longctx.load("hf")
        return
    unpickled, load = [], torch.load
    monkeypatch.setattr(torch, "load", lambda path, **options: unpickled.append(path) or load(path, **options))
    ours = longctx.load("hf")
    assert sorted(unpickled) == sorted(Path("hf").glob("*.bin"))
    assert ours.head.weight is ours.embedding.weight
    assert_close(ours(ids), theirs(ids).logits)


@pytest.mark.parametrize(("case", "prefix"), [("gpt2", "transformer."), ("opt_350m", "model.")])
def test_a_bare_decoder_loads(case, prefix):
    theirs, ids = saved(case), random_ids(1, 9)
    edit_weights(lambda weights: {name.removeprefix(prefix): tensor for name, tensor in weights.items()})
    assert_close(longctx.load("hf")(ids), theirs(ids).logits)


def test_a_config_may_name_its_weights_and_hold_the_generation_settings():
    theirs, ids = saved("llama"), random_ids(1, 9)
    Path("hf/model.safetensors").rename("hf/own.safetensors")
    Path("hf/generation_config.json").unlink()
    edit_config(transformers_weights="own.safetensors", repetition_penalty=1.3)
    assert_close(longctx.load("hf")(ids), theirs(ids).logits)
    assert read_hf(Path("hf")).generation == {"repetition_penalty": reloaded("hf").generation_config.repetition_penalty}


def test_offline_the_cache_needs_no_file_that_another_makes_spare(monkeypatch):
    theirs, ids = saved("llama"), random_ids(1, 9)
    Path("hf/tokenizer.json").write_bytes(chat_tokenizer().files["tokenizer.json"])

    def offline(repo, allow_patterns, **options):
        """As the Hub's client does when it knows of a file that it has not got."""
        if uncached & set(allow_patterns):
            raise LocalEntryNotFoundError("The cached snapshot is incomplete")
        return "hf"

    monkeypatch.setattr("huggingface_hub.snapshot_download", offline)
    uncached = {"merges.txt", "vocab.json", "pytorch_model.bin.index.json"}
    assert_close(longctx.load("owner/name")(ids), theirs(ids).logits)
    assert longctx.load_tokenizer("owner/name").encode("the sea") == chat_tokenizer().encode("the sea")
    uncached = {"tokenizer_config.json"}
    with pytest.raises(CheckpointError, match="incomplete"):
        longctx.load_tokenizer("owner/name")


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
        ({"rope_parameters": {"rope_type": "proportional"}}, "proportional.*linear, dynamic, yarn, llama3"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope needs 4 numbers"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5.0}}}, "RoPE settings for full_attention"),
        ({"partial_rotary_factor": 0.5}, "llama rotates whole heads"),
        ({"is_causal": False}, "bidirectional"),
        ({"per_layer_config": {"1": {"sliding_window": 4}}}, "per_layer_config"),
        ({"model_type": "gemma3_text", "final_logit_softcapping": 30.0}, "final_logit_softcapping=30"),
        ({"model_type": "mistral", "layer_types": ["full_attention", "chunked_attention"]}, "has chunked_attention"),
        ({"model_type": "mistral", "layer_types": ["full_attention"]}, "1 layer_types for 2 layers"),
        ({"hidden_act": "gelu"}, "hidden_act=gelu"),
        ({"quantization_config": {"bits": 4}}, "quantized with another tool"),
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


def test_a_model_that_transformers_lacks_is_not_exported(cli):
    model = ["model=gpt2_tiny", "model.variant=fairseq"]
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
