"""One sigmoid per label, which learns only from the rows that have the label's parents."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..hierarchy import Hierarchy
from ..metrics.accumulator import where_known
from .base import HeldOut, LinearHead
from .platt import Examples, fit_platt

MOST_EXAMPLES = 4_000_000
MOST_EXTRA_SHIFT = 0.3


class SigmoidHead(LinearHead):
    """Masked sigmoids: the head for rows that can have any closed set of labels.

    Where there are scores to go by, a label that no training row has is left to them: learning that it is
    never on would soon outweigh its name.
    """

    is_learned: Tensor

    def __init__(self, hierarchy: Hierarchy, width: int, members: int = 1, sources: int = 0) -> None:
        super().__init__(hierarchy, width, members, sources)
        self.register_buffer("is_learned", torch.ones(len(hierarchy), dtype=torch.bool), persistent=bool(sources))

        # Until it is told the rates, it expects one label among siblings. From a half each, the first steps
        # would go to switching them all off, through the backbone, and undo what that has learned.
        if self.learned_width:
            families = hierarchy.structure.main_parent + 1
            siblings = np.bincount(families)[families] - 1
            self.bias.data.copy_(torch.from_numpy(-np.log(siblings.clip(min=1))))

    def start(self, positives: Tensor, eligible: Tensor) -> None:
        if self.learned_width:
            self.bias.data.copy_(base_logits(positives, eligible))
        if self.evidence is not None:
            self.is_learned.copy_(positives > 0)

    def learned(self, target: Tensor, known: Tensor | None) -> Tensor:
        learned = super().learned(target, known)
        return learned if self.evidence is None else learned & (self.is_learned | target)

    def fit_calibration(
        self, held_out: Sequence[HeldOut], label_counts: Tensor, by_member: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        examples = self._examples(held_out)
        full_slope, full_shift = fit_platt(examples, self.hierarchy.depths.numpy())
        share = 1.0 if by_member is None else _ensemble_share(examples, full_slope, full_shift, label_counts)

        slope = torch.from_numpy(1 + share * (full_slope - 1)).to(held_out[0].outputs.device, torch.float32)
        shift = torch.from_numpy(share * full_shift).to(slope)
        if by_member is not None and self.hierarchy.has_exact_chain_rule:
            shift += self._shift_to_true_count(held_out, by_member, slope, shift)
        return slope, shift

    def _shift_to_true_count(
        self, held_out: Sequence[HeldOut], by_member: Tensor, slope: Tensor, shift: Tensor
    ) -> float:
        """One shift for all labels, with which the ensemble expects as many labels as rows have.

        Rare labels lose probability when logits are averaged, and when only a part of a correction is applied.
        """

        def expected(outputs: Tensor, extra: float, known: Tensor | None = None, weights: Tensor | int = 1) -> float:
            marginals = self.graph.marginals(torch.addcmul(shift + extra, outputs, slope).sigmoid())
            return float((where_known(marginals, known).sum(-1) * weights).sum()) + 1  # which avoids 0 / 0

        kept_by_averaging = expected(by_member.mean(0), 0) * self.members / expected(by_member, 0)
        true_count = sum(float(part.target.float().sum(1) @ part.weights) + 1 for part in held_out)

        # The logarithm of the count is nearly linear in so small a shift.
        tried = np.array([-MOST_EXTRA_SHIFT, 0, MOST_EXTRA_SHIFT])
        counts = [sum(expected(part.outputs, extra, part.known, part.weights) for part in held_out) for extra in tried]
        return float(np.interp(np.log(true_count / kept_by_averaging), np.log(counts), tried))

    def _examples(self, held_out: Sequence[HeldOut]) -> Examples:
        parts = []
        count = 0
        for logits, target, known, weights in held_out:
            row, label = self.learned(target, known).nonzero().T
            parts.append((label, logits[row, label], target[row, label], weights[row]))
            count += len(row)
            if count > MOST_EXAMPLES:
                break

        return Examples(*(torch.cat(column).cpu().numpy() for column in zip(*parts)))


def base_logits(positives: Tensor, eligible: Tensor) -> Tensor:
    """The logit of each label's rate where its parents are on, kept off 0 and 1."""
    return ((positives + 0.2) / (eligible - positives + 0.8)).log().float()


def _ensemble_share(examples: Examples, slope: np.ndarray, shift: np.ndarray, label_counts: Tensor) -> float:
    """How much of a correction that was fitted to single members the ensemble should get.

    Where the features say little, a member's overconfidence is largely its own noise, which averaging
    removes. On such validation rows the whole correction cost average precision, and half cost almost none.
    """
    signs = 1 - 2.0 * examples.on
    calibrated = slope[examples.label] * examples.logit + shift[examples.label]
    blind = base_logits(*label_counts.cpu()).numpy()[examples.label]

    loss = np.logaddexp(0, signs * calibrated) @ examples.weight
    blind_loss = np.logaddexp(0, signs * blind) @ examples.weight
    return float(np.interp(1 - loss / blind_loss, [0.1, 0.2], [0.5, 1.0]))
