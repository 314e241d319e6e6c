"""A layer that, when it decodes, computes only the heads and neurons that its routers choose."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from longctx.cache import KVBatch
from longctx.kernels.reference import as_mask
from longctx.kernels.sparse import selected_mlp
from longctx.kernels.transfer import to_device
from longctx.layout import Layout, Phase
from longctx.models.costs import StepReads
from longctx.models.gpt.config import GptConfig
from longctx.models.gpt.layer import GptLayer
from longctx.models.layers import Linear, Rotations, split_heads
from longctx.models.layers.decoder_layer import FEED_FORWARD, MIXER
from longctx.models.sparse.activity import Activity, Routed
from longctx.models.sparse.config import share_of
from longctx.models.sparse.routers import HeadRouter, NeuronRouter
from longctx.models.splits import ParallelStyle, Split, Splits, TensorParallelGroup
from longctx.runtime.fusion import why_altered


class SparseLayer(GptLayer, Routed):
    def __init__(self, config: GptConfig, index: int) -> None:
        super().__init__(config)
        sparse, dim = config.sparse, config.dim
        self.backend, self.autotune, self.tp_group = config.backend, config.autotune, TensorParallelGroup()
        assert sparse is not None
        self.mha_router = HeadRouter(sparse, index, dim, config.n_heads, self.backend) if sparse.attn_router else None
        self.mlp_router = None
        if config.routes_neurons:
            self.mlp_router = NeuronRouter(sparse, index, dim, config.mlp_dim, self.backend)
            self.fc2.weight = nn.Parameter(torch.empty(config.mlp_dim, dim).T)  # a neuron's weights lie together

    def forward(self, x: Tensor, layout: Layout, rotations: Rotations, cache: KVBatch | None = None) -> Tensor:
        if layout.phase is Phase.PREFILL:
            return super().forward(x, layout, rotations, cache)
        u = self.branch_input(MIXER, x, layout)  # which both routers read
        x = self.add_branch(MIXER, x, self._attend(u, layout, cache))
        return self.add_branch(FEED_FORWARD, x, self._mlp(self.branch_input(FEED_FORWARD, x, layout), u, layout))

    def _attend(self, u: Tensor, layout: Layout, cache: KVBatch | None) -> Tensor:
        attention, router = self.self_attn, self.mha_router
        if router is None or (heads := router(u)) is None:
            return attention(u, layout, {}, cache)
        q, k, v = attention.project(u, {})
        past = attention.visible(k, v, layout, cache)  # skipped heads are cached too, for later tokens
        kept = as_mask(heads, q.shape[2])
        if _is_one_token(layout):
            outputs = past.attend_heads(q, heads[:, 0], self.backend, self.autotune)
        else:
            outputs, kept = past.attend(q, self.backend), kept | _is_prompt(layout)
        return attention.output(router.fill(outputs, kept))

    def _mlp(self, x: Tensor, u: Tensor, layout: Layout) -> Tensor:
        router, fc1, fc2 = self.mlp_router, self.fc1, self.fc2
        if router is None:
            return self.mlp(x)
        if not _is_one_token(layout):
            return self._masked_mlp(x, router(u[:, :, None]), _is_prompt(layout))
        neurons = router(u[:, 0])
        if not all(isinstance(each, Linear) and not why_altered(each) for each in (fc1, fc2)):
            return self._masked_mlp(x, neurons, False)
        part = selected_mlp(x[:, 0], fc1.weight, fc1.bias, fc2.weight, neurons, self.backend, self.autotune)
        return (self.tp_group.all_reduce(part) + fc2.bias.to(x.dtype))[:, None]

    def _masked_mlp(self, x: Tensor, neurons: Tensor | None, dense: Tensor | bool) -> Tensor:
        hidden = self.activation(self.fc1(x))
        return self.fc2(hidden if neurons is None else hidden * (as_mask(neurons, hidden.shape[-1]) | dense))

    def splits(self) -> Splits:
        splits, heads = super().splits(), Split(ParallelStyle.COLWISE, self.self_attn.spec.n_heads, "heads")
        return splits | {"mlp_router.fc2": splits["fc1"], "mha_router.linear1": heads}

    def step_reads(self, batch: int) -> StepReads:
        heads, neurons, matrices = self.mha_router, self.mlp_router, {}
        if neurons is not None and neurons.config.mlp_rule == "topk":
            count = neurons.count(batch)
            pending = dict.fromkeys(("mlp_router.fc1", "mlp_router.fc2"), 0.0)
            matrices = pending if count is None else dict.fromkeys(("fc1", "fc2"), count / neurons.units)
        return StepReads(matrices, 1 if heads is None else share_of(heads.units, heads.density) / heads.units)

    @contextmanager
    def recording(self, tokens: Tensor, found: list[Activity]) -> Iterator[None]:
        attention, out_proj, seen = self.self_attn, self.self_attn.get_submodule("out_proj"), []

        def note(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            seen.append(inputs[0].flatten(0, 1)[tokens])
            if len(seen) == 3:
                u, heads, neurons = seen
                found.append(Activity(u, split_heads(heads, attention.spec.head_dim), out_proj, neurons > 0))
                seen.clear()

        with ExitStack() as hooks:
            for module in (attention, out_proj, self.fc2):
                hooks.enter_context(module.register_forward_pre_hook(note))
            yield


def _is_one_token(layout: Layout) -> bool:
    """Return whether the sequences vote on one set of neurons. Several tokens of one are each decoded as if alone."""
    return layout.phase is Phase.DECODE and max(layout.counts) == 1


def _is_prompt(layout: Layout) -> Tensor:
    """The dense tokens under teacher forcing: those up to the first target, or else each document's first."""
    last = 0 if layout.first_targets is None else to_device(layout.first_targets, layout.positions.device)
    return (layout.positions <= last)[..., None]
