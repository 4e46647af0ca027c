"""How like its training rows a row is, and whether far more rows of a file are unfamiliar than chance explains.

A softmax must spend its probability somewhere, so it cannot say.
"""

import operator
import warnings
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from ._util.centres import centres_of
from .data.rows import MAIN, Rows, Schema
from .errors import InputWarning, some
from .inputs import kind_of
from .inputs.hashing import BUCKETS, hash_ngrams
from .model import HierarchicalClassifier

UNFAMILIAR = 0.05  # rows below it are never accepted
HOW_TO_GET_IT = "To get it, fit the model again with this release, on at least a few dozen rows."
READ_CHARACTERS = 500
MOST_TEXTS = 100_000
RANGE_MARGIN = 0.5  # of a column's range, on either side
FAR_VALUE_WEIGHT = 10.0  # in standard deviations
FEWEST_GROUPS = 2  # that must have a word; the pairs of words of a single text would spell it out
RUNS = (5, 5)  # of characters, which show a kind of text even where its words are new
WORDS_WEIGHT = 0.5  # where a best score has 1, since that already rests on the words
FAR_MORE = 3  # times the expected share
CHANCE = 1e-4
OF_THE_UNFAMILIAR = 0.3  # the share that a cause must explain


def _empty(*shape: int, dtype: Any = np.float32) -> Any:
    return field(default_factory=lambda: np.zeros(shape, dtype))


@dataclass(frozen=True)
class Familiarity:
    """A conformal p-value: the share of held-out rows whose signals added up to less.

    The signals are the best raw scores, the distance to the nearest training rows, the share of a text's words
    that training saw, and the number of values far outside their columns' ranges. A model has those that suit it.

    Attributes:
        sources: For a model with scorers, the scores whose best counts.
        words: The hashes of the words, word pairs and runs that several training texts share, in rising order.
        ranges: For each column of numbers, the lowest and highest value that is not far out.
        centres: Of the training rows' dense features.
        scaling: The mean and the weight of each signal.
        reference: The held-out rows' sums, in rising order.
    """

    sources: list[int]
    is_angular: bool
    ranges: dict[str, list[float]]
    words: np.ndarray = _empty(0, dtype=np.int32)
    centres: np.ndarray = _empty(0, 0)
    scaling: np.ndarray = _empty(2, 0)
    reference: np.ndarray = _empty(0)

    def __call__(self, model: HierarchicalClassifier, features: Any, inputs: Any) -> np.ndarray:
        """From 0 to 1, for a batch's backbone output and its inputs as a reader returns them."""
        sums = self.sums(self.signals(model, features, inputs), inputs)
        return self.reference.searchsorted(sums + 1e-4, side="right") / len(self.reference)

    def including(self, rows: Rows, new_words: np.ndarray, points: Tensor | None) -> "Familiarity":
        """With the words, the ranges and the centres of more training rows."""
        words = np.union1d(self.words, new_words[new_words < len(self._is_known)]) if len(self.words) else new_words
        return replace(self.with_centres(points), words=words, ranges=_widened(self.ranges, rows))

    def with_centres(self, points: Tensor | None) -> "Familiarity":
        centres = self.centres
        if points is not None and len(new := centres_of(self._placed(points))[0]):
            centres = np.concatenate([centres.reshape(-1, new.shape[1]), new.numpy()])
        return replace(self, centres=centres)

    def signals(
        self, model: HierarchicalClassifier, features: Any, inputs: Any, known_words: np.ndarray | None = None
    ) -> np.ndarray:
        """Of shape (rows, signals). Higher is more familiar."""
        best_scores, points = model.familiarity_signals(features, self.sources)
        found = [own.float().cpu().numpy() for own in best_scores]
        if len(self.centres) and points is not None:
            distances = torch.cdist(self._placed(points), torch.from_numpy(self.centres))
            found.append(-(distances.amin(1) + 0.05).log().numpy())
        if len(self.words):
            found.append(_known_share(inputs, self._is_known if known_words is None else known_words))
        return np.stack(found, axis=1) if found else np.zeros((inputs.shape[0], 0))

    def sums(self, signals: np.ndarray, inputs: Any) -> np.ndarray:
        mean, weight = self.scaling
        return (signals - mean) @ weight - FAR_VALUE_WEIGHT * self.far_values(inputs).sum(1)

    def far_values(self, inputs: Any) -> np.ndarray:
        """Of shape (rows, columns with ranges)."""
        if not self.ranges:
            return np.zeros((inputs.shape[0], 0), bool)

        values = inputs[list(self.ranges)].to_numpy(float)
        low, high = np.array(list(self.ranges.values())).T
        return (values < low) | (values > high)

    @cached_property
    def _is_known(self) -> np.ndarray:
        return as_table(self.words)

    def _placed(self, points: Tensor) -> Tensor:
        points = points.detach().float().cpu()
        return F.normalize(points, dim=1) if self.is_angular else points


