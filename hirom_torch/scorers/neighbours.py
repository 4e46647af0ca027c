"""The labels of the nearest training rows. This finds labels that have too few rows for a linear model."""

from abc import abstractmethod
from typing import Self

import numpy as np
import scipy.sparse
import torch
import torch.nn.functional as F
from torch import Tensor

from .._util.jit import kernel
from ..backbones import SparseWeights
from ..heads.nodes import Nodes
from ..inputs.bags import as_bags
from .base import Cells, Prior, Scorer
from .problem import Changes, Features, Problem

VOTERS = 10
FADING = 0.05  # of a similarity: a row this near the first that has no vote fades out, so that ties decide nothing
ALL_TIED = 1e-5  # as where a text has many copies, and then none fades
SAME_ROW = 0.9
MOST_ROWS = 200_000
MOST_ENTRIES = 8_000_000
KEPT_FEATURES = 96  # of a row; a sequence keeps all its k-mers
SLOTS = 1 << 17
LONGEST_LIST = 300  # a slot that more rows have says little, and would take most of the time


class _Neighbours(Scorer):
    """Two scores: the votes of the nearest rows, weighted by the cube of their similarity, and the similarity of the
    nearest row that has the node."""

    priors = [Prior(1, 0.5), Prior(2)]
    lists_cells = True
    familiar_source = 1

    def __init__(self, nodes: Nodes, **config: object) -> None:
        super().__init__(nodes, **config)
        self.targets = SparseWeights()

    @abstractmethod
    def nearest(self, features: Features, k: int) -> tuple[Tensor, Tensor]:
        """The similarities of the nearest remembered rows, in falling order, and their numbers."""

    def forward(self, features: Features) -> Tensor:
        rows, nodes, votes, similarities = self._votes(features)
        places = rows * len(self.nodes) + nodes
        no_scores = votes.new_zeros(features.dense.shape[0] * len(self.nodes))

        scores = [no_scores.scatter_add(0, places, votes), no_scores.scatter_reduce(0, places, similarities, "amax")]
        return torch.stack([own.reshape(-1, len(self.nodes)) for own in scores], dim=1)

    def cells(self, features: Features) -> Cells:
        rows, nodes, votes, similarities = self._votes(features)
        keys, places = (rows * len(self.nodes) + nodes).unique(return_inverse=True)
        no_scores = votes.new_zeros(len(keys))

        scores = [no_scores.scatter_add(0, places, votes), no_scores.scatter_reduce(0, places, similarities, "amax")]
        has_vote = scores[0] > 0
        keys = keys[has_vote]
        return Cells(keys // len(self.nodes), keys % len(self.nodes), torch.stack(scores, dim=1)[has_vote])

    def _votes(self, features: Features) -> list[Tensor]:
        """For each node of each voter: the row, the node, the voter's weight and its similarity."""
        remembered = self.targets.starts.shape[0] - 1
        similarities, voters = self.nearest(features, min(VOTERS + 1, remembered))
        similarities = F.pad(similarities.clamp(min=0), (0, int(remembered <= VOTERS)))
        similarities, outside = similarities[:, :-1], similarities[:, -1:]

        lead = similarities[:, :1] - outside
        faded = (similarities - outside) / (torch.minimum(FADING * similarities, lead) + 1e-9)
        similarities = similarities * torch.where(lead < ALL_TIED, 1, faded.clamp(max=1))

        weights = similarities**3
        weights = weights / weights.sum(1, keepdim=True).clamp(min=1e-12)

        count = similarities.shape[1]
        voters = voters[:, :count].flatten()
        each_alone = torch.arange(voters.shape[0], device=voters.device)
        found = self.targets.entries((voters, each_alone, weights.flatten()))
        voter, nodes, votes = (torch.cat(parts) for parts in zip(*found))
        return [voter // count, nodes, votes, similarities.flatten().index_select(0, voter)]

    def _merged_targets(self, problem: Problem, changes: Changes, kept: np.ndarray) -> SparseWeights:
        earlier = (self.targets.matrix()[kept] @ changes.node_map() @ problem.nodes.lineages) > 0
        return SparseWeights(scipy.sparse.vstack([earlier, problem.target]))


class Neighbours(_Neighbours):
    """By the cosine of their bags. Of a text it keeps only the heaviest n-grams, in no order, and each as one of
    `SLOTS` that many share, so that the text cannot be read back."""

    def __init__(self, nodes: Nodes, **config: object) -> None:
        super().__init__(nodes, **config)
        self.memory = SparseWeights()

    @classmethod
    def suits(cls, problem: Problem) -> bool:
        return problem.bags is not None and len(problem) <= MOST_ROWS

    def fit(self, problem: Problem) -> None:
        self.keep(slots=_slots(problem))
        self.memory = SparseWeights(self._remembered(problem).T)
        self.targets = SparseWeights(problem.target)

    def nearest(self, features: Features, k: int) -> tuple[Tensor, Tensor]:
        assert features.bags is not None
        indices, starts, values = features.bags
        return self.memory.largest((self.slots[indices].long(), starts, values), k)

    def updated(self, problem: Problem, changes: Changes) -> Self:
        """A row that comes again replaces its earlier self, and so its earlier labels."""
        scorer = type(self)(problem.nodes, **self.config)
        earlier = self.memory.matrix().T.tocsr()

        slots = _slots(problem)
        is_known = changes.features >= 0
        if problem.keeps_whole_rows:
            slots[~is_known] = earlier.shape[1] + np.arange((~is_known).sum())
        slots[is_known] = self.slots.numpy()[changes.features[is_known]]
        scorer.keep(slots=slots)

        rows = scorer._remembered(problem)
        earlier.resize((earlier.shape[0], rows.shape[1]))
        similarities, nearest = SparseWeights(earlier.T).largest(as_bags(rows), 1)
        lengths = torch.from_numpy(np.sqrt(earlier.power(2).sum(1)))[nearest[:, 0]]
        is_same = similarities[:, 0] > SAME_ROW * lengths * torch.from_numpy(np.sqrt(rows.power(2).sum(1)))

        kept = np.setdiff1d(np.arange(earlier.shape[0]), nearest[is_same, 0].numpy())
        kept = kept[max(0, len(kept) + len(problem) - MOST_ROWS) :]
        scorer.memory = SparseWeights(scipy.sparse.vstack([earlier[kept], rows]).T)
        scorer.targets = self._merged_targets(problem, changes, kept)
        return scorer

    def _remembered(self, problem: Problem) -> scipy.sparse.csr_array:
        bags = problem.bags
        assert bags is not None
        most = MOST_ENTRIES // len(problem) if problem.keeps_whole_rows else KEPT_FEATURES
        slots = self.slots.numpy()
        width = max(SLOTS, int(slots.max()) + 1)

        is_rare = np.bincount(bags.indices, minlength=bags.shape[1]) <= max(LONGEST_LIST, len(problem) // 200)
        values, features, starts = _heaviest(
            bags.data, bags.indices, bags.indptr, is_rare, min(most, MOST_ENTRIES // len(problem))
        )
        rows = scipy.sparse.csr_array((values, slots[features], starts), (len(problem), width))
        rows.sum_duplicates()
        return rows


class EmbeddedNeighbours(_Neighbours):
    """By the cosine of their embeddings. Of a row it keeps only the sign of each number."""

    @classmethod
    def suits(cls, problem: Problem) -> bool:
        embedding = problem.dense.embedding
        return embedding is not None and embedding.numel() <= 4 * MOST_ENTRIES

    def fit(self, problem: Problem) -> None:
        assert problem.dense.embedding is not None
        self.keep(signs=problem.dense.embedding.T > 0)
        self.targets = SparseWeights(problem.target)

    def nearest(self, features: Features, k: int) -> tuple[Tensor, Tensor]:
        assert features.embedding is not None
        embedding = features.embedding.float()
        agreement = 2 * embedding @ self.signs.float() - embedding.sum(1, keepdim=True)
        return (agreement / embedding.abs().sum(1, keepdim=True).clamp(min=1e-9)).topk(k)

    def updated(self, problem: Problem, changes: Changes) -> Self:
        scorer = self.fitted(problem)
        again = {row.tobytes() for row in scorer.signs.T.numpy()}
        kept = np.flatnonzero([row.tobytes() not in again for row in self.signs.T.numpy()])

        scorer.keep(signs=torch.cat([self.signs[:, kept], scorer.signs], dim=1))
        scorer.targets = self._merged_targets(problem, changes, kept)
        return scorer


def _slots(problem: Problem) -> np.ndarray:
    assert problem.bags is not None
    features = np.arange(problem.bags.shape[1], dtype=np.int32)
    return features if problem.keeps_whole_rows else np.random.default_rng(0).permutation(features) % SLOTS


@kernel
def _heaviest(
    values: np.ndarray, features: np.ndarray, starts: np.ndarray, is_wanted: np.ndarray, most: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Of each row's wanted features, at most so many, as CSR arrays."""
    kept = np.empty(min(len(values), most * (len(starts) - 1)), np.int64)
    kept_starts = np.zeros(len(starts), np.int64)
    for row in range(len(starts) - 1):
        own = starts[row] + np.flatnonzero(is_wanted[features[starts[row] : starts[row + 1]]])
        if len(own) > most:
            own = own[np.argsort(-np.abs(values[own]))[:most]]

        kept_starts[row + 1] = kept_starts[row] + len(own)
        kept[kept_starts[row] : kept_starts[row + 1]] = own

    kept = kept[: kept_starts[-1]]
    return values[kept], features[kept], kept_starts
