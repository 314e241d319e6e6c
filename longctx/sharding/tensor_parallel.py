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
from longctx.models.layers import Embedding, Head, Linear
from longctx.models.splits import Along, Peers, Split
from longctx.sharding.collectives import add_up, local, share, stack_for_all
from longctx.sharding.cuts import module_splits, tensor_cuts


class _MeshPeers(Peers):
    def __init__(self, mesh: DeviceMesh) -> None:
        self.mesh, self.rank, self.size = mesh, mesh.get_local_rank(), mesh.size()

    def join(self, x: Tensor) -> Tensor:
        return stack_for_all(x, self.mesh).movedim(0, -2).flatten(-2)

    def add_up(self, x: Tensor) -> Tensor:
        return add_up(x, self.mesh)


class _Part(nn.Module):
    mesh: DeviceMesh
    split: Split
    rows: slice  # of the whole weight, where it is split by rows


class RowsOfLinear(_Part, Linear):
    def forward(self, x: Tensor) -> Tensor:
        bias = None if self.bias is None else self._own(self.bias)
        return kernels.linear(share(x, self.mesh), self._own(self.weight), bias, self.backend)

    def _own(self, parameter: Tensor) -> Tensor:
        if isinstance(parameter, DTensor) and parameter.placements[0].is_replicate():
            # Several ranks use each key/value head, and the gradient is the sum of theirs.
            return share(parameter.to_local(), self.mesh)[self.rows]
        return local(parameter)


class ColumnsOfLinear(_Part, Linear):
    def forward(self, x: Tensor) -> Tensor:
        total = add_up(kernels.linear(x, local(self.weight), None, self.backend), self.mesh)
        return total if self.bias is None else total + local(self.bias).to(total.dtype)


class RowsOfEmbedding(_Part, Embedding):
    def forward(self, ids: Tensor) -> Tensor:
        own, rows = _owned(ids, self.rows)
        return add_up(F.embedding(rows, local(self.weight)) * own[..., None], self.mesh)


class RowsOfHead(_Part, Head):
    def forward(self, x: Tensor) -> Tensor:
        logits = kernels.linear(share(x, self.mesh), local(self.weight), None, self.backend)
        padded = F.pad(logits, (0, self.rows.stop - self.rows.start - logits.shape[-1]))
        return _MeshPeers(self.mesh).join(padded)[..., : self.split.units]

    def loss_sum(self, hidden: Tensor, targets: Tensor) -> Tensor:
        return self.token_losses(hidden, targets).sum()

    def token_losses(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """Two numbers a token pass between ranks: the log of each part's sum, and the target's logit."""
        hidden, weight, scored = share(hidden, self.mesh), local(self.weight), targets != kernels.IGNORE
        own, rows = _owned(targets, self.rows)
        log_sum = kernels.log_sum_exp(hidden, weight, self.backend)
        logits = (hidden.to(log_sum.dtype) * F.embedding(rows, weight)).sum(-1) * own
        log_sums, target_logits = stack_for_all(torch.stack([log_sum, logits]), self.mesh).unbind(1)
        return (log_sums.logsumexp(0) - target_logits.sum(0)) * scored


def _owned(ids: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
    """Which ids are this rank's, and their local rows; row 0 for the others."""
    own = (ids >= rows.start) & (ids < rows.stop)
    return own, (ids - rows.start) * own


def split_modules(model: LanguageModel, mesh: DeviceMesh) -> None:
    """Make a skeleton's modules work on this rank's parts. The caller then gives them those parts."""
    cuts = tensor_cuts(model, mesh.size())
    names = {parameter: name for name, parameter in model.named_parameters()}
    for name, split in module_splits(model).items():
        module = model.get_submodule(name)
        kinds = {Along.ROWS: RowsOfLinear, Along.COLUMNS: ColumnsOfLinear}
        module.__class__ = kinds.get(split.along, RowsOfHead if module is model.head else RowsOfEmbedding)
        assert isinstance(module, _Part)
        cut = cuts[names[module.get_parameter("weight")]]
        start = cut.starts[mesh.get_local_rank()] or 0
        module.mesh, module.split, module.rows = mesh, split, slice(start, start + cut.size)
    for module in model.modules():
        if "peers" in vars(module):
            vars(module)["peers"] = _MeshPeers(mesh)


def distribute_parameters(model: LanguageModel, mesh: DeviceMesh) -> None:
    """Turn the parameters of the split modules of a skeleton into DTensors."""
    for name, cut in tensor_cuts(model, mesh.size()).items():
        owner, _, attribute = name.rpartition(".")
        if isinstance(module := model.get_submodule(owner), _Part):
            placement: Placement = Shard(cut.dim) if len(set(cut.starts)) == mesh.size() else Replicate()
            spread = distribute_tensor(module.get_parameter(attribute).detach(), mesh, [placement], src_data_rank=None)
            setattr(module, attribute, nn.Parameter(spread))
    model.tie_weights()
