"""The interface of a scorer."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from ..batch import as_evidence
from .nodes import Nodes
from .problem import Changes, Features, Fold, Problem
from .shared_head.head import log_odds
from .sparse_weights import Fixed

LOG_ODDS_RANGE = 12.0
LEAST_GAIN = 0.005  # of the loss, for another setting to be taken; less is noise
JUDGED_CELLS = 1 << 23
SLOPES = (2, 3, 4.5, 7, 10, 15, 22, 33)


class Prior(NamedTuple):
    """The head's weights for one score before it has seen a row. `heads.terms` describes the terms."""

    own: float = 0.0
    saturated: float = 0.0
    ancestors: float = 0.0


class Cells(NamedTuple):
    """The scores that are not zero, each cell once. `values` has shape (cells, sources)."""

    rows: Tensor
    nodes: Tensor
    values: Tensor


class Scorer(Fixed, ABC):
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
        lists_cells: Whether it has `cells`.
        familiar_source: Which of its scores, if any, is low for every label in a row unlike those of training.
        reads_words: Whether it needs `Features.words`, which take time to find.
    """

    priors: ClassVar[Sequence[Prior]] = [Prior(5.0)]
    settings: ClassVar[Sequence[Any]] = [None]
    needs_rows: ClassVar[bool] = True
    keeps_rows: ClassVar[bool] = False
    lists_cells: ClassVar[bool] = False
    familiar_source: ClassVar[int | None] = None
    reads_words: ClassVar[bool] = False

    def __init__(self, nodes: Nodes, **config: Any) -> None:
        super().__init__()
        self.nodes = nodes
        self.learned_rows: int | None = None
        self.is_trial = False
        self.config = {"setting": self.settings[0], **config}

    @classmethod
    def suits(cls, problem: Problem) -> bool:
        """Whether the rows have what it reads, at a size that it can afford. The shape of the labels never counts."""
        return True

    @abstractmethod
    def fit(self, problem: Problem) -> None: ...

    @abstractmethod
    def forward(self, features: Features) -> Tensor:
        """Scores of shape (rows, sources, nodes)."""

    def cells(self, features: Features) -> Cells:
        """What `forward` gives, on a CPU and without visiting every node."""
        raise NotImplementedError

    def likeliest(self, features: Features, k: int) -> tuple[Tensor, Tensor]:
        """Rough probabilities of each row's `k` best labels, and those labels. They rank what is no candidate."""
        scores = self(features)[:, 0].index_select(1, self.nodes.ending)
        return (LOG_ODDS_RANGE * (scores - 1)).sigmoid().topk(k)

    @classmethod
    def cross_fit(cls, problem: Problem, folds: Sequence[Fold]) -> list[Self]:
        """One for each fold, which has not seen its held-out rows. The first fold chooses the setting."""
        first_rows = problem.take(folds[0].learn)
        best = cls._best_setting(lambda setting: cls.fitted(first_rows, setting=setting), folds[0].held)
        return [best, *(cls.fitted(problem.take(fold.learn), setting=best.config["setting"]) for fold in folds[1:])]

    def refit(self, problem: Problem) -> Self:
        """From the first fold's scorer, the one that has learned from all rows."""
        return self if self.learned_rows == len(problem) else self.fitted(problem, setting=self.config["setting"])

    def updated(self, problem: Problem, changes: Changes) -> Self:
        """From an earlier model's scorer, one that has also learned these rows. By default it learns only them."""
        return self.fitted(problem, setting=self.config["setting"])

    @classmethod
    def fitted(cls, problem: Problem, **config: Any) -> Self:
        scorer = cls(problem.nodes, **config)
        scorer.fit(problem)
        scorer.learned_rows = len(problem)
        return scorer.eval()

    @classmethod
    def _best_setting(cls, fit_with: Callable[[Any], Self], held: Problem) -> Self:
        """Follows each run while that helps, up to the first run that does."""
        usual, *runs = cls.settings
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
    def _loss_on(self, held: Problem) -> float:
        """That of a softmax over the endings' first score, at its best slope."""
        rows = slice(max(1, JUDGED_CELLS // len(self.nodes)))
        is_ending = self.nodes.is_ending[:-1]
        scores = self(held.features(rows))[:, 0, is_ending]
        truth = torch.from_numpy(held.target[rows].toarray())[:, is_ending]
        weighted_truth = truth * as_evidence(torch.from_numpy(held.weights[rows]).float())[:, None]

        true_scores = (scores * weighted_truth).sum()
        sizes = weighted_truth.sum(1)
        if held.marked_unknown is not None:
            scores[torch.from_numpy(self.nodes.of_labels(held.marked_unknown[rows]).toarray())[:, is_ending]] = -1
        return min(float((slope * scores).logsumexp(1) @ sizes - slope * true_scores) for slope in SLOPES)


def as_score(probabilities: Tensor) -> Tensor:
    """Log-odds on the scale of a score, so that the head can pass them on unchanged."""
    return (1 + log_odds(probabilities) / LOG_ODDS_RANGE).clamp(min=0)
