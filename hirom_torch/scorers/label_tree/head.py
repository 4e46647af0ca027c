"""A probabilistic label tree: the head for very many labels."""

from typing import Any

import numpy as np
import scipy.sparse
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._util import limits
from ..._util.checks import is_capturing
from ..._util.jit import in_threads
from ...decoding.predictions import UNRANKED
from ...heads.base import Head
from ...hierarchy import Hierarchy
from ..logistic import fit_logistic
from ..nodes import saturated
from ..sparse_weights import SparseWeights
from .descent import Tree, descend_rows

LEVELS = 6  # deeper ones share the last level's weights
TRAITS = 4
START = (-4.0, 1.0, 1.5)  # the bias, and the weights of an SVM's score and of its saturating transform
ROWS_PER_THREAD = 8


class TreeScores(SparseWeights):
    """A descent reads its weights without running it."""

    def __init__(self, matrix: Any = None, bias: np.ndarray | None = None, **config: Any) -> None:
        super().__init__(matrix, bias)
        self.config = config

    def forward(self, bags: Any) -> Tensor:
        if not is_capturing():
            limits.check_dense(len(bags[1]), len(self.bias))
        return self.product(bags)


class TreeHead(Head):
    """Turns a score for each node into its probability given its parent. Nodes are labels and hidden groups.

    A group is on when any of its members is, so a label's conditional probability is the product over the
    groups between it and its parent. The hierarchy, the costs and every answer know only the labels.

    Args:
        width: The number of nodes. They are numbered level by level, and siblings stand together.
        group_depth: The most groups between a label and its parent.

    Attributes:
        parent: Of each node; -1 is the root.
        traits: Of each node: 1, and the logarithms of its rows, its parent's, and those that stop at its parent.
        weight: For each level, of a constant, the score and its saturating transform, each times each trait.
        can_stop: For each node and last for the root, whether a training row had it and none of its children.
    """

    parent: Tensor
    node_of_label: Tensor
    traits: Tensor
    can_stop: Tensor
    level: Tensor
    chains: Tensor
    child_start: np.ndarray
    label_of_node: np.ndarray

    def __init__(self, hierarchy: Hierarchy, width: int, members: int = 1, group_depth: int = 0) -> None:
        super().__init__(hierarchy, width, members)
        self.config = {"group_depth": group_depth}
        self.out_features = width
        self.weight = nn.Parameter(torch.zeros(LEVELS, len(START), TRAITS))
        self.weight.data[..., 0] = torch.tensor(START)

        by_node = torch.zeros(width, dtype=torch.int64)
        chains = torch.zeros(group_depth + 1, len(hierarchy), dtype=torch.int64)
        self.keep(parent=by_node, node_of_label=chains[0].clone())
        self.keep(traits=torch.zeros(width, TRAITS), can_stop=torch.zeros(width + 1, dtype=torch.bool))
        self.keep(False, level=by_node.clone(), chains=chains)
        self.register_load_state_dict_post_hook(_index_nodes)

    def set_nodes(self, parent: np.ndarray, node_of_label: np.ndarray) -> None:
        self.parent.copy_(torch.from_numpy(parent))
        self.node_of_label.copy_(torch.from_numpy(node_of_label))
        _index_nodes(self)

    def set_traits(self, node_target: scipy.sparse.csr_array) -> None:
        """From the training rows' `node_target`."""
        rows_with = np.append(node_target.sum(0), node_target.shape[0])
        parent = self.parent.numpy()
        stopping = rows_with - np.roll((node_target @ self.children_of.T).sum(0), -1)

        logarithms = np.log1p([rows_with[:-1], rows_with[parent], stopping[parent]]).T
        self.traits.copy_(F.pad(torch.from_numpy(logarithms / 5), (1, 0), value=1.0))
        self.can_stop.copy_(torch.from_numpy(stopping > 0))

    def node_target(self, target: scipy.sparse.csr_array) -> scipy.sparse.csr_array:
        """The true labels' nodes, and the groups above them."""
        chains = self.chains.cpu().numpy().T
        is_node = chains < self.width
        starts = np.append(0, is_node.sum(1).cumsum())
        nodes_of = scipy.sparse.csr_array(
            (np.ones(starts[-1], bool), chains[is_node], starts), (len(chains), self.width)
        )
        return (target @ nodes_of).sorted_indices()

    @property
    def children_of(self) -> scipy.sparse.csr_array:
        """Of the root, and then of each node."""
        return scipy.sparse.csr_array((np.ones(self.width, bool), np.arange(self.width), self.child_start))

    def as_arrays(self, can_end: Tensor) -> Tree:
        level = self.level.numpy()
        by_level = self.weight.data.numpy()[np.arange(level[-1] + 1).clip(max=LEVELS - 1)]
        nodes = (self.parent.numpy(), self.child_start, self.label_of_node, self.node_of_label.numpy(), level)
        return Tree(*nodes, self.traits.numpy(), by_level, can_end.numpy())

    def descend(
        self, scores: TreeScores, bags: Any, k: int, can_end: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Each row's `k` likeliest most specific labels of those that `can_end`, and whatever it meets on the way.

        Returns the labels, their marginals, and the probability that each is a most specific one.
        """
        can_end = torch.ones(len(self.hierarchy), dtype=torch.bool) if can_end is None else can_end
        checked, rows = scores.checked(bags), len(bags[1])
        given = (scores.arrays(), self.as_arrays(can_end), self.hierarchy.structure, max(k, 1))

        threads = min(torch.get_num_threads(), rows // ROWS_PER_THREAD)
        parts = in_threads(lambda own: descend_rows(checked.take(own), *given), rows, threads)
        sizes, lines = map(np.concatenate, zip(*parts))

        table = np.empty((3, rows, max(1, sizes.max(initial=0))), np.float32)
        table.T[:] = (-1, 0, UNRANKED)
        table[:, np.arange(table.shape[2]) < sizes[:, None]] = lines.T

        labels, marginals, specific = torch.from_numpy(table)
        return labels.long(), marginals, specific

    def member_outputs(self, features: Tensor) -> Tensor:
        weight = self.weight[self.level.clamp(max=LEVELS - 1)]
        bias, linear, saturating = (weight * self.traits[:, None]).to(features.dtype).sum(2).unbind(1)
        return (bias + linear * features + saturating * saturated(features))[None]

    def probs(self, outputs: Tensor) -> Tensor:
        node_probs = F.pad(self.node_probs(outputs), (0, 1), value=1.0)
        probs = node_probs.index_select(-1, self.chains[0])
        for groups in self.chains.unbind()[1:]:  # a .pt2 file cannot hold the rows of an empty slice
            probs = probs * node_probs.index_select(-1, groups)
        return probs

    def logits(self, outputs: Tensor) -> Tensor:
        return self.probs(outputs).logit(eps=1e-7)

    def fit_weights(self, nodes: Tensor, scores: Tensor, truth: Tensor, weights: Tensor) -> None:
        """To some nodes of held-out rows that have those nodes' parents."""
        levels = self.level[nodes].clamp(max=LEVELS - 1)
        for level, weight in enumerate(self.weight.data):
            own = levels == level
            terms = torch.stack([torch.ones_like(scores[own]), scores[own], saturated(scores[own])], dim=1)
            inputs = (terms[:, :, None] * self.traits[nodes[own], None]).flatten(1)
            weight[:] = fit_logistic(inputs, truth[own], weights[own], weight.flatten()).view_as(weight)

    def node_probs(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()


def _index_nodes(head: Any, _: Any = None) -> None:
    """The descent checks no bounds, so a folder with altered nodes must not reach it."""
    parent = head.parent.cpu().numpy()
    node_of_label = head.node_of_label.cpu().numpy()
    numbers = np.arange(len(parent))
    if parent[0] != -1 or (np.diff(parent) < 0).any() or (parent >= numbers).any():
        raise ValueError("the tree's nodes are out of order")
    if not 0 <= node_of_label.min() <= node_of_label.max() < len(parent):
        raise ValueError("a label has no node")

    head.child_start = np.searchsorted(parent, np.arange(-1, len(parent) + 1))
    head.label_of_node = np.full(len(parent) + 1, -1)
    head.label_of_node[node_of_label] = np.arange(len(node_of_label))

    level_ends = [int(head.child_start[1])]
    while level_ends[-1] < len(parent):
        level_ends.append(int(head.child_start[level_ends[-1] + 1]))
    head.level.copy_(torch.from_numpy(np.searchsorted(level_ends, numbers, side="right")))

    # The place after the last node stands for "no group".
    is_group = np.append(head.label_of_node[:-1] < 0, False)
    group_above = np.append(np.where(is_group[parent], parent, len(parent)), len(parent))
    chain = node_of_label
    for row in head.chains:
        row.copy_(torch.from_numpy(chain))
        chain = group_above[chain]
