"""Tensor parallelism: projections are swapped for ones that hold a part, and the model around them is unchanged.

Activations stay plain local tensors. For training, the parameters are DTensors, which optimizers, FSDP and
checkpoints understand. For inference they are just the local parts.

Each branch of a layer makes one all-reduce in each direction: of its output, and of its input's gradient.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard, distribute_tensor

from longctx import kernels
from longctx.kernels.dtypes import matmul_dtype
from longctx.kernels.transfer import to_device
from longctx.models.base import LanguageModel
from longctx.models.layers import Embedding, Linear, LMHead, RMSNorm
from longctx.models.lora import lora_modules
from longctx.models.splits import ParallelStyle, Split, TensorParallelGroup
from longctx.sharding.collectives import all_gather, all_reduce, copy_to_tp_region, to_local
from longctx.sharding.state_dict import module_splits, tensor_parallel_specs


class _MeshGroup(TensorParallelGroup):
    def __init__(self, mesh: DeviceMesh) -> None:
        self.mesh, self.rank, self.size = mesh, mesh.get_local_rank(), mesh.size()

    def all_gather(self, x: Tensor) -> Tensor:
        return all_gather(x, self.mesh).movedim(0, -2).flatten(-2)

    def all_reduce(self, x: Tensor) -> Tensor:
        return all_reduce(x, self.mesh)

    def scatter(self, x: Tensor) -> Tensor:
        return x.chunk(self.size, -1)[self.rank]


class _ParallelModule(nn.Module):
    mesh: DeviceMesh
    split: Split
    rows: slice  # of the whole weight, where it is split by rows


class ColumnParallelLinear(_ParallelModule, Linear):
    """Its input's gradient is partial. One hook sums that for all the projections that share the input."""

    def forward(self, x: Tensor) -> Tensor:
        return kernels.linear(
            x, self._own(self.weight), None if self.bias is None else self._own(self.bias), self.backend
        )

    def _own(self, parameter: Tensor) -> Tensor:
        return to_local(parameter)[self.rows] if _is_replicated(parameter) else to_local(parameter)


class RowParallelLinear(_ParallelModule, Linear):
    defers_sum = False  # under an adapter, which adds its own partial result first

    def forward(self, x: Tensor) -> Tensor:
        part = kernels.linear(x, to_local(self.weight), None, self.backend)
        return part if self.defers_sum else self.sum(part)

    def sum(self, part: Tensor) -> Tensor:
        total = all_reduce(part, self.mesh)
        return total if self.bias is None else total + to_local(self.bias).to(total.dtype)


class ReplicatedLinear(_ParallelModule, Linear):
    """The factor of an adapter that is not split."""

    def forward(self, x: Tensor) -> Tensor:
        return kernels.linear(x, to_local(self.weight), None, self.backend)


