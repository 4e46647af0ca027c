"""What is known of some rows' labels, and how answers fare against it row by row."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from ..decoding.predictions import sets_at
from ..errors import InputError
from ..hierarchy import Hierarchy
from ..hierarchy.counts import most_specific, parents_of
from ..hierarchy.passes import graph_of
from ..inference.predictor import BATCH_ENTRIES
from ..targets import both_known

CPU = torch.device("cpu")
ENOUGH_KNOWN = 0.2  # of the rows, which can then stand for all

Sets: TypeAlias = scipy.sparse.csr_array


class Ratio(NamedTuple):
    """A score that is one sum over rows divided by another. Each row's share of both."""

    part: np.ndarray
    whole: np.ndarray

    def at(self, row_weights: np.ndarray) -> np.ndarray:
        """For weights of shape (..., rows). An empty denominator gives 0."""
        return (row_weights @ self.part) / np.maximum(row_weights @ self.whole, 1e-12)


@dataclass
class TrueLabels:
    """Of all the rows that are scored.

    Attributes:
        target: Closed label sets.
        unknown: The cells that are marked as not known, if any are. The target is False there.
        lacking: How many of each row's labels the model lacks. They count as missed.
        weights: Of the rows. They are scaled to a mean of 1.
        unknown_below: Whether a row that stops at an inner label says nothing about those below it.
    """

    hierarchy: Hierarchy
    target: Sets
    unknown: Sets | None
    lacking: np.ndarray
    weights: np.ndarray
    unknown_below: bool

    def __post_init__(self) -> None:
        if not self.weights.any():
            raise InputError("all rows have the weight 0")
        self.weights = self.weights / self.weights.mean()

    def take(self, rows: np.ndarray) -> "TrueLabels":
        unknown = None if self.unknown is None else self.unknown[rows]
        parts = self.target[rows], unknown, self.lacking[rows], self.weights[rows]
        return TrueLabels(self.hierarchy, *parts, self.unknown_below)

    def on(self, common: Hierarchy, columns: np.ndarray) -> "TrueLabels":
        unknown = None if self.unknown is None else self.unknown[:, columns]
        return replace(self, hierarchy=common, target=self.target[:, columns].sorted_indices(), unknown=unknown)

    @cached_property
    def terminals(self) -> Sets:
        """Each row's most specific labels, and `sizes` their number."""
        return most_specific(self.target, self.hierarchy).sorted_indices()

    @cached_property
    def sizes(self) -> np.ndarray:
        return np.diff(self.terminals.indptr)

    @cached_property
    def is_stand_in(self) -> np.ndarray:
        """What is left of a row's one label that the model lacks is an ancestor, which is not the answer."""
        return (self.lacking > 0) & (self.sizes == 1)

    @cached_property
    def is_coarse(self) -> np.ndarray:
        """Nothing tells whether such a row's first label is right, so it counts only in the levels that it has."""
        return (self.terminals @ ~self.hierarchy.leaves.numpy()) & (self.lacking == 0) & self.unknown_below

    @cached_property
    def is_whole(self) -> np.ndarray:
        """False for a row that is coarse or has an unknown cell, where a wrong answer can look right."""
        return ~self.is_coarse & (True if self.unknown is None else self.unknown.sum(1) == 0)

    @cached_property
    def is_fine(self) -> np.ndarray:
        """The rows that count in every score: the whole ones. Where few lack an unknown cell, only those that are
        coarse or end right above one are left out."""
        if self.unknown is None or (self.unknown.sum(1) == 0).mean() >= ENOUGH_KNOWN:
            return self.is_whole
        ends_above = self.terminals.multiply(parents_of(self.unknown, self.hierarchy)).sum(1) > 0
        return self.is_whole | ~(self.is_coarse | ends_above | (self.sizes == 0))

    def of_fine_rows(self, part: np.ndarray, whole: np.ndarray | int = 1) -> Ratio:
        return Ratio(part * self.is_fine, whole * self.is_fine)

    def mean(self, ratio: Ratio) -> float | None:
        """None if no row is fine."""
        return float(ratio.at(self.weights)) if self.weights @ self.is_fine else None

    def known(self, rows: slice, columns: Tensor | None = None) -> Tensor | None:
        """Where these rows' truth is known, for all labels or for each row's `columns`. None for everywhere."""
        unmarked = None if self.unknown is None else ~sets_at(self.unknown[rows], columns)
        if not self.unknown_below:
            return unmarked

        above = graph_of(self.hierarchy, CPU).known(sets_at(self.target[rows], None))
        return both_known(unmarked, above if columns is None else above.gather(1, columns.clamp(min=0)))

    @cached_property
    def label_weights(self) -> tuple[Tensor, Tensor]:
        """For each label, the weight of the rows that have it, and of those in which it is known."""
        known = np.full(len(self.hierarchy), self.weights.sum())
        for rows, is_unknown in self._unknown_cells():
            known -= self.weights[rows] @ is_unknown
        return torch.from_numpy(self.weights @ self.target), torch.from_numpy(known.round(9))

    def wholly_right(self, answers: Sets) -> np.ndarray:
        """A row with a label that the model lacks never is. `answers` must be False where the truth is not known."""
        return ((answers != self.target).sum(1) == 0) & (self.lacking == 0)

    def right_for_all(self, answer: np.ndarray) -> np.ndarray:
        """`wholly_right` if every row gets this one label set."""
        mistakes = answer.sum() - self.target @ np.where(answer, 1, -1)
        for rows, is_unknown in self._unknown_cells():
            mistakes[rows] -= is_unknown[:, answer].sum(1)
        return (mistakes == 0) & (self.lacking == 0)

    def written_counts(self, answers: Sets) -> tuple[np.ndarray, ...]:
        """Each row's right, answered and true labels, of the most specific alone, as users write and read them.

        `answers` are closed sets: one for each row, or one for all.
        """
        given = most_specific(answers, self.hierarchy)
        is_constant = given.shape[0] == 1
        hits = self.terminals @ given.toarray()[0].astype(int) if is_constant else given.multiply(self.terminals).sum(1)
        return hits * ~self.is_stand_in, given.sum(1), self.sizes + self.lacking - self.is_stand_in

    def written_f1(self, answers: Sets) -> Ratio:
        hits, given, true = self.written_counts(answers)
        return self.of_fine_rows(2 * hits, given + true)

    def chunks(self) -> list[slice]:
        """Of as many rows as may be made dense."""
        count, size = len(self.weights), max(1, BATCH_ENTRIES // len(self.hierarchy))
        return [slice(start, min(start + size, count)) for start in range(0, count, size)]

    def _unknown_cells(self) -> Iterator[tuple[slice, np.ndarray]]:
        return ((rows, ~known.numpy()) for rows in self.chunks() if (known := self.known(rows)) is not None)
