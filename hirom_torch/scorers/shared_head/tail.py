"""The probabilities of the labels outside a row's candidates, which follow their rates in the training rows."""

import heapq
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..._util.jit import kernel
from ...decoding.predictions import UNRANKED, Predictions
from ...hierarchy import Structure
from ..nodes import Nodes
from ..sparse_weights import Solved
from .compiled import MOST_SHARE

PRIOR_ROWS = 0.3  # added to each label's rows
HIGHEST = 0.1  # that the tail gives a label among several, so that no usual miss cost has to look at it


class Tail(Solved):
    """With several paths a row, a label is at least `strength` times as likely, given its parent, as in training.
    Below a label that is no candidate, nothing speaks against its children, and they keep their whole rates. And
    whatever its parent's probability, a label keeps the share `of_blind` of its rate among all rows.

    With one path, the terminals that are no candidates get the share `strength` of what the first answer leaves,
    and the share `of_blind` however sure that is.

    Attributes:
        rates: Of each label given its parent; or with one path, the share of the rows that end at it.
    """

    def __init__(self, nodes: Nodes, strength: float, of_blind: float = 0.0) -> None:
        super().__init__()
        self.nodes = nodes
        self.is_exclusive = nodes.hierarchy.is_exclusive
        self.strength = float(strength)
        self.of_blind = float(of_blind)

    @property
    def config(self) -> dict[str, float]:
        return {"strength": self.strength, "of_blind": self.of_blind}

    @classmethod
    def of(cls, nodes: Nodes, label_counts: Tensor, unknown_below: bool, **config: float) -> Self:
        tail, graph, leaves = cls(nodes, **config), nodes.graph, nodes.hierarchy.leaves
        positives, eligible = label_counts.cpu().double()
        if tail.is_exclusive:
            ending = graph.terminals(positives).clamp(min=0) * (leaves | (not unknown_below))
            rates = F.normalize(ending + PRIOR_ROWS * leaves, p=1, dim=0)
        else:
            siblings = torch.bincount(graph.chain_parent)[graph.chain_parent]
            rates = (positives + PRIOR_ROWS) / (eligible + PRIOR_ROWS * (siblings + 1))

        tail.keep(rates=rates.float().clamp(max=1))
        return tail

    def check(self) -> None:
        if self.rates.shape != (len(self.nodes.hierarchy),):
            raise ValueError("the tail must have one rate for each label")

    def _apply(self, *args: Any, **options: Any) -> Self:
        """It stays on the host, as the scorers do."""
        return self

    def raised(self, marginals: Tensor) -> Tensor:
        """For several paths a row, from the candidates' marginals among all labels to those with the tail."""
        graph = self.nodes.graph
        is_below_candidate = F.pad(marginals, (0, 1), value=1.0).index_select(-1, graph.chain_parent) > 0
        floors = (self.strength * self.rates).clamp(max=HIGHEST)
        probs = torch.where(is_below_candidate, torch.maximum(graph.conditionals(marginals), floors), self.rates)
        return torch.maximum(graph.marginals(probs), self._least_marginals())

    def shared_out(self, terminals: Tensor, is_outside: Tensor) -> Tensor:
        """For one path a row, from the probabilities that it ends at each label to those with the tail."""
        outside = self.rates * is_outside
        total = outside.sum(-1, keepdim=True)
        share = self.share(terminals, total)
        return (1 - share) * terminals + share * outside / total.clamp(min=1e-12)

    def share(self, terminals: Tensor, outside_rate: Tensor | None = None) -> Tensor:
        """Of each row's one path."""
        share = (self.of_blind + self.strength * doubt_of(terminals)).clamp(max=MOST_SHARE)
        return share if outside_rate is None else share * (outside_rate * 1e4).clamp(max=1)

    @cached_property
    def tables(self) -> "_Tables":
        chain_parent = self.nodes.hierarchy.structure.chain_parent
        rates = (self.nodes.graph.sum_below(self.rates) if self.is_exclusive else self.rates).numpy()
        floors = np.minimum(self.strength * rates, HIGHEST, dtype=np.float32)

        child_start = np.append(0, np.bincount(chain_parent + 1, minlength=len(rates) + 1).cumsum())
        blind = self._least_marginals().numpy() * (not self.is_exclusive)
        chains = (child_start, np.lexsort((-rates, chain_parent)), chain_parent.astype(np.int64))
        return _Tables(rates, floors, blind, np.argsort(-blind), *chains)

    @cached_property
    def highest_rate(self) -> float:
        return float(self.tables.rates.max())

    def _least_marginals(self) -> Tensor:
        return (self.of_blind * self.nodes.graph.marginals(self.rates)).clamp(max=HIGHEST)


def doubt_of(terminals: Tensor) -> Tensor:
    """What the first answer leaves of one path's probability. That answer may be the empty one."""
    first = torch.maximum(terminals.amax(-1, keepdim=True), 1 - terminals.sum(-1, keepdim=True))
    return (1 - first).clamp(min=0)


