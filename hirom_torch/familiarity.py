"""How like its training rows a row is. A softmax must spend its probability somewhere, so it cannot say."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from ._util.centres import centres_of
from .data.rows import MAIN, Rows, Schema
from .heads import Head
from .inputs import kind_of
from .inputs.hashing import BUCKETS, hash_ngrams
from .scorers.nodes import Scores

UNFAMILIAR = 0.05  # rows below it are never accepted
HOW_TO_GET_IT = "To get it, fit the model again with this release, on at least a few dozen rows."
READ_CHARACTERS = 500
MOST_TEXTS = 100_000
RANGE_MARGIN = 0.5  # of a column's range, on either side
FAR_VALUE_WEIGHT = 10.0  # in standard deviations
FEWEST_GROUPS = 2  # that must have a word; the pairs of words of a single text would spell it out
NO_RUNS = (10, 10)


def _empty(*shape: int, dtype: Any = np.float32) -> Any:
    return field(default_factory=lambda: np.zeros(shape, dtype))


@dataclass(frozen=True)
class Familiarity:
    """A conformal p-value: the share of held-out rows whose signals added up to less.

    The signals are the best raw scores, the distance to the nearest training rows, the share of a text's words
    that training saw, and the number of values far outside their columns' ranges. A model has those that suit it.

    Attributes:
        sources: For a model with scorers, the scores whose best counts.
        words: The hashes of the words and word pairs that several training texts share, in rising order.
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

    def __call__(self, head: Head, features: Any, inputs: Any) -> np.ndarray:
        """From 0 to 1, for a batch's backbone output and its inputs as a reader returns them."""
        sums = self.sums(self.signals(head, features, inputs), inputs)
        return self.reference.searchsorted(sums + 1e-4, side="right") / len(self.reference)

    def including(self, rows: Rows, groups: np.ndarray, points: Tensor | None) -> "Familiarity":
        """With the words, the ranges and the centres of more training rows."""
        words = self.words
        if kind_of(rows.schema).reads_text(rows.schema):
            words = np.union1d(words, shared_words(rows, groups, FEWEST_GROUPS))

        return replace(self.with_centres(points), words=words, ranges=_widened(self.ranges, rows))

    def with_centres(self, points: Tensor | None) -> "Familiarity":
        centres = self.centres
        if points is not None and len(new := centres_of(self._placed(points))[0]):
            centres = np.concatenate([centres.reshape(-1, new.shape[1]), new.numpy()])
        return replace(self, centres=centres)

    def signals(self, head: Head, features: Any, inputs: Any, known_words: np.ndarray | None = None) -> np.ndarray:
        """Of shape (rows, signals). Higher is more familiar."""
        found = [own.float().cpu().numpy() for own in _best_scores(head, features, self.sources)]
        if len(self.centres):
            points: Any = features.points if isinstance(features, Scores) else features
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
    """Those of the words and word pairs at the start of each text, and the row of each."""
    buckets, starts = hash_ngrams([text[:READ_CHARACTERS] for text in texts], NO_RUNS, reads_all=True)
    rows = np.repeat(np.arange(len(texts)), np.diff(starts))
    return buckets[buckets < BUCKETS], rows[buckets < BUCKETS]


def shared_words(rows: Rows, groups: np.ndarray, fewest: int) -> np.ndarray:
    """The hashes of those that so many groups of rows have."""
    words, owners = word_hashes(texts_in(rows.inputs)[:MOST_TEXTS])
    pairs = np.unique(words.astype(np.int64) * len(groups) + groups[owners])

    distinct, counts = np.unique(pairs // len(groups), return_counts=True)
    return distinct[counts >= fewest].astype(np.int32)


def as_table(words: np.ndarray) -> np.ndarray:
    is_known = np.zeros(BUCKETS, bool)
    is_known[words] = True
    return is_known


def _known_share(inputs: Any, is_known: np.ndarray) -> np.ndarray:
    words, rows = word_hashes(texts_in(inputs))
    count = inputs.shape[0]
    return np.bincount(rows, is_known[words], count) / np.bincount(rows, minlength=count).clip(min=1)


def _best_scores(head: Any, features: Any, sources: list[int]) -> list[Tensor]:
    if isinstance(features, Scores):
        is_ending = features.at_nodes(head.nodes.is_ending)
        is_ending = is_ending if features.is_listed is None else is_ending & features.is_listed
        return [(features.values[:, source] * is_ending).amax(1) for source in sources]

    # A held-out row has only one member of an ensemble to judge it, whose outputs are not like those of them all.
    return [head(features).detach().amax(1)] if head.members == 1 else []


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
