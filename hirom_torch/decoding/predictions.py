"""A batch's probabilities, of all labels or of those that can matter, perhaps limited to some branches."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from .._util.jit import kernel
from ..errors import InputError, at
from ..hierarchy import Hierarchy
from ..hierarchy.passes import graph_of
from .kernels.threshold import one_path_among
from .rules import decode

UNRANKED = -1.0
Labels = Iterable[str] | str | None


class Predictions(ABC):
    """Tensors of shape (rows, places), on the CPU.

    Attributes:
        marginals: The probability of the label in each place.
        specific: The probability that it is one of the row's most specific labels; negative where it is not known.
        columns: The label in each place. None if the places are all labels, in their order.
        familiarity: Of each row, if it was asked for and the model has it.
    """

    hierarchy: Hierarchy
    marginals: Tensor
    specific: Tensor
    columns: Tensor | None = None
    familiarity: np.ndarray | None = None

    @abstractmethod
    def decode(self, **decoding: Any) -> Tensor:
        """Which places `model.decode` would choose."""

    @abstractmethod
    def take(self, rows: Tensor) -> "Predictions": ...

    @abstractmethod
    def tensors(self) -> tuple[Tensor, ...]:
        """On the CPU, as the constructor takes them after the hierarchy."""

    @abstractmethod
    def with_tail(self, probabilities: Tensor, labels: Tensor) -> "Predictions":
        """Those of each row's `labels` that were no candidates get these probabilities, to be ranked by."""

    def including(self, sets: scipy.sparse.csr_array) -> "Predictions":
        """With a place for every label of `sets`."""
        return self

    def labels_at(self, rows: np.ndarray, places: np.ndarray) -> np.ndarray:
        return places if self.columns is None else self.columns.numpy()[rows, places]

    def in_places(self, per_label: Tensor) -> Tensor:
        return per_label if self.columns is None else per_label[self.columns]

    def sets_in_places(self, sets: scipy.sparse.csr_array) -> Tensor:
        return torch.from_numpy(sets.toarray())

    def at(self, values: Tensor, labels: Tensor) -> Tensor:
        """From values in these places, those of some `labels` for each row. One that has no place, as -1, gets 0."""
        if self.columns is None:
            return values.gather(1, labels.clamp(min=0)) * (labels >= 0)

        is_there, places = (self.columns[:, None] == labels[..., None]).max(2)
        return values.gather(1, places) * (is_there & (labels >= 0))

    def first(self) -> Tensor:
        """Each row's likeliest most specific label, of shape (rows, 1)."""
        places = self.specific.argmax(1, keepdim=True)
        return places if self.columns is None else self.columns.gather(1, places)

    def chosen(self, pred: Tensor, most_specific: bool = True) -> list[list[tuple[int, float]]]:
        """Each row's labels in the hierarchy's order, with their marginals."""
        rows, places = np.nonzero(pred.numpy())
        labels = self.labels_at(rows, places)
        structure = self.hierarchy.structure
        kept = _have_no_child(rows, labels, structure.parent_start, structure.parents) if most_specific else slice(None)

        found: list[list[tuple[int, float]]] = [[] for _ in range(len(pred))]
        marginals = self.marginals.numpy()[rows, places]
        for row, label, marginal in zip(*(values[kept].tolist() for values in (rows, labels, marginals))):
            found[row].append((label, marginal))
        return found

    def ranked(self, k: int) -> list[list[tuple[int, float]]]:
        """Each row's `k` likeliest most specific labels, with that probability."""
        values, places = self.specific.topk(min(k, self.specific.shape[1]))
        labels = places if self.columns is None else self.columns.gather(1, places)
        return [[pair for pair in zip(*row) if pair[1] >= 0] for row in zip(labels.tolist(), values.tolist())]


