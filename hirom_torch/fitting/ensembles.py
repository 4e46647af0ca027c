"""Each member of an ensemble holds out other rows, so calibration sees single members. This carries it to the mean."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..batch import Batch
from ..heads import HeldOut, SigmoidHead
from ..heads.sigmoid import base_logits, examples_of
from ..metrics.accumulator import where_known
from ..model import HierarchicalClassifier

MEMBER_ENTRIES = 1 << 23
MOST_EXTRA_SHIFT = 0.3


def calibrate_for_the_mean(model: HierarchicalClassifier, batches: list[Batch], held_out: Sequence[HeldOut]) -> None:
    if not isinstance(model.head, SigmoidHead) or batches[0].fold is None:
        return

    share = _share_of_correction(model, held_out)
    model.slope.copy_(1 + share * (model.slope - 1))
    model.shift.mul_(share)

    if model.hierarchy.has_exact_chain_rule:
        parts: list[Tensor] = []
        for batch in batches:
            if sum(map(torch.numel, parts)) < MEMBER_ENTRIES:
                parts.append(model.head.member_outputs(batch.inputs.features))
        model.shift.add_(_shift_to_true_count(model, held_out, torch.cat(parts, dim=1)))


def _share_of_correction(model: HierarchicalClassifier, held_out: Sequence[HeldOut]) -> float:
    """Where the features say little, a member's overconfidence is largely its own noise, which averaging
    removes. So only half of the correction is applied there."""
    labels, logits, on, weights = examples_of(held_out, model.head.learned)
    calibrated = model.slope.cpu().numpy()[labels] * logits + model.shift.cpu().numpy()[labels]
    blind = base_logits(*model.label_counts.cpu()).numpy()[labels]

    loss, blind_loss = (np.logaddexp(0, (1 - 2.0 * on) * own) @ weights for own in (calibrated, blind))
    return float(np.interp(1 - loss / blind_loss, [0.1, 0.2], [0.5, 1.0]))


def _shift_to_true_count(model: HierarchicalClassifier, held_out: Sequence[HeldOut], by_member: Tensor) -> float:
    """Rare labels lose probability when logits are averaged, and when only a part of a correction is applied."""

    def expected(outputs: Tensor, extra: float, known: Tensor | None = None, weights: Tensor | int = 1) -> float:
        marginals = model.head.graph.marginals((model.calibrated(outputs) + extra).sigmoid())
        return float((where_known(marginals, known).sum(-1) * weights).sum()) + 1  # which avoids 0 / 0

    kept_by_averaging = expected(by_member.mean(0), 0) * model.head.members / expected(by_member, 0)
    true_count = sum(float(part.target.float().sum(1) @ part.weights) + 1 for part in held_out)

    # The logarithm of the count is nearly linear in so small a shift.
    tried = np.array([-MOST_EXTRA_SHIFT, 0, MOST_EXTRA_SHIFT])
    counts = [sum(expected(part.outputs, extra, part.known, part.weights) for part in held_out) for extra in tried]
    return float(np.interp(np.log(true_count / kept_by_averaging), np.log(counts), tried))
