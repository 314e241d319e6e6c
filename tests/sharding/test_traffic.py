"""What tensor parallelism sends, and how evenly context parallelism shares attention."""

from contextlib import chdir
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from longctx.checkpoints.adapter import new_adapter
from longctx.config.schema import LoraConfig
from longctx.kernels.rows import by_document
from longctx.loading.snapshot import checkpoint_of
from longctx.sharding import context_parallel, ranks
from longctx.sharding.parallelize import Meshes, for_training
from tests.helpers import VOCAB, random_ids, tiny_model
from tests.processes import on_ranks

CPU, BF16 = torch.device("cpu"), torch.bfloat16
VARIANTS = ["yoco", "yoco_recall", "gpt2", "opt_350m", "qwen3", "beacon", "adapted"]


class AllReduces(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.dtypes = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        if function.__name__.replace("_", "").startswith("allreduce"):
            self.dtypes.append(tree_leaves(args)[0].dtype)
        return function(*args, **(kwargs or {}))


def split_model(variant):
    whole = tiny_model(variant.replace("adapted", "llama"), n_layers=4)
    start = checkpoint_of(whole)
    if variant == "adapted":
        adapter = new_adapter(whole, LoraConfig(targets=["all-linear"]), ["model.embed_tokens.weight"], "", 0)
        start = replace(start, adapter=adapter)
    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("weights", "tensor"))
    return whole, for_training(start, Meshes(mesh["weights"], mesh["tensor"]), CPU, BF16)


def observe():
    ranks.launch("cpu", 2)
    torch.manual_seed(0)
    found, ids = {}, random_ids(2, 20)
    for variant in VARIANTS:
        model = split_model(variant)[1]
        with torch.autocast("cpu", BF16), AllReduces() as forward:
            loss = model.loss(ids, ids)[0]
        with AllReduces() as backward:
            loss.backward()
        found[variant] = forward.dtypes, backward.dtypes

    whole, model = split_model("llama")
    hidden = 20 * whole.head.weight.detach()  # each row is sure of its own token
    with torch.autocast("cpu", BF16):
        found["losses"] = [each.head.token_losses(hidden, torch.arange(VOCAB)).tolist() for each in (model, whole)]
    return found


@pytest.fixture(scope="module")
def observed(tmp_path_factory):
    with chdir(tmp_path_factory.mktemp("traffic")):
        return on_ranks(2, observe)


@pytest.mark.parametrize("variant", VARIANTS)
def test_two_all_reduces_a_layer_in_each_direction_in_the_compute_dtype(observed, variant):
    forward, backward = observed[variant]
    assert forward == [torch.float32] + [BF16] * 2 * 4  # the first is the embedding, which starts the fp32 stream
    # Beside the layers' there is the head's input, and that of YOCO's shared keys and of its values.
    assert backward == [BF16] * (2 * 4 + 1 + 2 * variant.startswith("yoco"))


def test_a_confident_tokens_loss_in_bf16_is_that_of_one_process_and_never_negative(observed):
    split, whole = observed["losses"]
    assert sorted(whole)[VOCAB // 2] < 0.01
    assert min(split) >= 0
    assert split == pytest.approx(whole, abs=1e-5)


@pytest.mark.parametrize("size", [2, 3, 8])
@pytest.mark.parametrize("variant", ["yoco", "yoco_window", "llama", "mistral"])
def test_the_busiest_context_rank_has_at_most_15_percent_more_attention_than_the_mean(variant, size, monkeypatch):
    model, ids, pairs = tiny_model(variant), random_ids(2, 240), [0] * size

    def count(q, k, v, rows, window, **_):
        def document(q, k, v):
            seen = torch.arange(k.shape[1] - q.shape[1], k.shape[1]) + 1
            pairs[rank] += len(q) * int(seen.clamp(max=window or k.shape[1]).sum())
            return q

        return by_document(document, q, k, v, rows)

    monkeypatch.setattr("longctx.kernels.kv.attention", count)
    monkeypatch.setattr(context_parallel, "all_gather_with_partial_grad", lambda x, _: x.expand(size, *x.shape))
    for rank in range(size):
        mesh = SimpleNamespace(size=lambda: size, get_local_rank=lambda rank=rank: rank)
        model.loss(**context_parallel.local_slices(model, {"input_ids": ids, "targets": ids}, mesh))
    assert 0 < max(pairs) <= 1.15 * sum(pairs) / size
