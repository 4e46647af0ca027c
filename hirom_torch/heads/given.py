"""Heads for another classifier's logits. They learn nothing, and only calibration changes them."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import InputError
from ..hierarchy import Hierarchy
from ..hierarchy.passes import by_label
from .base import Head, HeldOut
from .platt import platt_scaling
from .softmax import SoftmaxHead

NO_SCORE = -30.0


class GivenSoftmax(SoftmaxHead):
    """Each column is an ending, and an inner label's marginal is the sum of those below it.

    Args:
        labels: Of each column.
    """

    place: Tensor

    def __init__(self, hierarchy: Hierarchy, width: int, members: int, labels: Sequence[int]) -> None:
        super().__init__(hierarchy, 0)
        del self.weight, self.bias
        self.width = width
        self.config = {"labels": list(labels)}
        self.register_buffer("place", _places(hierarchy, labels), persistent=False)
        self.can_end.copy_(F.pad(self.place < width, (0, 1)))

    def member_outputs(self, features: Tensor) -> Tensor:
        return self(features)[None]

    def forward(self, features: Tensor, fold: Tensor | None = None) -> Tensor:
        return _by_label(features.log_softmax(-1), self.place)

    def fit_calibration(self, held_out: Sequence[HeldOut]) -> tuple[Tensor, Tensor]:
        """The temperature of least loss. A row whose label has no column is wrong at any, and is left out."""
        parts = []
        for part in held_out:
            has_column = (self._true_endings(part.target, part.known) & self.can_end).any(1)
            parts.append(part._replace(weights=part.weights * has_column))

        if not any(part.weights.any() for part in parts):
            raise InputError("no row's label has a column among the scores")
        return Head.fit_calibration(self, parts)


class GivenSigmoids(Head):
    """Each column is a label's marginal. An inner label without one is on if any of its children is.

    Where a label scores above its parent, the two meet half way.
    """

    place: Tensor
    given: Tensor

    def __init__(self, hierarchy: Hierarchy, width: int, members: int, labels: Sequence[int]) -> None:
        super().__init__(hierarchy, width)
        self.config = {"labels": list(labels)}
        self.register_buffer("place", _places(hierarchy, labels), persistent=False)

        parents = torch.tensor(self.hierarchy.structure.chain_parent).long() % (len(hierarchy) + 1)
        self.register_buffer("given", parents, persistent=False)

    def member_outputs(self, features: Tensor) -> Tensor:
        return _by_label(features, self.place)[None]

    def probs(self, outputs: Tensor) -> Tensor:
        own = outputs.sigmoid()
        any_below = 1 - self.graph.sum_below(F.logsigmoid(-outputs)).exp()
        filled = torch.where(self.place < self.width, own, any_below)

        highest_below = self._highest_below(filled)
        lowest_above = self.graph.accumulate(torch.where(self.place < self.width, own, highest_below), torch.minimum)
        marginals = (highest_below + lowest_above) / 2

        parents = F.pad(marginals, (0, 1), value=1.0).index_select(-1, self.given)
        return (marginals / parents.clamp(min=1e-30)).clamp(max=1)

    def logits(self, outputs: Tensor) -> Tensor:
        return self.probs(outputs).logit(eps=1e-7)

    def fit_calibration(self, held_out: Sequence[HeldOut]) -> tuple[Tensor, Tensor]:
        slope, shift = platt_scaling(held_out, self._scored_cells, self.hierarchy)
        has_column = self.place.cpu() < self.width
        return torch.where(has_column, slope, 1.0), shift * has_column

    def _scored_cells(self, target: Tensor, known: Tensor | None) -> Tensor:
        return (self.place < self.width) & (torch.ones_like(target) if known is None else known)

    def _highest_below(self, values: Tensor) -> Tensor:
        graph = self.graph
        highest = by_label(values)
        for first, last in zip(graph.edge_starts[-2:0:-1], graph.edge_starts[::-1]):
            parents = graph.edge_parent[first:last, None].expand(-1, highest.shape[1])
            highest = highest.scatter_reduce(0, parents, highest[graph.edge_child[first:last]], "amax")
        return highest.T.reshape(values.shape)


HEADS: dict[str, type[Head]] = {"given_softmax": GivenSoftmax, "given_sigmoids": GivenSigmoids}


def _places(hierarchy: Hierarchy, labels: Sequence[int]) -> Tensor:
    """Each label's column, or the number of columns."""
    places = torch.full((len(hierarchy),), len(labels))
    places[list(labels)] = torch.arange(len(labels))
    return places


def _by_label(logits: Tensor, places: Tensor) -> Tensor:
    return F.pad(logits, (0, 1), value=NO_SCORE).index_select(-1, places)
