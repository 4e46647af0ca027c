"""Exact precision and recall at every threshold, from scores that come in batches."""

from typing import Any

import numpy as np
from torch import Tensor


class PrecisionCurve:
    """Exact precision and recall in two passes: first the scores of the true cells, then all scores."""

    def __init__(self, positive_scores: np.ndarray, weights: np.ndarray | None = None) -> None:
        self.thresholds, indices = np.unique(positive_scores, return_inverse=True)
        self.positives = np.bincount(indices, weights, len(self.thresholds))
        self.reached = np.zeros(len(self.thresholds))  # cells at or above each threshold

    def count(self, scores: np.ndarray, row_weights: Tensor | None = None) -> None:
        if row_weights is not None:
            self.count_repeated(scores.ravel(), row_weights.numpy().repeat(scores.shape[1]))
            return
        self.reached += scores.size - np.searchsorted(np.sort(scores, axis=None), self.thresholds)

    def count_repeated(self, scores: np.ndarray, times: np.ndarray) -> None:
        passed = np.searchsorted(self.thresholds, scores, side="right")
        self.reached += np.bincount(passed, times, len(self.thresholds) + 1)[:0:-1].cumsum()[::-1]

    @property
    def hits(self) -> np.ndarray:
        return self.positives[::-1].cumsum()[::-1]

    def average_precision(self) -> float:
        return float((self.positives * self.hits / self.reached.clip(min=1e-12)).sum() / (self.positives.sum() or 1))

    def f1(self) -> np.ndarray:
        """Micro-F1 of `score >= threshold`, for each threshold."""
        return 2 * self.hits / (self.reached + self.positives.sum())


def true_cells(scores: Tensor, target: Tensor, row_weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The arguments of a `PrecisionCurve`, for one batch."""
    return scores[target].numpy(), row_weights.repeat(target.sum(1).numpy())


class LevelCurves(dict[int, PrecisionCurve]):
    """A curve for each level that has true cells, and under 0 one for all levels.

    Args:
        levels: Of each label, or 0 for one that is left out.
        true_levels: With `true_scores` and `true_weights`, those of the true cells.
    """

    def __init__(
        self, levels: Tensor, true_levels: np.ndarray, true_scores: np.ndarray, true_weights: np.ndarray
    ) -> None:
        self.levels = levels
        for level in np.union1d(true_levels, [0]).tolist():
            is_own = _is_at(true_levels, level)
            self[level] = PrecisionCurve(true_scores[is_own], true_weights[is_own])

    def count(self, marginals: Tensor, levels: Tensor, row_weights: Tensor | None) -> None:
        """`levels` are those of the columns of `marginals`, or of each of its cells."""
        for level, curve in self.items():
            is_own = _is_at(levels, level)
            curve.count((marginals[:, is_own] if is_own.ndim == 1 else marginals * is_own).numpy(), row_weights)

    def count_unlisted(self, rows: int) -> None:
        """Every cell reaches a score of 0, also those that a model did not list."""
        for level, curve in self.items():
            curve.reached[curve.thresholds == 0] = rows * int(_is_at(self.levels, level).sum())

    def count_same_for_all(self, marginals: Tensor, known_rows: Tensor) -> None:
        for level, curve in self.items():
            is_own = _is_at(self.levels, level)
            curve.count_repeated(marginals[is_own].numpy(), known_rows[is_own].numpy())


def _is_at(levels: Any, level: int) -> Any:
    return levels == level if level else levels > 0