class DensePredictions(Predictions):
    def __init__(
        self, hierarchy: Hierarchy, probs: Tensor, specific: Tensor | None = None, branches: "Branches | None" = None
    ) -> None:
        """`probs` may be on any device, where the work is then done. By default `specific` follows from them."""
        self.probs = branches.limit(probs, specific) if branches else probs
        self.branches = branches
        self.hierarchy = hierarchy
        self._specific = None if branches and hierarchy.is_exclusive else specific
        self._graph = graph_of(hierarchy, probs.device)

    @cached_property
    def marginals(self) -> Tensor:  # type: ignore[override]
        return self._marginals_on_device.cpu()

    @cached_property
    def specific(self) -> Tensor:  # type: ignore[override]
        given = self._specific
        specific = (self._graph.specific(self._marginals_on_device) if given is None else given).cpu()
        return specific.masked_fill(~self.branches.inside, UNRANKED) if self.branches else specific

    def decode(self, **decoding: Any) -> Tensor:
        pred = decode(self.probs, self.hierarchy, **decoding).cpu()
        if self.branches is None:
            return pred

        # A label above the branches is no answer by itself.
        inside = pred & self.branches.inside
        if self.hierarchy.is_exclusive or decoding["rule"] == "non_empty":
            inside |= torch.zeros_like(pred).scatter_(1, self.first(), ~inside.any(1, keepdim=True))
        return graph_of(self.hierarchy, pred.device).fill(inside)

    def within(self, branches: "Branches") -> "DensePredictions":
        return DensePredictions(self.hierarchy, self.probs, self._specific, branches)

    def with_tail(self, probabilities: Tensor, labels: Tensor) -> "DensePredictions":
        tail = torch.zeros_like(self.specific).scatter_(1, labels, probabilities)
        specific = torch.where(self.specific > 0, self.specific, tail)
        return DensePredictions(self.hierarchy, self.probs, specific.to(self.probs.device))

    def take(self, rows: Tensor) -> "DensePredictions":
        return DensePredictions(
            self.hierarchy, self.probs[rows], None if self._specific is None else self._specific[rows]
        )

    def tensors(self) -> tuple[Tensor, ...]:
        return (self.probs.cpu(),) if self._specific is None else (self.probs.cpu(), self._specific.cpu())

    @cached_property
    def _marginals_on_device(self) -> Tensor:
        return self._graph.marginals(self.probs)


