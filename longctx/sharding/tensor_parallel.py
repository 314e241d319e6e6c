"""Tensor parallelism: projections are swapped for ones that hold a part, and the model around them is unchanged.

Activations stay plain local tensors. For training, the parameters are DTensors, which optimizers, FSDP and
checkpoints understand. For inference they are just the local parts.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard, distribute_tensor

from longctx import kernels
from longctx.models.base import LanguageModel
from longctx.models.layers import Embedding, Linear, LMHead, RMSNorm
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
        return copy_to_tp_region(x, self.mesh).chunk(self.size, -1)[self.rank]


class _ParallelModule(nn.Module):
    mesh: DeviceMesh
    split: Split
    rows: slice  # of the whole weight, where it is split by rows


class ColumnParallelLinear(_ParallelModule, Linear):
    def forward(self, x: Tensor) -> Tensor:
        bias = None if self.bias is None else self._own(self.bias)
        return kernels.linear(copy_to_tp_region(x, self.mesh), self._own(self.weight), bias, self.backend)

    def _own(self, parameter: Tensor) -> Tensor:
        if isinstance(parameter, DTensor) and parameter.placements[0].is_replicate():
            # Several ranks use each key/value head, and the gradient is the sum of theirs.
            return copy_to_tp_region(parameter.to_local(), self.mesh)[self.rows]
        return to_local(parameter)


class RowParallelLinear(_ParallelModule, Linear):
    def forward(self, x: Tensor) -> Tensor:
        total = all_reduce(kernels.linear(x, to_local(self.weight), None, self.backend), self.mesh)
        return total if self.bias is None else total + to_local(self.bias).to(total.dtype)


class HeadParallelNorm(_ParallelModule, RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        return self.normalize(x, copy_to_tp_region(to_local(self.weight), self.mesh))


class VocabParallelEmbedding(_ParallelModule, Embedding):
    def forward(self, ids: Tensor) -> Tensor:
        own, rows = _owned(ids, self.rows)
        return all_reduce(F.embedding(rows, to_local(self.weight)) * own[..., None], self.mesh)


class VocabParallelHead(_ParallelModule, LMHead):
    def forward(self, x: Tensor) -> Tensor:
        logits = kernels.linear(copy_to_tp_region(x, self.mesh), to_local(self.weight), None, self.backend)
        padded = F.pad(logits, (0, self.rows.stop - self.rows.start - logits.shape[-1]))
        return _MeshGroup(self.mesh).all_gather(padded)[..., : self.split.units]

    def loss_sum(self, hidden: Tensor, targets: Tensor) -> Tensor:
        return self.token_losses(hidden, targets).sum()

    def token_losses(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """Two numbers a token pass between ranks: the log of each part's sum, and the target's logit."""
        hidden, weight, scored = copy_to_tp_region(hidden, self.mesh), to_local(self.weight), targets != kernels.IGNORE
        own, rows = _owned(targets, self.rows)
        log_sum = kernels.log_sum_exp(hidden, weight, self.backend)
        logits = (hidden.to(log_sum.dtype) * F.embedding(rows, weight)).sum(-1) * own
        log_sums, target_logits = all_gather(torch.stack([log_sum, logits]), self.mesh).unbind(1)
        return (log_sums.logsumexp(0) - target_logits.sum(0)) * scored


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
            ParallelStyle.HEADWISE: HeadParallelNorm,
        }
        module.__class__ = kinds.get(split.style, VocabParallelHead if module is model.head else VocabParallelEmbedding)
        assert isinstance(module, _ParallelModule)
        spec = specs[names[module.get_parameter("weight")]]
        start = spec.starts[mesh.get_local_rank()] or 0
        module.mesh, module.split, module.rows = mesh, split, slice(start, start + spec.size)
    for module in model.modules():
        if "tp_group" in vars(module):
            vars(module)["tp_group"] = _MeshGroup(mesh)


def distribute_parameters(model: LanguageModel, mesh: DeviceMesh) -> None:
    """Turn the parameters of the split modules of a meta model into DTensors."""
    for name, spec in tensor_parallel_specs(model, mesh.size()).items():
        owner, _, attribute = name.rpartition(".")
        if isinstance(module := model.get_submodule(owner), _ParallelModule):
            placement: Placement = Shard(spec.dim) if len(set(spec.starts)) == mesh.size() else Replicate()
            spread = distribute_tensor(module.get_parameter(attribute).detach(), mesh, [placement], src_data_rank=None)
            setattr(module, attribute, nn.Parameter(spread, module.get_parameter(attribute).requires_grad))
    model.tie_weights()
