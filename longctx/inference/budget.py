"""The memory that running jobs share."""

from collections.abc import Hashable


class MemoryBudget:
    """Grants memory as jobs grow, as long as they can all still finish one after another: the banker's algorithm.

    Most replies stop far short of their limit, so reserving the limit would leave the memory idle. And no job is ever
    dropped to make room. A job counts as at most the share `largest` of the budget, so that others can run beside one
    that might take it all.
    """

    def __init__(self, total: float, largest: float = 1) -> None:
        self._total, self._largest = total, total * largest
        self._claims: dict[Hashable, tuple[float, float]] = {}

    def grant(self, job: Hashable, now: int, most: int) -> bool:
        """Return whether `job` may hold `now` bytes, on its way to at most `most`."""
        claims = self._claims | {job: (min(now, self._largest), min(most, self._largest))}
        free = self._total - sum(held for held, _ in claims.values())
        for held, limit in sorted(claims.values(), key=lambda claim: claim[1] - claim[0]):
            if limit - held > free:
                return False
            free += held
        self._claims = claims
        return True

    def release(self, job: Hashable) -> None:
        self._claims.pop(job, None)
