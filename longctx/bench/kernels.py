"""`bench kernels`: each operation that has a GPU kernel, at a YOCO's shapes, beside the other ways to compute it."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from itertools import cycle, islice
from statistics import median
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from longctx import kernels
from longctx.bench.limits import matmul_rate, read_rate, timed
from longctx.errors import ConfigError, ResourceError
from longctx.kernels.checks import Inputs
from longctx.kernels.chunked_retention import CHUNK, ChunkedRetention
from longctx.kernels.reference import recurrent_retention
from longctx.kernels.sparse import selected_attention, selected_mlp
from longctx.models.config import ModelConfig
from longctx.models.yoco import YocoConfig
from longctx.system.hardware import DTYPE_NAMES, DTYPES, describe, training_dtype

log = logging.getLogger(__name__)

Engine = Callable[..., Any]
OURS, FLA = "longctx", "flash-linear-attention"

_DEFAULT_LENGTHS = {"cuda": [2048, 32768], "cpu": [2048]}
_SELECTED_SHARE = 0.25
_SECONDS_IN_ROUND = 0.05
# Calls take turns over copies of their inputs, as a model's layers do, so that none finds its own in the cache.
_BYTES_PAST_CACHE, _MOST_COPIES = 2**28, 32


@dataclass(frozen=True)
class KernelResult:
    operation: str
    engine: str
    length: int | None
    batch: int
    milliseconds: float
    over_ours: float  # this time over longctx's
    share_of_peak: float | None  # None for an engine that does other work


@dataclass(frozen=True)
class KernelComparison:
    hardware: str
    arithmetic: str
    shapes: str
    matmul_flops_per_second: float
    read_bytes_per_second: float
    results: list[KernelResult]


class _Case(NamedTuple):
    operation: str
    length: int | None
    inputs: Callable[[], list[Tensor]]
    flops: float  # the least that the operation must compute,
    traffic: float  # and the bytes that it must read and write
    engines: dict[str, Engine]  # ours first
    stand_ins: dict[str, Engine]  # what a model without the operation would run in its place
    backward: bool = False


def compare_kernels(
    config: ModelConfig,
    device: torch.device,
    *,
    lengths: Sequence[int] | None = None,
    batch_sizes: Sequence[int] | None = None,
    repeats: int = 3,
    peer: bool = True,
) -> KernelComparison:
    if not isinstance(config, YocoConfig):
        raise ConfigError(
            f"bench kernels takes its shapes from a YOCO, and this is a {config.family} model. "
            "Use model=yoco_3b, and set model.dim, model.hidden_dim and the head counts."
        )
    default = training_dtype("auto", device) if device.type == "cuda" else torch.float32
    draw = Inputs(device, DTYPES.get(config.compute_dtype, default))
    rates = matmul_rate(device, draw.dtype), read_rate(device)
    results: list[KernelResult] = []
    with_fla = peer and device.type == "cuda" and find_spec("fla") is not None
    for batch in batch_sizes or [1]:
        cases = list(_fixed_cases(config, draw, batch, with_fla))
        for length in lengths or _DEFAULT_LENGTHS[device.type]:
            cases += _cases_at(config, draw, batch, length, with_fla)
        for case in cases:
            results += _measure(case, batch, device, repeats, rates)
    shapes = (
        f"retention: {config.n_self_heads} heads of {config.self_head_dim}; attention: {config.n_attn_heads} over "
        f"{config.cross_spec.n_kv_heads} of {config.cross_head_dim}; MLP: {config.dim} x "
        f"{config.hidden_dim}; selected: {_SELECTED_SHARE:.0%}"
    )
    return KernelComparison(describe(device), DTYPE_NAMES[draw.dtype], shapes, *rates, results)


def _fixed_cases(config: YocoConfig, draw: Inputs, batch: int, with_fla: bool) -> Iterator[_Case]:
    """Those whose cost does not depend on the length."""
    heads, width, options = config.n_self_heads, config.self_head_dim, _options(config)
    engines = _retention_engines(config, recurrent_retention, with_fla and "fused_recurrent_simple_gla")
    state, inputs = batch * heads * width**2, partial(draw.retention, batch, 1, heads, (width, width))
    yield _Case("retention step", None, inputs, 5 * state, 2 * 4 * state, engines, {})

    count = math.ceil(_SELECTED_SHARE * config.hidden_dim)
    weights, inputs = 2 * count * config.dim, partial(draw.mlp, batch, config.dim, config.hidden_dim, count)
    engines = {OURS: partial(selected_mlp, **options), "PyTorch": _gathered_mlp}
    costs = 2 * batch * weights, weights * draw.dtype.itemsize
    yield _Case("selected MLP", None, inputs, *costs, engines, {"PyTorch, all neurons": _dense_mlp})


def _cases_at(config: YocoConfig, draw: Inputs, batch: int, length: int, with_fla: bool) -> Iterator[_Case]:
    heads, width, options, size = config.n_self_heads, config.self_head_dim, _options(config), draw.dtype.itemsize
    engines = _retention_engines(config, ChunkedRetention.apply, with_fla and "chunk_simple_gla")
    elements, inputs = batch * length * config.dim, partial(draw.retention, batch, length, heads, (width, width))
    flops = elements * (4 * width + 2 * min(CHUNK, length))
    softmax: dict[str, Engine] = {"SDPA, softmax": _sdpa}
    yield _Case("retention", length, inputs, flops, 4 * elements * size, engines, softmax)
    yield _Case("retention and gradients", length, inputs, 3 * flops, 11 * elements * size, engines, softmax, True)

    heads, width = config.n_attn_heads, config.cross_head_dim
    kv_heads, cache = config.cross_spec.n_kv_heads, 2 * batch * length * config.cross_spec.kv_dim * size

    def sequences() -> list[Tensor]:
        return [draw.normal(batch, length, count, width) for count in (heads, kv_heads, kv_heads)]

    engines = {OURS: partial(kernels.attention, backend=config.backend), "SDPA": _sdpa}
    flops, traffic = 6 * elements * length, 6 * elements * size + 3 * cache
    yield _Case("attention and gradients", length, sequences, flops, traffic, engines, {}, True)

    count = math.ceil(_SELECTED_SHARE * kv_heads)

    def step() -> list[Tensor]:
        """Whole groups are selected, as a group's keys and values are read if any of its heads is."""
        *tensors, _ = draw.decoding(batch, length, heads, kv_heads, width, 1)
        groups = torch.arange(heads, device=draw.device).view(kv_heads, -1)
        return [*tensors, groups[draw.some_of(kv_heads, batch, count)].flatten(1)]

    def attend(q: Tensor, k: Tensor, v: Tensor, listed: Tensor) -> Tensor:
        return selected_attention(q, k, v, None, listed, **options)

    costs = 4 * elements * count / kv_heads, cache * count / kv_heads
    yield _Case("selected attention", length, step, *costs, {OURS: attend}, {"SDPA, all heads": _sdpa})


