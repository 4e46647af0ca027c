"""Fitting a model's `Familiarity`: what the training rows are like, and how held-out rows score against that."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ..batch import Batch
from ..data.rows import take
from ..familiarity import FEWEST_GROUPS, Familiarity, as_table, shared_words
from ..inputs.training_rows import TrainingRows
from ..model import HierarchicalClassifier
from ..scorers import Scorers

FEWEST_ROWS = 10


@torch.no_grad()
def fit_familiarity(
    model: HierarchicalClassifier,
    held_out: list[Batch],
    points: torch.Tensor | None,
    point_rows: Any,
    rows: TrainingRows,
) -> Familiarity | None:
    """No held-out row may count towards what it is compared with. So without validation rows, the centres come from
    half the groups and the reference from the other half, and a known word needs one group more."""
    backbone = model.backbone
    sources = backbone.familiar_sources if isinstance(backbone, Scorers) else []
    is_angular = not isinstance(backbone, Scorers) or backbone.encoder is not None

    is_halved = points is not None and not rows.val
    is_reference = np.unique(rows.groups, return_inverse=True)[1] % 2 == 1
    if points is not None and is_halved:
        points = points[~is_reference[point_rows]]
    familiarity = Familiarity(sources, is_angular, {}).including(rows.train, rows.groups, points)

    known_words = None
    if len(familiarity.words) and not rows.val:
        known_words = as_table(shared_words(rows.train, rows.groups, FEWEST_GROUPS + 1))

    source = rows.val or rows.train
    numbers = np.concatenate([batch.inputs.row.numpy() for batch in held_out])
    signals = np.concatenate(
        [
            familiarity.signals(
                model.head, batch.inputs.features, take(source.inputs, batch.inputs.row.numpy()), known_words
            )
            for batch in held_out
        ]
    )

    counts = is_reference[numbers] if is_halved else np.ones(len(numbers), bool)
    if counts.sum() < FEWEST_ROWS:
        return None

    return _with_reference(familiarity, signals[counts], take(source.inputs, numbers[counts]))


@torch.no_grad()
def familiarity_among(model: HierarchicalClassifier, held_out: list[Batch]) -> Familiarity | None:
    """Without the training rows at hand, half of the held-out ones stand in for them."""
    features = [batch.inputs.features for batch in held_out]
    if not isinstance(features[0], torch.Tensor) or sum(map(len, features)) < 2 * FEWEST_ROWS:
        return None

    points = torch.cat(features)
    order = torch.randperm(len(points), generator=torch.Generator().manual_seed(0))
    known, others = points[order[::2]], points[order[1::2]]

    familiarity = Familiarity([], is_angular=True, ranges={}).with_centres(known)
    signals = np.concatenate([familiarity.signals(model.head, part, part) for part in others.split(256)])
    return _with_reference(familiarity, signals, others)


def _with_reference(familiarity: Familiarity, signals: np.ndarray, inputs: Any) -> Familiarity:
    familiarity = replace(familiarity, scaling=np.stack([signals.mean(0), 1 / signals.std(0).clip(min=0.02)]))
    return replace(familiarity, reference=np.sort(familiarity.sums(signals, inputs)))
