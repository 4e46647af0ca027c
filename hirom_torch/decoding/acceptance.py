"""Which rows can be left to the machine, with a guarantee: Learn then Test (Angelopoulos et al., 2021)."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError
from .predictions import Predictions

CONFIDENCE = 0.9
LEAST_RIVAL = 0.01  # less likely labels do not count against an answer, so that a model need not list them
MANY_LABELS = 1_000  # among more, an empty answer mostly means that the probability is spread over such labels
STARTING_SHARES = (0.05, 0.25, 0.5)  # of the rows; one start alone can fail early by bad luck

# Fixed before any row is seen, from strict to loose.
THRESHOLDS = 1 / (1 + np.exp(-np.linspace(14, -5, 951)))


class Answers(NamedTuple):
    """For some rows.

    Attributes:
        confidence: The probability that the row's whole answer is right.
        lineage: Its first label and that label's ancestors, from the deepest up, and then -1.
        marginals: Of the `lineage`.
    """

    confidence: Tensor
    lineage: Tensor
    marginals: Tensor

    @classmethod
    def of(cls, predictions: Predictions, pred: Tensor) -> "Answers":
        hierarchy = predictions.hierarchy
        specific = predictions.specific.double().clamp(0, 1)
        last_labels = _padded([[label for label, _ in row] for row in predictions.chosen(pred)])
        confidence = torch.where(last_labels >= 0, predictions.at(specific, last_labels), 1).prod(1)

        no_rival = (1 - specific * (~pred & (specific > LEAST_RIVAL))).prod(1)
        has_rivals = ~pred.any(1) | (not hierarchy.is_exclusive)  # one terminal already rules out the others
        confidence = torch.where(has_rivals, confidence * no_rival, confidence)
        if len(hierarchy) > MANY_LABELS and not hierarchy.is_exclusive:
            confidence *= pred.any(1)

        parents = np.append(hierarchy.structure.main_parent, -1)
        levels = [predictions.first()[:, 0].numpy()]
        while len(levels) < hierarchy.depth and (levels[-1] >= 0).any():
            levels.append(parents[levels[-1]])

        lineage = torch.from_numpy(np.stack(levels, axis=1))
        return cls(confidence, lineage, predictions.at(predictions.marginals, lineage).double())

    def only(self, is_familiar: np.ndarray) -> "Answers":
        """The model's probabilities mean nothing for the other rows, so those reach no threshold."""
        mask = torch.from_numpy(is_familiar)
        return Answers(self.confidence * mask, self.lineage, self.marginals * mask[:, None])


@dataclass(frozen=True)
class Acceptance:
    """With the given `confidence`, accepted rows are wholly right at least as often as `precision` says. So are, with
    that confidence again, the safe labels of the others. This holds for new rows from the same source.

    Attributes:
        threshold: The least probability of an accepted answer. None if no threshold passed.
        safe_threshold: The least marginal of a safe label. None if no threshold passed.
        miss_cost: With `rule`, the decoding that it holds for.
        share: Of the rows that it was chosen on, those that are accepted.
        safe_share: Those that are not, and get a safe label.
        rows_needed: If no threshold passed, about how many such rows would have let one. None if no number would.
    """

    precision: float
    confidence: float
    threshold: float | None
    safe_threshold: float | None
    miss_cost: float
    rule: str
    share: float
    safe_share: float
    rows_needed: int | None = None

    def apply(self, answers: Answers) -> tuple[list[bool], list[int]]:
        """Whether each row is accepted, and its deepest safe ancestor or -1."""
        accepted = answers.confidence >= (self.threshold or math.inf)
        is_there, indices = (answers.marginals >= (self.safe_threshold or math.inf)).max(1, keepdim=True)
        safe = torch.where(is_there, answers.lineage.gather(1, indices), -1)[:, 0]
        return accepted.tolist(), safe.tolist()


def least_rows(precision: float, confidence: float) -> int:
    """The fewest that can pass the test, if all of them are right."""
    for name, value in [("precision", precision), ("confidence", confidence)]:
        if not 0 < value < 1:
            raise InputError(f"{name} must lie between 0 and 1, such as 0.95 for 95%; found {value:g}")
    return math.ceil(math.log((1 - confidence) / len(STARTING_SHARES)) / math.log(precision))


