import pytest

import longctx
from longctx.loading.distributed import build_on_ranks
from longctx.tasks.selection import select
from tests.helpers import assert_close
from tests.processes import on_ranks
from tests.sparse_cases import assert_matches, decode_case, imported


def decode_under_each_selection(folder, size):
    names = "selection=global", "selection=per_rank", "mlp_rule=threshold"
    return {
        name: decode_case(build_on_ranks(select(folder, [f"model.sparse.{name}"]), "cpu", tp_size=size))
        for name in names
    }


@pytest.mark.parametrize("size", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_ranks_choose_as_one_device_does_or_each_as_the_authors_do(cli, size):
    folder = imported(cli, "both")
    if size == 2:
        assert cli("shard", "--world-size", size, "--checkpoint", folder).status == 0
    found = on_ranks(size, decode_under_each_selection, "shards-2" if size == 2 else str(folder), size)
    assert_matches(found["selection=global"], "both")
    assert_matches(found["selection=per_rank"], f"tp{size}")
    assert_close(found["mlp_rule=threshold"], decode_case(longctx.load(folder, ["model.sparse.mlp_rule=threshold"])))