class ListedPredictions(Predictions):
    """A row's labels stand in the hierarchy's order, and its unused places hold label -1 at probability 0.

    Attributes:
        needs_path: For each row, whether it cannot be empty.
    """

    columns: Tensor

    def __init__(
        self, hierarchy: Hierarchy, columns: Tensor, marginals: Tensor, specific: Tensor, needs_path: Tensor
    ) -> None:
        self.hierarchy = hierarchy
        self.columns = columns
        self.marginals = marginals
        self.specific = specific
        self.needs_path = needs_path

    def tensors(self) -> tuple[Tensor, ...]:
        return self.columns, self.marginals, self.specific, self.needs_path

    def decode(self, **decoding: Any) -> Tensor:
        """For the rules that go by one threshold, down to the marginal at which labels were listed."""
        threshold = 1 / (1 + decoding["miss_cost"])
        if decoding["rule"] == "hirom":
            return self.marginals.double() > threshold

        if decoding["rule"] == "non_empty":  # a top label comes first among equals
            return (self.marginals.double() > threshold).scatter_(1, self.marginals.argmax(1, keepdim=True), True)

        listed = (self.columns.numpy(), self.marginals.numpy(), self.needs_path.numpy())
        parents = self.hierarchy.structure.main_parent
        return torch.from_numpy(one_path_among(*listed, parents, self.hierarchy.cost_array, threshold))

    def take(self, rows: Tensor) -> "ListedPredictions":
        return ListedPredictions(self.hierarchy, *(tensor[rows] for tensor in self.tensors()))

    def sets_in_places(self, sets: scipy.sparse.csr_array) -> Tensor:
        columns = self.columns.numpy()
        return torch.from_numpy(
            np.isin(self._keys(np.arange(len(columns))[:, None], columns), self._keys(*sets.nonzero()))
        )

    def with_tail(self, probabilities: Tensor, labels: Tensor) -> "ListedPredictions":
        rows = np.arange(len(labels))[:, None]
        is_listed = np.isin(self._keys(rows, labels.numpy()), self._keys(rows, self.columns.numpy()))
        is_new = (labels >= 0) & torch.from_numpy(~is_listed)
        return self._with_places(torch.where(is_new, labels, -1), torch.where(is_new, probabilities, UNRANKED))

    def including(self, sets: scipy.sparse.csr_array) -> "ListedPredictions":
        """Those that were not listed get probability 0."""
        rows, labels = sets.nonzero()
        listed = self._keys(np.arange(sets.shape[0])[:, None], self.columns.numpy())
        is_new = ~np.isin(self._keys(rows, labels), listed)
        rows = rows[is_new]

        places = np.arange(len(rows)) - np.searchsorted(rows, rows)
        added = torch.full((sets.shape[0], int(places.max(initial=-1)) + 1), -1)
        added.numpy()[rows, places] = labels[is_new]
        return self._with_places(added, torch.full(added.shape, UNRANKED))

    def _with_places(self, added: Tensor, specific: Tensor) -> "ListedPredictions":
        return ListedPredictions(
            self.hierarchy,
            torch.cat([self.columns, added], dim=1),
            torch.cat([self.marginals, torch.zeros(added.shape)], dim=1),
            torch.cat([self.specific, specific], dim=1),
            self.needs_path,
        )

    def _keys(self, rows: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return rows.astype(np.int64) * (len(self.hierarchy) + 1) + labels


@kernel
def _have_no_child(rows: np.ndarray, labels: np.ndarray, parent_start: np.ndarray, parents: np.ndarray) -> np.ndarray:
    """For labels in the order of their rows, and within a row in the hierarchy's."""
    is_last = np.ones(len(labels), np.bool_)
    first = 0
    for place, label in enumerate(labels):
        first = first if rows[place] == rows[first] else place
        for parent in parents[parent_start[label] : parent_start[label + 1]]:
            found = first + np.searchsorted(labels[first:place], parent)
            is_last[found] &= labels[found] != parent

    return is_last


class Branches:
    """The labels at or below `only`, without those at or below `exclude`.

    Attributes:
        inside: A mask of those labels.
    """

    def __init__(self, hierarchy: Hierarchy, only: Labels, exclude: Labels) -> None:
        self.hierarchy = hierarchy
        self.inside = ~self._below(exclude or [], "exclude")
        if only:
            self.inside &= self._below(only, "only")
        if not self.inside.any():
            raise InputError("only and exclude leave no label")

    def limit(self, probs: Tensor, specific: Tensor | None) -> Tensor:
        """For one path a row, the probabilities given that it ends inside. Otherwise, the others are ruled out."""
        graph = graph_of(self.hierarchy, probs.device)
        inside = self.inside.to(probs.device)
        if not self.hierarchy.is_exclusive:
            return probs * graph.fill(inside)

        # Where the model rules out every ending inside, all of them are equally likely.
        leaves = graph.most_specific(inside)
        specific = graph.specific(graph.marginals(probs)) if specific is None else specific
        endings = specific * inside + 1e-30 * leaves
        marginals = graph.sum_below(endings / endings.sum(-1, keepdim=True))

        parents = torch.ones_like(marginals).index_copy(-1, graph.given_child, marginals[..., graph.given_parent])
        return (marginals / parents.clamp(min=1e-37)).clamp(max=1)

    def _below(self, labels: Iterable[str] | str, option: str) -> Tensor:
        named = torch.zeros(len(self.hierarchy), dtype=torch.bool)
        with at(option):
            named[[self.hierarchy.index(label) for label in ([labels] if isinstance(labels, str) else labels)]] = True
        return graph_of(self.hierarchy, named.device).accumulate(named, torch.logical_or)
