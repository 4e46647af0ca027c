"""Teaching a network's head a few new rows without the old ones, and without losing what it knew.

The layers below the head stay as they are. A model keeps centres of its training rows' features, and the new head
must give on those what the old one did.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .._util.centres import centres_of
from ..heads import HEADS, Head, LinearHead

REHEARSED_ROWS = 1_500
ITERATIONS = 30
PULL = 1.0  # towards the earlier weights, for features of length 1


def rehearsal_of(features: Tensor, rows: int) -> np.ndarray:
    """From the features of some of so many rows: the centres, each followed by the rows that it stands for."""
    centres, sizes = centres_of(features.cpu())
    return torch.cat([centres, sizes[:, None] * rows / max(len(features), 1)], dim=1).numpy()


def with_new_rows(rehearsal: np.ndarray, features: Tensor) -> np.ndarray:
    return np.concatenate([rehearsal, rehearsal_of(features, len(features))])


def copy_weights(old: Head, new: Head, old_label: np.ndarray) -> None:
    """New labels keep their starting values. Another kind of head means other things by its weights."""
    kept = np.flatnonzero(old_label >= 0)
    if isinstance(new, LinearHead) and isinstance(old, LinearHead) and _mean_the_same(old, new):
        new.weight.data[..., kept] = old.weight.data[..., old_label[kept]]
        new.bias.data[..., kept] = old.bias.data[..., old_label[kept]]


def _mean_the_same(old: Head, new: Head) -> bool:
    kinds = [next((kind for kind in type(head).__mro__ if kind in HEADS.values()), type(head)) for head in (old, new)]
    return kinds[0] is kinds[1]


@torch.enable_grad()
def refit_head(
    old: Head,
    new: Head,
    old_label: np.ndarray,
    rehearsal: np.ndarray,
    features: Tensor,
    target: Tensor,
    known: Tensor | None,
    row_weights: Tensor,
) -> None:
    """`old_label` has each label's earlier column, or -1."""
    copy_weights(old, new, old_label)
    points, weights = _rehearsed(torch.from_numpy(rehearsal))
    with torch.no_grad():
        marginals = old.graph.marginals(old.probs(old(points)))
        kept = marginals[:, old_label] * torch.from_numpy(old_label >= 0)
        wanted = torch.maximum(kept, new.graph.sum_below(kept * new.hierarchy.leaves).clamp(max=1) * (kept == 0))

    parameters = [weight for weight in new.parameters() if weight.requires_grad]
    start = [weight.detach().clone() for weight in parameters]
    pull = PULL * float(features.square().sum(1).mean()) / new.members**2 / 100
    optimizer = torch.optim.LBFGS(parameters, max_iter=ITERATIONS, history_size=5, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        given = new.graph.marginals(new.probs(new(points))).clamp(1e-7, 1 - 1e-6)
        total = weights @ F.binary_cross_entropy(given, wanted, reduction="none").sum(1)
        total = total + new.loss(new(features), target, known) @ row_weights
        total = total + pull * sum((weight - before).square().sum() for weight, before in zip(parameters, start)) / 2
        total.backward()
        return total

    optimizer.step(loss)
    new.zero_grad()


def _rehearsed(rehearsal: Tensor) -> tuple[Tensor, Tensor]:
    """Points around the centres, as rows were: each moves a little by the differences of others."""
    if not len(rehearsal):
        return rehearsal[:, :-1], rehearsal[:, -1]

    generator = torch.Generator().manual_seed(0)
    repeats = max(1, REHEARSED_ROWS // len(rehearsal))
    centres = rehearsal[:, :-1].repeat(repeats, 1)

    one, other = (centres[torch.randperm(len(centres), generator=generator)] for _ in range(2))
    moved = centres + 0.25 * (one - other) * (torch.arange(len(centres)) >= len(rehearsal))[:, None]
    return moved, rehearsal[:, -1].repeat(repeats) / repeats
