"""One softmax over all the labels at which a row's path can end."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._util.checks import is_capturing
from ..hierarchy import Hierarchy
from ..targets import SOFT_ROUNDING, Truth, spread
from .base import LOG_SLOPES, HeldOut, LinearHead, MarginalHead

PRIOR_ROWS = 0.5  # added to each label's count for its starting rate
TRUSTED_ROWS = 100
LEAST_WHOLE_SHARE = 0.2


class SoftmaxHead(MarginalHead, LinearHead):
    """The head for rows that have one path. A label's weights are the sum of those along its path, so rare
    leaves borrow from their ancestors, and an inner label's marginal is the sum of the terminals below it.

    Attributes:
        can_end: For each label, and last for the empty path, whose logit is 0. Leaves always can; the others
            can once a training row has ended there. It holds floats, which weight averaging leaves above 0.
    """

    is_exclusive = True
    can_end: Tensor

    def __init__(self, hierarchy: Hierarchy, width: int, members: int = 1) -> None:
        super().__init__(hierarchy, width, members)
        self.register_buffer("can_end", torch.empty(len(hierarchy) + 1))
        self._end_at_leaves()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self._end_at_leaves()

    def _end_at_leaves(self) -> None:
        self.can_end.copy_(F.pad(self.hierarchy.leaves, (0, 1)))

    def from_linear(self, linear: Tensor) -> Tensor:
        return self.graph.accumulate(linear, torch.add)

    def marginals(self, outputs: Tensor) -> Tensor:
        return self.graph.sum_below(self._possible(outputs).softmax(-1)[..., :-1])

    def loss(self, outputs: Tensor, target: Tensor, known: Tensor | None = None) -> Tensor:
        if known is None and not target.is_floating_point():
            return self._loss_at(outputs, _last_labels(target), unknown_below=False)

        shares = self._terminal_shares(target) if target.is_floating_point() else None
        true_terminals = self._true_terminals(target, known) if shares is None else shares > 0

        # A held-out row may end where no training row did, and must still get a finite loss.
        logits = F.pad(outputs, (0, 1))
        everything = logits.masked_fill(~(self.can_end.bool() | true_terminals), -torch.inf).logsumexp(-1)
        if shares is not None:
            return everything - (logits.where(true_terminals, 0) * shares).sum(-1)
        return everything - logits.masked_fill(~true_terminals, -torch.inf).logsumexp(-1)

    def truth(self, *args: Any, **options: Any) -> Truth:
        """A set with one path is told by its last label."""
        truth = super().truth(*args, **options)
        return truth._replace(target=_last_labels(truth.target)) if truth.target.dtype == torch.bool else truth

    def losses(self, outputs: Tensor, truth: Truth) -> Tensor:
        if truth.has_indices and truth.known is None:
            return self._loss_at(outputs, truth.target, truth.unknown_below)
        return super().losses(outputs, truth)

    def note_endings(self, truth: Truth) -> None:
        if not (self.training and torch.is_grad_enabled()):
            return

        is_idle = None if truth.weights is None else truth.weights == 0
        if truth.has_indices and truth.known is None:
            endings = self._sure_endings(truth.target, truth.unknown_below)
            endings = endings if is_idle is None else endings.masked_fill(is_idle, len(self.hierarchy) - 1)  # a leaf
            self.can_end.index_fill_(0, endings.flatten(), 1)
            return

        target, known = truth.sets_and_known(self.hierarchy)
        if target.is_floating_point():  # the small shares of smoothing are no evidence
            ends = self._terminal_shares(target) > 0.5 - SOFT_ROUNDING
        else:
            ends = self._true_terminals(target, known)
        ends = ends if is_idle is None else ends & ~is_idle[..., None]
        self.can_end.masked_fill_(ends.reshape(-1, len(self.can_end)).any(0), 1)

    def _sure_endings(self, endings: Tensor, unknown_below: bool) -> Tensor:
        """A coarse row shows no new ending, so the last label, which is a leaf, stands for all but the empty rows."""
        return endings.clamp(min=len(self.hierarchy) - 1) if unknown_below else endings

    def _loss_at(self, outputs: Tensor, endings: Tensor, unknown_below: bool) -> Tensor:
        """Cross-entropy over the terminals, for rows that each end at one label or, if it is coarse, below it."""
        labels = len(self.hierarchy)
        endings = endings.expand(outputs.shape[:-1]).flatten()

        def laid_out(values: Tensor) -> Tensor:
            """With the labels in dimension 1, and in memory as in the outputs, so that those are not transposed."""
            by_row = values.reshape(-1, values.shape[-1])
            return by_row if outputs.stride(-1) == 1 else by_row.T[None]

        def cross_entropy(logits: Tensor, at: Tensor) -> Tensor:
            return F.cross_entropy(logits, laid_out(at[:, None])[:, 0], reduction="none").flatten()

        def at_or_below(stops: Tensor) -> Tensor:
            below = spread(stops, labels, lambda sets: self.graph.accumulate(sets, torch.logical_or))
            return torch.cat([below, stops[:, None] == labels], 1)

        at = laid_out(self._sure_endings(endings, unknown_below)[:, None])
        logits = torch.cat([laid_out(outputs), outputs.new_zeros(at.shape)], 1)
        with torch.no_grad():  # the softmax gives no gradient to what cannot be, and a row can always end where it does
            own = logits.gather(1, at)
            logits.add_(laid_out(self.can_end.sign().log())).scatter_(1, at, own)

        if unknown_below and (is_capturing() or not endings.is_cpu):  # picking the coarse rows would mean waiting
            within = logits.log_softmax(1).masked_fill(~laid_out(at_or_below(endings)), -torch.inf)
            return -within.logsumexp(1).reshape(outputs.shape[:-1])
        if not (unknown_below and len(coarse := F.pad(~self.hierarchy.leaves, (0, 1))[endings].nonzero()[:, 0])):
            return cross_entropy(logits, endings).reshape(outputs.shape[:-1])

        # A coarse label's probability is that of any leaf below it, over the leaf's probability given the label.
        below = at_or_below(endings[coarse])
        leaves = _last_labels(below)
        within = logits.index_select(0 if logits.ndim == 2 else 2, coarse)
        given_label = cross_entropy(within.where(laid_out(below).contiguous(), -torch.inf), leaves)
        losses = cross_entropy(logits, endings.index_copy(0, coarse, leaves))
        return losses.index_add(0, coarse, given_label, alpha=-1).reshape(outputs.shape[:-1])

    def start(self, positives: Tensor, eligible: Tensor) -> None:
        """Each terminal starts at its share of the rows."""
        positives = positives.to(self.can_end.device, torch.float32)
        empty_rows = int(eligible[0]) - positives[self.graph.levels[0]].sum()
        stopping = torch.cat([self.graph.terminals(positives), empty_rows[None]]).clamp(min=0)

        # Rows in which a label's children are unknown are not eligible for them, and do not stop there.
        rows_with = F.pad(positives, (0, 1), value=float(eligible[0]))
        says_more = rows_with.index_copy(0, self.graph.chain_parent, eligible.to(rows_with)) == rows_with
        self.can_end.masked_fill_((stopping > 0.5) & says_more, 1)

        log_counts = (torch.where(self.can_end.bool(), stopping, rows_with) + PRIOR_ROWS).log()
        self.bias.data.copy_(log_counts[:-1] - log_counts[self.graph.chain_parent])

    def fit_calibration(self, held_out: Sequence[HeldOut]) -> tuple[Tensor, Tensor]:
        """The temperature at which the first answer is as sure as it is often right.

        That of least loss is too sure where some rows are far off. It is trusted only while rows are few.
        """
        from scipy.optimize import brentq

        slope, shift = super().fit_calibration(held_out)
        logits = torch.cat([self._possible(part.outputs) for part in held_out])
        truth = torch.cat([self._true_terminals(part.target, part.known) for part in held_out])

        # Where a row may end at several terminals, nothing tells whether its first answer is right.
        # Leaving out only those would pick rows by their truth, so all with an unknown cell go, if enough are left.
        is_whole = torch.cat([(own.target | True if own.known is None else own.known).all(1) for own in held_out])
        counts = is_whole if is_whole.float().mean() >= LEAST_WHOLE_SHARE else truth.sum(1) == 1
        weights = torch.cat([part.weights for part in held_out]) * counts
        rows = float(weights.sum())
        if not rows:
            return slope, shift

        def confidence(log_slope: float) -> float:
            return float((math.exp(log_slope) * logits).softmax(1).amax(1) @ weights) / rows

        right = float(truth.gather(1, logits.argmax(1, keepdim=True))[:, 0].float() @ weights)
        wanted = (right + TRUSTED_ROWS * confidence(math.log(slope))) / (rows + TRUSTED_ROWS)

        if confidence(LOG_SLOPES[0]) < wanted < confidence(LOG_SLOPES[1]):
            slope = torch.tensor(brentq(lambda at: confidence(at) - wanted, *LOG_SLOPES, xtol=0.005)).exp()
        return slope, shift

    def _possible(self, outputs: Tensor) -> Tensor:
        """The logits of all terminals."""
        return F.pad(outputs, (0, 1)).masked_fill(self.can_end == 0, -torch.inf)

    def _terminal_shares(self, target: Tensor) -> Tensor:
        """Of a soft target. Smoothing every label alike makes some negative, and those count as 0."""
        terminals = self.graph.terminals(target)
        shares = torch.cat([terminals, 1 - terminals.sum(-1, keepdim=True)], dim=-1)
        return F.normalize(shares * (shares > SOFT_ROUNDING / 100), p=1, dim=-1)

    def _true_terminals(self, target: Tensor, known: Tensor | None) -> Tensor:
        """Where each row ends; or, if some labels are unknown, every terminal where it may."""
        last_labels = self.graph.most_specific(target)
        if known is None:
            return torch.cat([last_labels, ~target.any(-1, keepdim=True)], dim=-1)

        # A terminal is possible if its path has every label that is known to be on, and none that is known to be off.
        is_on = target & known
        has_all = self.graph.accumulate(is_on.float(), torch.add) == is_on.sum(-1, keepdim=True)
        possible = self.graph.prune(target | ~known) & has_all & self.can_end[:-1].bool()

        possible |= last_labels & ~possible.any(-1, keepdim=True)
        can_be_empty = ~is_on.any(-1, keepdim=True) & (self.can_end[-1].bool() | ~possible.any(-1, keepdim=True))
        return torch.cat([possible, can_be_empty], dim=-1)


def _last_labels(target: Tensor) -> Tensor:
    """Each set's last label, which has no child in the set. The empty set gets the index after all labels."""
    labels = target.shape[-1]
    dtype = torch.uint8 if labels < 1 << 8 else torch.int16 if labels < 1 << 15 else torch.int32
    numbers = torch.arange(1, labels + 1, device=target.device).to(dtype)
    return ((target * numbers).amax(-1).long() - 1) % (labels + 1)
