"""Centres that each stand for several rows, which a model keeps in place of the rows."""

import numpy as np
import torch
from torch import Tensor

MOST_CENTRES = 800
MOST_ENTRIES = 1 << 20
MOST_POINTS = 8_000
ROWS_EACH = 5
FEWEST_ROWS = 3
ROUNDS = 4
SAME_POINT = 1e-3  # of the points' length


def centres_of(points: Tensor) -> tuple[Tensor, Tensor]:
    """By k-means, with the number of rows that each stands for. None is the mean of fewer than three distinct ones."""
    share = min(1, MOST_POINTS / max(len(points), 1))
    points = points[torch.randperm(len(points), generator=torch.Generator().manual_seed(0))[:MOST_POINTS]].float()
    points, repeats = _distinct(points)
    if len(points) < FEWEST_ROWS:
        return points[:0], repeats[:0]

    centres = points[: max(1, min(len(points) // ROWS_EACH, MOST_CENTRES, MOST_ENTRIES // points.shape[1]))]
    for _ in range(ROUNDS):
        nearest = torch.cdist(points, centres).argmin(1)
        sizes = torch.bincount(nearest, minlength=len(centres))
        centres = torch.zeros_like(centres).index_add_(0, nearest, points) / sizes.clamp(min=1)[:, None]

    is_kept = sizes >= FEWEST_ROWS
    return centres[is_kept], torch.bincount(nearest, repeats, len(centres))[is_kept] / share


def _distinct(points: Tensor) -> tuple[Tensor, Tensor]:
    """In their order, with how often each comes. Copies may differ by the rounding of another batch."""
    directions = torch.randn(points.shape[1], 4, generator=torch.Generator().manual_seed(0))
    cells = (points @ directions / (SAME_POINT * points.square().sum(1).mean().sqrt() + 1e-30)).round()
    _, firsts, repeats = np.unique(cells.numpy(), axis=0, return_index=True, return_counts=True)
    return points[np.sort(firsts)], torch.from_numpy(repeats[np.argsort(firsts)]).float()
