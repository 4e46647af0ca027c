"""Texts as TF-IDF of word and character n-grams."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse
import torch

from .._util.jit import in_threads
from .._util.progress import progress
from ..data.cells import as_texts
from ..data.rows import JoinedTexts
from ..errors import InputError
from .bags import MOST_FEATURES, BagPreprocessor, Bags, as_bags, commonest, stack_rows
from .base import Vocabulary
from .hashing import BUCKETS, RUNS, UNSPACED, hash_ngrams, hash_sequences, text_signatures
from .weighting import Packed, concatenate, count_documents, normalize, tf_idf, unit_sum

FEWEST_NGRAMS = 40_000  # for a network, more are kept only where there are more rows than this
MOST_NGRAMS = 1 << 19  # for sparse weights, which cost nothing where they are zero
FEW_TEXTS = 200  # with more, a network drops the n-grams that only one text has
SHORT_COLUMN = 200  # characters on average
LENGTH_POWER = 0.3  # of a column's weight. At 0 a title's few words would equal a whole abstract; at 0.5 it is joined.
OWN_SHARE = 0.5  # the squared length of the columns' own features if all had them, where their sum has 1
CHARACTERS_FITTED = 20_000_000
CHARACTERS_KEPT = 40_000_000  # more than this, and n-grams are counted per batch to save memory
CHARACTERS_AT_ONCE = 500_000
TEXTS_PER_THREAD = 16
KMERS = {"protein": (3, 4), "nucleotide": (8, 9)}  # longer runs miss distant relatives; shorter ones are in every row
NUCLEOTIDE_SHARE = 0.8  # of the letters; a gene has a few codes for ambiguity, and a protein has about 0.25


@dataclass(eq=False, repr=False)
class NgramPreprocessor(BagPreprocessor):
    """Words, word pairs and runs of characters, hashed.

    Attributes:
        buckets: The hashes that are kept.
        by_column: Whether the columns of a row are scaled to the length of their `weights` before they are added
            up, so that a long description does not drown a name. A column past the last weight has 1.
        own_columns: The columns that also get features of their own, in a block each after those of the sum.
        own_weights: The lengths of those blocks.
        long_columns: Those whose opening counts as much as their whole text, since it says what the thing is.
        runs: The lengths of the shortest and the longest run of characters.
        reads_all: Whether it reads a text to its end, and single characters of scripts that have no spaces.
            Models before format 3 read 20,000 characters, and no single ones.
        alphabet: For sequences, protein or nucleotide. Models before format 5 have none, and read them as written.
    """

    buckets: np.ndarray
    idf: np.ndarray
    by_column: bool = False
    weights: list[float] = field(default_factory=list)
    own_columns: list[int] = field(default_factory=list)
    own_weights: list[float] = field(default_factory=list)
    long_columns: list[int] = field(default_factory=list)
    runs: Sequence[int] = RUNS
    reads_all: bool = False
    of_sequences: bool = False
    alphabet: str = ""

    def __post_init__(self) -> None:
        if not 2 <= self.runs[0] <= self.runs[1] <= 10:  # the kernel checks no bounds
            raise ValueError(f"runs of {self.runs} characters")

    @classmethod
    def fit(
        cls,
        texts: np.ndarray,
        label_texts: Sequence[str] = (),
        vocabulary: Vocabulary = "small",
        runs: Sequence[int] = (),
        alphabet: str = "",
    ) -> "NgramPreprocessor":
        """The n-grams of `label_texts` count if no row has them."""
        sample = texts[:: _characters(texts) // CHARACTERS_FITTED + 1] if len(texts) else label_texts
        runs = runs or (_few_runs(sample) if vocabulary == "light" else RUNS)
        counts = _document_counts(sample, runs, alphabet)
        in_labels = _document_counts(() if alphabet else label_texts, runs) > 0

        wide = vocabulary != "small"
        keeps_single = len(sample) <= FEW_TEXTS or (wide and np.count_nonzero(counts) < MOST_FEATURES)
        used = np.flatnonzero((counts > (0 if keeps_single else 1)) | in_labels)
        if not counts[used].any():
            raise InputError("the training texts are empty, or have nothing in common")

        most = max(MOST_NGRAMS, 2 * len(label_texts)) if wide else min(max(len(texts), FEWEST_NGRAMS), MOST_FEATURES)
        buckets = used[commonest(counts[used] + 1.5 * in_labels[used], most)]
        idf = 1 + np.log((1 + len(sample)) / (1 + counts[buckets]))

        fitted = cls(buckets, idf.astype(np.float32), by_column=True, runs=runs, reads_all=True)
        fitted.alphabet, fitted.of_sequences = alphabet, bool(alphabet)

        columns = _columns(sample)
        lengths = np.array([(_characters(column) + 1) / (sum(map(bool, column)) + 1) for column in columns])
        # Large data learns even a title's rare words, and its columns have no features of their own: all count alike.
        weights = (lengths / lengths.max()) ** (0 if vocabulary == "light" else LENGTH_POWER)
        fitted.weights = weights.tolist()
        if vocabulary == "full" and len(texts):
            is_long = np.array([_characters(column) >= SHORT_COLUMN * len(column) for column in columns])
            fitted.long_columns = np.flatnonzero(is_long).tolist()
            fitted.own_columns = np.flatnonzero(~is_long).tolist() if len(columns) > 1 else []
            fitted.own_weights = (OWN_SHARE**0.5 * weights / np.linalg.norm(weights))[fitted.own_columns].tolist()
        return fitted

    @classmethod
    def fit_sequences(cls, sequences: np.ndarray, vocabulary: Vocabulary) -> "NgramPreprocessor":
        letters = re.sub(r"[*.-]", "", "".join(sequences[:: len(sequences) // 200 + 1]))
        alphabet = "nucleotide" if sum(map(letters.count, "ACGTUN")) > NUCLEOTIDE_SHARE * len(letters) else "protein"
        return cls.fit(sequences, (), vocabulary, KMERS[alphabet], alphabet)

    @property
    def width(self) -> int:
        return len(self.buckets) * (1 + len(self.own_columns))

    def accept(self, raw: Any) -> np.ndarray:
        return as_texts(raw)

    def prepare(self, inputs: np.ndarray) -> Any:
        return inputs if _characters(inputs) > CHARACTERS_KEPT else self.matrix(inputs)

    def batch(self, prepared: Any, training: bool = False) -> Bags:
        if scipy.sparse.issparse(prepared):
            return as_bags(prepared)
        return as_bags(concatenate([self._in_threads(chunk) for chunk in _chunks(prepared)] or [self._tf_idf([])]))

    def of_inputs(self, inputs: np.ndarray) -> Bags:
        return self.batch(inputs)

    def signatures(self, inputs: np.ndarray) -> np.ndarray:
        return text_signatures(inputs, self.of_sequences, self.alphabet)

    def matrix(self, texts: Any) -> scipy.sparse.csr_array:
        """A row of length 1 for each text."""
        return stack_rows(map(self._in_threads, progress("Weighing n-grams", list(_chunks(texts)))), self.width)

    def extended(self, texts: np.ndarray, label_texts: Sequence[str]) -> tuple["NgramPreprocessor", np.ndarray]:
        """With the n-grams of more texts, and for each feature its number here, or -1. New n-grams count as rare."""
        fresh = NgramPreprocessor.fit(texts, label_texts, "full", self.runs, self.alphabet).buckets
        buckets = np.union1d(self.buckets, fresh)
        indices = self.buckets.searchsorted(buckets).clip(max=len(self.buckets) - 1)
        is_known = self.buckets[indices] == buckets

        idf = np.where(is_known, self.idf[indices], self.idf.max())
        blocks = np.arange(1 + len(self.own_columns))[:, None] * len(self.buckets)
        return replace(self, buckets=buckets, idf=idf), np.where(is_known, blocks + indices, -1).ravel()

    def of_labels(self, texts: Sequence[str]) -> scipy.sparse.csr_array:
        """Texts to compare with the sum of a row's columns."""
        return stack_rows(map(self._tf_idf, _chunks(texts)), self.width)

    def _in_threads(self, texts: Sequence[str]) -> Packed:
        threads = min(torch.get_num_threads(), len(texts) // TEXTS_PER_THREAD)
        return concatenate(in_threads(lambda rows: self._of_rows(texts[rows]), len(texts), threads))

    def _of_rows(self, texts: Sequence[str]) -> Packed:
        columns = _columns(texts, max([0, *self.own_columns, *self.long_columns]) + 1) if self.by_column else [texts]
        vectors = [self._of_column(column, number) for number, column in enumerate(columns)]
        if len(vectors) == 1 and not self.own_columns:
            return vectors[0]

        # In the sum, a word that was learned in one column serves them all.
        together = unit_sum(vectors, self.weights + [1.0] * len(vectors))
        if not self.own_columns:
            return together
        blocks = [together, *(vectors[number] for number in self.own_columns)]
        return unit_sum(blocks, [1.0, *self.own_weights], block_width=len(self.buckets))

    def _of_column(self, texts: Sequence[str], number: int) -> Packed:
        whole = self._tf_idf(texts)
        if number not in self.long_columns:
            return whole
        return unit_sum([whole, self._tf_idf([text[:SHORT_COLUMN] for text in texts])], [1.0, 1.0])

    def _tf_idf(self, texts: Sequence[str]) -> Packed:
        hashed = _hashed(texts, self.runs, self.alphabet, self.reads_all)
        return tf_idf(*hashed, self._feature_of_bucket, self.idf, self._word_features)

    @cached_property
    def _word_features(self) -> int:
        return int(self.buckets.searchsorted(BUCKETS))

    @cached_property
    def _feature_of_bucket(self) -> np.ndarray:
        """Counted from 1, so that the many buckets which are not kept take no memory."""
        features = np.zeros(2 * BUCKETS, np.int32)
        features[self.buckets] = np.arange(1, len(self.buckets) + 1)
        return features

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_feature_of_bucket"}


def unit_rows(matrix: Any) -> scipy.sparse.csr_array:
    matrix = scipy.sparse.csr_array(matrix, dtype=np.float32)
    matrix.data = matrix.data.copy()
    normalize(matrix.data, matrix.indptr.astype(np.int32))
    return matrix


def _columns(texts: Any, least: int = 1) -> list[list[str]]:
    """A text that was not joined from columns stands for each of them."""
    count = max([least, *(len(text.columns) for text in texts if isinstance(text, JoinedTexts))])
    rows = [text.columns if isinstance(text, JoinedTexts) else (text,) * count for text in texts]
    return [[row[number] if number < len(row) else "" for row in rows] for number in range(count)]


def _few_runs(texts: Any) -> tuple[int, int]:
    """For large data, where time follows a row's features. The longest runs say the most."""
    text = "".join(text[:SHORT_COLUMN] for text in texts[:: len(texts) // 1_000 + 1])
    is_unspaced = sum(low <= ord(character) <= high for character in text for low, high in UNSPACED) > len(text) / 5
    return (2, 3) if is_unspaced else (5, 5)


def _characters(texts: Any) -> int:
    return sum(map(len, texts))


def _chunks(texts: Any) -> Iterator[Sequence[str]]:
    size = max(1, len(texts) * CHARACTERS_AT_ONCE // (_characters(texts) + 1))
    return (texts[start : start + size] for start in range(0, len(texts), size))


def _hashed(texts: Sequence[str], runs: Sequence[int], alphabet: str, reads_all: bool) -> tuple[np.ndarray, np.ndarray]:
    return hash_sequences(texts, runs, alphabet) if alphabet else hash_ngrams(texts, runs, reads_all)


def _document_counts(texts: Any, runs: Sequence[int], alphabet: str = "") -> np.ndarray:
    counts = np.zeros(2 * BUCKETS, np.int32)
    for chunk in _chunks(texts):
        count_documents(*_hashed(chunk, runs, alphabet, reads_all=True), counts)
    return counts