class HeadParallelNorm(_ParallelModule, RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        return self.normalize(x, to_local(self.weight))


class VocabParallelEmbedding(_ParallelModule, Embedding):
    def forward(self, ids: Tensor) -> Tensor:
        own, rows = _owned(ids, self.rows)
        return all_reduce(F.embedding(rows, to_local(self.weight)) * own[..., None], self.mesh)


class VocabParallelHead(_ParallelModule, LMHead):
    def forward(self, x: Tensor) -> Tensor:
        logits = kernels.linear(_copy_input(x, self.mesh), to_local(self.weight), None, self.backend)
        padded = F.pad(logits, (0, self.rows.stop - self.rows.start - logits.shape[-1]))
        return _MeshGroup(self.mesh).all_gather(padded)[..., : self.split.units]

    def loss_sum(self, hidden: Tensor, targets: Tensor) -> Tensor:
        return self.token_losses(hidden, targets).sum()

    def token_losses(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """Three numbers a token pass between ranks: each part's log-sum, and the loss and log-sum of the target's.

        All come from the same rounded logits, and each of the loss's two terms is at least 0.
        """
        own, rows = _owned(targets, self.rows)
        hidden, rows = _copy_input(hidden, self.mesh), rows.masked_fill(targets == kernels.IGNORE, kernels.IGNORE)
        losses, log_sum = kernels.cross_entropy_and_log_sum(hidden, to_local(self.weight), rows, self.backend)
        own = to_device(own, hidden.device)
        log_sums, own_losses, own_log_sums = all_gather(
            torch.stack([log_sum, losses * own, log_sum * own]), self.mesh
        ).unbind(1)
        outside = (log_sums - own_log_sums.sum(0)).logsumexp(0)
        return (own_losses.sum(0) + outside) * to_device(targets != kernels.IGNORE, hidden.device)


def _copy_input(x: Tensor, mesh: DeviceMesh) -> Tensor:
    """The gradient of `x` is summed over the ranks in the dtype of the matmuls, not in that of the residual stream."""
    return copy_to_tp_region(x.to(matmul_dtype(x)), mesh)


def _owned(ids: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
    """Which ids are this rank's, and their local rows; row 0 for the others."""
    own = (ids >= rows.start) & (ids < rows.stop)
    return own, (ids - rows.start) * own


def split_modules(model: LanguageModel, mesh: DeviceMesh) -> None:
    """Make a meta model's modules work on this rank's parts. The caller then gives them those parts."""
    specs = tensor_parallel_specs(model, mesh.size())
    names = {parameter: name for name, parameter in model.named_parameters()}
    for name, split in module_splits(model).items():
        module = model.get_submodule(name)
        kinds = {
            ParallelStyle.COLWISE: ColumnParallelLinear,
            ParallelStyle.ROWWISE: RowParallelLinear,
            ParallelStyle.HEADWISE: ReplicatedLinear if isinstance(module, nn.Linear) else HeadParallelNorm,
            ParallelStyle.VOCAB: VocabParallelHead if module is model.head else VocabParallelEmbedding,
        }
        module.__class__ = kinds[split.style]
        vars(module).setdefault("backend", model.config.backend)  # an adapter's factors are PyTorch's own
        assert isinstance(module, _ParallelModule)
        spec = specs[names[module.get_parameter("weight")]]
        start = spec.starts[mesh.get_local_rank()] or 0
        module.mesh, module.split, module.rows = mesh, split, slice(start, start + spec.size)
    for module in model.modules():
        if "tp_group" in vars(module):
            vars(module)["tp_group"] = _MeshGroup(mesh)
    for adapted in lora_modules(model).values():
        if isinstance(base := adapted.base_layer, RowParallelLinear):
            base.defers_sum = adapted.lora_A["default"].defers_sum = True
            adapted.register_forward_hook(lambda module, _, part: module.base_layer.sum(part))


def sum_input_gradients(model: LanguageModel, mesh: DeviceMesh) -> None:
    """All-reduce the gradient of each input of column-parallel projections, once for all that share it.

    They share it if their parent is a whole branch: several of them, and a row-parallel one.
    """

    def copy(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        return _copy_input(inputs[0], mesh), *inputs[1:]

    children: defaultdict[tuple[str, ParallelStyle], list[str]] = defaultdict(list)
    for name, split in model.splits().items():
        children[name.rpartition(".")[0], split.style].append(name)
    for (parent, style), names in children.items():
        if style is ParallelStyle.COLWISE:
            is_branch = len(names) > 1 and (parent, ParallelStyle.ROWWISE) in children
            for name in [parent] if is_branch else names:
                model.get_submodule(name).register_forward_pre_hook(copy)


def sum_partial_gradients(model: LanguageModel, mesh: DeviceMesh) -> None:
    """Before an optimizer step, sum the gradients of parameters that all ranks hold but each uses for its own heads.

    They are small: QK-norms, shared key/value heads and one factor of each adapter. One all-reduce takes them all.
    """
    parts = [to_local(each.grad) for each in _partly_used(model) if each.grad is not None]
    if parts:
        total = torch.cat([part.flatten() for part in parts])
        torch.distributed.all_reduce(total, group=mesh.get_group())
        for part, summed in zip(parts, total.split([part.numel() for part in parts]), strict=True):
            part.copy_(summed.view_as(part))


def _partly_used(model: LanguageModel) -> Iterator[nn.Parameter]:
    for module in model.modules():
        own = module.parameters(recurse=False)
        if isinstance(module, ColumnParallelLinear | ReplicatedLinear | HeadParallelNorm):
            yield from filter(_is_replicated, own)
        elif "tp_group" in vars(module):  # it takes its heads' part of each
            yield from own


def _is_replicated(parameter: Tensor) -> bool:
    """Over the tensor-parallel ranks, which are the mesh's last axis."""
    return isinstance(parameter, DTensor) and parameter.placements[-1].is_replicate()


def distribute_parameters(model: LanguageModel, mesh: DeviceMesh) -> None:
    """Turn the parameters of the split modules of a meta model into DTensors."""
    for name, spec in tensor_parallel_specs(model, mesh.size()).items():
        owner, _, attribute = name.rpartition(".")
        if isinstance(module := model.get_submodule(owner), _ParallelModule):
            placement: Placement = Shard(spec.dim) if len(set(spec.starts)) == mesh.size() else Replicate()
            spread = distribute_tensor(module.get_parameter(attribute).detach(), mesh, [placement], src_data_rank=None)
            setattr(module, attribute, nn.Parameter(spread, module.get_parameter(attribute).requires_grad))
    model.tie_weights()
