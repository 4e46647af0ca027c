"""Another classifier's scores, with a column for each label."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import logit
from torch import Tensor

from ..data.features import conform
from ..data.frames import Chunk
from ..data.labels import matching_columns
from ..data.options import ReadOptions, as_list
from ..data.rows import Schema
from ..errors import InputError, at, some
from ..hierarchy import Hierarchy
from .base import BackboneChoice, Fitted, Preprocessor
from .table import TableKind

SCORE_KINDS = ("softmax", "sigmoid", "logits")
LEAST = 1e-7  # a probability of 0 would leave nothing to calibrate
SUM_ERROR = 0.05  # of a softmax that was rounded
LEAST_ROUNDED_SUM = 0.5  # in whole hundredths, where many small scores become 0


@dataclass(eq=False, repr=False)
class ScoresPreprocessor(Preprocessor):
    """Gives logits: the logarithms of a softmax, the log-odds of sigmoids, or the scores as they are."""

    columns: list[str]
    kind: str
    decimal: str | None = None

    @property
    def width(self) -> int:
        return len(self.columns)

    def accept(self, raw: Any) -> pd.DataFrame:
        if not isinstance(raw, pd.DataFrame):
            array = np.atleast_2d(raw.detach().float().cpu() if isinstance(raw, Tensor) else raw)
            if array.shape[1:] != (self.width,):
                raise InputError(f"the scores must have shape (rows, {self.width}); found {array.shape}")
            raw = pd.DataFrame(array, columns=self.columns)

        scores = conform(raw.rename(columns=str), dict.fromkeys(self.columns, "number"), likely_decimal=self.decimal)
        self._check(scores.to_numpy())
        return scores

    def prepare(self, inputs: pd.DataFrame) -> np.ndarray:
        scores = inputs[self.columns].to_numpy(float)
        self._check(scores)
        if self.kind == "softmax":
            scores = np.log(scores.clip(min=LEAST))
        elif self.kind == "sigmoid":
            scores = logit(scores.clip(LEAST, 1 - LEAST))
        return np.ascontiguousarray(scores.clip(-1e3, 1e3), np.float32)

    def _check(self, scores: np.ndarray) -> None:
        is_bad = np.isnan(scores) if self.kind == "logits" else ~((scores >= 0) & (scores <= 1 + 1e-4))
        if is_bad.any():
            row, column = np.argwhere(is_bad)[0]
            expected = "a number" if self.kind == "logits" else "from 0 to 1, unless the scores' kind is logits"
            raise InputError(f"the score {self.columns[column]!r} must be {expected}; found {scores[row, column]}")

        sums = scores.sum(1)
        is_rounded = np.isclose(scores, scores.round(2), rtol=0).all(1)
        least = np.where(is_rounded, max(LEAST_ROUNDED_SUM, 1 - 0.005 * self.width), 1) - SUM_ERROR
        if self.kind == "softmax" and len(wrong := sums[(sums < least) | (sums > 1 + SUM_ERROR)]):
            raise InputError(
                f"a row's scores add up to {wrong[0]:.3g}, so they are no softmax; "
                "for a probability for each label, set the scores' kind to sigmoid"
            )


class ScoresKind(TableKind):
    preprocessors = {"scores": ScoresPreprocessor}

    def fit(self, inputs: pd.DataFrame, schema: Schema, choice: BackboneChoice) -> Fitted:
        return Fitted(ScoresPreprocessor(list(schema.columns), schema.options.score_kind, schema.decimal))

    def from_table(self, chunk: Chunk, schema: Schema, options: ReadOptions, source: Any) -> pd.DataFrame:
        scores = super().from_table(chunk, schema, options, source)
        for row, column in np.argwhere(scores.isna().to_numpy())[:1]:
            raise InputError(f"{chunk.locations[row]}: the score {scores.columns[column]!r} is empty")
        return scores

    def claim_table(self, frame: pd.DataFrame, options: ReadOptions, source: object) -> Any:
        columns: list[str] = []
        for pattern in as_list(options.score_columns):
            if not (found := matching_columns(pattern, frame)):
                raise InputError(f"{source} has no score column like {pattern!r}; it has {some(frame, most=10)}")
            columns += found
        return Schema("scores", dict.fromkeys(columns, "number"), options) if columns else None


def labels_of_columns(columns: Sequence[str] | Mapping[str, str], hierarchy: Hierarchy) -> list[int]:
    """A column is called as its label, perhaps after a prefix that all of them have, such as `p_`."""
    names = [str(name) for name in (columns.values() if isinstance(columns, Mapping) else columns)]
    prefix = os.path.commonprefix(names)
    starts = [0, *(end for end in range(1, len(prefix) + 1) if not prefix[end - 1].isalnum())]
    start = max(starts, key=lambda start: sum(name[start:] in hierarchy for name in names))

    labels = []
    for column, name in zip(columns, names):
        with at(f"the score column {str(column)!r}"):
            labels.append(hierarchy.index(name[start:]))

    if len(set(labels)) < len(labels):
        twice = next(label for index, label in enumerate(labels) if label in labels[:index])
        raise InputError(f"two score columns stand for the label {hierarchy.names[twice]!r}")
    return labels
