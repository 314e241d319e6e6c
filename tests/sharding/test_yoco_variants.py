"""Each of YOCO's self-decoders, with and without loops, and its indexer: two ranks give the gradients of one."""

from contextlib import chdir
from itertools import product

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh

from longctx.kernels import IGNORE
from longctx.loading.snapshot import checkpoint_of
from longctx.sharding import ranks
from longctx.sharding.collectives import full_tensor
from longctx.sharding.context_parallel import local_slices
from longctx.sharding.parallelize import Meshes, for_training
from longctx.sharding.tensor_parallel import sum_partial_gradients
from tests.helpers import random_ids
from tests.models.test_self_mixers import MIXERS, yoco
from tests.processes import on_ranks

MODELS = {f"{mixer}-{loops}": (mixer, {"loops": loops}) for mixer, loops in product(MIXERS, (1, 2))}
MODELS["indexed"] = "retention", {"indexer": {"top_k": 4, "dim": 8}, "scalable_softmax": True}
STRATEGIES = ["fsdp", "tp", "cp", "cp_documents", "cp_short"]
# Float32 sums in another order. A slice without its past, or a missing sum, is off by the size of the gradient.
TOLERANCE = 1e-4


def batch_for(strategy):
    ids = random_ids(2, 8 if strategy == "cp_short" else 28)  # slices of 2 tokens are shorter than a convolution
    batch = {"input_ids": ids, "targets": ids.roll(1)}
    if strategy == "cp_short":
        batch["targets"][:, :6] = IGNORE  # which leaves one rank without a target
    if strategy == "cp_documents":
        batch["document_ids"] = (torch.arange(28) >= torch.tensor([[6], [16]])).long()
    return batch


def largest_error(whole, strategy, meshes):
    """Of the loss and of any parameter's gradient, each relative to its norm."""
    batch, mesh = batch_for(strategy), meshes[strategy == "tp"]
    model = for_training(checkpoint_of(whole), mesh, torch.device("cpu"), torch.float32).train()
    if strategy == "fsdp":
        own = {name: x[ranks.rank(), None] for name, x in batch.items()}
    else:
        own = batch if strategy == "tp" else local_slices(model, batch, mesh.weights)
    (loss := model.loss(**own)[0]).backward()
    if strategy == "tp":
        sum_partial_gradients(model, mesh.tensor)
    found = [ranks.all_reduce(loss.detach().clone()) / mesh.tensor.size()]
    found += [full_tensor(each.grad) * mesh.weights.size() for each in model.parameters()]  # FSDP takes the mean
    expected = [loss := whole.loss(**batch)[0], *torch.autograd.grad(loss, list(whole.parameters()))]
    return torch.stack([(a - b).norm() / b.norm() for a, b in zip(found, expected, strict=True)]).max().item()


def observe():
    ranks.launch("cpu", 2)
    torch.manual_seed(0)
    grids = (init_device_mesh("cpu", shape, mesh_dim_names=Meshes._fields) for shape in [(2, 1), (1, 2)])
    meshes, errors = [Meshes(grid["weights"], grid["tensor"]) for grid in grids], {}
    for name, (mixer, settings) in MODELS.items():
        whole = yoco(mixer, n_layers=2, **settings).train()
        errors[name] = {strategy: largest_error(whole, strategy, meshes) for strategy in STRATEGIES}
    return errors


@pytest.fixture(scope="module")
def errors(tmp_path_factory):
    with chdir(tmp_path_factory.mktemp("variants")):
        return on_ranks(2, observe)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("model", MODELS)
def test_two_ranks_give_the_loss_and_the_gradients_of_one(errors, model, strategy):
    assert errors[model][strategy] < TOLERANCE
