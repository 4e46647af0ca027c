"""Cells as people type them, with numbers in local spellings, and the names of columns."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd

from ..errors import InputError, some, suggest
from ..hierarchy.spellings import TRUTHS
from .rows import JoinedTexts, object_array

MISSING = frozenset(["", "?", "-", "–", "—", "na", "n/a", "#n/a", "nan", "null", "none", "<na>"])
FORMULA_START = re.compile(r"\s*[=+\-@]|[\t\r]")
MARKS = (".", ",")
AFTER_SEMICOLONS = ";"  # as a likely mark: a comma is decimal, and a point says nothing
_CURRENCIES = "$¢£¥֏؋৳฿៛" + "".join(map(chr, range(0x20A0, 0x20C1)))
_DECORATION = str.maketrans({**dict.fromkeys(" \u00a0\u202f'’%" + _CURRENCIES), "−": "-"})
_SURE_POINT = re.compile(r"\d\.(\d{1,2}|\d{4,})(?![\d.,])|(?<!\d)0\.\d|\d{4}\.\d")
_SPELLINGS = {
    ".": re.compile(r"[+-]?(\d*|[1-9]\d{0,2}(,\d{2,3})*,\d{3})(\.\d*)?([eE][+-]?\d+)?"),
    ",": re.compile(r"[+-]?(\d*|[1-9]\d{0,2}(\.\d{3})+)(,\d*)?([eE][+-]?\d+)?"),
}

Location = Callable[[int], str]


class Shown(str):
    """A worksheet's number as its format shows it, such as 0117."""


class NotLabelled(float):
    """An empty cell whose row is left out, where any other would mean "no labels". `reason` completes "3 rows ..."."""

    reason: str

    @classmethod
    def because(cls, reason: str) -> "NotLabelled":
        cell = cls("nan")
        cell.reason = reason
        return cell


def column_key(name: object) -> str:
    """Headers match whatever their letter case, spacing or underscores."""
    return " ".join(str(name).replace("_", " ").casefold().split())


def find_column(name: str, columns: Iterable[Any]) -> Any:
    """The column that `name` means, or None."""
    found = [column for column in columns if column_key(column) == column_key(name)]
    if len(found) > 1 and name not in found:
        raise InputError(f"the column {name!r} could be {some(found)}")
    return name if name in found else next(iter(found), None)


def require_column(name: str, columns: Sequence[Any], source: object, remedy: str = "") -> Any:
    found = find_column(name, columns)
    if found is None:
        raise InputError(f"{source} has no column {name!r}{suggest(name, map(str, columns))}{remedy}")
    return found


def require_columns(names: Iterable[str], columns: Sequence[Any], source: object) -> list[Any]:
    """`require_column` for many names, without comparing each with every column."""
    by_key: dict[str, list[Any]] = {}
    for column in columns:
        by_key.setdefault(column_key(column), []).append(column)
    return [require_column(name, by_key.get(column_key(name), columns), source) for name in names]


def refuse_twins(names: Iterable[Any], source: object, remedy: str = "") -> None:
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"{source} has two columns called {twice[0]!r}{remedy}")


def bare_uri(text: str) -> str:
    """Annif and RDF write an address between angle brackets."""
    return text[1:-1] if text[:1] == "<" and re.fullmatch(r"<\w+:[^\s<>]+>", text) else text


def unescaped(text: str) -> str:
    """Without the apostrophe that keeps a spreadsheet from running the text as a formula, and without
    Excel's spelling of a line break, which survives in files that were converted from a workbook."""
    text = text.replace("_x000D_", "").strip() if "_x000D_" in text else text
    return text[1:] if text[:1] == "'" and FORMULA_START.match(text, 1) and not text.endswith("'") else text


def cell_text(value: Any) -> str:
    """A cell as text. A spreadsheet's whole numbers lose their `.0`."""
    if isinstance(value, str):
        return value.strip()
    if value is None or value is pd.NA or value is pd.NaT:
        return ""
    if isinstance(value, float | np.floating):
        return "" if math.isnan(value) else str(int(value)) if float(value).is_integer() else str(value)
    return str(value)


def is_gap(label: str) -> bool:
    """`None` is how Python prints one. In other spellings it is a class, as beside mild and severe."""
    return label.lower() in MISSING and (label == "None" or label.lower() != "none")