def texts_in(inputs: Any) -> np.ndarray:
    return inputs[MAIN].to_numpy() if isinstance(inputs, pd.DataFrame) else inputs


def word_hashes(texts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Those of the words, word pairs and runs at the start of each text, and the row of each."""
    buckets, starts = hash_ngrams([text[:READ_CHARACTERS] for text in texts], RUNS, reads_all=True)
    return buckets, np.repeat(np.arange(len(texts)), np.diff(starts))


def shared_words(rows: Rows, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The hashes of those that several groups of rows have, and how many groups have each."""
    if not kind_of(rows.schema).reads_text(rows.schema):
        return np.zeros(0, np.int32), np.zeros(0, int)

    words, owners = word_hashes(texts_in(rows.inputs)[:MOST_TEXTS])
    pairs = np.sort(words.astype(np.int64) * len(groups) + groups[owners])
    counts = np.bincount(pairs[np.diff(pairs, prepend=-1) > 0] // len(groups))
    return np.flatnonzero(counts >= FEWEST_GROUPS).astype(np.int32), counts[counts >= FEWEST_GROUPS]


def as_table(words: np.ndarray) -> np.ndarray:
    """Without a run among them, as in format 3, it has no room for runs, and they do not count."""
    is_known = np.zeros(BUCKETS if words.max(initial=0) < BUCKETS else 2 * BUCKETS, bool)
    is_known[words] = True
    return is_known


def _known_share(inputs: Any, is_known: np.ndarray) -> np.ndarray:
    words, rows = word_hashes(texts_in(inputs))
    words, rows = words[words < len(is_known)], rows[words < len(is_known)]

    count = inputs.shape[0]
    return np.bincount(rows, is_known[words], count) / np.bincount(rows, minlength=count).clip(min=1)


def _widened(ranges: dict[str, list[float]], rows: Rows) -> dict[str, list[float]]:
    found = {}
    for name in _number_columns(rows.schema):
        values = rows.inputs[name].to_numpy(float)
        values = values[np.isfinite(values)]
        if len(values) and (name in ranges or values.min() < values.max()):
            margin = RANGE_MARGIN * np.ptp(values)
            low, high = ranges.get(name, (np.inf, -np.inf))
            found[name] = [float(min(low, values.min() - margin)), float(max(high, values.max() + margin))]
    return ranges | found


def _number_columns(schema: Schema) -> list[str]:
    return [name for name, kind in schema.columns.items() if kind == "number"]


class Drift(NamedTuple):
    """Counts of some rows. `causes` has, for each column or kind of fault, the unfamiliar rows that show it."""

    rows: int = 0
    unfamiliar: int = 0
    causes: Counter[str] = Counter()
    cut: int = 0  # the rows that an encoder read only the start of

    @classmethod
    def of(cls, familiarity: Familiarity, values: np.ndarray, inputs: Any) -> "Drift":
        is_unfamiliar = values < UNFAMILIAR
        causes = Counter(dict(zip(familiarity.ranges, familiarity.far_values(inputs)[is_unfamiliar].sum(0).tolist())))
        if len(familiarity.words):
            causes[_EMPTY] = sum(not text.strip() for text in texts_in(inputs)[is_unfamiliar])
        return cls(len(values), int(is_unfamiliar.sum()), causes)

    def plus(self, other: "Drift") -> "Drift":
        return Drift(*map(operator.add, self, other))

    def warn(self, familiarity: Familiarity) -> None:
        from scipy.special import bdtrc

        is_far_more = self.unfamiliar > FAR_MORE * UNFAMILIAR * self.rows
        if is_far_more and bdtrc(self.unfamiliar - 1, self.rows, UNFAMILIAR) < CHANCE:
            found = f"{self.unfamiliar:,} of {self.rows:,} rows are unfamiliar, where {UNFAMILIAR:.0%} would be usual"
            warnings.warn(f"{found}: {self._likely_cause(familiarity)}", InputWarning, stacklevel=3)

    def _likely_cause(self, familiarity: Familiarity) -> str:
        common = [name for name, count in self.causes.most_common() if count >= OF_THE_UNFAMILIAR * self.unfamiliar]
        if common[:1] == [_EMPTY]:
            return "many have no text. Is it in another column?"
        if columns := [name for name in common if name != _EMPTY]:
            return f"{some(columns, most=3)} has values far outside those of training. Is it in other units?"
        if len(familiarity.words):
            return "their words are unlike those of the training texts. Are they off topic, or in another language?"
        of_table = ", or are columns swapped or rescaled" if familiarity.ranges else ""
        return f"they lie far from all training rows. Are they from another source{of_table}?"


_EMPTY = ""  # no column has this name
