"""Tables: numbers scaled, missing values filled and flagged, categories one-hot.

The members of an ensemble take two views of the numbers in turn, one that keeps distances and one only ranks.
They then make different mistakes, and their average gains more.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..data import copies
from ..data.features import (
    IDENTIFIERS,
    conform,
    distinct_levels,
    guessed_uses,
    infer_types,
    level_digest,
    level_numbers,
)
from ..data.frames import Chunk
from ..data.options import ReadOptions, as_list
from ..data.provenance import Digest
from ..data.rows import Schema
from ..errors import InputError
from ..hierarchy.spellings import distinct_keys
from .base import BackboneChoice, Fitted, InputKind, Preprocessor, Variants, require_plain_backbone

OWN_COLUMNS = 768
SHARED_COLUMNS = (83, 85, 88)  # with no common factor, so that 600,000 categories get different patterns
OFTEN_MISSING = 0.02
HEAVY_TAIL = 5  # a standard deviation this many times what the quartiles suggest comes from a few huge values
SOFT_LIMIT = 4
SAMPLED_ROWS = 50_000
COMPARED_ROWS = 2_000
CHANCE_COPIES = 0.01  # the share of rows that may have a near copy by chance
KNOTS = 129
MOST_WHITENED = 1_000


@dataclass(eq=False, repr=False)
class TablePreprocessor(Preprocessor):
    """`scaling` has a row per numeric column: median, tail scale (0 for none), mean and standard deviation.

    After `with_views`, the output is two versions of each row side by side. `graded` then lists the numeric
    columns with more than two values, and `ranks` and `whitening` are what `views` fitted to them. With
    `keeps_plain` a third version follows, which is not decorrelated.

    `levels` holds digests of the categories under `salt`, so that they cannot be read. Before format 3 it held the
    categories themselves. `decimal` is the mark that the training rows' numbers showed.
    """

    columns: list[str]
    levels: dict[str, list[str]]
    flagged: list[str]
    scaling: np.ndarray
    centre: np.ndarray
    graded: np.ndarray | None = None
    ranks: np.ndarray | None = None
    whitening: np.ndarray | None = None
    keeps_plain: bool = False
    copy_distance: float = 1e-6
    salt: str = ""
    decimal: str | None = None

    @classmethod
    def fit(cls, frame: pd.DataFrame, schema: Schema) -> "TablePreprocessor":
        types = schema.columns
        salt = Digest().add(frame[list(types)]).hexdigest()[:16]
        levels = {}
        scaling = []
        flagged = []
        for name, kind in types.items():
            if kind == "category":
                levels[name] = _fit_levels(frame[name], salt)
                present = frame[name].notna().to_numpy()
            else:
                values = frame[name].to_numpy()
                present = np.isfinite(values)
                scaling.append(_fit_scaling(values[present]))

            if 1 - present.mean() > OFTEN_MISSING:
                flagged.append(name)

        fitted = cls(list(types), levels, flagged, np.array(scaling).reshape(-1, 4), np.zeros(1, np.float32))
        fitted = replace(fitted, salt=salt, decimal=schema.decimal)
        fitted.centre = fitted.prepare(_sample(frame)).mean(0)
        if not fitted.width:
            raise InputError("no column can be learned from: every value is different. Is it text? Set text_columns")

        fitted.copy_distance = _copy_distance(
            fitted._encode(frame.iloc[:: len(frame) // COMPARED_ROWS + 1]), len(frame)
        )
        return fitted

    def with_views(self, inputs: pd.DataFrame, keeps_plain: bool = False) -> "TablePreprocessor":
        """Returns itself if there are no graded numbers to see in two ways."""
        sample = _sample(inputs)
        scaled = self._encode(sample)[:, : len(self.scaling)]
        graded = np.flatnonzero([len(np.unique(column)) > 3 for column in scaled.T])  # missing is a third
        if not len(graded):
            return self

        fitted = replace(self, centre=np.zeros(1, np.float32), graded=graded, ranks=fit_ranks(scaled[:, graded]))
        if len(graded) <= MOST_WHITENED:
            versions = np.hsplit(fitted.prepare(sample), 2)
            fitted.whitening = np.stack([fit_whitening(version[:, graded]) for version in versions])

        fitted.keeps_plain = keeps_plain
        fitted.centre = fitted.prepare(sample).mean(0)
        return fitted

    @property
    def width(self) -> int:
        return len(self.centre)

    def accept(self, raw: Any) -> pd.DataFrame:
        if isinstance(raw, dict):
            raw = [raw]
        if isinstance(raw, list) and raw and isinstance(raw[0], dict):
            raw = pd.DataFrame(raw)
        if not isinstance(raw, pd.DataFrame):
            raw = self._array_as_frame(raw)

        types = {name: "category" if name in self.levels else "number" for name in self.columns}
        return conform(raw, types, likely_decimal=self.decimal)

    def prepare(self, inputs: pd.DataFrame) -> np.ndarray:
        versions = [self._encode(inputs)]
        plain = [versions[0].copy()] if self.keeps_plain else []
        if self.ranks is not None:
            by_rank = versions[0].copy()
            by_rank[:, self.graded] = normal_scores(by_rank[:, self.graded], self.ranks)
            versions.append(by_rank)

        if self.whitening is not None:
            for version, matrix in zip(versions, self.whitening):
                version[:, self.graded] = version[:, self.graded].astype(float) @ matrix

        return np.ascontiguousarray(np.hstack(versions + plain) - self.centre)

    def signatures(self, inputs: pd.DataFrame) -> np.ndarray:
        return copies.of_points(self._encode(inputs), self.copy_distance)

    def _array_as_frame(self, raw: Any) -> pd.DataFrame:
        array = raw.detach().cpu().numpy() if isinstance(raw, Tensor) else raw
        if not isinstance(array, np.ndarray):
            array = np.array(array, dtype=object)

        if array.ndim > 2 or (array.shape[-1:] != (len(self.columns),) and array.shape != (0,)):
            raise InputError(f"the input must have shape (rows, {len(self.columns)}); found {array.shape}")
        return pd.DataFrame(array.reshape(-1, len(self.columns)), columns=self.columns)

    def _encode(self, inputs: pd.DataFrame) -> np.ndarray:
        values = inputs[[name for name in self.columns if name not in self.levels]].to_numpy(float)
        values = np.where(np.isfinite(values), values, np.nan)

        median, tail, mean, std = self.scaling.T
        scaled = (_compressed(values, median, tail) - mean) / std
        scaled = np.nan_to_num(scaled).clip(-1e6, 1e6).astype(np.float32)
        blocks = [scaled / np.sqrt(1 + (scaled / SOFT_LIMIT) ** 2)]

        for name, levels in self.levels.items():
            blocks.append(_as_columns(level_numbers(inputs[name].tolist(), levels, self.salt), len(levels)))

        for name in self.flagged:
            column = inputs[name].to_numpy()
            is_missing = pd.isna(column) if name in self.levels else ~np.isfinite(column)
            blocks.append(is_missing[:, None])

        return np.hstack(blocks, dtype=np.float32)


class TableKind(InputKind):
    """Claims any table that no other kind does."""

    preprocessors = {"table": TablePreprocessor}

    def fit(self, inputs: pd.DataFrame, schema: Schema, choice: BackboneChoice) -> Fitted:
        require_plain_backbone(schema, choice)
        return Fitted(TablePreprocessor.fit(inputs, schema))

    def claim_table(self, frame: pd.DataFrame, options: ReadOptions, source: object) -> Schema:
        if frame.columns.empty:
            raise InputError(f"{source} has no column to learn from")

        types = infer_types(frame, as_list(options.categorical))
        categories = [name for name in types if types[name] == "category"]
        uses = guessed_uses(frame[categories], as_list(options.categorical), source)
        if uses.keys() == types.keys() and "text" not in uses.values():  # single words may be all there is
            uses |= {name: "text" for name, use in uses.items() if use == IDENTIFIERS}

        texts = {name: use for name, use in uses.items() if use == "text"}
        features = {name: kind for name, kind in types.items() if name not in uses}
        if not (texts or features):
            raise InputError(f"{source} has only dates to learn from; turn them into numbers, or set categorical")

        kind = "combined" if texts and features else "text" if texts else "table"
        return Schema(
            kind, texts | features, options, left_out={name: uses[name] for name in uses if name not in texts}
        )

    def from_table(self, chunk: Chunk, schema: Schema, options: ReadOptions, source: Any) -> pd.DataFrame:
        location = chunk.locations.__getitem__
        return conform(chunk.frame, schema.columns, source, location, options.decimal, chunk.likely_decimal)

    def select(self, frame: pd.DataFrame, schema: Schema) -> pd.DataFrame:
        return frame

    def without_each_part(self, row: pd.DataFrame, schema: Schema) -> Variants:
        """A column is left out by making it missing, which the model reads as a typical value."""
        names = list(schema.columns)
        copies = row[names].iloc[np.zeros(len(names), int)].reset_index(drop=True)
        return Variants(names, conform(copies.mask(np.eye(len(names), dtype=bool)), schema.columns))


def _sample(frame: pd.DataFrame) -> pd.DataFrame:
    return frame.iloc[:: len(frame) // SAMPLED_ROWS + 1]


def _copy_distance(sample: np.ndarray, rows: int) -> float:
    """So near that rows hardly get there by chance. How fast neighbours multiply with distance shows where that is."""
    points = torch.from_numpy(np.unique(sample, axis=0))
    if len(points) < 50:
        return 1e-6

    tenth, twentieth = torch.cdist(points, points).sort(1).values[:, [10, 20]].median(0).values.tolist()
    inverse_dimension = np.log2(twentieth / max(tenth, 1e-9) + 1e-9)
    share = (CHANCE_COPIES / 10 * len(sample) / rows) ** inverse_dimension
    return float(max(1e-6, tenth * min(share, 0.2)))


def _fit_levels(column: pd.Series, salt: str) -> list[str]:
    """The commonest first."""
    counts = distinct_levels(column.tolist())
    common = sorted(counts, key=lambda level: (-counts[level], level))
    kept = [level for level in common if counts[level] > 1 or len(counts) < 20]
    return [level_digest(key, salt) for key in distinct_keys(kept)]


def _as_columns(numbers: np.ndarray, levels: int) -> np.ndarray:
    """A column for each common category. Each of the others is a pattern of three among the last columns."""
    columns = np.zeros((len(numbers), min(levels, OWN_COLUMNS + sum(SHARED_COLUMNS))), bool)
    is_shared = (numbers >= OWN_COLUMNS) & (levels > columns.shape[1])
    has_own = np.flatnonzero((numbers >= 0) & ~is_shared)
    columns[has_own, numbers[has_own]] = True

    for start, size in zip(np.cumsum([OWN_COLUMNS, *SHARED_COLUMNS]), SHARED_COLUMNS):
        columns[is_shared, start + numbers[is_shared] % size] = True
    return columns


def _fit_scaling(values: np.ndarray) -> list[float]:
    if not len(values) or values.min() == values.max():
        return [0, 0, 0, np.inf]  # nothing was learned about this column, so it must have no effect

    low, median, high = np.quantile(values, [0.25, 0.5, 0.75])
    spread = (high - low) / 1.35
    tail = spread if values.std() > HEAVY_TAIL * spread else 0
    compressed = _compressed(values, median, tail)

    # Dividing a rare yes-or-no by its standard deviation would let it dominate the other features.
    has_two_values = np.isin(compressed, [compressed.min(), compressed.max()]).all()
    scale = np.ptp(compressed) / 0.7 if has_two_values else compressed.std()
    return [median, tail, compressed.mean(), scale]


def _compressed(values: np.ndarray, median: Any, tail: Any) -> np.ndarray:
    return np.where(tail > 0, np.arcsinh((values - median) / np.where(tail > 0, tail, 1)), values)


def fit_ranks(values: np.ndarray) -> np.ndarray:
    """For each column, some of its values and the normal scores of their ranks, as (columns, 2, knots)."""
    from scipy.special import ndtri

    ranks = np.empty((values.shape[1], 2, KNOTS))
    for (knots, scores), column in zip(ranks, np.sort(values, axis=0).T):
        knots[:] = column[np.linspace(0, len(column) - 1, KNOTS).round().astype(int)]
        middle = (np.searchsorted(column, knots) + np.searchsorted(column, knots, side="right") + 1) / 2
        scores[:] = ndtri(middle / (len(column) + 1))
    return ranks


def normal_scores(values: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    scores = np.empty_like(values)
    for column, (knots, at_knots) in enumerate(ranks):
        scores[:, column] = np.interp(values[:, column], knots, at_knots)
    return scores


def fit_whitening(values: np.ndarray) -> np.ndarray:
    """A matrix that goes half way to decorrelating the columns, so that noise spares their weaker patterns."""
    centred = values.astype(float) - values.mean(0)
    variances, directions = np.linalg.eigh(centred.T @ centred / len(values))
    matrix = directions * (variances + 0.2 * variances.mean() + 1e-12) ** -0.25 @ directions.T
    return (matrix * centred.std() / max((centred @ matrix).std(), 1e-12)).astype(np.float32)
