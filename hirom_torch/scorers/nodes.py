"""What scorers hand to the shared head: a few scores for each node.

The nodes are the labels, followed by a *stop node* for each inner label, which stands for "this label and none of
its children". Leaves and stop nodes are the *terminals*: a row's most specific labels.
"""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import torch
import torch.nn.functional as F
from torch import Tensor

from ..decoding.predictions import sets_at
from ..hierarchy import Hierarchy
from ..hierarchy.counts import most_specific
from ..hierarchy.passes import LabelGraph, graph_of

SATURATION = 10  # a score's second term flattens past a tenth: the first sign of a match says the most


def saturated(scores: Tensor) -> Tensor:
    return (SATURATION * scores.clamp(min=0) + 1).log()


class Scores(NamedTuple):
    """For a batch: of all nodes, or of each row's candidates and their ancestors.

    Attributes:
        values: Of shape (rows, sources, slots). The last source is the logarithm of the node's training rows.
        nodes: The node in each slot, in rising order, and after those the number of nodes. None for all nodes.
        is_candidate: Which slots count, if not all.
        points: The rows' dense features, if they have any, for their familiarity.
    """

    values: Tensor
    nodes: Tensor | None = None
    is_candidate: Tensor | None = None
    points: Tensor | None = None

    def take(self, rows: slice | Tensor) -> "Scores":
        return Scores(*(None if part is None else part[rows] for part in self))  # type: ignore[arg-type]

    def at_nodes(self, per_node: Tensor) -> Tensor:
        """From values of shape (..., nodes + 1), as `Nodes` has them, to (rows or 1, ..., slots)."""
        return per_node[None, ..., :-1] if self.nodes is None else per_node[..., self.nodes].movedim(-2, 0)

    def above(self, nodes: "Nodes") -> Tensor:
        """The slot of each node's parent, of shape (rows or 1, slots). A top label has the number of slots."""
        if self.nodes is None:
            return nodes.parent[None, :-1]

        parents = nodes.parent[self.nodes]
        return torch.where(parents < len(nodes), torch.searchsorted(self.nodes, parents), self.nodes.shape[1])

    def sets_at_candidates(self, sets: scipy.sparse.csr_array) -> Tensor:
        """From sets of nodes."""
        return sets_at(sets, self.nodes)


class Nodes:
    """A hierarchy's nodes, on the host. Tables by node have a last entry for the root and for unused slots.

    Attributes:
        label: Of each node.
        parent: Of each node. A stop node hangs under its label.
        terminal: Of each label: the label itself or its stop node.
    """

    def __init__(self, hierarchy: Hierarchy) -> None:
        self.hierarchy = hierarchy
        labels = torch.arange(len(hierarchy))
        inner = labels[~hierarchy.leaves]
        self.count = len(labels) + len(inner)

        parents = torch.tensor(hierarchy.structure.chain_parent).long() % (self.count + 1)
        self.label = F.pad(torch.cat([labels, inner]), (0, 1), value=-1)
        self.parent = F.pad(torch.cat([parents, inner]), (0, 1), value=self.count)
        self.terminal = labels.index_copy(0, inner, torch.arange(len(labels), self.count))
        self.is_terminal = F.pad(F.pad(hierarchy.leaves, (0, len(inner)), value=True), (0, 1))

    @property
    def graph(self) -> LabelGraph:
        return graph_of(self.hierarchy, self.label.device)

    def __len__(self) -> int:
        return self.count

    def target(self, closed: scipy.sparse.csr_array) -> scipy.sparse.csr_array:
        """From closed label sets to sets of nodes."""
        stop_nodes = most_specific(closed, self.hierarchy)[:, self.label[len(self.hierarchy) : -1].numpy()]
        return scipy.sparse.hstack([closed, stop_nodes], format="csr")

    def are_fine(self, closed: scipy.sparse.csr_array) -> Tensor:
        """For closed label sets, whether none stops at an inner label. Under `unknown_below` the others are coarse."""
        return torch.from_numpy(~(most_specific(closed, self.hierarchy) @ ~self.hierarchy.leaves.numpy()))

    def of_labels(self, sets: Any) -> scipy.sparse.csr_array:
        """From sets of labels, dense or sparse, to those labels and their stop nodes."""
        sets = scipy.sparse.csr_array(sets.cpu().numpy() if isinstance(sets, Tensor) else sets)
        return sets[:, self.label[:-1].numpy()]

    def below_stop_nodes(self, target: scipy.sparse.csr_array) -> scipy.sparse.csr_array:
        """For sets of nodes, those below the labels at which they stop. Under `unknown_below` they are unknown."""
        labels = len(self.hierarchy)
        below = self.lineages[:, self.label[labels:-1].numpy()].T
        return scipy.sparse.csr_array((target[:, labels:] @ below) > target)

    @cached_property
    def can_end(self) -> Tensor:
        """The leaves, and the inner labels at which training rows end."""
        can_end = self.hierarchy.leaves.clone()
        can_end[[self.hierarchy.index(name) for name in self.hierarchy.row_terminals if name]] = True
        return can_end

    @cached_property
    def lineages(self) -> scipy.sparse.csr_array:
        """For each node, itself and all its ancestors."""
        structure = self.hierarchy.structure
        own_labels = self.label[len(self.hierarchy) : -1].numpy()
        starts = np.append(structure.parent_start, len(structure.parents) + 1 + np.arange(len(own_labels)))
        parents = np.append(structure.parents, own_labels)
        edges = scipy.sparse.csr_array((np.ones(len(parents), bool), parents, starts), (self.count, self.count))

        lineages = edges + scipy.sparse.eye_array(self.count, dtype=bool, format="csr")
        for _ in range(self.hierarchy.depth.bit_length()):  # each product doubles the reach
            lineages = lineages @ lineages
        return lineages.sorted_indices()
