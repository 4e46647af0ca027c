"""Softmax regression on an encoder's embedding, which learns only what the labels' names get wrong."""

from typing import Any, Self

import numpy as np
import scipy.sparse
import torch
import torch.nn.functional as F
from torch import Tensor

from ..hierarchy.passes import graph_of
from .base import LOG_ODDS_RANGE, Changes, Features, Prior, Problem, Scorer
from .shared_head.head import NEVER

NAME_WEIGHT = 14.0
SHARED_BY_NAME = 2.0  # how freely labels with like names move together, where a path's labels have 1
ITERATIONS = 25
ITERATIONS_OF_UPDATE = 8
CHUNK_CELLS = 1 << 21
MOST_CELLS = 100_000_000  # rows times labels, all of which each step touches


class Regression(Scorer):
    """A label's weights are its names' embedding, plus weights summed along its path, plus one linear map of that
    embedding which all labels share. On validation rows this beat SVMs on the embedding by five points.

    A row with several endings counts for each. Its setting is the inverse of the penalty.
    """

    priors = [Prior(LOG_ODDS_RANGE)]
    settings = [8.0, [32.0, 128.0, 512.0], [2.0, 0.5]]

    @classmethod
    def suits(cls, problem: Problem) -> bool:
        return problem.dense.embedding is not None and len(problem) * len(problem.nodes.hierarchy) <= MOST_CELLS

    def fit(self, problem: Problem) -> None:
        can_end = problem.nodes.hierarchy.leaves.clone()
        self._solve(problem, _from_names(problem), can_end, ITERATIONS)

    def forward(self, features: Features) -> Tensor:
        """An inner label gets no score: the head adds up its endings."""
        logits = features.dense.float() @ self.weights.float()
        log_probs = logits.masked_fill(~self.can_end, NEVER).log_softmax(1)

        scores = (1 + log_probs / LOG_ODDS_RANGE).clamp(min=0).index_select(1, self.nodes.label[:-1])
        return (scores * self.nodes.is_ending[:-1])[:, None]

    def updated(self, problem: Problem, changes: Changes) -> Self:
        labels = len(problem.nodes.hierarchy)
        earlier = torch.from_numpy(changes.nodes[:labels])
        start = torch.where(earlier >= 0, self.weights[:, earlier], _from_names(problem))
        can_end = problem.nodes.hierarchy.leaves | ((earlier >= 0) & self.can_end[earlier])

        scorer = type(self)(problem.nodes, **self.config)
        scorer._solve(problem, start, can_end, ITERATIONS_OF_UPDATE)
        return scorer

    @torch.enable_grad()
    def _solve(self, problem: Problem, start: Tensor, can_end: Tensor, iterations: int) -> None:
        """The weights are drawn to `start`."""
        hierarchy = problem.nodes.hierarchy
        graph = graph_of(hierarchy, start.device)
        names = _names(problem)

        endings = problem.target[:, problem.nodes.ending.numpy()]
        if not problem.unknown_below:
            can_end |= torch.from_numpy(endings.sum(0) > 0)
        endings = endings[:, can_end.numpy()].multiply(problem.row_weights[:, None]).tocsr().astype(np.float32)
        unknown = None if problem.marked_unknown is None else problem.marked_unknown[:, can_end.numpy()]

        own = torch.zeros(start.shape, requires_grad=True)
        shared = torch.zeros(len(start), len(names), requires_grad=True)
        optimizer = torch.optim.LBFGS([own, shared], max_iter=iterations, history_size=8, line_search_fn="strong_wolfe")

        def weights() -> Tensor:
            return start + graph.accumulate(own, torch.add) + SHARED_BY_NAME * shared @ names

        def loss() -> Tensor:
            optimizer.zero_grad()
            used = weights()[:, can_end]
            penalty = (own.square().sum() + shared.square().sum()) / (2 * self.config["setting"])

            data_loss, gradient = _cross_entropy(problem.dense.dense, endings, unknown, used.detach())
            (penalty + (used * gradient).sum()).backward()
            return penalty.detach() + data_loss

        optimizer.step(loss)
        self.keep(weights=weights().detach(), can_end=can_end)


def _names(problem: Problem) -> Tensor:
    """Of shape (embedding width, labels), or empty."""
    if not problem.label_text.has_embeddings:
        return torch.zeros(0, len(problem.nodes.hierarchy))
    return torch.from_numpy(problem.label_text.embeddings[0].T)


def _from_names(problem: Problem) -> Tensor:
    names = _names(problem)
    return F.pad(NAME_WEIGHT * names, (0, 0, 0, problem.dense.dense.shape[1] - len(names)))


def _cross_entropy(x: Tensor, endings: scipy.sparse.csr_array, unknown: Any, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The sum over rows and its gradient, without holding all the logits. `endings` holds the rows' weights."""
    total = torch.zeros(())
    gradient = torch.zeros_like(weights)
    size = max(1, CHUNK_CELLS // weights.shape[1])

    for start in range(0, len(x), size):
        features = x[start : start + size]
        own = endings[start : start + size]
        truth = torch.from_numpy(own.toarray())

        logits = features @ weights
        if unknown is not None:
            logits[torch.from_numpy(unknown[start : start + size].toarray())] = NEVER
        log_probs = logits.log_softmax(1)
        total -= (log_probs * truth).sum()

        errors = log_probs.exp_().mul_(truth.sum(1, keepdim=True)).sub_(truth)
        gradient.addmm_(features.T, errors)

    return total, gradient