def choose_acceptance(
    answers: Answers,
    is_right: Tensor,
    is_true: Tensor,
    precision: float,
    confidence: float,
    miss_cost: float,
    rule: str,
    weights: np.ndarray | None = None,
) -> Acceptance:
    """`is_right` judges each row's whole answer, and `is_true` each label of its lineage.

    With `weights`, a threshold must pass whether rows count once or by their weights.
    """
    confidences = answers.confidence.numpy()
    weightings = [np.ones(len(confidences)), *([weights] if weights is not None and len(set(weights)) > 1 else [])]
    is_wrong = ~is_right.numpy()
    counts, wrong = _evidence(confidences, weightings, lambda own: _reaching(confidences, own * is_wrong))
    threshold = loosest_passing(counts, wrong, precision, confidence)
    rejected = confidences < (threshold or math.inf)

    # A label is a row's answer at the thresholds that it reaches and the one below it does not.
    marginals = answers.marginals.numpy() * rejected[:, None]
    below = np.pad(marginals[:, :-1], ((0, 0), (1, 0)))
    is_false = (~is_true & (answers.lineage >= 0)).numpy()

    def wrong_labels(own: np.ndarray) -> np.ndarray:
        return _reaching(marginals, own[:, None] * is_false) - _reaching(below, own[:, None] * is_false)

    safe_threshold = loosest_passing(*_evidence(marginals.max(1), weightings, wrong_labels), precision, confidence)

    rows = len(confidences)
    is_safe = (marginals >= (safe_threshold or math.inf)).any(1)
    share, safe_share = (float(own.sum() / max(1, rows)) for own in (~rejected, is_safe))
    needed = None if threshold else _rows_needed(counts, wrong, rows, precision, confidence)
    return Acceptance(precision, confidence, threshold, safe_threshold, miss_cost, rule, share, safe_share, needed)


def loosest_passing(counts: np.ndarray, wrong: np.ndarray, precision: float, confidence: float) -> float | None:
    """From each start, test `THRESHOLDS` in order by an exact binomial bound, up to the first that fails.

    `counts` and `wrong` have a row for each weighting.
    """
    from scipy.special import betainc

    # The chance of so few mistakes, if the precision were only just too low.
    chances = betainc((counts - wrong).clip(min=1e-12), wrong.clip(min=0) + 1, precision)
    passes = (chances <= (1 - confidence) / len(STARTING_SHARES)).all(0)
    has_enough = (counts >= least_rows(precision, confidence)).all(0)

    passed = []
    for share in STARTING_SHARES:
        is_tested = np.logical_or.accumulate(has_enough & (counts[0] >= share * counts[0, -1]))
        passed += THRESHOLDS[is_tested][np.logical_and.accumulate(passes[is_tested])].tolist()
    return min(passed, default=None)


def _evidence(
    values: np.ndarray, weightings: list[np.ndarray], wrong_weight: Callable[[np.ndarray], np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """The rows that reach each threshold, and the wrong ones, as equal rows that would say as much (Kish, 1965)."""
    counts = []
    wrong = []
    for weights in weightings:
        total = _reaching(values, weights)
        scale = total / _reaching(values, weights**2).clip(min=1e-300)
        counts.append(scale * total)
        wrong.append(scale * wrong_weight(weights))
    return np.stack(counts), np.stack(wrong)


def _rows_needed(counts: np.ndarray, wrong: np.ndarray, rows: int, precision: float, confidence: float) -> int | None:
    """Allows for half a mistake more than was seen. Surer rows are taken to do no worse than all that are less sure."""
    rates = np.minimum.accumulate(((wrong + 0.5) / counts.clip(min=0.5))[:, ::-1], axis=1)[:, ::-1]
    for times in (2, 3, 5, 10, 20, 50):
        if loosest_passing(times * counts, times * counts * rates, precision, confidence):
            return times * rows
    return None


def _reaching(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The weight of the values that reach each of `THRESHOLDS`."""
    first = np.searchsorted(-THRESHOLDS, -values.ravel())
    return np.bincount(first, weights.ravel(), len(THRESHOLDS) + 1).cumsum()[:-1]


def _padded(rows: list[list[int]]) -> Tensor:
    width = max(1, *map(len, rows))
    return torch.tensor([row + [-1] * (width - len(row)) for row in rows])
