import random
from pathlib import Path

import torch

from longctx.checkpoints.checkpoint import Checkpoint
from longctx.checkpoints.untrained import untrained
from longctx.checkpoints.weights import LazyTensor
from longctx.conversion import save_checkpoint
from longctx.data.samples import Sample
from longctx.files import read_lines
from longctx.inference import NativeEngine
from longctx.loading import build
from longctx.models.registry import parse_model_config

REFERENCE = Path(__file__).parent / "reference"
VOCAB = 96

_YOCO = {"family": "yoco", "hidden_dim": 48, "n_layers": 4, "n_self_heads": 2, "n_attn_heads": 4, "n_attn_kv_heads": 2}
_RECALL = {"sliding_window": 5, "cross_rope": False, "cross_qk_norm": True, "scalable_softmax": True}
_INDEXER = {"indexer": {"top_k": 6, "dim": 8}}
_GPT = {"family": "gpt", "n_heads": 4, "n_layers": 2}
_LLAMA = {"family": "llama", "hidden_dim": 48, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2}
_APPENDED = {"window": 12, "stride": 8, "pos": "append", "attn": "step-expansion", "param": ["k", "o"]}
_APPENDED |= {"ratio": [2, 0, 4], "trained_ratios": [2, 4]}
_GEMMA = dict.fromkeys(("qk_norm", "post_norms", "unit_offset_norms", "scale_embeddings", "tie_embeddings"), True)
_GEMMA |= {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"], "window_rope_theta": 50.0}
_GEMMA |= {"activation": "gelu_tanh", "query_pre_attn_scalar": 12}
_GRANITE = {"embedding_multiplier": 3, "residual_multiplier": 0.6, "attention_multiplier": 0.2, "logits_scaling": 2}
_EXPERTS = {"n_experts": 5, "per_token": 2, "hidden_dim": 24}
_RECURRENT = {"layer_types": ["linear_attention", "full_attention"]}
_HEADS = {"n_heads": 4, "n_key_heads": 2, "key_dim": 6, "value_dim": 16}
_QWEN3_5 = dict.fromkeys(("qk_norm", "unit_offset_norms", "attention_output_gate"), True)
_QWEN3_5 |= {"partial_rotary_factor": 0.5, "delta_net": _HEADS, "experts": _EXPERTS | {"shared": "gated"}}
_GEMMA4 = dict.fromkeys(("qk_norm", "v_norm", "post_norms", "scale_embeddings", "layer_scalars", "full_k_eq_v"), True)
_GEMMA4 |= {"n_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 6}
_GEMMA4 |= {"n_shared_kv_layers": 2, "per_layer_input_dim": 8, "full_head_dim": 16, "full_n_kv_heads": 1}
_GEMMA4 |= {"window_rope_theta": 50.0, "rope_proportion": 0.5, "attention_multiplier": 1, "logit_softcap": 4}
_GEMMA4 |= {"activation": "gelu_tanh", "tie_embeddings": True}
WITH_EXTRA_PARTS = {
    "granite_hybrid": _LLAMA | _GRANITE | _RECURRENT | {"mamba": _HEADS, "experts": _EXPERTS | {"shared": "plain"}},
    "qwen3_5": _LLAMA | _RECURRENT | _QWEN3_5,
    "gemma4": _LLAMA | _GEMMA4,
}
VARIANTS = {
    "yoco": _YOCO,
    "yoco_window": _YOCO | {"sliding_window": 5, "tie_embeddings": True},
    "yoco_recall": _YOCO | _RECALL,
    "yoco_delta_looped": _YOCO | {"self_mixer": "gated_delta_net", "self_loops": 2},
    "yoco_mamba_indexed": _YOCO | _INDEXER | {"self_mixer": "mamba2"},
    "gpt2": _GPT,
    "fairseq": _GPT | {"variant": "fairseq", "pad_token_id": 1},
    "opt": _GPT | {"variant": "opt"},
    "opt_350m": _GPT | {"variant": "opt", "embed_dim": 16, "norm_first": False},
    "llama": _LLAMA,
    "beacon": _LLAMA | {"beacon": {"window": 8, "ratio": 4, "sink_size": 1, "trained_ratios": [4]}},
    "beacon_append": _LLAMA | {"qkv_bias": True, "beacon": _APPENDED},
    "mistral": _LLAMA | {"sliding_window": 7},
    "qwen2": _LLAMA | {"qkv_bias": True, "sliding_window": 6, "first_window_layer": 1},
    "qwen3": _LLAMA | {"qk_norm": True, "head_dim": 16},
    "smollm3": _LLAMA | {"layers_without_rope": [1]},
    "gemma3": _LLAMA | _GEMMA,
    "windowed_heads": _LLAMA | {"compression": {"full_heads": [[1], []], "window": 5, "sinks": 2}},
    "granite": _LLAMA | _GRANITE,
    "phi3": _LLAMA | {"partial_rotary_factor": 0.75, "hf_model_type": "phi3"},
    **WITH_EXTRA_PARTS,
}

_WORDS = "the a whale ship sea captain said saw long dark night, morning. café naïve 世界 over under and but 1851"


def prose(words, seed=0):
    rng = random.Random(seed)
    return "".join(rng.choice(_WORDS.split()) + rng.choice("     \n") for _ in range(words)) + "end."


def tiny_config(variant, **settings):
    return parse_model_config(
        {"dim": 32, "vocab_size": VOCAB, "max_position_embeddings": 512} | VARIANTS[variant] | settings
    )


def tiny_model(variant, **settings):
    """Weights are shaken up, because a fresh model's attention is so flat that it would hide a wrong mask."""
    return shaken(build(untrained(tiny_config(variant, **settings), seed=0), torch.device("cpu")))


def saved(model, folder, tokenizer=None):
    weights = {name: LazyTensor.of(parameter) for name, parameter in model.named_parameters()}
    return save_checkpoint(
        Checkpoint("a test model", model.config, weights, lambda: tokenizer), Path(folder), force=False
    ).path


def shaken(model):
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.15 * torch.randn(parameter.shape, generator=generator)
    return model


def random_ids(batch, length):
    return torch.randint(VOCAB, (batch, length))


def assert_close(actual, expected):
    """To fp32 rounding, through a few layers that add in another order."""
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def with_gradients(function, *inputs):
    """The outputs, and the inputs' gradients under fixed random weights on the outputs."""
    inputs = [x.detach().requires_grad_() for x in inputs]
    outputs = function(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    generator = torch.Generator().manual_seed(0)
    weights = [torch.randn(out.shape, generator=generator).to(out.dtype) for out in outputs]
    return *outputs, *torch.autograd.grad(outputs, inputs, weights)


def read_metrics(run):
    return read_lines(run.metrics)


def decoding_losses(model, ids, targets):
    samples = [Sample(row.numpy(), own.numpy(), 0 * row.numpy()) for row, own in zip(ids, targets, strict=True)]
    scores, greedy = zip(*NativeEngine(model).loglikelihood(samples), strict=True)
    return -torch.tensor(scores), greedy