def _retention_engines(config: YocoConfig, pytorch: Engine, fla_name: str | Literal[False]) -> dict[str, Engine]:
    ours = partial(kernels.gated_retention, **_options(config))
    engines: dict[str, Engine] = {OURS: ours, "PyTorch": lambda *inputs: pytorch(*(x.float() for x in inputs))}
    return engines | {FLA: partial(_fla, fla_name)} if fla_name else engines


def _options(config: ModelConfig) -> dict[str, Any]:
    return {"backend": config.backend, "autotune": config.autotune}


def _measure(
    case: _Case, batch: int, device: torch.device, repeats: int, rates: tuple[float, float]
) -> Iterator[KernelResult]:
    log.info("Timing %s%s, batch %d", case.operation, f" at length {case.length}" if case.length else "", batch)
    seconds: dict[str, float] = {}
    try:
        copies = [case.inputs()]
        wanted = min(_BYTES_PAST_CACHE // sum(x.nbytes for x in copies[0]), _MOST_COPIES)
        copies += [case.inputs() for _ in range(wanted)]
        for name, engine in (case.engines | case.stand_ins).items():
            try:
                seconds[name] = _seconds(engine, copies, case.backward, device, repeats)
            except (RuntimeError, ImportError) as error:  # another engine may not fit, or may refuse this GPU
                if name == OURS:
                    raise
                log.warning("%s is left out of %s: %s", name, case.operation, error)
    except torch.OutOfMemoryError:
        raise ResourceError(f"{case.operation} does not fit {device}. Lower --length or --batch-size.") from None
    least = max(case.flops / rates[0], case.traffic / rates[1])
    for name, own in seconds.items():
        share = least / own if name in case.engines else None
        yield KernelResult(case.operation, name, case.length, batch, 1000 * own, own / seconds[OURS], share)


def _seconds(engine: Engine, copies: list[list[Tensor]], backward: bool, device: torch.device, repeats: int) -> float:
    """For one call. A round queues many, since waiting for a GPU takes longer than a small kernel does."""
    in_turn = cycle([[x.detach().requires_grad_(backward) for x in inputs] for inputs in copies])

    def run(calls: int) -> None:
        for inputs in islice(in_turn, calls):
            with torch.set_grad_enabled(backward):
                result = engine(*inputs)
            if backward:
                out = result if isinstance(result, Tensor) else result[0]
                torch.autograd.grad(out, inputs, out.detach(), allow_unused=True)

    timed(partial(run, 1), device)  # compiles, checks and tunes
    calls = math.ceil(_SECONDS_IN_ROUND / timed(partial(run, 1), device))
    return median(timed(partial(run, calls), device) for _ in range(repeats)) / calls


def _fla(name: str, q: Tensor, k: Tensor, v: Tensor, log_gate: Tensor, state: Tensor) -> Any:
    from fla.ops import simple_gla

    return getattr(simple_gla, name)(q, k, v, g=log_gate, scale=1.0, initial_state=state, output_final_state=True)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, *_: Tensor) -> Tensor:
    causal, grouped = q.shape[1] > 1, q.shape[2] != k.shape[2]
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=grouped).transpose(1, 2)


def _dense_mlp(x: Tensor, into: Tensor, bias: Tensor, back: Tensor, *_: Tensor) -> Tensor:
    return F.linear(F.linear(x, into, bias).relu(), back)


def _gathered_mlp(x: Tensor, into: Tensor, bias: Tensor, back: Tensor, neurons: Tensor) -> Tensor:
    return _dense_mlp(x, into[neurons], bias[neurons], back.T[neurons].T)
