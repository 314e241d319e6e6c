"""Run on each rank: decodes the reference prompt with the checkpoint given, under both kinds of selection."""

import sys

import torch

from longctx.loading.distributed import build_on_ranks
from longctx.sharding import ranks
from longctx.tasks.selection import select
from tests.sparse_cases import decode_case

if __name__ == "__main__":
    folder, size = sys.argv[1], int(sys.argv[2])
    variants = {
        name: [f"model.sparse.{name}"] for name in ("selection=global", "selection=per_rank", "mlp_rule=threshold")
    }
    found = {
        name: decode_case(build_on_ranks(select(folder, changes), "cpu", tp_size=size))
        for name, changes in variants.items()
    }
    if ranks.rank() == 0:
        torch.save(found, "found.pt")
    ranks.leave(0)
