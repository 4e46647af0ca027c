"""Scores of label sets, added up over batches, for training, `evaluate` and `diagnose`."""

import torch
from torch import Tensor

from .._util.devices import widest_float
from ..costs import Confusions
from . import functions as metrics


class ScoreAccumulator:
    """Sums per label, from which every score but average precision and calibration error follows.

    Attributes:
        rows: Their total weight.
        outcomes: Hits, false alarms and misses, of shape (3, labels).
        expected: The marginals of the labels left out and of those predicted, of shape (2, labels).
        confused: What the `confusions` have cost, and what they were expected to.
    """

    def __init__(self, labels: int, device: str | torch.device = "cpu", confusions: Confusions | None = None) -> None:
        self.confusions = confusions
        self.rows = torch.zeros((), dtype=widest_float(torch.device(device)), device=device)
        self.exact_rows = torch.zeros_like(self.rows)
        self.outcomes = self.rows.new_zeros(3, labels)
        self.expected = self.rows.new_zeros(2, labels)
        self.confused = self.rows.new_zeros(2)

    @property
    def totals(self) -> list[Tensor]:
        """Which processes add up."""
        return [self.rows, self.exact_rows, self.outcomes, self.expected, self.confused]

    def add(
        self, marginals: Tensor, pred: Tensor, target: Tensor, columns: Tensor | None, weights: Tensor | None
    ) -> None:
        """For all labels, or for each row's `columns`."""
        labels = self.outcomes.shape[1]
        self.rows += len(pred) if weights is None else weights.sum()
        self.exact_rows += metrics.weighted((pred == target).all(1, keepdim=True), weights).sum()
        self.outcomes += metrics.count_outcomes(pred, target, columns, labels, weights)

        marginals = metrics.weighted(marginals, weights)
        self.expected += torch.stack([metrics.label_sums(marginals * on, columns, labels) for on in (~pred, pred)])
        if self.confusions:  # for which all labels are decoded
            truths = torch.stack([metrics.weighted(target, weights).to(marginals), marginals])
            self.confused += self.confusions.charged(pred, truths).sum(1)

    def add_same_for_all(self, marginals: Tensor, pred: Tensor, positives: Tensor, known: Tensor, rows: int) -> None:
        """For rows that all get one answer, from the weight of those that have each label and that know it."""
        self.rows += rows
        self.outcomes += metrics.constant_outcomes(pred, positives, known)
        self.expected += known * torch.stack([marginals * ~pred, marginals * pred])
        if self.confusions:
            self.confused += self.confusions.charged(pred, torch.stack([positives, known * marginals]))

    def scores(self, miss: Tensor, false_alarm: Tensor) -> dict[str, float]:
        """At these prices of each label's two mistakes."""
        rows = float(self.rows) or 1.0
        outcomes = self.outcomes.cpu()
        left_out, predicted = self.expected.cpu().double()
        wrongly_predicted = outcomes[:2].sum(0) - predicted

        scores = outcome_scores(outcomes, rows, miss, false_alarm)
        confused, expected = (self.confused / rows).tolist()
        if self.confusions:
            scores |= {"hmc_loss": scores["hmc_loss"] + confused, "confusion_cost": confused}

        return scores | {
            "risk": float(left_out @ miss + wrongly_predicted @ false_alarm) / rows + expected,
            "macro_f1": float(metrics.f1_of(outcomes).mean()),
            "exact_match": float(self.exact_rows) / rows,
        }


def outcome_scores(outcomes: Tensor, rows: float, miss: Tensor, false_alarm: Tensor) -> dict[str, float]:
    """The scores that need only each label's hits, false alarms and misses."""
    hits, false_alarms, misses = outcomes.double() / rows
    false_negative_cost = float(misses @ miss)
    false_positive_cost = float(false_alarms @ false_alarm)

    return {
        "hmc_loss": false_negative_cost + false_positive_cost,
        "false_negative_cost": false_negative_cost,
        "false_positive_cost": false_positive_cost,
        "precision": float(metrics.precision_of(outcomes)),
        "recall": float(metrics.recall_of(outcomes)),
        "micro_f1": float(metrics.f1_of(outcomes.sum(1))),
        "labels_per_row": float((hits + false_alarms).sum()),
    }


def where_known(values: Tensor, known: Tensor | None) -> Tensor:
    """Zero where the truth is unknown. With that in marginals, answers and target, those labels count in no score."""
    return values if known is None else values * known
