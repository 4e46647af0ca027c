"""The interface of a scorer, with what it learns from and what it scores."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from ..backbones import Views
from ..batch import as_evidence
from ..heads import Head
from ..inputs import CombinedPreprocessor
from ..inputs.combined import Parts
from ..inputs.encoding import as_views, dense_views
from ..inputs.label_text import LabelText
from ..inputs.ngrams import NgramPreprocessor, unit_rows
from ..recipe import Recipe
from .nodes import Nodes
from .shared_head.head import log_odds
from .sparse_weights import Solved

LOG_ODDS_RANGE = 12.0
LEAST_GAIN = 0.005  # of the loss, for another setting to be taken; less is noise
JUDGED_ENTRIES = 1 << 23
SPARE_WORK = 2e10  # entries of the bags times labels, which is about half a minute on one core
FITS_FOR_SETTINGS = 4
SLOPES = (2, 3, 4.5, 7, 10, 15, 22, 33)


class Features(NamedTuple):
    """A batch of rows, in each form that it has. The others are None.

    Attributes:
        bags: N-grams or sparse features: their numbers, where each row's start, and their values.
        dense: The embedding and the table side by side, scaled to be as long as a row of n-grams. It may be empty.
        standardized: The same for a network, with a deviation near 1 in each column.
        embedding: The encoder's part of `dense`, of length 1.
        table: Numbers, scaled, and categories, one-hot.
        words: The words of the labels' names in each sentence, as `WordPreprocessor` gives them.
        encoded: The encoder's output as it is.
        positions: For held-out rows of a fit, as in `Fold`.
    """

    bags: tuple[Tensor, ...] | None
    dense: Tensor
    standardized: Tensor | None = None
    embedding: Tensor | None = None
    table: Tensor | None = None
    words: tuple[Tensor, ...] | None = None
    encoded: Tensor | None = None
    positions: Tensor | None = None


@dataclass(frozen=True)
class TrainingSet:
    """Labelled rows.

    Attributes:
        target: The true nodes of each row.
        positions: From `hold_out`: for each row a number from 0 to 1, which rows share that are held out together.
        weights: How much each row counts, with a mean of 1 over the whole fit.
        all_rows: How many rows the whole fit has, of which these may be a part.
        is_large: Whether rows and labels are too many to score every pair of them.
        keeps_whole_rows: Whether a model holds its training rows unasked, as it does sequences.
        is_trial: Whether a slow scorer may learn only enough to show if it is worth its time.
        tuned_head: The head that the encoder was fine-tuned under, if it was.
        gram: The inner products of the rows' bags, if a scorer has computed them for all its folds.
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
    most_epochs: int | None = None
    is_trial: bool = False
    tuned_head: Head | None = None
    gram: Tensor | None = None
    marked_unknown: scipy.sparse.csr_array | None = None

    def __len__(self) -> int:
        return self.target.shape[0]

    def take(self, rows: Any) -> "TrainingSet":
        by_row = ("target", "prepared", "positions", "row_numbers", "weights", "marked_unknown")
        taken = {name: own[rows] for name in by_row if (own := getattr(self, name)) is not None}
        return replace(self, **taken, gram=None if self.gram is None else self.gram[rows][:, rows])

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

    @property
    def has_few_long_rows(self) -> bool:
        """Their SVMs are quicker to find from the rows' inner products."""
        return self.bags is not None and self.bags.nnz > len(self) ** 2 and self.dense.table is None

    @property
    def affordable_fits(self) -> float:
        """How often one SVM for each label can be fitted for folds and settings, in the time set aside for that."""
        if self.bags is None or self.is_large:
            return math.inf

        entries = len(self) ** 2 if self.has_few_long_rows else self.bags.nnz
        return SPARE_WORK / max(1, entries * np.count_nonzero(self.row_counts))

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
    def terminals(self) -> scipy.sparse.csr_array:
        """The target without the inner labels."""
        terminals = scipy.sparse.csr_array(self.target.multiply(self.nodes.is_terminal[:-1].numpy()), dtype=bool)
        terminals.eliminate_zeros()
        return terminals

    @cached_property
    def is_fine(self) -> np.ndarray:
        """False for the rows that stop at an inner label under `unknown_below`."""
        return ~(self.target[:, len(self.nodes.hierarchy) :].sum(1).astype(bool) & self.unknown_below)

    @cached_property
    def unknown(self) -> scipy.sparse.csr_array | None:
        """The nodes of each row of which it is not known whether they are true."""
        parts = [self.nodes.below_stop_nodes(self.target)] if self.unknown_below else []
        parts += [] if self.marked_unknown is None else [self.nodes.of_labels(self.marked_unknown)]
        return sum(parts[1:], parts[0]) if parts else None

    def known_labels(self, rows: Any = slice(None)) -> Tensor | None:
        labels = len(self.nodes.hierarchy)
        return None if self.unknown is None else torch.from_numpy(~self.unknown[rows][:, :labels].toarray())


class Fold(NamedTuple):
    """The rows to learn from, and those that are held out: `held.positions` lie in a range that `learn`'s do not."""

    learn: np.ndarray
    held: TrainingSet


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


class Prior(NamedTuple):
    """The head's weights for one score before it has seen a row. `shared_head.features` describes them."""

    own: float = 0.0
    saturated: float = 0.0
    ancestors: float = 0.0


class Entries(NamedTuple):
    """The scores that are not zero, each cell once. `values` has shape (cells, sources)."""

    rows: Tensor
    nodes: Tensor
    values: Tensor


