"""The labels of the nearest training rows. This finds labels that have too few rows for a linear model."""

from abc import abstractmethod
from typing import Self

import numpy as np
import scipy.sparse
import torch
import torch.nn.functional as F
from torch import Tensor

from ..inputs.bags import as_bags, heaviest
from .base import Changes, Entries, Features, Prior, Scorer, TrainingSet
from .sparse_weights import SparseWeights

VOTERS = 10
VOTERS_ON_UNKNOWN = 50
ROWS_AT_ONCE = 500
FADING = 0.05  # of a similarity: a row this near the first that has no vote fades out, so that ties decide nothing
ALL_TIED = 1e-5  # as where a text has many copies, and then none fades
SAME_ROW = 0.9
MOST_ROWS = 200_000
MOST_ENTRIES = 8_000_000
KEPT_FEATURES = 96  # of a row; a sequence keeps all its k-mers
LONGEST_LIST = 300  # a feature that more rows have says little, and would take most of the time


class _Neighbours(Scorer):
    """Two scores: the votes of the nearest rows, weighted by the cube of their similarity, and the similarity of the
    nearest row that has the node."""

    priors = [Prior(1, 0.5), Prior(2)]
    keeps_rows = True
    gives_entries = True
    familiar_source = 1
    sparse_parts = ["targets"]

    @abstractmethod
    def nearest(self, features: Features, k: int) -> tuple[Tensor, Tensor]:
        """The similarities of the nearest remembered rows, in falling order, and their numbers."""

    def forward(self, features: Features) -> Tensor:
        scores = _tally(*self._votes(features), features.dense.shape[0] * len(self.nodes))
        return scores.reshape(-1, len(self.nodes), 2).mT

    def entries(self, features: Features) -> Entries:
        cells, votes, similarities = self._votes(features)
        cells, indices = cells.unique(return_inverse=True)
        scores = _tally(indices, votes, similarities, len(cells))
        cells, scores = cells[scores[:, 0] > 0], scores[scores[:, 0] > 0]
        return Entries(cells // len(self.nodes), cells % len(self.nodes), scores)

    def _votes(self, features: Features) -> tuple[Tensor, Tensor, Tensor]:
        """For each node of each voter: its cell among all rows and nodes, the voter's weight and its similarity."""
        remembered = self.targets.starts.shape[0] - 1
        similarities, voters = self.nearest(features, min(VOTERS + 1, remembered))
        similarities = F.pad(similarities.clamp(min=0), (0, int(remembered <= VOTERS)))
        similarities, outside = similarities[:, :-1], similarities[:, -1:]

        lead = similarities[:, :1] - outside
        faded = (similarities - outside) / torch.minimum(FADING * similarities, lead).clamp(min=1e-9)
        similarities = similarities * torch.where(lead < ALL_TIED, 1, faded.clamp(max=1))

        count = similarities.shape[1]
        weights = similarities**3 * self.row_weights[voters[:, :count]]
        weights = weights / weights.sum(1, keepdim=True).clamp(min=1e-12)

        voters = voters[:, :count].flatten()
        each_alone = torch.arange(voters.shape[0], device=voters.device)
        found = self.targets.entries((voters, each_alone, weights.flatten()))
        voter, nodes, votes = (torch.cat(parts) for parts in zip(*found))
        return voter // count * len(self.nodes) + nodes, votes, similarities.flatten().index_select(0, voter)

    def _keep_targets(self, training: TrainingSet) -> None:
        target = training.target
        if training.marked_unknown is not None:
            guesses = [
                self._guess_unknown(training, slice(row, row + ROWS_AT_ONCE))
                for row in range(0, len(training), ROWS_AT_ONCE)
            ]
            target = target + scipy.sparse.vstack(guesses)

        self.targets = SparseWeights(target)
        self.keep(row_weights=training.weights.astype(np.float32))

    def _guess_unknown(self, training: TrainingSet, rows: slice) -> scipy.sparse.csr_array:
        """A cell that nobody checked is on if it is in most of the nearest rows in which somebody did."""
        similarities, voters = self.nearest(training.features(rows), min(VOTERS_ON_UNKNOWN, len(training)))
        starts = np.arange(len(voters) + 1) * voters.shape[1]
        arrays = (similarities.clamp(min=0).flatten().numpy() ** 3, voters.flatten().numpy(), starts)
        votes = scipy.sparse.csr_array(arrays, (len(voters), len(training)))

        unknown = training.nodes.of_labels(training.marked_unknown)
        lead = (2 * votes @ training.target + votes @ unknown).multiply(1 / votes.sum(1).clip(min=1e-12)[:, None])
        return (lead.tocsr() > 1.001).multiply(unknown[rows])

    def _keep_earlier_targets(self, earlier: Self, changes: Changes, kept: np.ndarray) -> None:
        """Before its own."""
        closed = (earlier.targets.matrix()[kept] @ changes.node_map() @ self.nodes.lineages) > 0
        self.targets = SparseWeights(scipy.sparse.vstack([closed, self.targets.matrix()]))
        self.keep(row_weights=torch.cat([earlier.row_weights[kept], self.row_weights]))


class Neighbours(_Neighbours):
    """By the cosine of their bags. Much of a text can be read back from the n-grams that it keeps."""

    reads_embedding = False
    sparse_parts = ["targets", "memory"]

    @classmethod
    def suits(cls, training: TrainingSet) -> bool:
        return training.bags is not None and len(training) <= MOST_ROWS

    def fit(self, training: TrainingSet) -> None:
        self.memory = SparseWeights(_remembered(training).T)
        self._keep_targets(training)

    def nearest(self, features: Features, k: int) -> tuple[Tensor, Tensor]:
        assert features.bags is not None
        return self.memory.largest(features.bags, k)

    def updated(self, training: TrainingSet, changes: Changes) -> Self:
        """A row that comes again replaces its earlier self, and so its earlier labels."""
        scorer = self.fitted(training)
        rows = scorer.memory.matrix().T.tocsr()
        earlier = (changes.feature_map() @ self.memory.matrix()).T.tocsr()

        similarities, nearest = SparseWeights(earlier.T).largest(as_bags(rows), 1)
        lengths = torch.from_numpy(np.sqrt(earlier.power(2).sum(1)))[nearest[:, 0]]
        is_same = similarities[:, 0] > SAME_ROW * lengths * torch.from_numpy(np.sqrt(rows.power(2).sum(1)))

        kept = np.setdiff1d(np.arange(earlier.shape[0]), nearest[is_same, 0].numpy())
        kept = kept[max(0, len(kept) + len(training) - MOST_ROWS) :]
        scorer.memory = SparseWeights(scipy.sparse.vstack([earlier[kept], rows]).T)
        scorer._keep_earlier_targets(self, changes, kept)
        return scorer


class EmbeddedNeighbours(_Neighbours):
    """By the cosine of their embeddings. Of a row it keeps only the sign of each number."""

    @classmethod
    def suits(cls, training: TrainingSet) -> bool:
        embedding = training.dense.embedding
        return embedding is not None and embedding.numel() <= 4 * MOST_ENTRIES

    def fit(self, training: TrainingSet) -> None:
        assert training.dense.embedding is not None
        self.keep(signs=training.dense.embedding.T > 0)
        self._keep_targets(training)

    def nearest(self, features: Features, k: int) -> tuple[Tensor, Tensor]:
        assert features.embedding is not None
        embedding = features.embedding.float()
        agreement = 2 * embedding @ self.signs.float() - embedding.sum(1, keepdim=True)
        return (agreement / embedding.abs().sum(1, keepdim=True).clamp(min=1e-9)).topk(k)

    def updated(self, training: TrainingSet, changes: Changes) -> Self:
        scorer = self.fitted(training)
        again = {row.tobytes() for row in scorer.signs.T.numpy()}
        kept = np.flatnonzero([row.tobytes() not in again for row in self.signs.T.numpy()])

        scorer.keep(signs=torch.cat([self.signs[:, kept], scorer.signs], dim=1))
        scorer._keep_earlier_targets(self, changes, kept)
        return scorer


def _tally(cells: Tensor, votes: Tensor, similarities: Tensor, count: int) -> Tensor:
    zeros = votes.new_zeros(count)
    return torch.stack([zeros.scatter_add(0, cells, votes), zeros.scatter_reduce(0, cells, similarities, "amax")], 1)


def _remembered(training: TrainingSet) -> scipy.sparse.csr_array:
    bags = training.bags
    assert bags is not None
    most = min(MOST_ENTRIES // len(training), bags.shape[1] if training.keeps_whole_rows else KEPT_FEATURES)
    return heaviest(bags, most, max(LONGEST_LIST, len(training) // 200))
