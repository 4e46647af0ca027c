"""How much of a label's name a text holds. This finds a label that a long text mentions once."""

from collections.abc import Sequence
from typing import Self

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from .._util.jit import in_threads, kernel
from ..inputs import WordPreprocessor
from ..inputs.weighting import Packed
from .base import Changes, Features, Prior, Scorer, TrainingSet
from .names import can_compare_all_labels
from .sparse_weights import SparseWeights, Weights, check_numbers

TYPICAL_RARITY = 15.0  # of all the words of a name together
PRIOR_ROWS = 2.0
PRIOR_PRECISION = 0.15
STUDIED_CHARACTERS = 2_000_000
STUDIED_ENTRIES = 1 << 22  # at a time


class Coverage(Scorer):
    """The share of a name's words that occur in the whole text, and in one sentence. The best synonym counts.

    A word counts by its rarity among all names, and by how often the rows of its labels use it. Two more scores
    weight the share in a sentence: by how much the name says, and by how often such a match was right.

    Attributes:
        word_counts: For each word, the training rows with a label whose name has it, and those of them that use it.
        match_counts: For each label, its matches in the training rows, and those that were right.
    """

    priors = [Prior(0.5), Prior(1.0), Prior(1.0), Prior(1.0)]
    needs_rows = False
    reads_words = True
    reads_embedding = False
    sparse_parts = ["shares"]

    @classmethod
    def suits(cls, training: TrainingSet) -> bool:
        return training.parts.words is not None and can_compare_all_labels(training)

    def fit(self, training: TrainingSet) -> None:
        self._learn(training, 0, 0)

    def updated(self, training: TrainingSet, changes: Changes) -> Self:
        labels = changes.nodes[: len(training.nodes.hierarchy)]
        word_counts = self.word_counts.numpy()[:, changes.words] * (changes.words >= 0)
        scorer = type(self)(training.nodes)
        scorer._learn(training, word_counts, self.match_counts.numpy()[:, labels] * (labels >= 0))
        return scorer

    def check(self) -> None:
        check_numbers(self.label, len(self.nodes.hierarchy), length=len(self.shares.bias))
        if len(self.rarity) != len(self.label):
            raise ValueError("each name needs its rarity")

    def forward(self, features: Features) -> Tensor:
        assert features.words is not None
        shares = self._shares(features.words, features.dense.shape[0])

        matches, right = self.match_counts.float()
        precision = (right + PRIOR_ROWS * PRIOR_PRECISION) / (matches + PRIOR_ROWS)
        trusted = shares[:, 1:2] * precision.sqrt()
        return torch.cat([shares, trusted], dim=1).index_select(2, self.nodes.label[:-1])

    def _shares(self, words: tuple[Tensor, ...], rows: int) -> Tensor:
        """The first three scores, for each label."""
        numbers, starts, indices = words
        bags = (numbers, starts, torch.ones_like(numbers, dtype=torch.float32))
        if self.shares.can_use_kernel():
            return self._by_kernel(bags, indices.numpy(), rows)

        shares = self.shares.product(bags).square()
        best = shares.new_zeros(2 * rows, shares.shape[1])
        best = best.scatter_reduce(0, indices[:, None].expand_as(shares), shares, "amax")
        whole, sentence = best.reshape(rows, 2, -1).unbind(1)

        by_name = torch.stack([whole, sentence, sentence * self.rarity], dim=1)
        by_label = by_name.new_zeros(rows, 3, len(self.nodes.hierarchy))
        return by_label.scatter_reduce(2, self.label.expand_as(by_name), by_name, "amax")

    def _by_kernel(self, bags: tuple[Tensor, ...], indices: np.ndarray, rows: int) -> Tensor:
        words, scores = self.shares.checked(bags), np.zeros((rows, 3, len(self.nodes.hierarchy)), np.float32)
        names = (self.shares.arrays(), self.label.numpy(), self.rarity.numpy())

        def of_rows(own: slice) -> None:
            passages = slice(*(indices // 2).searchsorted([own.start, own.stop]))
            _best_shares(words.take(passages), indices[passages], *names, scores)

        in_threads(of_rows, rows, min(torch.get_num_threads(), rows // 8))
        return torch.from_numpy(scores)

    def _learn(
        self, training: TrainingSet, earlier_word_counts: np.ndarray | int, earlier_matches: np.ndarray | int
    ) -> None:
        words = training.parts.words
        assert isinstance(words, WordPreprocessor)
        owners, names = training.label_text.name_words
        labels = len(self.nodes.hierarchy)

        characters = np.cumsum([len(text) for text in training.prepared.words])
        studied = training.take(slice(int(np.searchsorted(characters, STUDIED_CHARACTERS))))
        size = max(1, STUDIED_ENTRIES // labels)
        batches = [words.batch(studied.prepared.words[row : row + size]) for row in range(0, len(studied), size)]

        terminals = studied.target[:, self.nodes.terminal.numpy()]
        word_counts = earlier_word_counts + _word_counts(owners, names, terminals, batches)
        use = (word_counts[1] + PRIOR_ROWS / 2) / (word_counts[0] + PRIOR_ROWS)

        weights = names * (use * np.log1p(len(owners) / names.sum(0).clip(min=1)))
        totals = weights.sum(1).clip(min=1e-6)
        self.shares = SparseWeights((weights / totals[:, None]).T)
        self.keep(label=owners, rarity=np.sqrt(2 * totals / TYPICAL_RARITY, dtype="f4"), word_counts=word_counts)

        match_counts = np.zeros((2, labels), np.float32) + earlier_matches
        for number, batch in enumerate(batches):
            truth = terminals[number * size : (number + 1) * size]
            matches = self._shares(batch, truth.shape[0])[:, 1].square().numpy()
            if studied.marked_unknown is not None:
                matches[studied.marked_unknown[number * size : (number + 1) * size].toarray()] = 0
            match_counts += [matches.sum(0), truth.multiply(matches).sum(0)]
        self.keep(match_counts=match_counts)


def _word_counts(
    owners: np.ndarray,
    names: scipy.sparse.csr_array,
    terminals: scipy.sparse.csr_array,
    batches: Sequence[tuple[Tensor, ...]],
) -> np.ndarray:
    """As `Coverage.word_counts`."""
    used = [scipy.sparse.csr_array((0, names.shape[1]), dtype=bool)]
    for numbers, starts, indices in batches:
        arrays = (np.ones(len(numbers), bool), numbers.numpy(), np.append(starts, len(numbers)))
        used.append(scipy.sparse.csr_array(arrays, (len(starts), names.shape[1]))[indices.numpy() % 2 == 0])

    expected = (terminals[:, owners] @ names) > 0
    return np.stack([expected.sum(0), expected.multiply(scipy.sparse.vstack(used)).sum(0)]).astype(np.float32)


@kernel
def _best_shares(
    bags: Packed, indices: np.ndarray, weights: Weights, label: np.ndarray, rarity: np.ndarray, scores: np.ndarray
) -> None:
    (_, words, bounds), (starts, names, shares, _) = bags, weights
    sums = np.zeros(len(label), np.float32)
    for bag, index in enumerate(indices):
        row, is_sentence = divmod(index, 2)
        if not 0 <= row < len(scores):
            raise IndexError("a bag of words belongs to no row")

        own = words[bounds[bag] : bounds[bag + 1]]
        for word in own:
            for entry in range(starts[word], starts[word + 1]):
                sums[names[entry]] += shares[entry]

        for word in own:
            for name in names[starts[word] : starts[word + 1]]:
                best = scores[row, :, label[name]]
                share = sums[name] ** 2
                best[is_sentence] = max(best[is_sentence], share)
                best[2] = max(best[2], is_sentence * share * rarity[name])
                sums[name] = 0
