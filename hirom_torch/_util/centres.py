"""Centres that each stand for several rows, which a model keeps in place of the rows."""

import torch
from torch import Tensor

MOST_CENTRES = 800
MOST_ENTRIES = 1 << 20
MOST_POINTS = 8_000
ROWS_EACH = 5
FEWEST_ROWS = 3
ROUNDS = 4


def centres_of(points: Tensor) -> tuple[Tensor, Tensor]:
    """By k-means, with the number of rows that each stands for."""
    share = min(1, MOST_POINTS / max(len(points), 1))
    points = points[torch.randperm(len(points), generator=torch.Generator().manual_seed(0))[:MOST_POINTS]].float()
    centres = points[: max(1, min(len(points) // ROWS_EACH, MOST_CENTRES, MOST_ENTRIES // points.shape[1]))]
    sizes = torch.zeros(len(centres))

    for _ in range(ROUNDS if len(points) >= FEWEST_ROWS else 0):
        nearest = torch.cdist(points, centres).argmin(1)
        sizes = torch.bincount(nearest, minlength=len(centres)).float()
        centres = torch.zeros_like(centres).index_add_(0, nearest, points) / sizes.clamp(min=1)[:, None]

    is_kept = sizes >= FEWEST_ROWS
    return centres[is_kept], sizes[is_kept] / share
