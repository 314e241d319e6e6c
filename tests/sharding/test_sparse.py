import os
import subprocess
import sys

import pytest
import torch

import longctx
from tests.helpers import REFERENCE, assert_close
from tests.sparse_cases import assert_matches, decode_case, imported


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 4])
def test_ranks_choose_as_one_device_does_or_each_as_the_authors_do(cli, size):
    folder = imported(cli, "both")
    if size == 2:
        assert cli("shard", "--world-size", size, "--checkpoint", folder).status == 0
    command = [sys.executable, "-m", "tests.sharding.sparse_ranks", "shards-2" if size == 2 else folder, str(size)]
    subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": str(REFERENCE.parents[1])}, timeout=300)
    found = torch.load("found.pt")
    assert_matches(found["selection=global"], "both")
    assert_matches(found["selection=per_rank"], f"tp{size}")
    assert_close(found["mlp_rule=threshold"], decode_case(longctx.load(folder, ["model.sparse.mlp_rule=threshold"])))
