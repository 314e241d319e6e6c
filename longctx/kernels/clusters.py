"""The index of sparse attention: clusters of similar keys, and the PyTorch code that defines them.

After its first page, a KV head's slots are cut into segments. Each is halved again and again along the direction in
which its keys differ most. All of this follows from the keys alone, so it is never stored, only built again.
"""

from statistics import NormalDist
from typing import Any, Self

import torch
from torch import Tensor

SINKS = 64  # the first slots, which every query reads
CLUSTER, SEGMENT = 16, 1024  # slots
CLUSTERS_IN_A_SEGMENT = SEGMENT // CLUSTER
POWER_ITERATIONS = 3
_RECENT = 192  # a query reads at least so many slots before its own
_FEWEST_SEGMENTS = 4  # with fewer, dense attention is as fast
_BUDGET_LENGTH = 32768


class Clusters:
    """The clusters of the first segments of some KV heads. Like a `PageTable`, it never changes.

    Args:
        centroids: [2, heads, clusters, entry], the mean keys and values, stored as the cache's entries are.
        radii: [heads, clusters], the root mean square of a feature's distance from the mean key's.
        members: [heads, clusters, CLUSTER], int16 slots within the segment.
        budget: the share of the clusters that a query reads at 32K tokens.
    """

    def __init__(self, centroids: Tensor, radii: Tensor, members: Tensor, budget: float) -> None:
        self.centroids, self.radii, self.members, self.budget = centroids, radii, members, budget
        self.records: dict[int, Any] = {}  # the CPU kernels' form of it, by the number of segments in use

    def __reduce__(self) -> tuple[Any, ...]:
        return Clusters, (self.centroids.clone(), self.radii.clone(), self.members.clone(), self.budget)

    @property
    def segments(self) -> int:
        return self.radii.shape[1] // CLUSTERS_IN_A_SEGMENT

    @property
    def nbytes(self) -> int:
        return self.centroids.nbytes + self.radii.nbytes + self.members.nbytes

    def followed_by(self, later: Self) -> "Clusters":
        radii, members = torch.cat([self.radii, later.radii], 1), torch.cat([self.members, later.members], 1)
        return Clusters(torch.cat([self.centroids, later.centroids], 2), radii, members, self.budget)

    def to(self, device: torch.device) -> "Clusters":
        return Clusters(self.centroids.to(device), self.radii.to(device), self.members.to(device), self.budget)

    def cutoff(self, segments: int) -> float:
        """Return by how many standard deviations a cluster's score must pass the mean, for a query to read it.

        If the scores were normal, the number of clusters that are read would grow as the root of the length.
        """
        share = self.budget * (_BUDGET_LENGTH / (segments * SEGMENT)) ** 0.5
        return -1e9 if max(share, self.budget) >= 1 else NormalDist().inv_cdf(1 - share)


def segments_at(position: int) -> int:
    """Return how many segments the query at `position` reads sparsely. It reads all other slots."""
    segments = (position - SINKS - _RECENT) // SEGMENT
    return segments if segments >= _FEWEST_SEGMENTS else 0


def segment_start(segment: int) -> int:
    return SINKS + segment * SEGMENT


def runs_of_queries(start: int, stop: int, most: int) -> list[tuple[int, int]]:
    """Cut the positions [start, stop) into runs that agree in `segments_at`. A sparse one has at `most` so many."""
    runs = []
    while start < stop:
        segments = segments_at(start)
        end = min(
            segment_start(max(segments + 1, _FEWEST_SEGMENTS)) + _RECENT, stop, start + most if segments else stop
        )
        runs.append((start, start := end))
    return runs


def cluster_members(keys: Tensor) -> Tensor:
    """Return the members [..., clusters, CLUSTER] of the clusters of segments of keys [..., SEGMENT, D]."""
    members = torch.arange(SEGMENT, device=keys.device).expand(*keys.shape[:-2], 1, -1)
    while members.shape[-1] > CLUSTER:
        own = keys[..., None, :, :].take_along_dim(members[..., None], -2)
        own = own - own.mean(-2, keepdim=True)
        direction = own.take_along_dim(own.norm(dim=-1, keepdim=True).argmax(-2, keepdim=True), -2).mT
        for _ in range(POWER_ITERATIONS):
            direction = own.mT @ (own @ torch.nn.functional.normalize(direction, dim=-2))
        ranks = (own @ direction)[..., 0].argsort(dim=-1, stable=True)
        members = members.gather(-1, ranks).unflatten(-1, (2, -1)).sort().values.flatten(-3, -2)
    return members
