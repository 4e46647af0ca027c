"""Cells as people type them, and the names of columns."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from ..errors import InputError, some, suggest
from .rows import JoinedTexts, object_array

MISSING = frozenset(["", "?", "-", "–", "—", "na", "n/a", "#n/a", "nan", "null", "none", "<na>"])
FORMULA_START = re.compile(r"\s*[=+\-@]|[\t\r]")


class Shown(str):
    """A worksheet's number as its format shows it, such as 0117."""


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
