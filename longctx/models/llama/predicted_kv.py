"""Attention whose keys and values, for most of a prompt, are predicted from the stream that enters a middle layer."""

from torch import Tensor

from longctx.cache import KVBatch
from longctx.layout import Layout
from longctx.models.layers import Attention, Linear, Rotations, split_heads
from longctx.models.llama.compression_config import FILL
from longctx.models.splits import Splits


class PredictingAttention(Attention):
    fused_form = Attention.fused_form  # decoding does not predict

    def add_predictors(self, dim: int) -> None:
        self.fill_k_proj = Linear(dim, self.spec.kv_dim, self.backend, bias=True)
        self.fill_v_proj = Linear(dim, self.spec.kv_dim, self.backend, bias=True)

    def cache_predictions(self, normed: Tensor, layout: Layout, rotations: Rotations, cache: KVBatch) -> None:
        k, v = (split_heads(each(normed), self.spec.head_dim) for each in (self.fill_k_proj, self.fill_v_proj))
        cache.update(self.encode_keys(k, rotations), v, layout)

    def splits(self) -> Splits:
        splits = super().splits()
        return splits | {f"{FILL}{name}_proj": splits[f"{name}_proj"] for name in "kv"}
