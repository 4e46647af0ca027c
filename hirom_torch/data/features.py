"""Columns of features: which are numbers, categories, prose, dates or identifiers, and their values."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from ..errors import InputError, some
from ..hierarchy.spellings import distinct_keys, spelling_of, value_key
from .cells import (
    MARKS,
    MISSING,
    Location,
    as_numbers,
    cell_text,
    column_key,
    decimal_shown,
    is_number,
    refuse_twins,
    require_column,
    require_columns,
    share_of_numbers,
)

MOSTLY = 0.8  # a column in which this share of the cells are numbers is numeric, and the rest are mistakes
_VECTOR = re.compile(r"\[\s*[-+.\d][-+.\deE]*([\s,]+[-+.\d][-+.\deE]*)+\s*\]")
DATES = "it holds dates"
IDENTIFIERS = "most of its values occur once"
LONE_SHARE = 2 / 3  # of the rows; a category that only one row has teaches nothing
MOST_NUMBERED_CATEGORIES = 12  # as in 2, 3, 4 and "5 or more"

_DATE = re.compile(r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.](\d\d?|[A-Za-z]{3})[-/.](\d\d){1,2})([ T]\d\d?:\d\d.{0,22})?")
_PHRASE = re.compile(r"[^\W\d_].* |\S .*[^\W\d_]|[\u0e00-\u0e7f\u2e80-\ud7af]{3}")


def infer_types(frame: pd.DataFrame, categorical: Iterable[str] = ()) -> dict[str, str]:
    """Each column's type: number or category."""
    forced = {require_column(name, list(frame), "the data") for name in categorical}
    return {
        str(name): "number" if name not in forced and share_of_numbers(column) >= MOSTLY else "category"
        for name, column in with_vectors_spread(frame, keep=forced).items()
    }


def conform(
    frame: pd.DataFrame,
    types: Mapping[str, str],
    source: object = "the data",
    location: Location = "row {}".format,
    decimal: str | None = None,
    likely_decimal: str | None = None,
) -> pd.DataFrame:
    """The columns in `types`, in that order: numbers as floats, categories as text or None."""
    refuse_twins(frame.columns, source)
    if decimal not in (None, *MARKS):
        raise InputError(f"decimal must be '.' or ','; found {decimal!r}")

    if any(name.endswith("[0]") and name not in frame for name in types):
        frame = with_vectors_spread(frame, keep=types, location=location)
    found = dict(zip(types, require_columns(types, list(frame), source)))
    numbers = [name for name, kind in types.items() if kind == "number"]
    block = frame[[found.pop(name) for name in numbers]]

    # Numbers as a program gives them go in one piece: for one row, each column by itself would outlast the model.
    values = block.to_numpy() if all(isinstance(dtype, np.dtype) for dtype in set(block.dtypes)) else None
    if values is None or not (values.dtype.kind in "fiub" or {float, type(None)}.issuperset(map(type, values.flat))):
        likely = decimal_shown(column for _, column in block.items()) or likely_decimal
        values = np.array([as_numbers(column, location, decimal, likely) for _, column in block.items()]).T

    conformed = pd.DataFrame(values, columns=numbers, dtype=float, copy=True)
    texts = {name: map(cell_text, frame[column].tolist()) for name, column in found.items()}
    levels = {name: [None if text.lower() in MISSING else text for text in own] for name, own in texts.items()}
    return pd.concat([conformed, pd.DataFrame(levels, dtype=object)], axis=1)[list(types)] if levels else conformed


def with_vectors_spread(
    frame: pd.DataFrame, keep: Iterable[str] = (), location: Location = "row {}".format
) -> pd.DataFrame:
    """A column `e` whose cells are lists of numbers, as embeddings are, becomes `e[0]`, `e[1]` and so on."""
    kept = set(keep)
    names = [name for name, column in frame.items() if name not in kept and _holds_vectors(column)]
    if not names:
        return frame
    return pd.concat([frame.drop(columns=names), *(_spread(frame[name], location) for name in names)], axis=1)


def _holds_vectors(column: pd.Series) -> bool:
    if pd.api.types.is_numeric_dtype(column):
        return False
    first = next((cell for cell in column.head(100) if isinstance(cell, list | np.ndarray) or cell_text(cell)), None)
    return _vector(first) is not None