class _Tables(NamedTuple):
    """With one path a row, `rates` are of the rows that end at or below each label.

    The children of each label's chain come after the root's, and the likeliest first.
    """

    rates: np.ndarray
    floors: np.ndarray
    blind: np.ndarray
    by_blind: np.ndarray
    child_start: np.ndarray
    children: np.ndarray
    chain_parent: np.ndarray


class RowsTail(NamedTuple):
    """The tail of one batch, as its `Predictions.outside`.

    Attributes:
        candidates: Without the labels outside.
        scale: With one path a row, what each row multiplies the rates of those labels by.
        highest: No label outside has a higher marginal, in each row or in all.
    """

    tail: Tail
    candidates: Predictions
    scale: np.ndarray
    highest: np.ndarray | float

    def marginals(self, rows: slice) -> Tensor:
        own = self.candidates.take(rows).dense().marginals
        if self.tail.is_exclusive:
            return own.where(own > 0, torch.from_numpy(self.scale[rows, None] * self.tail.tables.rates))
        return self.tail.raised(own)

    def above(self, found: Predictions, least: np.ndarray) -> dict[str, Tensor]:
        assert found.columns is not None
        slots = (np.ascontiguousarray(own.numpy()) for own in (found.columns, found.marginals, found.specific))
        settings = (self.tail.is_exclusive, self.tail.tables, found.hierarchy.structure)
        rows, *entries = map(np.asarray, _descend(*slots, least, self.scale, *settings))

        indices = np.arange(len(rows)) - rows.searchsorted(rows)
        shape = (len(found), indices.max(initial=0) + 1)
        tensors = {"columns": torch.full(shape, -1), "marginals": torch.zeros(shape)}
        tensors["specific"] = torch.full(shape, UNRANKED)
        for tensor, values in zip(tensors.values(), entries):
            tensor.numpy()[rows, indices] = values
        return tensors


@kernel
def _descend(
    columns: np.ndarray,
    marginals: np.ndarray,
    specific: np.ndarray,
    least: np.ndarray,
    scale: np.ndarray,
    is_exclusive: bool,
    tables: _Tables,
    graph: Structure,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The row, label, marginal and `specific` of each slot and of each other label above `least`, parents first."""
    rates, floors, blind, by_blind, child_start, children, chain_parent = tables
    has_row = np.zeros(len(rates) + 1, np.int32)  # the last row, from 1, that has the label. The root comes last.
    slot_of = np.empty(len(has_row), np.int32)
    given, chained, capped = np.empty(len(has_row)), np.empty(len(has_row)), np.empty(len(has_row))
    given[-1] = chained[-1] = capped[-1] = 1

    found = [(0, 0, 0.0, 0.0)][:0]
    for row in range(len(columns)):
        waiting = [-1]
        has_row[-1] = row + 1
        for slot, label in enumerate(columns[row]):
            if label >= 0:
                has_row[label], slot_of[label], given[label] = row + 1, slot, marginals[row, slot]
                heapq.heappush(waiting, label)
        for label in by_blind:
            if blind[label] <= least[row]:
                break
            if has_row[label] <= row:
                has_row[label], slot_of[label], given[label] = row + 1, -1, 0
                heapq.heappush(waiting, label)

        while waiting:
            label = heapq.heappop(waiting)
            if label >= 0:
                parent = chain_parent[label]
                if is_exclusive:
                    chained[label] = given[label] if given[label] > 0 else scale[row] * rates[label]
                elif has_row[parent] <= row:
                    chained[label] = 0
                elif given[parent] > 0:
                    chained[label] = chained[parent] * max(given[label] / given[parent], floors[label])
                else:
                    chained[label] = chained[parent] * rates[label]

                capped[label] = chained[label]
                for parent in graph.parents[graph.parent_start[label] : graph.parent_start[label + 1]]:
                    capped[label] = min(capped[label], capped[parent] if has_row[parent] > row else 0)

                slot, marginal = slot_of[label], max(capped[label], blind[label])
                if slot >= 0 or marginal > least[row]:
                    found.append((row, label, marginal, float(specific[row, slot]) if slot >= 0 else UNRANKED))
                if capped[label] <= least[row]:
                    continue

            factor = scale[row] if is_exclusive else chained[label]
            steps = floors if given[label] > 0 and not is_exclusive else rates
            for child in children[child_start[label + 1] : child_start[label + 2]]:
                if factor * steps[child] <= least[row]:
                    break
                if has_row[child] <= row:
                    has_row[child], slot_of[child], given[child] = row + 1, -1, 0
                    heapq.heappush(waiting, child)

    rows, labels = np.empty(len(found), np.int64), np.empty(len(found), np.int64)
    values, ranked = np.empty(len(found), np.float32), np.empty(len(found), np.float32)
    for index, entry in enumerate(found):
        rows[index], labels[index], values[index], ranked[index] = entry
    return rows, labels, values, ranked
