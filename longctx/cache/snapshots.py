"""Where to keep snapshots of a prompt's state, which cannot be rewound, so that a later prompt finds one nearby."""

from collections.abc import Iterator, Sequence

from longctx.cache.layer import CacheSize

_INTERVAL, _MOST_EVEN = 512, 32
_NEAR_THE_END = (32, 128)
_SPACING = 4  # of those before the even ones
_WORTH_A_SNAPSHOT = 16  # fewer tokens are as quick to read again


def even_snapshots(size: CacheSize, capacity: int) -> int:
    """Return how many evenly spaced snapshots a prompt may leave in a prefix cache of `capacity` bytes."""
    return max(min(capacity // 2 // max(size.in_windows + size.in_states, 1), _MOST_EVEN), 1)


def snapshot_lengths(cached: int, reusable: int, shared: int, message_ends: Sequence[int], even: int) -> Iterator[int]:
    """Yield the lengths at which a later prompt is likely to part from this one.

    The last `even` multiples of 512 are among them. Before those the intervals grow, so that a prompt which differs in
    its last n tokens is read again from about 4n before the end.

    Args:
        cached: the tokens that were restored.
        reusable: the most that the same prompt could take from the cache.
        shared: where this prompt parts from those that are kept.
        message_ends: the lengths at which messages end.
        even: what `even_snapshots` gives.
    """
    certain, distance = set(range(_INTERVAL, reusable, _INTERVAL)[-even:]), even * _INTERVAL * _SPACING
    likely = {shared, *message_ends[:2], *message_ends[-2:], *(reusable - n for n in _NEAR_THE_END)}
    while distance < reusable:
        likely.add(reusable - distance)
        distance *= _SPACING
    last = cached
    for length in sorted(likely | certain):
        if last + (1 if length in certain else _WORTH_A_SNAPSHOT) <= length < reusable:
            yield (last := length)
    if reusable > cached:
        yield reusable
