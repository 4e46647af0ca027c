"""Numbers scaled, missing values filled and flagged, categories one-hot."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ...errors import InputError
from ..cells import conform, distinct_levels, level_numbers
from . import views
from .base import Preprocessor

MOST_LEVELS = 256
OFTEN_MISSING = 0.02
HEAVY_TAIL = 5  # a deviation this many times what the quartiles suggest comes from a few huge values
SOFT_LIMIT = 4


@dataclass(eq=False, repr=False)
class TablePreprocessor(Preprocessor):
    """`scaling` has a row per numeric column: median, tail scale (0 for none), mean and deviation.

    After `with_views`, the output is two versions of each row side by side. `graded` then lists the numeric
    columns with more than two values, and `ranks` and `whitening` are what `views` fitted to them.
    """

    columns: list[str]
    levels: dict[str, list[str]]
    flagged: list[str]
    scaling: np.ndarray
    centre: np.ndarray
    graded: np.ndarray | None = None
    ranks: np.ndarray | None = None
    whitening: np.ndarray | None = None

    @classmethod
    def fit(cls, frame: pd.DataFrame, types: dict[str, str]) -> "TablePreprocessor":
        levels, flagged, scaling = {}, [], []
        for name, kind in types.items():
            if kind == "category":
                counts = distinct_levels(frame[name].tolist())
                common = sorted(counts, key=lambda level: (-counts[level], level))[:MOST_LEVELS]
                levels[name] = [level for level in common if counts[level] > 1 or len(counts) < 20]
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
        return fitted

    def with_views(self, frame: pd.DataFrame) -> "TablePreprocessor":
        """Returns itself if there are no graded numbers to see in two ways."""
        sample = _sample(frame)
        scaled = self._encode(sample)[:, : len(self.scaling)]
        graded = np.flatnonzero([len(np.unique(column)) > 3 for column in scaled.T])  # missing is a third
        if not len(graded):
            return self
        fitted = replace(self, centre=np.zeros(1, np.float32), graded=graded, ranks=views.fit_ranks(scaled[:, graded]))
        if len(graded) <= views.MOST_WHITENED:
            fitted.whitening = np.stack(
                [views.fit_whitening(v[:, graded]) for v in np.hsplit(fitted.prepare(sample), 2)]
            )
        fitted.centre = fitted.prepare(sample).mean(0)
        return fitted

    @property
    def width(self) -> int:
        return len(self.centre)

    def accept(self, raw: Any) -> pd.DataFrame:
        if isinstance(raw, dict) or (isinstance(raw, list) and raw and isinstance(raw[0], dict)):
            raw = pd.DataFrame([raw] if isinstance(raw, dict) else raw)
        if not isinstance(raw, pd.DataFrame):
            array = raw.detach().cpu().numpy() if isinstance(raw, Tensor) else raw
            array = array if isinstance(array, np.ndarray) else np.array(array, dtype=object)
            if array.ndim > 2 or (array.shape[-1:] != (len(self.columns),) and array.shape != (0,)):
                raise InputError(f"the input must have shape (rows, {len(self.columns)}); found {array.shape}")
            raw = pd.DataFrame(array.reshape(-1, len(self.columns)), columns=self.columns)
        return conform(raw, {name: "category" if name in self.levels else "number" for name in self.columns})

    def prepare(self, inputs: pd.DataFrame) -> np.ndarray:
        versions = [self._encode(inputs)]
        if self.ranks is not None:
            versions.append(versions[0].copy())
            versions[1][:, self.graded] = views.normal_scores(versions[0][:, self.graded], self.ranks)
        for version, matrix in zip(versions, [] if self.whitening is None else self.whitening):
            version[:, self.graded] = version[:, self.graded].astype(float) @ matrix
        return np.ascontiguousarray(np.hstack(versions) - self.centre)

    def _encode(self, inputs: pd.DataFrame) -> np.ndarray:
        numeric = [name for name in self.columns if name not in self.levels]
        values = inputs[numeric].to_numpy(float)
        median, tail, mean, deviation = self.scaling.T
        scaled = (_tamed(np.where(np.isfinite(values), values, np.nan), median, tail) - mean) / deviation
        scaled = np.nan_to_num(scaled).clip(-1e6, 1e6).astype(np.float32)
        blocks = [scaled / np.sqrt(1 + (scaled / SOFT_LIMIT) ** 2)]
        for name, levels in self.levels.items():
            blocks.append(level_numbers(inputs[name].tolist(), levels)[:, None] == np.arange(len(levels)))
        for name in self.flagged:
            column = inputs[name].to_numpy()
            blocks.append((pd.isna(column) if name in self.levels else ~np.isfinite(column))[:, None])
        return np.hstack(blocks, dtype=np.float32)

    def batch(self, prepared: np.ndarray, training: bool = False) -> Tensor:
        return torch.from_numpy(prepared)


def _sample(frame: pd.DataFrame) -> pd.DataFrame:
    return frame.iloc[:: len(frame) // 50_000 + 1]


def _fit_scaling(values: np.ndarray) -> list[float]:
    if not len(values) or values.min() == values.max():
        return [0, 0, 0, np.inf]  # nothing was learned about this column, so it must stay silent
    low, median, high = np.quantile(values, [0.25, 0.5, 0.75])
    spread = (high - low) / 1.35
    tail = spread if values.std() > HEAVY_TAIL * spread else 0
    tamed = _tamed(values, median, tail)
    # Dividing a rare yes-or-no by its deviation would make it shout.
    two_valued = np.isin(tamed, [tamed.min(), tamed.max()]).all()
    return [median, tail, tamed.mean(), np.ptp(tamed) / 0.7 if two_valued else tamed.std()]


def _tamed(values: np.ndarray, median: Any, tail: Any) -> np.ndarray:
    return np.where(tail > 0, np.arcsinh((values - median) / np.where(tail > 0, tail, 1)), values)
