"""From users' tables to a two-class problem in numbers."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from .._util.files import PathLike
from ..data.cells import MISSING, cell_text, find_column, require_column
from ..data.features import conform, distinct_levels, infer_types, level_numbers
from ..data.frames import read_frames
from ..data.options import ReadOptions, as_list
from ..data.rows import Rows
from ..data.targets import encode_targets, hierarchy_of
from ..errors import InputError, InputWarning, some
from ..hierarchy import Hierarchy
from ..inputs.reading.files import refuse_unused
from .nodes import Predictor

PRESENCE_WORDS = ("1", "true", "t", "yes", "y", "present", "presence", "positive", "pos")


class GuessedPresence(InputWarning):
    """An estimator takes the second class, as scikit-learn's do. The command, which gives advice, does not guess."""


@dataclass
class TreeRows:
    """`x` is (predictors, rows), and `order` sorts each of its lines. `y` is 1 for `classes[1]`, presence."""

    predictors: list[Predictor]
    x: np.ndarray
    y: np.ndarray
    classes: np.ndarray
    order: np.ndarray

    @classmethod
    def of(cls, frame: pd.DataFrame, target: Any, categorical: Sequence[str] | None, positive: Any) -> "TreeRows":
        """Rows that lack the target, or lack every predictor, are dropped."""
        if len(frame) != len(target):
            raise InputError(f"there are {len(frame)} rows of predictors and {len(target)} of the target")
        types = infer_types(frame, categorical or [])
        frame = conform(frame, types)
        predictors = [
            Predictor(name, None if kind == "number" else _alphabetical(frame[name])) for name, kind in types.items()
        ]
        x, target = encode(frame, predictors), np.asarray(target)
        usable = ~pd.isna(target) & ~np.isnan(x).all(0)
        classes = _two_classes(target[usable], positive)
        x = np.ascontiguousarray(x[:, usable])
        order = np.argsort(x, axis=1, kind="stable").astype(np.int32)
        return cls(predictors, x, (target[usable] == classes[1]).astype(np.int64), classes, order)


def encode(frame: pd.DataFrame, predictors: list[Predictor]) -> np.ndarray:
    """Infinities and unknown levels count as missing."""
    frame = conform(frame, {name: "number" if levels is None else "category" for name, levels in predictors})
    x = np.empty((len(predictors), len(frame)))
    for line, (name, levels) in zip(x, predictors):
        numbers = frame[name] if levels is None else level_numbers(frame[name], levels)
        line[:] = numbers if levels is None else np.where(numbers < 0, np.nan, numbers)
    return np.where(np.isfinite(x), x, np.nan)


def read_problem(
    path: PathLike, target: str, predictors: list[str] | None, options: ReadOptions
) -> tuple[pd.DataFrame, pd.Series]:
    """A table's predictors and its target, whose values count as one whatever their letter case."""
    refuse_unused(options.given, path, options)
    frames, values, types = [], [], None
    for frame, locations, decimal, *_ in read_frames(path, options, [target, *(predictors or [])]):
        column = require_column(target, list(frame), path)
        if types is None:
            skipped = (column, find_column(options.id_column or "id", frame))
            names = [require_column(name, list(frame), path) for name in predictors or []]
            kept = [name for name in dict.fromkeys(names) if name != column] or [n for n in frame if n not in skipped]
            types = infer_types(frame[kept], as_list(options.categorical))
        frames.append(conform(frame, types, path, locations.__getitem__, options.decimal, decimal))
        values += [re.sub(r"^(\d)[.,]0+$", r"\1", cell_text(cell).casefold()) for cell in frame[column].tolist()]
    if not values or not types:
        raise InputError(f"{path} has no rows, or no column besides {target!r}")
    table = pd.concat(frames, ignore_index=True)
    table = table.astype({name: "category" for name, kind in types.items() if kind == "category"})
    missing = MISSING - {"none"}
    return table, pd.Series([None if value in missing else value for value in values], name=target, dtype=object)


def label_problem(rows: Rows, label: str, hierarchy: Hierarchy | None = None) -> tuple[pd.DataFrame, pd.Series]:
    """The features of the rows that have all of a label's parents, and whether each has the label."""
    if rows.schema.kind != "table":
        raise InputError(f"a tree needs columns of numbers or categories, and this is {rows.schema.kind} data")
    hierarchy = hierarchy or hierarchy_of(rows)
    column = hierarchy.index(label)
    name, target = hierarchy.names[column], encode_targets(rows, hierarchy, strict=True).closed
    parents = [hierarchy.index(parent) for parent in hierarchy.parents(name)]
    eligible = target[:, parents].toarray().all(1)
    on = target[:, [column]].toarray()[eligible, 0]
    if on.all() or not on.any():
        raise InputError(
            f"of the {len(on):,} rows that have the parents of {name!r}, {on.sum():,} have it: a tree needs both kinds"
        )
    categories = {key: "category" for key, kind in rows.schema.columns.items() if kind == "category"}
    frame = rows.inputs[eligible].reset_index(drop=True).astype(categories)
    return frame, pd.Series(on.astype(int), name=hierarchy.titles[column])


def _alphabetical(column: pd.Series) -> tuple[str, ...]:
    return tuple(sorted(distinct_levels(column), key=lambda level: (level.casefold(), level.swapcase())))


def _two_classes(target: np.ndarray, positive: Any) -> np.ndarray:
    classes = pd.unique(target)
    if len(classes) != 2:
        found = f"{len(classes)} {'class' if len(classes) == 1 else 'classes'}: {some(classes.tolist())}"
        raise InputError(f"the target must have exactly two values; found {found}")
    classes = np.array(sorted(classes, key=None if target.dtype.kind != "O" else str), dtype=target.dtype)
    words = [cell_text(value).casefold() for value in classes.tolist()]
    if positive is not None:
        if positive not in classes.tolist() and cell_text(positive).casefold() not in words:
            raise InputError(f"positive must be one of {some(classes.tolist())}; found {positive!r}")
        is_first = classes[0] == positive or (classes[1] != positive and cell_text(positive).casefold() == words[0])
        return classes[::-1] if is_first else classes
    if isinstance(classes[0], str) and words[1] not in PRESENCE_WORDS:
        if words[0] in PRESENCE_WORDS and not words[1].isdecimal():
            return classes[::-1]
        message = (
            f"taking {str(classes[1])!r} for presence and {str(classes[0])!r} for absence; set positive to swap them"
        )
        warnings.warn(message, GuessedPresence, stacklevel=2)
    return classes
