"""Narrow weights, narrow caches and the ways of reading less, beside the reference formulas on the CPU."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from longctx.bench.gpu_check.model_checks import MODELS, decoded_logits, small_batch, small_model
from longctx.bench.gpu_check.plan import Check, Plan, Skipped
from longctx.kernels.checks import error
from longctx.models.base import LanguageModel
from longctx.models.quantization import quantized_weights
from longctx.runtime.generation import decode_step
from longctx.runtime.runners import CudaGraphRunner, Runner, runner_for
from longctx.system.hardware import DTYPE_NAMES

_LLAMA = MODELS["Llama"] | {"n_heads": 4, "n_kv_heads": 2}
_WINDOWED = {"full_heads": [[1], []], "window": 12, "sinks": 2}
_FILLED = {"split": 1, "tail": 8}
FORMATS: dict[str, dict[str, Any]] = {
    **{f"{name} weights": _LLAMA | {"quantization": name} for name in ("int8", "int4")},
    **{f"{name} cache": _LLAMA | {"cache_dtype": name} for name in ("bf16", "int8", "int4")},
    "windowed heads": _LLAMA | {"compression": _WINDOWED},
    "filled layers": _LLAMA | {"compression": _FILLED},
    "a compressed int4 model": _LLAMA
    | {"compression": _WINDOWED | _FILLED, "cache_dtype": "int8", "quantization": "int4"},
    "top-k attention": MODELS["YOCO"] | {"attend_top_k": 48},
    "top-k attention over an int8 cache": MODELS["YOCO"] | {"attend_top_k": 48, "cache_dtype": "int8"},
}
# The last bit of a key decides some of its codes, and of a score whether it is among the best. In bf16 many change.
_TOLERANCE = {torch.float32: 1e-2, torch.float16: 5e-2, torch.bfloat16: 1e-1}
CAPTURED = [name for name in MODELS if name not in ("Beacon", "sparse OPT")] + ["windowed heads", "filled layers"]
IN_A_GRAPH = {"cuda_graph": True}
_GRAPH_TOLERANCE = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}


def format_checks(plan: Plan) -> Iterator[Check]:
    for dtype in plan.dtypes:
        for name, settings in FORMATS.items():
            yield Check(f"{name} in {DTYPE_NAMES[dtype]}", partial(_differences, plan, settings, dtype))
    for dtype in plan.dtypes:
        yield Check(f"steps in a CUDA graph equal the others in {DTYPE_NAMES[dtype]}", partial(_graphs, plan, dtype))
    yield Check("a decoding step and a micro-batch wait for the GPU at most once", partial(_waits, plan))


def model_in_format(plan: Plan, settings: dict[str, Any], **runtime: str) -> LanguageModel:
    """`small_model`, with its matrices quantized on its device."""
    model = small_model(plan, settings, **runtime)
    for name, quantizer in quantized_weights(model).items():
        weight, owner = model.get_parameter(name).detach(), name.removesuffix(".weight")
        model.set_submodule(owner, replacement := quantizer.replacement(model.get_submodule(owner)))
        replacement.fill(weight)
    return model


def _differences(plan: Plan, settings: dict[str, Any], dtype: torch.dtype) -> str:
    model = model_in_format(plan, settings, backend=plan.backend, compute_dtype=DTYPE_NAMES[dtype])
    exact = model_in_format(replace(plan, device=torch.device("cpu")), settings, backend="reference")
    ids, mask, _ = small_batch(plan.device)
    size = error(decoded_logits(model, ids[:, 1:], mask).cpu(), decoded_logits(exact, ids[:, 1:].cpu(), mask.cpu()))
    return f"decoding is off by {size:.1e}" if size > _TOLERANCE[dtype] else ""


def _graphs(plan: Plan, dtype: torch.dtype) -> str:
    if plan.device.type != "cuda":
        raise Skipped("only a GPU has CUDA graphs")
    wrong = []
    for name in CAPTURED:
        runtime = {"backend": plan.backend, "compute_dtype": DTYPE_NAMES[dtype]}
        size, replays = graph_error(small_model(plan, (MODELS | FORMATS)[name] | IN_A_GRAPH, **runtime).to(dtype))
        if size > _GRAPH_TOLERANCE[dtype] or not replays:
            wrong.append(f"{name} is off by {size:.1e} after {replays} replays")
    return ", ".join(wrong)


def graph_error(model: LanguageModel) -> tuple[float, int]:
    """The worst step's error beside the model's own call, and how many steps were replays.

    The rows are of unequal lengths. On the way their windows move, and one step has only the first of them.
    """
    (ids, mask, _), caches = small_batch(model.device), (model.eval().new_cache(), model.new_cache())
    for cache in caches:
        model.prefill(ids[:, :20], mask[:, :20], cache=cache)
    runner, errors, replays = CudaGraphRunner(model), [], 0
    for index, token in enumerate(ids[:, 20:-1].T):
        token = token[: 1 if index == 30 else 2].contiguous()
        actual, expected = (cache.sequences[: len(token)] for cache in caches)
        errors.append(error(decode_step(runner, actual, token), decode_step(Runner(model), expected, token)))
        replays += runner.is_captured
    return max(errors), replays


def _waits(plan: Plan) -> str:
    if plan.device.type != "cuda":
        raise Skipped("only a GPU can be waited for")
    (ids, mask, documents), counts = small_batch(plan.device), dict[str, int]()
    runtime = {"backend": plan.backend, "compute_dtype": DTYPE_NAMES[plan.half]}
    for name, settings in (MODELS | FORMATS).items():
        model = model_in_format(plan, settings, **runtime)
        counts[f"a step of {name}"] = _waits_of_a_step(model, ids, mask)
        if name in CAPTURED:
            captured = small_model(plan, settings | IN_A_GRAPH, **runtime).to(plan.half)
            counts[f"a captured step of {name}"] = _waits_of_a_step(captured, ids, mask)
        if name in MODELS:
            counts[f"a micro-batch of {name}"] = _count_waits(partial(_micro_batch, model, ids, mask, documents))
    return ", ".join(f"{name} waits {count} times" for name, count in counts.items() if count > 1)


def _waits_of_a_step(model: LanguageModel, ids: Tensor, mask: Tensor) -> int:
    model.eval().prefill(ids[:, 1:61], mask[:, :60], cache=(cache := model.new_cache(64)))
    runner, token = runner_for(model), ids[:, 0].contiguous()
    return _count_waits(lambda: decode_step(runner, cache.sequences, token).argmax(-1).tolist())


def _micro_batch(model: LanguageModel, ids: Tensor, mask: Tensor, documents: Tensor) -> None:
    model.train().loss(ids[:, :-1], ids[:, 1:], mask, documents)[0].backward()


def _count_waits(work: Callable[[], object]) -> int:
    work()  # the checks at first use do wait
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(each.message) for each in caught)
