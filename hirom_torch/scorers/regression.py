"""Softmax regression on an encoder's embedding, which learns only what the labels' names get wrong."""

from typing import Any, Self

import numpy as np
import scipy.sparse
import torch
import torch.nn.functional as F
from torch import Tensor

from ..heads.name_start import NAME_WEIGHT
from ..hierarchy.passes import graph_of
from .base import LOG_ODDS_RANGE, Changes, Features, Prior, Scorer, TrainingSet
from .shared_head.head import NEVER

SHARED_BY_NAME = 2.0  # how freely labels with like names move together, where a path's labels have 1
ITERATIONS = 25
ITERATIONS_OF_UPDATE = 8
CHUNK_ENTRIES = 1 << 21
MOST_ENTRIES = 100_000_000  # rows times labels, all of which each step touches


class Regression(Scorer):
    """A label's weights are its names' embedding, plus weights summed along its path, plus one linear map of that
    embedding which all labels share. So a rare label borrows from its ancestors and from labels with like names.

    A row with several terminals counts for each. Its setting is the inverse of the penalty.
    """

    priors = [Prior(LOG_ODDS_RANGE)]
    settings = [8.0, [32.0, 128.0, 512.0], [2.0, 0.5]]

    @classmethod
    def suits(cls, training: TrainingSet) -> bool:
        return training.dense.embedding is not None and len(training) * len(training.nodes.hierarchy) <= MOST_ENTRIES

    def fit(self, training: TrainingSet) -> None:
        can_end = training.nodes.hierarchy.leaves.clone()
        self._solve(training, _from_names(training), can_end, ITERATIONS)

    def forward(self, features: Features) -> Tensor:
        """An inner label gets no score: the head adds up its terminals."""
        logits = features.dense.float() @ self.weights.float()
        log_probs = logits.masked_fill(~self.can_end, NEVER).log_softmax(1)

        scores = (1 + log_probs / LOG_ODDS_RANGE).clamp(min=0).index_select(1, self.nodes.label[:-1])
        return (scores * self.nodes.is_terminal[:-1])[:, None]

    def updated(self, training: TrainingSet, changes: Changes) -> Self:
        labels = len(training.nodes.hierarchy)
        earlier = torch.from_numpy(changes.nodes[:labels])
        start = torch.where(earlier >= 0, self.weights[:, earlier], _from_names(training))
        can_end = training.nodes.hierarchy.leaves | ((earlier >= 0) & self.can_end[earlier])

        scorer = type(self)(training.nodes, **self.config)
        scorer._solve(training, start, can_end, ITERATIONS_OF_UPDATE)
        return scorer

    @torch.enable_grad()
    def _solve(self, training: TrainingSet, start: Tensor, can_end: Tensor, iterations: int) -> None:
        """The weights are drawn to `start`."""
        hierarchy = training.nodes.hierarchy
        graph = graph_of(hierarchy, start.device)
        names = _names(training)

        terminals = training.target[:, training.nodes.terminal.numpy()]
        if not training.unknown_below:
            can_end |= torch.from_numpy(terminals.sum(0) > 0)
        terminals = terminals[:, can_end.numpy()].multiply(training.row_weights[:, None]).tocsr().astype(np.float32)
        unknown = None if training.marked_unknown is None else training.marked_unknown[:, can_end.numpy()]

        own = torch.zeros(start.shape, requires_grad=True)
        shared = torch.zeros(len(start), len(names), requires_grad=True)
        optimizer = torch.optim.LBFGS([own, shared], max_iter=iterations, history_size=8, line_search_fn="strong_wolfe")

        def weights() -> Tensor:
            return start + graph.accumulate(own, torch.add) + SHARED_BY_NAME * shared @ names

        def loss() -> Tensor:
            optimizer.zero_grad()
            used = weights()[:, can_end]
            penalty = (own.square().sum() + shared.square().sum()) / (2 * self.config["setting"])

            data_loss, gradient = _cross_entropy(training.dense.dense, terminals, unknown, used.detach())
            (penalty + (used * gradient).sum()).backward()
            return penalty.detach() + data_loss

        optimizer.step(loss)
        self.keep(weights=weights().detach(), can_end=can_end)


def _names(training: TrainingSet) -> Tensor:
    """Of shape (embedding width, labels), or empty."""
    if not training.label_text.has_embeddings:
        return torch.zeros(0, len(training.nodes.hierarchy))
    return torch.from_numpy(training.label_text.embeddings[0].T)


def _from_names(training: TrainingSet) -> Tensor:
    names = _names(training)
    return F.pad(NAME_WEIGHT * names, (0, 0, 0, training.dense.dense.shape[1] - len(names)))


def _cross_entropy(
    x: Tensor, terminals: scipy.sparse.csr_array, unknown: Any, weights: Tensor
) -> tuple[Tensor, Tensor]:
    """The sum over rows and its gradient, without holding all the logits. `terminals` holds the rows' weights."""
    total = torch.zeros(())
    gradient = torch.zeros_like(weights)
    size = max(1, CHUNK_ENTRIES // weights.shape[1])

    for start in range(0, len(x), size):
        features = x[start : start + size]
        own = terminals[start : start + size]
        truth = torch.from_numpy(own.toarray())

        logits = features @ weights
        if unknown is not None:
            logits[torch.from_numpy(unknown[start : start + size].toarray())] = NEVER
        log_probs = logits.log_softmax(1)
        total -= (log_probs * truth).sum()

        errors = log_probs.exp_().mul_(truth.sum(1, keepdim=True)).sub_(truth)
        gradient.addmm_(features.T, errors)

    return total, gradient
