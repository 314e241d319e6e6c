"""The keys and values that the queries of one call may see, as tensors or as pages, and attention over either."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from longctx.kernels.attention import attention
from longctx.kernels.backend import (
    FEW_TOKENS,
    Backend,
    choose,
    inference_kernels,
    runs_in_triton,
    use_reference,
    widened_for_decoding,
    widened_for_inference,
)
from longctx.kernels.dtypes import matmul_dtype
from longctx.kernels.operations import Operation
from longctx.kernels.pages import HeadGroup, PagedKV
from longctx.kernels.reference import as_mask, mask_heads
from longctx.kernels.rows import Row, by_document
from longctx.kernels.sink_attention import sink_attention
from longctx.kernels.sparse import selected_attention
from longctx.kernels.sparse_attention import sparse_attention
from longctx.kernels.top_k import top_k_attention


class DenseKVView(NamedTuple):
    """Keys and values [B, Tk, Hkv, entry]. Each method takes queries [B, T, H, D], and returns that shape."""

    keys: Tensor
    values: Tensor
    rows: list[Row] | None
    groups: Sequence[HeadGroup]

    def attend(self, q: Tensor, backend: Backend, dropout: float = 0.0) -> Tensor:
        def of_group(index: int, q: Tensor) -> Tensor:
            group = self.groups[index]
            k, v = (x if len(self.groups) == 1 else take_heads(x, group.heads) for x in (self.keys, self.values))
            if group.window and group.sinks:
                return sink_attention(q, k, v, self.rows, group.window, group.sinks, backend)
            return attention(q, k, v, self.rows, window=group.window, dropout=dropout, backend=backend)

        return by_head_group(of_group, q, self.groups)

    def attend_heads(self, q: Tensor, heads: Tensor, backend: Backend, autotune: bool) -> Tensor:
        """Attend with one query a row, and give zeros for the heads that `heads` [B, K] does not list."""
        if self.keys.dtype == torch.uint8 and not q.is_cpu:
            return mask_heads(self.attend(q, backend), heads)
        return selected_attention(q, self.keys, self.values, self.rows, heads, backend, autotune)

    def attend_top_k(self, q: Tensor, top_k: int, backend: Backend) -> Tensor:
        """Attend so that each head of each query reads the values of its `top_k` best keys alone."""

        def one_by_one(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            steps = enumerate(q.split(1, 1), k.shape[1] - q.shape[1] + 1)
            return torch.cat([top_k_attention(each, k[:, :n], v[:, :n], top_k, backend) for n, each in steps], 1)

        return by_document(one_by_one, q, self.keys, self.values, self.rows)


class PagedKVView:
    """The methods of `DenseKVView`, for sequences that each have their own pages.

    The queries are those of one sequence after another, in any shape [B, T, H, D]. The CPU and Triton kernels read the
    pages in place. Any other path gathers each sequence's.
    """

    def __init__(self, sequences: Sequence[Sequence[PagedKV]], counts: Sequence[int]) -> None:
        self.sequences, self.counts = sequences, counts

    def attend(self, q: Tensor, backend: Backend, dropout: float = 0.0) -> Tensor:
        is_sparse = any(kv.sketches for sequence in self.sequences for kv in sequence)
        if (is_sparse or not self._suits_sdpa(q)) and not dropout and _has_triton_kernel(q, backend):
            return self._attend_in_triton(q)
        wide = widened_for_inference(q) if is_sparse else widened_for_decoding(q)
        cpu = None if dropout else _paged_kernels("attention", q, wide, backend)
        if cpu and (out := cpu.paged_attention(wide, self.sequences, self.counts)) is not None:
            return out.to(q.dtype)

        def of_group(sequence: Sequence[PagedKV], index: int, q: Tensor) -> Tensor:
            kv = sequence[index]
            return sparse_attention(q, kv) if kv.sketches else _gathered(kv, q).attend(q, backend, dropout)

        parts = [by_head_group(partial(of_group, kv), part, [each.group for each in kv]) for kv, part in self._split(q)]
        return _joined(parts, q)

    def attend_heads(self, q: Tensor, heads: Tensor, backend: Backend, autotune: bool) -> Tensor:
        if not self._suits_sdpa(q) and _has_triton_kernel(q, backend):
            return self._attend_in_triton(q, as_mask(heads, q.shape[2]))
        cpu = _paged_kernels("selected attention", q, q, backend)
        if cpu and (out := cpu.selected_attention(q, self.sequences, heads)) is not None:
            return out
        rows = zip(self._split(q), heads.split(1), strict=True)
        return _joined([_gathered(kv, q).attend_heads(q, chosen, backend, autotune) for ((kv,), q), chosen in rows], q)

    def attend_top_k(self, q: Tensor, top_k: int, backend: Backend) -> Tensor:
        cpu = None if use_reference(backend, q) else inference_kernels(wide := widened_for_decoding(q))
        if cpu and (out := cpu.top_k_attention(wide, self.sequences, self.counts, top_k)) is not None:
            return out.to(q.dtype)
        return _joined([_gathered(kv, part).attend_top_k(part, top_k, backend) for (kv,), part in self._split(q)], q)

    def to(self, device: torch.device) -> "PagedKVView":
        return PagedKVView([[each.to(device) for each in sequence] for sequence in self.sequences], self.counts)

    def _attend_in_triton(self, q: Tensor, selected: Tensor | None = None) -> Tensor:
        from longctx.kernels.triton.paged import paged_attention

        queries = q.flatten(0, 1).to(matmul_dtype(q))
        return paged_attention(queries, self.sequences, self.counts, 0, selected).view(q.shape)

    def _suits_sdpa(self, q: Tensor) -> bool:
        """Return whether SDPA could read the pages as they are, in a few calls or in long ones."""
        is_one_call = len(self.sequences) == len(self.sequences[0]) == 1
        is_plain = self.sequences[0][0].table.slabs[0].dtype == matmul_dtype(q)
        return is_plain and (is_one_call or min(self.counts) > FEW_TOKENS)

    def _split(self, q: Tensor) -> Iterator[tuple[Sequence[PagedKV], Tensor]]:
        return zip(self.sequences, q.flatten(0, 1)[None].split(list(self.counts), 1), strict=True)


KVView = DenseKVView | PagedKVView


def take_heads(x: Tensor, heads: Sequence[int]) -> Tensor:
    """Return these heads of x [B, T, H, ...]. An index tensor would have to be copied to a GPU first."""
    return torch.stack([x[:, :, head] for head in heads], 2)


def by_head_group(attend: Callable[[int, Tensor], Tensor], q: Tensor, groups: Sequence[HeadGroup]) -> Tensor:
    """Call `attend` with the index and the queries of each group, and put the heads' outputs back in order."""
    if len(groups) == 1:
        return attend(0, q)
    by_kv_head, outputs = q.unflatten(2, (sum(len(group.heads) for group in groups), -1)), dict[int, Tensor]()
    for index, (heads, _, _) in enumerate(groups):
        out = attend(index, take_heads(by_kv_head, heads).flatten(2, 3))
        outputs |= zip(heads, out.chunk(len(heads), 2), strict=True)
    return torch.cat([outputs[head] for head in sorted(outputs)], 2).to(q.dtype)


def _has_triton_kernel(q: Tensor, backend: Backend) -> bool:
    return runs_in_triton("paged attention", backend, q, (q.shape[3],) * 2)


def _paged_kernels(operation: Operation, q: Tensor, wide: Tensor, backend: Backend) -> ModuleType | None:
    """Return the CPU kernels, if they are the choice for `q` and can take it as `wide`."""
    chosen = choose(operation, backend, q, matmul_dtype(q), (q.shape[3], q.shape[3])) if q.is_cpu else None
    return inference_kernels(wide) if chosen == "torch" else None


def _gathered(kv: PagedKV, q: Tensor) -> DenseKVView:
    group = kv.group if q.shape[1] > 1 else HeadGroup(kv.group.heads)  # one query sees all that is gathered for it
    return DenseKVView(*kv.gather(q.shape[1]), None, [group])


def _joined(parts: list[Tensor], q: Tensor) -> Tensor:
    return (parts[0] if len(parts) == 1 else torch.cat(parts, 1)).reshape(q.shape)
