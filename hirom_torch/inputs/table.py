"""Tables: numbers scaled, missing values filled and flagged, categories one-hot."""

import re
import warnings
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..data import copies
from ..data.cells import cell_text, column_key
from ..data.features import conform, distinct_levels, infer_types, level_numbers
from ..data.frames import Chunk
from ..data.numbers import share_of_numbers
from ..data.options import ReadOptions, as_list
from ..data.rows import Schema
from ..errors import InputError, InputWarning, some
from . import views
from .base import BackboneChoice, Fitted, InputKind, Preprocessor, Variants, require_plain_backbone

MOST_LEVELS = 256
OFTEN_MISSING = 0.02
HEAVY_TAIL = 5  # a standard deviation this many times what the quartiles suggest comes from a few huge values
SOFT_LIMIT = 4
SAMPLED_ROWS = 50_000
COMPARED_ROWS = 2_000
CHANCE_COPIES = 0.01  # the share of rows that may have a near copy by chance


@dataclass(eq=False, repr=False)
class TablePreprocessor(Preprocessor):
    """`scaling` has a row per numeric column: median, tail scale (0 for none), mean and standard deviation.

    After `with_views`, the output is two versions of each row side by side. `graded` then lists the numeric
    columns with more than two values, and `ranks` and `whitening` are what `views` fitted to them. With
    `keeps_plain` a third version follows, which is not decorrelated.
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

    @classmethod
    def fit(cls, frame: pd.DataFrame, types: dict[str, str]) -> "TablePreprocessor":
        levels = {}
        scaling = []
        flagged = []
        for name, kind in types.items():
            if kind == "category":
                levels[name] = _fit_levels(frame[name])
                present = frame[name].notna().to_numpy()
            else:
                values = frame[name].to_numpy()
                present = np.isfinite(values)
                scaling.append(_fit_scaling(values[present]))

            if 1 - present.mean() > OFTEN_MISSING:
                flagged.append(name)

        fitted = cls(list(types), levels, flagged, np.array(scaling).reshape(-1, 4), np.zeros(1, np.float32))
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

        fitted = replace(self, centre=np.zeros(1, np.float32), graded=graded, ranks=views.fit_ranks(scaled[:, graded]))
        if len(graded) <= views.MOST_WHITENED:
            versions = np.hsplit(fitted.prepare(sample), 2)
            fitted.whitening = np.stack([views.fit_whitening(version[:, graded]) for version in versions])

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

        return conform(raw, {name: "category" if name in self.levels else "number" for name in self.columns})

    def prepare(self, inputs: pd.DataFrame) -> np.ndarray:
        versions = [self._encode(inputs)]
        plain = [versions[0].copy()] if self.keeps_plain else []
        if self.ranks is not None:
            by_rank = versions[0].copy()
            by_rank[:, self.graded] = views.normal_scores(by_rank[:, self.graded], self.ranks)
            versions.append(by_rank)

        if self.whitening is not None:
            for version, matrix in zip(versions, self.whitening):
                version[:, self.graded] = version[:, self.graded].astype(float) @ matrix

        return np.ascontiguousarray(np.hstack(versions + plain) - self.centre)

    def signatures(self, inputs: pd.DataFrame, salt: int) -> np.ndarray:
        return copies.of_points(self._encode(inputs), self.copy_distance, salt)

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
            blocks.append(level_numbers(inputs[name].tolist(), levels)[:, None] == np.arange(len(levels)))

        for name in self.flagged:
            column = inputs[name].to_numpy()
            is_missing = pd.isna(column) if name in self.levels else ~np.isfinite(column)
            blocks.append(is_missing[:, None])

        return np.hstack(blocks, dtype=np.float32)


class TableKind(InputKind):
    """Claims any table that no other kind does."""

    preprocessors = {"table": TablePreprocessor}

    def fit(self, inputs: pd.DataFrame, schema: Schema, choice: BackboneChoice) -> Fitted:
        require_plain_backbone(schema, choice, or_module=True)
        return Fitted(TablePreprocessor.fit(inputs, schema.columns))

    def claim_table(self, frame: pd.DataFrame, options: ReadOptions, source: object) -> Schema:
        if frame.columns.empty:
            raise InputError(f"{source} has no column to learn from")

        types = infer_types(frame, as_list(options.categorical))
        categories = [name for name in types if types[name] == "category"]
        prose = [name for name in categories if _is_prose(frame[name])]
        if prose and len(prose) == len(types) and not options.categorical:
            return Schema("text", dict.fromkeys(prose, "text"), options)

        warn_of_categories(frame[categories], options, source)
        return Schema("table", types, options)

    def from_table(self, chunk: Chunk, schema: Schema, options: ReadOptions, source: Any) -> pd.DataFrame:
        place = chunk.places.__getitem__
        return conform(chunk.frame, schema.columns, source, place, options.decimal, chunk.likely_decimal)

    def select(self, frame: pd.DataFrame, schema: Schema) -> pd.DataFrame:
        return frame

    def without_each_part(self, row: pd.DataFrame, schema: Schema) -> Variants:
        """A column is left out by making it missing, which the model reads as a typical value."""
        names = list(schema.columns)
        copies = row[names].iloc[np.zeros(len(names), int)].reset_index(drop=True)
        return Variants(names, conform(copies.mask(np.eye(len(names), dtype=bool)), schema.columns))


def warn_of_categories(frame: pd.DataFrame, options: ReadOptions, source: object) -> None:
    """Whatever is no number is a category, and one that only a row has teaches nothing."""
    named = set(map(column_key, as_list(options.categorical)))
    for name, column in frame.items():
        texts = _first_texts(column)
        times = Counter(texts)
        if column_key(name) in named:
            continue

        if _is_prose(column):
            remedy = "to learn from the words, set text_columns"
        elif share_of_numbers(column) >= 0.5:
            words = [text for text in times if not share_of_numbers(pd.Series([text], dtype=object))]
            remedy = f"if it holds numbers, correct or empty the cells {some(words, most=3)}"
        elif sum(times[text] == 1 for text in texts) > max(len(texts) / 2, 5) or len(times) > MOST_LEVELS:
            remedy = f"most of its values, such as {texts[-1][:40]!r}, are too rare to learn from"
        else:
            continue
        warnings.warn(f"{source}: {name!r} will be read as categories; {remedy}", InputWarning, stacklevel=2)


def _first_texts(column: pd.Series) -> list[str]:
    return [text for text in map(cell_text, column.tolist()[:1000]) if text]


def _is_prose(column: pd.Series) -> bool:
    """Mostly different, and of several words or in a script that has no spaces."""
    texts = _first_texts(column)
    distinct = set(texts)
    phrases = sum(
        bool(re.search(r"[^\W\d_].* |\S .*[^\W\d_]|[\u0e00-\u0e7f\u2e80-\ud7af]{3}", text[:200])) for text in distinct
    )
    return len(distinct) > min(len(texts) / 2, 100) and phrases > len(distinct) / 2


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


def _fit_levels(column: pd.Series) -> list[str]:
    counts = distinct_levels(column.tolist())
    common = sorted(counts, key=lambda level: (-counts[level], level))[:MOST_LEVELS]
    return [level for level in common if counts[level] > 1 or len(counts) < 20]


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
