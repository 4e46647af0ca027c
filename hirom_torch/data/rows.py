"""What every reader returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum, auto
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse

from ..errors import InputError
from ..hierarchy import Hierarchy
from .options import ReadOptions

CHUNK_ROWS = 10_000
CHUNK_CELLS = 2_000_000
EXCERPT = 120  # characters

# Among combined inputs, the columns of each row's text and of its images. No header is blank.
MAIN = ""
IMAGES = " "


@dataclass(frozen=True)
class Schema:
    """What the first file turned out to hold, and so what later files must hold.

    `kind` is a name in `inputs.KINDS`. `columns` maps each feature to "number" or "category", or each
    text or image column to its kind. `decimal` is the mark that its numbers showed, and `left_out` says why a
    column is not used.
    """

    kind: str
    columns: dict[str, str] = field(default_factory=dict)
    options: ReadOptions = ReadOptions()
    decimal: str | None = field(default=None, compare=False)
    left_out: dict[str, str] = field(default_factory=dict, compare=False)

    @classmethod
    def from_dict(cls, saved: dict[str, Any] | None) -> "Schema | None":
        return replace(cls(**saved), options=ReadOptions(**saved["options"])) if saved else None


class JoinedTexts(str):
    """A row's text columns as one text, which still knows its `columns`."""

    columns: tuple[str, ...]

    @classmethod
    def of(cls, columns: tuple[str, ...]) -> str:
        if len(columns) == 1:
            return columns[0]

        joined = cls("\n".join(filter(None, columns)))
        joined.columns = columns
        return joined


class Review(IntEnum):
    NO_SHEET = auto()
    UNCHECKED = auto()
    ACCEPTED = auto()  # by the model alone
    CONFIRMED = auto()  # changed or checked by a person


@dataclass
class Rows:
    """Rows of data with their labels as written.

    Attributes:
        inputs: A DataFrame, a CSR array, or an object array of texts or image paths.
        labels: Per row, or None where the file does not give them.
        ids: The file's own, or else the rows' numbers from 1.
        locations: Where each row stands, for messages.
        hierarchy: The one that the file declares, if it does.
        is_numbered: Whether the ids are the rows' numbers.
        cells: For a table that is read without its labels, all its columns as the file has them.
        groups: The name of each row's group, if the rows have a `group_column`.
        weights: How much each row counts, if the rows have a `weight_column`.
        unknown: For each row, the labels of which it is not known whether it has them, if any row has such.
        stated: The labels that have a column of their own, so that a row which lacks one is known to.
        review: Where a review sheet is among the files, each row's `Review`.
        class_names: If the file holds its labels as numbers, the names that it gives those.
    """

    schema: Schema
    inputs: Any
    labels: list[list[str] | None]
    ids: list[str]
    locations: list[str]
    hierarchy: Hierarchy | None = None
    is_numbered: bool = False
    cells: pd.DataFrame | None = None
    groups: np.ndarray | None = None
    review: np.ndarray | None = None
    weights: np.ndarray | None = None
    unknown: np.ndarray | None = None
    class_names: Sequence[str] = ()
    stated: Sequence[str] = ()

    def __len__(self) -> int:
        return len(self.ids)

    def take(self, picks: Sequence[int] | np.ndarray | slice) -> "Rows":
        numbers = range(len(self))[picks] if isinstance(picks, slice) else picks
        picks = picks if isinstance(picks, slice) else np.asarray(picks, dtype=int)
        taken: dict[str, Any] = {name: list(map(getattr(self, name).__getitem__, numbers)) for name in _LISTS}
        arrays = {name: getattr(self, name) for name in ("inputs", "cells", *_OPTIONAL)}
        return replace(self, **taken | {name: take(own, picks) for name, own in arrays.items() if own is not None})


_LISTS = ("labels", "ids", "locations")

# Each with what a file that lacks it gets.
_OPTIONAL = {"groups": "", "review": Review.NO_SHEET, "weights": 1.0, "unknown": None}


def take(inputs: Any, picks: np.ndarray | slice) -> Any:
    return inputs.iloc[picks] if isinstance(inputs, pd.DataFrame) else inputs[picks]


def relative_weights(rows: Rows) -> np.ndarray:
    """With a mean of 1."""
    return np.ones(len(rows)) if rows.weights is None else rows.weights / rows.weights.mean()


def object_array(items: Sequence[Any]) -> np.ndarray:
    return np.fromiter(items, dtype=object, count=len(items))


def first_row(values: Any) -> Any:
    """None for a sparse matrix, whose rows are matrices themselves."""
    return None if scipy.sparse.issparse(values) else next(iter(values))


def excerpts(inputs: Any) -> list[str]:
    """For people, the start of each row's text or path. Empty for other rows."""
    cells = inputs
    if isinstance(inputs, pd.DataFrame):
        cells = inputs.get(MAIN, inputs.get(IMAGES, inputs))
    if getattr(cells, "ndim", 0) != 1:
        return [""] * inputs.shape[0]
    return [" ".join(cell[:EXCERPT].split()) if isinstance(cell, str) else "" for cell in cells]


def row_numbers(count: int) -> list[str]:
    return [str(number) for number in range(1, count + 1)]


def chunk_rows(columns: int) -> int:
    return max(1, min(CHUNK_ROWS, CHUNK_CELLS // max(columns, 1)))


def concatenate(parts: Sequence[Rows]) -> Rows:
    inputs = [part.inputs for part in parts]
    if isinstance(inputs[0], pd.DataFrame):
        joined = pd.concat(inputs, ignore_index=True)
    elif scipy.sparse.issparse(inputs[0]):
        width = max(block.shape[1] for block in inputs)
        for block in inputs:
            block.resize((block.shape[0], width))
        joined = scipy.sparse.vstack(inputs, format="csr")
    else:
        joined = np.concatenate(inputs)

    lists: dict[str, Any] = {name: [x for part in parts for x in getattr(part, name)] for name in _LISTS}
    declared = list(dict.fromkeys(part.hierarchy for part in parts if part.hierarchy))
    if len(declared) > 1:
        names = [name for hierarchy in declared for name in hierarchy.names]
        declared = [Hierarchy(names, [edge for hierarchy in declared for edge in hierarchy.edges])]

    for name, filler in _OPTIONAL.items():
        arrays = [getattr(part, name) for part in parts]
        if any(array is not None for array in arrays):
            kind = {"weights": float, "review": np.int8}.get(name, object)
            filled = [np.full(len(part), filler, kind) if own is None else own for part, own in zip(parts, arrays)]
            lists[name] = np.concatenate(filled)

    lists |= {"hierarchy": next(iter(declared), None), "is_numbered": all(part.is_numbered for part in parts)}
    return replace(parts[0], inputs=joined, cells=None, **lists)


def require_kind(schema: Schema | None, source: object, *kinds: str) -> None:
    if schema and schema.kind not in kinds:
        raise InputError(f"{source} holds {kinds[0]} data, but the model takes {schema.kind} data")