def prose(value: Any) -> str:
    """A cell of a text column. JSON and Parquet may hold it in parts, such as words, paragraphs or languages."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | np.ndarray):
        return " ".join(filter(None, map(prose, value)))
    return cell_text(value)


def as_texts(raw: Any) -> np.ndarray:
    """One text or several, as an object array."""
    if isinstance(raw, pd.DataFrame):
        raise InputError("the model takes a list of texts; found a DataFrame")

    texts = [raw] if isinstance(raw, str) else list(raw)
    for row, text in enumerate(texts):
        if not isinstance(text, str) and cell_text(text):
            raise InputError(f"the model takes texts; row {row} is {type(text).__name__}")
    return object_array([text if isinstance(text, JoinedTexts) else cell_text(text) for text in texts])


def is_total(cells: Sequence[Any]) -> bool:
    """Whether a row is a spreadsheet's sum: a word such as Total, and then only numbers."""
    word, *others = list(filter(None, map(cell_text, cells))) or [""]
    is_word = column_key(word).rstrip(":") in ("total", "totals", "grand total", "sum")
    return is_word and bool(others) and all(map(is_number, others))


def decimal_shown(columns: Iterable[pd.Series]) -> str | None:
    """The decimal mark, if the numbers that can be read in only one way agree on it."""
    cells = (cell for column in columns if not pd.api.types.is_numeric_dtype(column) for cell in column.tolist())
    texts = [cell for cell in cells if type(cell) is str]
    joined = " ".join(texts)
    if "," not in joined:
        return "." if _SURE_POINT.search(joined) else None

    marks = {next(iter(found)) for found in map(_readings, set(texts)) if len(found) == 1}
    return marks.pop() if len(marks) == 1 else None


def share_of_numbers(column: pd.Series) -> float:
    """Among the first cells that are not missing."""
    if isinstance(column.dtype, pd.CategoricalDtype) or pd.api.types.is_bool_dtype(column):
        return 0.0
    if pd.api.types.is_numeric_dtype(column):
        return 1.0

    texts = list(islice((text for text in map(cell_text, column.tolist()) if text.lower() not in MISSING), 500))
    return sum(map(is_number, texts)) / len(texts) if texts else 1.0


def as_numbers(column: pd.Series, location: Location, decimal: str | None, likely: str | None) -> np.ndarray:
    """`decimal` is the user's word, and `likely` settles what the column itself does not."""
    if pd.api.types.is_numeric_dtype(column):
        return column.to_numpy(float, na_value=np.nan)

    cells = column.tolist()
    texts = ["nan" if (low := text.lower()) in MISSING else TRUTHS.get(low, text) for text in map(cell_text, cells)]
    if (decimal or likely or ".") == ".":
        with suppress(ValueError):
            return np.array(texts, dtype=float)

    options = [
        dict.fromkeys(MARKS, float(text)) if text == "nan" or type(cell) in (float, Shown) else _readings(text)
        for cell, text in zip(cells, texts)
    ]
    shown = {mark for readings in options if len(readings) == 1 for mark in readings}
    mark = decimal or (shown.pop() if len(shown) == 1 else None if shown else likely)

    values = np.empty(len(texts))
    for row, (text, readings) in enumerate(zip(texts, options)):
        own_mark = "," if mark == AFTER_SEMICOLONS and "," in text else mark
        choices = [readings[own_mark]] if own_mark in readings else [] if decimal else list(readings.values())
        where = f"{location(row)}: {text!r} in the column {column.name!r}" if len(choices) != 1 else ""
        if not choices:
            raise InputError(f"{where} is not a number; correct it, or name the column as categorical")
        if len(choices) > 1 and choices[0] != choices[1] and text != "nan":
            raise InputError(f"{where} could be {choices[0]:g} or {choices[1]:g}; set the decimal option")
        values[row] = choices[0]

    return values


def is_number(text: str) -> bool:
    return bool(_readings(text))


def _readings(text: str) -> dict[str, float]:
    """The value of a text under each decimal mark that it fits."""
    bare = unicodedata.normalize("NFKC", text[:100].translate(_DECORATION)).translate(_DECORATION)
    if bare.startswith("(") and bare.endswith(")"):
        bare = "-" + bare[1:-1]

    readings = {}
    for mark, spelling in _SPELLINGS.items():
        if spelling.fullmatch(bare) or bare.lower().lstrip("+-") in ("inf", "infinity"):
            with suppress(ValueError):
                value = float(bare.replace("," if mark == "." else ".", "").replace(",", "."))
                readings[mark] = value / 100 if "%" in text else value
    return readings
