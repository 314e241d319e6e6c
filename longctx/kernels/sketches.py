"""The index of sparse attention: a sketch of each key in two bits a feature, and the PyTorch code that defines it.

Each page after the first has a mean key and a mean value. A key's sketch is its difference from the mean, rotated as a
quantized entry is, and rounded to four levels. All of this follows from the cache, so it is never stored.
"""

from itertools import pairwise

import torch
from torch import Tensor

from longctx.config.arithmetic import ceil_div
from longctx.kernels.pages import PAGE, page_start
from longctx.kernels.quantized import BLOCK, to_blocks

MIDDLE_CODE = 1.5
FEATURES_IN_A_WORD = 16
FIRST_SPARSE = 4096  # before this position, dense attention is as fast
RECENT = 128  # a query reads at least so many slots before its own
# Rounding adds this share to the variance of a page's scores, and half of that to the log of a key's expected weight.
# So where the sketches say little, a query reads more keys, and loses time in place of accuracy.
NOISE = 0.1
# Unread keys weigh more than their mean does, since exp is convex. That is worth at most this share of the way from
# the mean's score to the threshold, which they all stayed under.
MOST_OF_THE_GAP = 0.25


def sketched_pages(position: int) -> int:
    """Return how many pages the query at `position` reads through their sketches. It reads all other slots."""
    return (position - RECENT) // PAGE - 1 if position >= FIRST_SPARSE else 0


def first_slot(page: int) -> int:
    """Return where a sketched page starts. Every query reads the page before the first, which has the sinks."""
    return (1 + page) * PAGE


def runs_of_queries(start: int, stop: int) -> list[tuple[int, int]]:
    """Cut the positions [start, stop) into runs that agree in `sketched_pages`."""
    edges = [start, *range(max(page_start(start) + PAGE, FIRST_SPARSE), stop, PAGE), stop]
    return list(pairwise(edges))


def sketch_bytes(head_dim: int) -> int:
    """The size of one head's page of sketches."""
    return PAGE * (ceil_div(head_dim, BLOCK) * BLOCK // 4 + 2)


def pack_sketches(differences: Tensor) -> Tensor:
    """From fp32 [heads, pages, PAGE, D] to bytes [heads, pages, bytes]: the codes, and then a bf16 scale for each key.

    The codes are [words, PAGE, 4]. Byte b of word w has the feature 16 * w + 4 * s + b in its bits 2 * s and 2 * s + 1.
    """
    rotated = to_blocks(differences).flatten(-2)
    squares = rotated.square().sum(-1, keepdim=True)
    steps = rotated * (squares / rotated.shape[-1]).clamp(min=1e-30).rsqrt()
    codes = (steps + MIDDLE_CODE).clamp(0, 3).round()
    # With this scale, a query that points along the key gets the key's exact score.
    scales = squares / (rotated * (codes - MIDDLE_CODE)).sum(-1, keepdim=True).clamp(min=1e-30)
    words = (codes.byte().unflatten(-1, (-1, 4, 4)) << _shifts(codes.device)).sum(-2, dtype=torch.uint8)
    return torch.cat([words.transpose(2, 3).flatten(2), scales.bfloat16().view(torch.uint8).flatten(2)], -1)


def unpack_sketches(packed: Tensor) -> tuple[Tensor, Tensor]:
    """Return the codes [heads, pages, PAGE, width] less their middle, and the scales [heads, pages, PAGE], in fp32."""
    words = packed[..., : -2 * PAGE].unflatten(-1, (-1, PAGE, 1, 4)).transpose(2, 3)
    codes = (words >> _shifts(packed.device) & 3).flatten(-3)
    return codes.float() - MIDDLE_CODE, packed[..., -2 * PAGE :].contiguous().view(torch.bfloat16).float()


def _shifts(device: torch.device) -> Tensor:
    return torch.arange(0, 8, 2, dtype=torch.uint8, device=device)[:, None]
