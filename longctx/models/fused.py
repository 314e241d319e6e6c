"""Decoding on a CPU, with a whole stack of residual blocks in one kernel.

The kernel reads the weights itself, so it steps aside for any module that is wrapped, replaced or hooked.
"""

from collections.abc import Callable, Sequence
from itertools import repeat
from operator import is_
from types import ModuleType
from typing import Any, NamedTuple, Protocol, cast

from torch import Tensor, nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from longctx.kernels.backend import decoding_kernels, widened_for_decoding
from longctx.models.attention import SelfAttention
from longctx.models.cache import StepSlots
from longctx.models.layers import RMSNorm
from longctx.models.layout import Layout
from longctx.models.quantization import kernel_weight
from longctx.models.rope import Rotations


class Block(NamedTuple):
    """x + norm_after(branch(norm(x))), where the branch is attention or a gated MLP."""

    norm: nn.Module
    projections: tuple[nn.Module, ...]  # q, k, v and out; or gate, up and down
    attention: SelfAttention | None = None
    activation: str = "silu"
    norm_after: nn.Module | None = None


class FusedCache(Protocol):
    def next_step(self, layout: Layout) -> StepSlots | None: ...

    def finish_step(self) -> None: ...


def run_fused(
    owner: nn.Module,
    blocks: Callable[[], Sequence[Block] | None],
    x: Tensor,
    layout: Layout | None = None,
    rotations: Rotations | None = None,
    caches: Sequence[FusedCache] = (),
) -> Tensor | None:
    """The result of calling the blocks' modules on x [B, T, D], or None if the caller has to do that.

    Args:
        owner: holds all the modules that the kernel stands in for.
        blocks: lists the blocks, or gives None if the owner's modules are not of their own classes.
        layout, rotations, caches: for attention, which takes one token a row. Each such block has a cache.
    """
    cpu = decoding_kernels(wide := widened_for_decoding(x))
    if cpu is None or (layout is not None and (x.shape[1] > 1 or layout.real is not None)):
        return None
    program = vars(owner).get("_fused_program")  # on the owner, since hooks can lead from the program back to it
    if program is None or not program.modules.are_unchanged():
        program = vars(owner)["_fused_program"] = _Program(owner, blocks(), x.shape[-1], cpu)
    if program.tables is None or program.modules.are_hooked():
        return None
    out = program.run(cpu, wide, layout, rotations or {}, caches)
    return None if out is None else out.to(x.dtype)


class _Modules:
    """Tells whether the modules below an owner are still what they were. It runs for every token, so it has no loop."""

    def __init__(self, owner: nn.Module) -> None:
        every = list(owner.modules())
        self._modules, self._classes = every[1:], list(map(type, every[1:]))
        self._hooks = [hooks for each in self._modules for hooks in (each._forward_hooks, each._forward_pre_hooks)]
        self._attributes = list(map(vars, self._modules))
        places = [
            (own, name) for each in every for own in (each._modules, each._parameters, each._buffers) for name in own
        ]
        self._dicts, self._names = zip(*places, strict=True)
        self._members = list(map(dict.get, self._dicts, self._names))
        self._tensors = [member for member in self._members if isinstance(member, Tensor)]
        self._addresses = list(map(Tensor.data_ptr, self._tensors))

    def are_unchanged(self) -> bool:
        return (
            all(map(is_, map(dict.get, self._dicts, self._names), self._members))
            and list(map(type, self._modules)) == self._classes
            and list(map(Tensor.data_ptr, self._tensors)) == self._addresses
        )

    def are_hooked(self) -> bool:
        own_forward = any(map(dict.__contains__, self._attributes, repeat("forward")))
        return own_forward or any(self._hooks) or bool(_global_forward_hooks or _global_forward_pre_hooks)


class _Program:
    """The blocks as the tables of addresses that `run_blocks` takes. `tables` is None if it cannot run them."""

    def __init__(self, owner: nn.Module, blocks: Sequence[Block] | None, width: int, cpu: ModuleType) -> None:
        self.modules = _Modules(owner)
        specs = [block.attention.spec for block in blocks or () if block.attention]
        self._thetas = list({spec.rope_theta for spec in specs} - {None})
        self._head_dims, self._kv_heads = {spec.head_dim for spec in specs}, sum(spec.n_kv_heads for spec in specs)
        rows = [self._rows(block, width, cpu) for block in blocks or ()]
        usable = rows and None not in rows and len(self._head_dims) <= 1
        self.tables = cpu.block_tables(*zip(*cast(list[Any], rows), strict=True)) if usable else None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a copy of the owner has its weights elsewhere, and makes its own program

    def run(
        self, cpu: ModuleType, x: Tensor, layout: Layout | None, rotations: Rotations, caches: Sequence[FusedCache]
    ) -> Tensor | None:
        steps = [cache.next_step(layout) for cache in caches] if layout else []
        heads = [head for step in steps if step for head in step.heads]
        if len(heads) != len(x) * self._kv_heads or any(rotations[theta].interleaved for theta in self._thetas):
            return None
        freqs_cis = [rotations[theta].freqs_cis for theta in self._thetas]
        entries = [step.like for step in steps if step]
        out = cpu.run_blocks(x, self.tables, freqs_cis, heads, entries, max(self._head_dims, default=0))
        if out is not None:
            for cache in caches:
                cache.finish_step()
        return out

    def _rows(self, block: Block, width: int, cpu: ModuleType) -> tuple[Any, Any, Any] | None:
        attention, projections = block.attention, block.projections
        weights = [weight for weight in map(kernel_weight, projections) if weight is not None]
        if len(weights) < len(projections) or any(each.backend == "reference" for each in projections):
            return None
        sizes, norms = [weight.shape[0] for weight in weights], [(block.norm, width), (block.norm_after, width)]
        if attention is None:
            expected, settings = [sizes[0], sizes[0], width], (block.activation, 0, -1, 0.0)
        else:
            spec = attention.spec
            rope = -1 if spec.rope_theta is None else self._thetas.index(spec.rope_theta)
            expected = [spec.q_dim, spec.kv_dim, spec.kv_dim, width]
            settings = ("attention", spec.head_dim, rope, spec.scale or spec.head_dim**-0.5)
            if spec.qk_norm_eps is not None:
                norms += [(attention.q_norm, spec.head_dim), (attention.k_norm, spec.head_dim)]
        inputs = [width] * (len(sizes) - 1) + sizes[:1]
        rows = [cpu.projection_row(w, each.bias, n) for w, each, n in zip(weights, projections, inputs, strict=True)]
        norm_rows = [_norm_row(norm, size, cpu) for norm, size in [*norms, (None, 0), (None, 0)][:4]]
        usable = (
            sizes == expected and None not in rows and None not in norm_rows and not (attention and attention.dropout)
        )
        return (settings, norm_rows, rows) if usable else None


def _norm_row(norm: nn.Module | None, width: int, cpu: ModuleType) -> tuple[int, int, float, float] | None:
    if norm is None:
        return 0, 0, 0.0, 0.0
    weight = cpu.norm_weight(norm.weight, width) if type(norm) is RMSNorm else None
    return weight and (*weight, norm.offset, norm.eps)
