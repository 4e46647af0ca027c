"""A batch's probabilities, of all labels or of those that can matter, perhaps limited to some branches."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from .._util.jit import kernel
from ..errors import InputError, at
from ..hierarchy import Hierarchy
from ..hierarchy.passes import graph_of
from .kernels.threshold import keep_one_path, position_among
from .rules import decode
from .single_path import ROUNDING

UNRANKED = -1.0
SAMPLED_ENTRIES = 1 << 19  # of a batch, from which the probability of its unlisted labels is estimated
Labels = Iterable[str] | str | None


class Outside(Protocol):
    """Gives the labels without a slot their probabilities, none of which is above `highest`."""

    @property
    def highest(self) -> np.ndarray | float: ...

    def marginals(self, rows: slice) -> Tensor:
        """Of all labels."""

    def above(self, found: "Predictions", least: np.ndarray) -> dict[str, Tensor]:
        """The tensors of `found`, with a slot for each label whose marginal is above its row's `least`."""


class Predictions:
    """Tensors of shape (rows, slots), on the CPU. Give `probs` or `marginals`; whatever is left out follows.

    Attributes:
        probs: Conditional probabilities of all labels. They may be on any device, where the work is then done.
        marginals: The probability of the label in each slot.
        specific: The probability that it is one of the row's most specific labels; negative where it is not known.
        columns: The label in each slot, in the hierarchy's order, and -1 in unused slots. None for all labels.
        familiarity: Of each row, if it was asked for and the model has it.
        outside: Without it, a label that has no slot has probability 0.
    """

    columns: Tensor | None = None
    branches: "Branches | None" = None
    familiarity: np.ndarray | None = None
    outside: Outside | None = None

    def __init__(self, hierarchy: Hierarchy, **tensors: Tensor) -> None:
        self.hierarchy = hierarchy
        self.tensors = tensors
        vars(self).update(tensors)

    def __len__(self) -> int:
        return len(next(iter(self.tensors.values())))

    @cached_property
    def probs(self) -> Tensor:
        return graph_of(self.hierarchy, self.marginals.device).conditionals(self.dense().marginals)

    @cached_property
    def marginals(self) -> Tensor:
        return graph_of(self.hierarchy, self.probs.device).marginals(self.probs).cpu()

    @cached_property
    def specific(self) -> Tensor:
        return graph_of(self.hierarchy, self.probs.device).specific(self.marginals.to(self.probs.device)).cpu()

    @cached_property
    def labels(self) -> Tensor:
        """`columns`, also where all labels have a slot."""
        return torch.arange(len(self.hierarchy)).expand(len(self), -1) if self.columns is None else self.columns

    def decode(self, **decoding: Any) -> Tensor:
        """Which slots `model.decode` would choose."""
        if "probs" not in self.tensors and goes_by_threshold(self.hierarchy, **decoding):
            return self._above(1 / (1 + decoding["miss_cost"]), decoding["rule"])

        pred = decode(self.probs, self.hierarchy, **decoding).cpu()
        if self.columns is not None:
            return pred.gather(1, self.columns.clamp(min=0)) & (self.columns >= 0)
        if self.branches is None:
            return pred

        # A label above the branches is no answer by itself.
        inside = pred & self.branches.inside
        is_filled = decoding["rule"].startswith("complete") and "" not in self.hierarchy.row_terminals
        if is_filled or self.hierarchy.is_exclusive or decoding["rule"] == "non_empty":
            inside |= torch.zeros_like(pred).scatter_(1, self.first(), ~inside.any(1, keepdim=True))
        return graph_of(self.hierarchy, pred.device).fill(inside)

    def dense(self) -> "Predictions":
        """With a slot for every label."""
        if self.columns is None:
            return self

        marginals = self.outside.marginals(slice(None)) if self.outside else self._spread(self.marginals)
        return Predictions(self.hierarchy, marginals=marginals, specific=self._spread(self.specific))

    def down_to(self, threshold: float) -> "Predictions":
        """With a slot for every label that a rule can choose at this threshold, or to fill an empty answer."""
        if self.outside is None:
            return self

        # Just below it, so that rounding leaves the decision to the rule.
        least = np.minimum(self.marginals.numpy().max(1, initial=0), threshold, dtype=float) * (1 - 1e-6)
        return self if (least >= self.outside.highest).all() else self._with(self.outside.above(self, least))

    def unlisted(self) -> Tensor:
        """For each label, about the sum over the rows of the probability that their slots leave out."""
        if self.outside is None or not len(self):
            return torch.zeros(())

        rows = slice(None, None, max(1, len(self) * len(self.hierarchy) // SAMPLED_ENTRIES))
        return (self.outside.marginals(rows) - self.take(rows).dense().marginals).mean(0) * len(self)

    def within(self, branches: "Branches") -> "Predictions":
        is_own = "specific" in self.tensors
        if not self.hierarchy.is_exclusive:
            limited = Predictions(self.hierarchy, probs=branches.limit(self.probs))
            specific = (self if is_own else limited).specific
        else:
            terminals = graph_of(self.hierarchy, self.marginals.device).specific(self.marginals) if is_own else None
            probs, specific = branches.given_inside(self.specific, terminals)
            limited = Predictions(self.hierarchy, probs=probs.to(self.probs.device))

        limited.specific = specific.masked_fill(~branches.inside, UNRANKED)
        limited.branches = branches
        return limited

    def take(self, rows: Tensor | slice) -> "Predictions":
        return Predictions(self.hierarchy, **{name: tensor[rows] for name, tensor in self.tensors.items()})

    def with_all_ranked(self, scores: Tensor) -> "Predictions":
        """With a slot for every label. Those that had none are ranked by these scores, of shape (rows, labels)."""
        has_slot = self._spread(torch.ones_like(self.specific)) > 0
        dense = self.dense()
        return Predictions(self.hierarchy, marginals=dense.marginals, specific=dense.specific.where(has_slot, scores))

    def with_ranked(self, probabilities: Tensor, labels: Tensor) -> "Predictions":
        """Those of each row's `labels` that had no slot get these probabilities, to be ranked by."""
        is_candidate = self._are_candidates(np.arange(len(labels))[:, None], labels.numpy())
        is_new = (labels >= 0) & torch.from_numpy(~is_candidate)
        return self._with_candidates(torch.where(is_new, labels, -1), torch.where(is_new, probabilities, UNRANKED))

    def including(self, sets: scipy.sparse.csr_array) -> "Predictions":
        """With a slot for every label of `sets`. Those that had none get probability 0."""
        if self.columns is None:
            return self

        rows, labels = sets.nonzero()
        is_new = ~self._are_candidates(rows, labels)
        rows = rows[is_new]

        indices = np.arange(len(rows)) - np.searchsorted(rows, rows)
        added = torch.full((sets.shape[0], int(indices.max(initial=-1)) + 1), -1)
        added.numpy()[rows, indices] = labels[is_new]
        return self._with_candidates(added, torch.full(added.shape, UNRANKED))

    def at_candidates(self, per_label: Tensor) -> Tensor:
        return per_label if self.columns is None else per_label[self.columns]

    def sets_at_candidates(self, sets: scipy.sparse.csr_array) -> Tensor:
        return sets_at(sets, self.columns)

    def as_sets(self, pred: Tensor) -> scipy.sparse.csr_array:
        """The inverse of `sets_at_candidates`."""
        rows, indices = np.nonzero(pred.numpy())
        labels = self.labels.numpy()[rows, indices]
        return scipy.sparse.csr_array((np.ones(len(rows), bool), (rows, labels)), (len(pred), len(self.hierarchy)))

    def at(self, values: Tensor, labels: Tensor) -> Tensor:
        """From values in these slots, those of some `labels` for each row. One that has no slot, as -1, gets 0."""
        if self.columns is None:
            return values.gather(1, labels.clamp(min=0)) * (labels >= 0)

        is_there, indices = (self.columns[:, None] == labels[..., None]).max(2)
        return values.gather(1, indices) * (is_there & (labels >= 0))

    def first(self) -> Tensor:
        """Each row's likeliest most specific label, of shape (rows, 1)."""
        return self.labels.gather(1, self.specific.argmax(1, keepdim=True))

    def chosen(self, pred: Tensor, most_specific: bool = True) -> list[list[tuple[int, float]]]:
        """Each row's labels in the hierarchy's order, with their marginals."""
        rows, indices = np.array(np.nonzero(pred.numpy()))  # one layout, or the kernel would be compiled twice
        labels = indices if self.columns is None else self.columns.numpy()[rows, indices]
        structure = self.hierarchy.structure
        kept = _have_no_child(rows, labels, structure.parent_start, structure.parents) if most_specific else slice(None)

        found: list[list[tuple[int, float]]] = [[] for _ in range(len(pred))]
        marginals = self.marginals.numpy()[rows, indices]
        for row, label, marginal in zip(*(values[kept].tolist() for values in (rows, labels, marginals))):
            found[row].append((label, marginal))
        return found

    def ranked(self, k: int) -> list[list[tuple[int, float]]]:
        """Each row's `k` likeliest most specific labels, with that probability."""
        values, indices = self.specific.topk(min(k, self.specific.shape[1]))
        labels = self.labels.gather(1, indices)
        return [[pair for pair in zip(*row) if pair[1] >= 0] for row in zip(labels.tolist(), values.tolist())]

    def _above(self, threshold: float, rule: str) -> Tensor:
        marginals = self.marginals.numpy()
        pred = marginals > np.float64(threshold)
        if rule == "non_empty":  # a top label comes first among equals
            pred[np.arange(len(pred)), marginals.argmax(1)] = True
        if rule != "one_path":
            return torch.from_numpy(pred)

        columns = np.arange(marginals.shape[1])[None] if self.columns is None else self.columns.numpy()
        tree = (self.hierarchy.structure.main_parent, self.hierarchy.cost_array)
        keep_one_path(pred, columns, marginals, *tree, threshold, ROUNDING)
        return torch.from_numpy(pred)

    def _with_candidates(self, added: Tensor, specific: Tensor) -> "Predictions":
        more = {"columns": added, "marginals": torch.zeros(added.shape), "specific": specific}
        return self._with({name: torch.cat([self.tensors[name], more[name]], 1) for name in more})

    def _with(self, tensors: dict[str, Tensor]) -> "Predictions":
        found = Predictions(self.hierarchy, **tensors)
        found.outside = self.outside
        return found

    def _spread(self, values: Tensor) -> Tensor:
        """From these slots to all labels."""
        labels = len(self.hierarchy)
        indices = self.tensors["columns"] % (labels + 1)
        return values.new_zeros(len(self), labels + 1).scatter_(1, indices, values)[:, :-1]

    def _are_candidates(self, rows: np.ndarray, labels: np.ndarray) -> np.ndarray:
        width = len(self.hierarchy) + 1
        candidates = np.arange(len(self))[:, None] * width + self.tensors["columns"].numpy()
        return np.isin(rows.astype(np.int64) * width + labels, candidates)


def goes_by_threshold(hierarchy: Hierarchy, miss_cost: Any, rule: str, time_limit: Any = None, **options: Any) -> bool:
    """Whether the answer lies among the labels whose marginals pass one threshold, and needs no others."""
    rules = ["hirom", "non_empty", *["one_path"] * (hierarchy.is_exclusive and hierarchy.is_tree)]
    has_own_prices = hierarchy.confusion_costs or any(value is not None for value in options.values())
    return rule in rules and isinstance(miss_cost, float) and not has_own_prices


def sets_at(sets: scipy.sparse.csr_array, columns: Tensor | None) -> Tensor:
    """Whether each row's set has each of the row's `columns`, which are all by default. Unused ones are in none."""
    if columns is None:
        return torch.from_numpy(sets.toarray())

    width = sets.shape[1] + 1
    rows, members = sets.nonzero()
    keys = np.arange(len(columns))[:, None] * width + columns.numpy()
    return torch.from_numpy(np.isin(keys, rows.astype(np.int64) * width + members))


@kernel
def _have_no_child(rows: np.ndarray, labels: np.ndarray, parent_start: np.ndarray, parents: np.ndarray) -> np.ndarray:
    """For closed sets of labels, in the order of their rows, and within a row in the hierarchy's."""
    is_last = np.ones(len(labels), np.bool_)
    first = 0
    for index, label in enumerate(labels):
        first = first if rows[index] == rows[first] else index
        for edge in range(parent_start[label], parent_start[label + 1]):
            is_last[position_among(labels, first, index, parents[edge])] = False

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

    def limit(self, probs: Tensor) -> Tensor:
        """For several paths a row: the other labels are ruled out."""
        return probs * graph_of(self.hierarchy, probs.device).fill(self.inside.to(probs.device))

    def given_inside(self, specific: Tensor, terminals: Tensor | None) -> tuple[Tensor, Tensor]:
        """For one path a row: its `probs` and `specific`, given that it ends inside.

        Outside the candidates, `specific` only ranks, and the `terminals` have the probabilities. They do not look
        at the row, so where no candidate is inside, the ranking decides.
        """
        graph = graph_of(self.hierarchy, specific.device)

        # Where the model rules out every terminal inside, all of them are equally likely.
        specific = specific * self.inside + 1e-30 * graph.most_specific(self.inside)
        weights = specific
        if terminals is not None:
            best, first = specific.max(1, keepdim=True)
            is_candidate = torch.isclose(terminals.gather(1, first), best, rtol=0.01, atol=0)
            weights = torch.where(is_candidate, torch.maximum(terminals * self.inside, specific), specific)

        total = weights.sum(1, keepdim=True)
        return graph.conditionals(graph.sum_below(weights / total)), specific / total

    def _below(self, labels: Iterable[str] | str, option: str) -> Tensor:
        named = torch.zeros(len(self.hierarchy), dtype=torch.bool)
        with at(option):
            named[[self.hierarchy.index(label) for label in ([labels] if isinstance(labels, str) else labels)]] = True
        return graph_of(self.hierarchy, named.device).accumulate(named, torch.logical_or)
