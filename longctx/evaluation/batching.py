"""Working through items of unequal lengths."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import TypeVar

from longctx.display.progress import progress_bar
from longctx.sharding import ranks

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def in_batches(
    work: Callable[[list[_Item]], list[_Result]],
    items: Sequence[_Item],
    lengths: Sequence[int],
    batch_size: int,
    dp_size: int = 1,
    doing: str = "Evaluating",
) -> list[_Result]:
    """`work`'s result for each item, with the items divided among `dp_size` ranks that each hold the model.

    Batches are of like lengths, to waste no padding. The longest go first, so that a lack of memory shows at once.
    """
    order = sorted(range(len(items)), key=lambda place: -lengths[place])
    batches = [order[start : start + batch_size] for start in range(0, len(order), batch_size)]
    own = batches[ranks.rank() % dp_size :: dp_size]

    def own_results() -> Iterator[tuple[int, _Result]]:
        with progress_bar(doing, sum(map(len, own)), unit="samples") as advance:
            for batch in own:
                yield from zip(batch, work([items[place] for place in batch]), strict=True)
                advance(len(batch))

    done = ranks.on_every_rank(lambda: list(own_results()))
    results = dict(chain.from_iterable(ranks.all_gather_object(done)[:dp_size]))
    return [results[place] for place in range(len(items))]