def _vector(cell: Any) -> np.ndarray | None:
    with suppress(TypeError, ValueError):
        if isinstance(cell, str) and _VECTOR.fullmatch(cell.strip()):
            return np.array(cell.strip()[1:-1].replace(",", " ").split(), dtype=float)
        is_list = isinstance(cell, list | np.ndarray) and np.ndim(cell) == 1
        if is_list and len(cell) > 1 and not isinstance(cell[0], str):
            return np.asarray(cell, dtype=float)
    return None


def _spread(column: pd.Series, location: Location) -> pd.DataFrame:
    vectors = list(map(_vector, column))
    width = next(len(vector) for vector in vectors if vector is not None)

    values = np.full((len(column), width), np.nan)
    for row, (cell, vector) in enumerate(zip(column, vectors)):
        if vector is not None and len(vector) == width:
            values[row] = vector
        elif cell_text(cell).lower() not in MISSING:
            raise InputError(f"{location(row)}: the column {column.name!r} must hold {width} numbers in every row")

    return pd.DataFrame(values, column.index, [f"{column.name}[{number}]" for number in range(width)])


def distinct_levels(cells: Iterable[str | None]) -> Counter[str]:
    """How often each category occurs, under its commonest spelling."""
    counts = Counter[str]()
    usual = dict[str, str]()
    for level, count in sorted(Counter(filter(None, cells)).items(), key=lambda pair: (-pair[1], pair[0])):
        counts[usual.setdefault(spelling_of(level), level)] += count
    return counts


def level_digest(key: str, salt: str) -> str:
    return hashlib.sha256(f"{salt}{key}".encode(errors="replace")).hexdigest()[:12]


def level_numbers(cells: Sequence[str | None], levels: Sequence[str], salt: str = "") -> np.ndarray:
    """Each cell's place in `levels`, or -1. With `salt`, the levels are the digests of their keys."""
    number = {} if salt else {key: index for index, key in enumerate(distinct_keys(levels))}
    number |= {level: index for index, level in enumerate(levels)}

    def index_of(cell: str) -> int:
        plain = spelling_of(cell)
        spellings = (cell, plain, plain.upper(), plain.lower(), plain.title(), value_key(cell))
        found = (number.get(level_digest(spelling, salt) if salt else spelling) for spelling in spellings)
        return next((index for index in found if index is not None), -1)

    indices = {cell: index_of(cell) for cell in set(cells) if cell}
    return np.array([indices[cell] if cell else -1 for cell in cells], dtype=int)


def guessed_uses(frame: pd.DataFrame, categorical: Iterable[str], source: object) -> dict[str, str]:
    """For each column that is not to be read as categories: `text`, `DATES` or `IDENTIFIERS`."""
    named = set(map(column_key, categorical))
    uses = {str(name): _use_of(column, source) for name, column in frame.items() if column_key(name) not in named}
    return {name: use for name, use in uses.items() if use}


def _use_of(column: pd.Series, source: object) -> str | None:
    texts = [text for text in map(cell_text, column.tolist()) if text.lower() not in MISSING]
    first = texts[:1_000]
    if 2 * sum(bool(_DATE.fullmatch(text)) for text in first) > len(first):
        return DATES
    if _is_prose(first):
        return "text"

    times = Counter(texts)
    if len(times) > MOST_NUMBERED_CATEGORIES and share_of_numbers(column) >= 0.5:
        words = [text for text in set(first) if not is_number(text)]
        raise InputError(
            f"{source}: {column.name!r} holds numbers, and also {some(sorted(words), most=3)}; "
            "correct or empty those cells, or name the column as categorical"
        )

    lone_values = sum(count == 1 for count in times.values())
    return IDENTIFIERS if lone_values > max(LONE_SHARE * len(texts), 5) else None


def _is_prose(texts: list[str]) -> bool:
    """Of several words or in a script that has no spaces; and mostly different, or long."""
    distinct = set(texts)
    phrases = sum(bool(_PHRASE.search(text[:200])) for text in distinct)
    are_long = sum(map(len, distinct)) > 60 * len(distinct)
    return (len(distinct) > min(len(texts) / 2, 100) or are_long) and phrases > len(distinct) / 2