class Scorer(Solved, ABC):
    """Gives each node one or more scores: 0 where it sees nothing, and about 1 where it is sure.

    A subclass defines `fit`, which saves its tensors with `keep`, and `forward`, in tensor operations.

    Args:
        nodes: The labels, and a stop for each inner one.
        config: What rebuilds it, as JSON values. `setting` is one of `settings`.

    Attributes:
        priors: One for each score that it gives.
        settings: Values for the fit to choose among: the usual one, and then runs of others that lead away from it.
        needs_rows: False for a scorer that can do with the labels' names alone.
        keeps_rows: Whether it holds a record of each training row. A model then has it only on request.
        gives_entries: Whether it has `entries`.
        familiar_source: Which of its scores, if any, is low for every label in a row unlike those of training.
        reads_words: Whether it needs `Features.words`, which take time to find.
        reads_embedding: False if its scores are the same beside any encoder.
    """

    priors: ClassVar[Sequence[Prior]] = [Prior(5.0)]
    settings: ClassVar[Sequence[Any]] = [None]
    needs_rows: ClassVar[bool] = True
    keeps_rows: ClassVar[bool] = False
    gives_entries: ClassVar[bool] = False
    familiar_source: ClassVar[int | None] = None
    reads_words: ClassVar[bool] = False
    reads_embedding: ClassVar[bool] = True

    def __init__(self, nodes: Nodes, **config: Any) -> None:
        super().__init__()
        self.nodes = nodes
        self.learned_rows: int | None = None
        self.is_trial = False
        self.config = {"setting": self.settings[0], **config}

    @classmethod
    def suits(cls, training: TrainingSet) -> bool:
        """Whether the rows have what it reads, at a size that it can afford. The shape of the labels never counts."""
        return True

    @abstractmethod
    def fit(self, training: TrainingSet) -> None: ...

    @abstractmethod
    def forward(self, features: Features) -> Tensor:
        """Scores of shape (rows, sources, nodes)."""

    def entries(self, features: Features) -> Entries:
        """What `forward` gives, on a CPU and without visiting every node."""
        raise NotImplementedError

    def likeliest(self, features: Features, k: int, can_end: Tensor) -> tuple[Tensor, Tensor]:
        """Rough probabilities of each row's `k` best labels that `can_end`, and those. They rank the non-candidates."""
        scores = self(features)[:, 0].index_select(1, self.nodes.terminal)
        return ((LOG_ODDS_RANGE * (scores - 1)).sigmoid() * can_end).topk(k)

    @classmethod
    def cross_fit(cls, training: TrainingSet, folds: Sequence[Fold]) -> list[Self]:
        """One for each fold, which has not seen its held-out rows. The first fold chooses the setting."""
        first_rows = training.take(folds[0].learn)
        settings = cls.settings[: None if training.affordable_fits >= FITS_FOR_SETTINGS else 1]
        best = cls._best_setting(lambda setting: cls.fitted(first_rows, setting=setting), folds[0].held, settings)
        return [best, *(cls.fitted(training.take(fold.learn), setting=best.config["setting"]) for fold in folds[1:])]

    def refit(self, training: TrainingSet) -> Self:
        """From the first fold's scorer, the one that has learned from all rows."""
        return self if self.learned_rows == len(training) else self.fitted(training, setting=self.config["setting"])

    def updated(self, training: TrainingSet, changes: Changes) -> Self:
        """From an earlier model's scorer, one that has also learned these rows. By default it learns only them."""
        return self.fitted(training, setting=self.config["setting"])

    @classmethod
    def fitted(cls, training: TrainingSet, **config: Any) -> Self:
        scorer = cls(training.nodes, **config)
        scorer.fit(training)
        scorer.learned_rows = len(training)
        return scorer.eval()

    @classmethod
    def _best_setting(cls, fit_with: Callable[[Any], Self], held: TrainingSet, settings: Sequence[Any]) -> Self:
        """Follows each run while that helps, up to the first run that does."""
        usual, *runs = settings
        best = fit_with(usual)
        best_loss = best._loss_on(held) if runs else 0.0

        for run in runs:
            for setting in run:
                scorer = fit_with(setting)
                loss = scorer._loss_on(held)
                if loss >= (1 - LEAST_GAIN) * best_loss:
                    break
                best = scorer
                best_loss = loss

            if best.config["setting"] != usual:
                break

        return best

    @torch.no_grad()
    def _loss_on(self, held: TrainingSet) -> float:
        """That of a softmax over the terminals' first score, at its best slope."""
        rows = slice(max(1, JUDGED_ENTRIES // len(self.nodes)))
        is_terminal = self.nodes.is_terminal[:-1].clone()
        is_terminal[len(self.nodes.hierarchy) :] = not held.unknown_below  # where a stop only says that a row is coarse
        scores = self(held.features(rows))[:, 0, is_terminal]
        truth = torch.from_numpy(held.target[rows].toarray())[:, is_terminal]
        weighted_truth = truth * as_evidence(torch.from_numpy(held.weights[rows]).float())[:, None]

        true_scores = (scores * weighted_truth).sum()
        sizes = weighted_truth.sum(1)
        if held.marked_unknown is not None:
            scores[torch.from_numpy(self.nodes.of_labels(held.marked_unknown[rows]).toarray())[:, is_terminal]] = -1
        return min(float((slope * scores).logsumexp(1) @ sizes - slope * true_scores) for slope in SLOPES)


def as_score(probabilities: Tensor) -> Tensor:
    """Log-odds on the scale of a score, so that the head can pass them on unchanged."""
    return (1 + log_odds(probabilities) / LOG_ODDS_RANGE).clamp(min=0)
