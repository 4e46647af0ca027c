"""What a scorer learns from, and what it scores."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from ..backbones import Views
from ..inputs import CombinedPreprocessor
from ..inputs.combined import Parts
from ..inputs.encoding import as_views, dense_views
from ..inputs.ngrams import NgramPreprocessor, unit_rows
from ..recipe import Recipe
from .label_text import LabelText
from .nodes import Nodes


class Features(NamedTuple):
    """A batch of rows, in each form that it has. The others are None.

    Attributes:
        bags: N-grams or sparse features: their numbers, where each row's start, and their values.
        dense: The embedding and the table side by side, scaled to be as long as a row of n-grams. It may be empty.
        standardized: The same for a network, with a deviation near 1 in each column.
        embedding: The encoder's part of `dense`, of length 1.
        table: Numbers, scaled, and categories, one-hot.
        words: The words of the labels' names in each sentence, as `WordPreprocessor` gives them.
        positions: For held-out rows of a fit, as in `Fold`.
    """

    bags: tuple[Tensor, ...] | None
    dense: Tensor
    standardized: Tensor | None = None
    embedding: Tensor | None = None
    table: Tensor | None = None
    words: tuple[Tensor, ...] | None = None
    positions: Tensor | None = None


@dataclass(frozen=True)
class Problem:
    """Labelled rows.

    Attributes:
        target: The true nodes of each row.
        positions: From `hold_out`: for each row a number from 0 to 1, which rows share that are held out together.
        weights: How much each row counts, with a mean of 1 over the whole fit.
        all_rows: How many rows the whole fit has, of which these may be a part.
        is_large: Whether rows and labels are too many to score every pair of them.
        keeps_whole_rows: Whether a model holds its training rows unasked, as it does sequences.
        is_trial: Whether a slow scorer may learn only enough to show if it is worth its time.
        marked_unknown: The labels of each row that are marked as not known, if any are.
        unknown_below: Whether a row that stops at an inner label says nothing of the nodes below it.
    """

    nodes: Nodes
    target: scipy.sparse.csr_array
    prepared: Parts
    positions: np.ndarray
    row_numbers: np.ndarray
    weights: np.ndarray
    all_rows: int
    parts: CombinedPreprocessor
    as_features: Callable[[Views], Features]
    label_text: LabelText
    recipe: Recipe
    is_large: bool
    keeps_whole_rows: bool
    unknown_below: bool
    batch_size: int | None
    seed: int
    device: torch.device
    is_trial: bool = False
    marked_unknown: scipy.sparse.csr_array | None = None

    def __len__(self) -> int:
        return self.target.shape[0]

    def take(self, rows: Any) -> "Problem":
        by_row = ("target", "prepared", "positions", "row_numbers", "weights", "marked_unknown")
        return replace(self, **{name: own[rows] for name in by_row if (own := getattr(self, name)) is not None})

    def fold(self, is_held: np.ndarray) -> "Fold":
        """A new text loses the n-grams that training never had, and the rest grow. So must a held-out row."""
        learn = np.flatnonzero(~is_held)
        held = self.take(is_held)
        if self.bags is None or held.bags is None or not isinstance(self.parts.bags, NgramPreprocessor):
            return Fold(learn, held)

        in_all, in_held = (np.bincount(bags.indices, minlength=bags.shape[1]) for bags in (self.bags, held.bags))
        in_names = np.zeros(len(in_all), bool)
        if self.label_text.has_ngrams:
            in_names[self.label_text.as_rows[1].indices] = True

        fewest_rows = 1 if ((in_all == 1) & ~in_names).any() else 2  # that a feature needs to be kept
        bags = held.bags.copy()
        bags.data *= ((in_all - in_held >= fewest_rows) | in_names)[bags.indices]
        bags.eliminate_zeros()

        lengths = scipy.sparse.diags_array(np.sqrt(held.bags.power(2).sum(1)))  # under 1 for a row without known words
        return Fold(learn, replace(held, prepared=replace(held.prepared, bags=lengths @ unit_rows(bags))))

    @property
    def row_weights(self) -> np.ndarray:
        """At which a fold's rows pull against a penalty as all rows do, so that its scores have the final scale."""
        return self.weights * self.all_rows / self.weights.sum()

    def features(self, rows: Any = slice(None)) -> Features:
        return self.as_features(as_views(self.parts, self.prepared[rows]))

    @property
    def bags(self) -> scipy.sparse.csr_array | None:
        """Of all rows, as one matrix."""
        return self.prepared.bags

    @cached_property
    def dense(self) -> Features:
        """The dense features of all rows."""
        if self.prepared.embedding is None and self.prepared.table is None:
            return Features(None, torch.zeros(len(self), 0))
        return self.as_features(dense_views(self.prepared))

    @cached_property
    def row_counts(self) -> np.ndarray:
        """For each node."""
        return np.bincount(self.target.indices, minlength=len(self.nodes))

    @cached_property
    def endings(self) -> scipy.sparse.csr_array:
        """The target without the inner labels."""
        endings = scipy.sparse.csr_array(self.target.multiply(self.nodes.is_ending[:-1].numpy()), dtype=bool)
        endings.eliminate_zeros()
        return endings

    @cached_property
    def unknown(self) -> scipy.sparse.csr_array | None:
        """The nodes of each row of which it is not known whether they are true."""
        parts = [self.nodes.below_stops(self.target)] if self.unknown_below else []
        parts += [] if self.marked_unknown is None else [self.nodes.of_labels(self.marked_unknown)]
        return sum(parts[1:], parts[0]) if parts else None

    def known_labels(self, rows: Any = slice(None)) -> Tensor | None:
        labels = len(self.nodes.hierarchy)
        return None if self.unknown is None else torch.from_numpy(~self.unknown[rows][:, :labels].toarray())


class Fold(NamedTuple):
    """The rows to learn from, and those that are held out: `held.positions` lie in a range that `learn`'s do not."""

    learn: np.ndarray
    held: Problem


class Changes(NamedTuple):
    """From an earlier model to today's: for each node, sparse feature and word its earlier number, or -1."""

    nodes: np.ndarray
    features: np.ndarray
    words: np.ndarray
    earlier_nodes: int
    earlier_features: int

    def node_map(self) -> scipy.sparse.csr_array:
        """Of shape (earlier nodes, nodes)."""
        return _as_matrix(self.nodes, self.earlier_nodes).T.tocsr()

    def feature_map(self) -> scipy.sparse.csr_array:
        """Of shape (features, earlier features)."""
        return _as_matrix(self.features, self.earlier_features)


def _as_matrix(earlier: np.ndarray, width: int) -> scipy.sparse.csr_array:
    kept = np.flatnonzero(earlier >= 0)
    return scipy.sparse.csr_array((np.ones(len(kept), np.float32), (kept, earlier[kept])), (len(earlier), width))
