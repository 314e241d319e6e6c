import pytest
import torch

from longctx.models.cache import RowState
from tests.helpers import VARIANTS, assert_close, random_ids, tiny_model


@pytest.fixture(params=VARIANTS)
def model(request):
    return tiny_model(request.param).eval()


def read(model, ids, **arguments):
    model.prefill(ids, cache=(cache := model.new_cache()), **arguments)
    return cache


def of_rows(model, *rows):
    (cache := model.new_cache()).load_rows(rows, model.device)
    return cache


def test_rows_of_several_caches_decode_together_as_they_do_alone_and_part_again(model):
    caches, steps = [read(model, random_ids(1, length)) for length in (1, 30, 8)], random_ids(3, 20)
    joined = of_rows(model, *(cache.row(0) for cache in caches))
    together = torch.cat([model(steps[:, i, None], cache=joined) for i in range(15)], 1)
    parted = of_rows(model, joined.row(2), joined.row(0))
    alone = torch.cat([model(steps[row, None], cache=cache) for row, cache in enumerate(caches)])
    assert_close(together, alone[:, :15])
    assert_close(model(steps[[2, 0], 15:], cache=parted), alone[[2, 0], 15:])


def test_a_history_is_cut_back_with_the_snapshot_of_that_length(model):
    ids, other = random_ids(1, 40), random_ids(1, 9)
    cache = read(model, ids[:, :21])
    snapshot = {name: x.clone() for name, x in cache.row(0).snapshot.items()}
    model.prefill(ids[:, 21:], cache=cache)
    (history,) = cache.row(0).history
    assert all(len(x) == 40 for x in history.values())
    parts = [{name: x[span] for name, x in history.items()} for span in (slice(4), slice(4, 21))]
    cut = of_rows(model, RowState(21, parts, snapshot))
    assert_close(model(other, cache=cut), model(torch.cat([ids[:, :21], other], 1))[:, 21:])


@pytest.mark.parametrize(
    ("variant", "kinds"),
    [("llama", (True, False)), ("yoco", (True, True)), ("qwen2", (True, True)), ("beacon", (False, True))],
)
def test_only_what_cannot_be_rewound_is_in_the_snapshot(variant, kinds):
    row = read(tiny_model(variant).eval(), random_ids(1, 20)).row(0)
    assert (bool(row.history[0]), bool(row.snapshot)) == kinds


def test_a_row_keeps_its_open_document(model):
    ids, documents = random_ids(1, 20), (torch.arange(20) >= 7).long()[None]
    copy = of_rows(model, read(model, ids[:, :12], document_ids=documents[:, :12]).row(0))
    assert_close(model(ids[:, 12:], None, documents[:, 12:], copy), model(ids, None, documents)[:, 12:])


def test_a_prefill_may_pause_anywhere(model):
    ids, cache = random_ids(1, 30), model.new_cache()
    chunks = list(model.prefill_chunks(ids, cache=cache, cuts=[0, 3, 17, 30, 99], all_layers=True))
    assert [size for size, _ in chunks[:2]] == [3, 14]
    assert_close(model.head(torch.cat([hidden for _, hidden in chunks], 1)), model(ids))
