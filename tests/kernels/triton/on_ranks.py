"""The tensor-parallel reference cases under the interpreter. Ranks are forked, so that they import nothing anew."""

import pytest
import torch
import torch.distributed as dist

import longctx.sharding.parallelize  # noqa: F401
from longctx.kernels import backend
from longctx.loading.distributed import build_on_ranks
from longctx.tasks.selection import select
from tests.sparse_cases import assert_matches, decode_case, imported


@pytest.mark.parametrize("size", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_sparse_opt_on_ranks_matches_the_authors_code(size, cli, tmp_path, interpreting, launches, monkeypatch):
    checkpoint = select(str(imported(cli, "both")), ["model.backend=triton", "model.sparse.selection=per_rank"])
    monkeypatch.setattr(backend, "FEW_TOKENS", 0)  # no rank then waits for Numba
    for operation, widths in (("selected MLP", (64,)), ("paged attention", (8, 8))):
        assert backend.choose(operation, "triton", torch.empty(0), torch.float32, widths) == "triton"
    launches.clear()  # those of the checks at first use
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")

    def rank(index):
        dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=index, world_size=size)
        assert_matches(decode_case(build_on_ranks(checkpoint, "cpu", tp_size=size)), f"tp{size}")
        assert min(launches.count((name, 0)) for name in ("_activate", "_attend_to_pages")) > 0

    torch.multiprocessing.start_processes(rank, nprocs=size, start_method="fork")
