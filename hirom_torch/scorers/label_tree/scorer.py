"""The label tree as a scorer. Its time follows the true labels, and not all labels."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
import scipy.sparse
import torch
import torch.nn.functional as F
from torch import Tensor

from ..._util.progress import log
from ...batch import as_evidence
from ...inputs.bags import as_bags
from ..base import LOG_ODDS_RANGE, Changes, Entries, Features, Fold, Prior, Scorer, TrainingSet, as_score
from ..nodes import Nodes
from ..svm_solver import BLOCK, Block, Settings, Svms, fit_svms
from .descent import score_families
from .head import TreeHead, TreeScores
from .nodes import TreeNodes, build_nodes, moved_nodes, profiles

CANDIDATES = (6, 30)  # the fewest and the most labels a row, and two more for each that a training row has
CANDIDATES_TIMES_LABELS = 100_000  # more candidates rank better, but each costs more time in a larger tree
MOST_WEIGHED_ENTRIES = 2_000_000
COST = 0.5
PASSES = 3
SHARE_OF_LARGEST = 0.4

# The least weight kept, in units of a typical feature's value. A sequence's evidence is spread over many k-mers.
SMALLEST_WEIGHT = 1.6
SMALLEST_WEIGHT_OF_KMERS = 0.7


class LabelTree(Scorer):
    """The tree's probability of each node, down to that of the row's last listed label. Smaller ones score 0."""

    priors = [Prior(LOG_ODDS_RANGE)]
    gives_entries = True
    familiar_source = 0
    reads_embedding = False

    def __init__(self, nodes: Nodes, **config: Any) -> None:
        super().__init__(nodes, **config)
        self.scores = TreeScores()
        if "width" in config:
            self.head = TreeHead(nodes.hierarchy, config["width"], group_depth=config["group_depth"])

    @classmethod
    def suits(cls, training: TrainingSet) -> bool:
        return training.bags is not None and training.is_large

    @classmethod
    def cross_fit(cls, training: TrainingSet, folds: Sequence[Fold]) -> list[Self]:
        """The first fold finds the groups, and the weights that turn an SVM's score into a probability."""
        first = cls.fitted(training.take(folds[0].learn))
        first._weigh(folds[0].held)
        return [first, *(first._solved_anew(training.take(fold.learn)) for fold in folds[1:])]

    def fit(self, training: TrainingSet) -> None:
        x, target = _with_names(training)
        tree = build_nodes(self.nodes.hierarchy, partial(profiles, target.T.tocsr(), x))
        if groups := len(tree.parent) - len(self.nodes.hierarchy):
            log.info("The label tree has %s hidden groups.", f"{groups:,}")
        self._solve(training, tree, x, target)

    def refit(self, training: TrainingSet) -> Self:
        return self if self.learned_rows == len(training) else self._solved_anew(training)

    def updated(self, training: TrainingSet, changes: Changes) -> Self:
        hierarchy = training.nodes.hierarchy
        tree, earlier = moved_nodes(self._tree(), hierarchy, changes.nodes[: len(hierarchy)])
        node_map = changes._replace(nodes=earlier, earlier_nodes=self.head.width).node_map()
        start = Svms(changes.feature_map() @ self.scores.matrix() @ node_map, self.scores.bias.numpy() @ node_map)

        scorer = type(self)(training.nodes)
        scorer._solve(training, tree, *_with_names(training, changes.nodes[: len(hierarchy)] < 0), start)
        scorer.config["listed"] = self.config["listed"]
        scorer.head.weight.data.copy_(self.head.weight)

        kept = np.flatnonzero(earlier >= 0)
        scorer.head.traits[kept] = torch.maximum(scorer.head.traits[kept], self.head.traits[earlier[kept]])
        return scorer

    def forward(self, features: Features) -> Tensor:
        marginals = self._marginals(features)
        specific = self.head.graph.specific(marginals)

        stop_nodes = specific.index_select(1, self.nodes.label[marginals.shape[1] : -1])
        probabilities = torch.cat([marginals, stop_nodes], dim=1)
        return (as_score(probabilities) * (probabilities > self._least(specific)))[:, None]

    def entries(self, features: Features) -> Entries:
        labels, marginals, specific = self.head.descend(self.scores, features.bags, self.config["listed"] + 1)
        terminals = self.nodes.terminal[labels]
        nodes = torch.cat([labels, terminals], dim=1)
        probabilities = torch.cat([marginals, specific * (terminals != labels)], dim=1)

        scores = as_score(probabilities) * (probabilities > self._least(specific))
        rows, indices = scores.nonzero().T
        return Entries(rows, nodes[rows, indices], scores[rows, indices, None])

    def likeliest(self, features: Features, k: int, can_end: Tensor) -> tuple[Tensor, Tensor]:
        if k == len(self.nodes.hierarchy) or not self.scores.can_use_kernel():
            return (self.head.graph.specific(self._marginals(features)) * can_end).topk(k)

        labels, _, specific = self.head.descend(self.scores, features.bags, k, can_end)
        probabilities, indices = (specific * can_end[labels]).topk(min(k, specific.shape[1]))
        return probabilities, labels.gather(1, indices)

    def _marginals(self, features: Features) -> Tensor:
        return self.head.graph.marginals(self.head.probs(self.head(self.scores(features.bags))))

    def _solved_anew(self, training: TrainingSet) -> Self:
        """With the same groups and weights."""
        scorer = type(self)(training.nodes)
        scorer._solve(training, self._tree(), *_with_names(training))
        scorer.head.weight.data.copy_(self.head.weight)
        return scorer

    def _least(self, specific: Tensor) -> Tensor:
        """Just above the first that is not listed, so that rounding decides nothing."""
        wanted = self.config["listed"] + 1
        return 1.001 * F.pad(specific, (0, wanted)).topk(wanted).values[:, -1:]

    def _tree(self) -> TreeNodes:
        return TreeNodes(self.head.parent.numpy(), self.head.node_of_label.numpy(), self.config["group_depth"])

    def _solve(self, training: TrainingSet, tree: TreeNodes, x: Any, target: Any, start: Svms | None = None) -> None:
        candidates = int(np.clip(CANDIDATES_TIMES_LABELS // len(self.nodes.hierarchy), *CANDIDATES))
        candidates += 2 * training.terminals.nnz // len(training)
        self.config |= {"width": len(tree.parent), "group_depth": tree.group_depth, "listed": candidates}
        self.head = TreeHead(self.nodes.hierarchy, len(tree.parent), group_depth=tree.group_depth)
        self.head.set_nodes(tree.parent, tree.node_of_label)

        node_target = self.head.node_target(target)
        self.head.set_traits(node_target[: len(training)])

        smallest = SMALLEST_WEIGHT_OF_KMERS if training.keeps_whole_rows else SMALLEST_WEIGHT
        row_weights = np.pad(
            training.row_weights, (0, x.shape[0] - len(training)), constant_values=training.all_rows / len(training)
        )
        unknown = self._unknown_nodes(training)
        unknown.resize(node_target.shape)

        settings = Settings(PASSES, smallest * (x.shape[0] / x.nnz) ** 0.5, SHARE_OF_LARGEST)
        rows_of = node_target.tocsc()
        blocks = list(_blocks(rows_of, self.head.child_start, training.unknown_below))
        self.scores = TreeScores(*fit_svms(x, rows_of, unknown.tocsc(), COST * row_weights, blocks, settings, start))

    def _unknown_nodes(self, training: TrainingSet) -> scipy.sparse.csr_array:
        """A group is not known if one of its members is not, unless another is on."""
        if training.marked_unknown is None:
            return scipy.sparse.csr_array((len(training), self.head.width), dtype=bool)

        true = self.head.node_target(training.target[:, : len(self.nodes.hierarchy)])
        return self.head.node_target(training.marked_unknown) > true

    def _weigh(self, held: TrainingSet) -> None:
        """On the children of each row's true nodes, which is all that the masked loss looks at."""
        children, starts = self.head.children_of, self.head.child_start
        true = self.head.node_target(held.target[:, : len(self.nodes.hierarchy)])
        opened = (true @ children.T)[:, 1:] if held.unknown_below else true  # as in `_blocks`
        opened = scipy.sparse.hstack([np.ones((len(held), 1), bool), opened], format="csr").sorted_indices()
        opened = opened[: (opened @ np.diff(starts)).cumsum().searchsorted(MOST_WEIGHED_ENTRIES) + 1]

        rows, parents = opened.nonzero()
        bags = self.scores.checked(as_bags(held.bags))
        scores = score_families(bags, self.scores.arrays(), rows, starts[parents], np.diff(starts)[parents])

        rows, nodes = (opened @ children).sorted_indices().nonzero()
        weights = as_evidence(torch.from_numpy(held.weights)).numpy()[rows] * ~self._unknown_nodes(held)[rows, nodes]
        self.head.fit_weights(*map(torch.from_numpy, (nodes, scores, true[rows, nodes], weights)))


def _blocks(rows_of: scipy.sparse.csc_array, child_start: np.ndarray, unknown_below: bool) -> Iterator[Block]:
    """Each node learns from the rows that have its parent, so time follows the cells of the masked loss."""
    for parent in (np.flatnonzero(np.diff(child_start)) - 1).tolist():
        first, last = child_start[parent + 1 : parent + 3].tolist()
        rows = None if parent < 0 else rows_of.indices[slice(*rows_of.indptr[parent : parent + 2])]
        if unknown_below and parent >= 0:  # only the rows that go on below the parent
            rows = np.unique(rows_of.indices[rows_of.indptr[first] : rows_of.indptr[last]])

        size = last - first if last - first <= 2 * BLOCK and parent >= 0 else -(-(last - first) // 2)
        yield from (Block(rows, start, min(start + size, last)) for start in range(first, last, size))


def _with_names(training: TrainingSet, is_wanted: np.ndarray | None = None) -> tuple[Any, scipy.sparse.csr_array]:
    """Each text about a label is one more row, which also leads the groups above to a label that has none."""
    hierarchy = training.nodes.hierarchy
    target = training.target[:, : len(hierarchy)]
    if not training.label_text.has_ngrams:
        return training.bags, target

    labels, ngrams = training.label_text.as_rows
    picks = slice(None) if is_wanted is None else is_wanted[labels]
    name_target = training.nodes.lineages[labels[picks]][:, : len(hierarchy)]
    return scipy.sparse.vstack([training.bags, ngrams[picks]], format="csr"), scipy.sparse.vstack(
        [target, name_target], format="csr"
    )
