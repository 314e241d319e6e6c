"""The residual blocks of a pre-norm decoder. When decoding on a CPU, each is a single kernel.

That kernel reads the weights itself, so it steps aside for any module that is wrapped, replaced or hooked.
"""

from functools import partial

from torch import Tensor, nn

from longctx.kernels.backend import decoding_kernels
from longctx.models.attention import SelfAttention
from longctx.models.cache import KVCache
from longctx.models.layers import Linear, RMSNorm
from longctx.models.layout import Layout
from longctx.models.rope import Rotation


def gated_mlp_block(x: Tensor, norm: RMSNorm, mlp: nn.Module, projections: tuple[Linear, Linear, Linear]) -> Tensor:
    """x + mlp(norm(x)), where `projections` are the MLP's gate, up and down."""
    cpu = decoding_kernels(x)
    if cpu and (weights := _plain_weights(norm, mlp, projections)):
        out = cpu.gated_mlp_block(x, norm.weight, norm.eps, weights)
        if out is not None:
            return out
    return x + mlp(norm(x))


def attention_block(
    x: Tensor,
    norm: RMSNorm,
    attention: SelfAttention,
    out_proj: Linear,
    layout: Layout,
    rotation: Rotation | None,
    cache: KVCache | None,
) -> Tensor:
    """x + attention(norm(x)), for rotary self-attention that ends in `out_proj`."""
    one_token = x.shape[1] == 1 and layout.real is None and not (attention.training and attention.dropout)
    plain = attention.spec.qk_norm_eps is None and attention.spec.scale is None
    cpu = decoding_kernels(x) if one_token and plain else None
    projections = attention.q_proj, attention.k_proj, attention.v_proj, out_proj
    if cpu and cache and rotation and (weights := _plain_weights(norm, attention, projections)):
        kernel = partial(
            cpu.attention_block, x, norm.weight, norm.eps, weights, rotation.freqs_cis, rotation.interleaved
        )
        if (out := cache.step_in_place(kernel, layout)) is not None:
            return out
    return x + attention(norm(x), layout, rotation, cache)


def _plain_weights(
    norm: RMSNorm, owner: nn.Module, projections: tuple[Linear, ...]
) -> list[tuple[Tensor, Tensor | None]] | None:
    if (
        type(norm) is not RMSNorm
        or norm.backend == "reference"
        or any(type(each) is not Linear for each in projections)
    ):
        return None
    if any(module._forward_hooks or module._forward_pre_hooks for module in (norm, owner, *projections)):
        return None
    return [(each.weight, each.bias) for each in projections]
