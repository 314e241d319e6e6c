"""A small model of each family trains and decodes, beside the same weights in float64 on the reference formulas."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from longctx.bench.gpu_check.plan import Check, Plan
from longctx.kernels.checks import error
from longctx.models.base import LanguageModel
from longctx.models.registry import initial_weight, materialize, meta_model, parse_model_config
from longctx.system.hardware import DTYPE_NAMES

_YOCO = {"family": "yoco", "hidden_dim": 128, "n_self_heads": 2, "n_attn_heads": 2, "n_attn_kv_heads": 1}
_LLAMA = {"family": "llama", "hidden_dim": 128, "n_heads": 2, "n_kv_heads": 1}
_GPT = {"family": "gpt", "n_heads": 2, "dropout": 0.0, "attention_dropout": 0.0}
_ROUTERS = {"trained": True, "attn_topk": 0.5, "mlp_density": 0.5}
_GEMMA = dict.fromkeys(("qk_norm", "post_norms", "unit_offset_norms", "scale_embeddings"), True) | {
    "activation": "gelu_tanh",
    "sliding_window": 24,
    "layer_types": ["sliding_attention", "full_attention"],
    "window_rope_theta": 50.0,
}
MODELS: dict[str, dict[str, Any]] = {
    "YOCO": _YOCO,
    "YOCO with a window": _YOCO | {"sliding_window": 24},
    "Llama": _LLAMA,
    "Mistral": _LLAMA | {"sliding_window": 24},
    "YOCO for recall": _YOCO | {"cross_rope": False, "cross_qk_norm": True, "scalable_softmax": True},
    "Qwen3": _LLAMA | {"qk_norm": True},
    "SmolLM3": _LLAMA | {"layers_without_rope": [1]},
    "Gemma 3": _LLAMA | _GEMMA,
    "Phi-3": _LLAMA | {"partial_rotary_factor": 0.75},
    "Beacon": _LLAMA | {"beacon": {"window": 32, "ratio": 4}},
    "GPT-2": _GPT,
    "sparse OPT": _GPT | {"variant": "opt", "sparse": _ROUTERS},
}
_VOCAB, _LENGTH, _DECODED = 64, 80, 4
# Rounding alone moves the logits by up to 1e-2 in bf16, on a CPU. It moves the gradient by up to 5e-2.
_TOLERANCE = {
    "decoding": {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2},
    "the gradient": {torch.float32: 2e-3, torch.float16: 5e-2, torch.bfloat16: 2e-1},
}


def model_checks(plan: Plan) -> Iterator[Check]:
    for dtype in plan.dtypes:
        for name, settings in MODELS.items():
            yield Check(
                f"{name} trains and decodes in {DTYPE_NAMES[dtype]}", partial(_differences, plan, settings, dtype)
            )


def compile_check(plan: Plan) -> Check:
    return Check("YOCO trains under torch.compile", partial(_differences, plan, _YOCO, plan.half, compiled=True))


def _differences(plan: Plan, settings: dict[str, Any], dtype: torch.dtype, compiled: bool = False) -> str:
    ours = partial(small_model, plan, settings, backend=plan.backend)
    model, exact = ours(), small_model(plan, settings, backend="reference").double()
    for layer in model.layers_in_order() if compiled else ():
        layer.compile(fullgraph=True)
    ids, mask, documents = small_batch(plan.device)

    def backward(model: LanguageModel, dtype: torch.dtype) -> float:
        with torch.autocast(plan.device.type, plan.half, enabled=dtype == plan.half):
            total, count = model.loss(ids[:, :-1], ids[:, 1:], mask, documents)
        total.backward()  # of the sum, which fp16 can hold without a scale
        return (total / count).item()

    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    losses, _ = [backward(model, dtype)], backward(exact, torch.float64)
    errors = {"the gradient": error(_gradient(model), _gradient(exact))}
    for _ in range(plan.train_steps):
        optimizer.step()
        optimizer.zero_grad()
        losses.append(backward(model, dtype))

    if not compiled:
        untrained = ours(compute_dtype=DTYPE_NAMES[dtype])
        _share_choices(untrained, exact)
        errors["decoding"] = error(decoded_logits(untrained, ids[:, 1:], mask), decoded_logits(exact, ids[:, 1:], mask))
    wrong = [f"{name} is off by {size:.1e}" for name, size in errors.items() if size > _TOLERANCE[name][dtype]]
    return ", ".join(wrong if losses[-1] < losses[0] else [*wrong, f"the loss went from {losses[0]} to {losses[-1]}"])


def small_model(plan: Plan, settings: dict[str, Any], **runtime: str) -> LanguageModel:
    sizes = {"dim": 2 * plan.width, "n_layers": 2, "vocab_size": _VOCAB, "max_position_embeddings": _LENGTH}
    model, generator = meta_model(parse_model_config(sizes | settings | runtime)), torch.Generator().manual_seed(0)
    weights = {name: initial_weight(model, name, 0) for name, _ in model.named_parameters()}
    # A fresh model's attention is so flat that it would hide a wrong mask.
    noise = 0.5 * sizes["dim"] ** -0.5
    shaken = [
        (name, weight + noise * torch.randn(weight.shape, generator=generator)) for name, weight in weights.items()
    ]
    return materialize(model, shaken, plan.device)


def small_batch(device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Ids [2, T + 1], a mask and documents [2, T]. The second row is padded in front, and each holds two documents."""
    places = torch.arange(_LENGTH + 1, device=device)
    ids = torch.stack([3 * places, 5 * places + 1]) % _VOCAB
    return ids, torch.stack([places >= 0, places >= 9])[:, 1:], (places[1:] // 50).expand(2, -1)


def _gradient(model: LanguageModel) -> Tensor:
    return torch.cat([each.grad.flatten() for each in model.parameters() if each.grad is not None])


def _share_choices(leader: LanguageModel, follower: LanguageModel) -> None:
    """Rounding changes which neurons and heads a router chooses, so the follower repeats the leader's choices."""
    choices: list[Tensor | None] = []
    for name, router in leader.named_modules():
        if name.endswith("_router"):
            router.register_forward_hook(lambda _, inputs, chosen: choices.append(chosen))
            follower.get_submodule(name).register_forward_hook(lambda *_: choices.pop(0))


def decoded_logits(model: LanguageModel, ids: Tensor, mask: Tensor) -> Tensor:
    """The logits after a prompt that is read in two calls, and after each of a few tokens."""
    cache = model.eval().new_cache()
    model.prefill(ids[:, :30], mask[:, :30], cache=cache)
    logits = [model.prefill(ids[:, 30:-_DECODED], cache=cache)[:, None]]
    return torch.cat([*logits, *(model(token, cache=cache) for token in ids[:, -_DECODED:].split(1, 1))], 1)
