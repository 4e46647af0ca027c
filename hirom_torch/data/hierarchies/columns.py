"""Which column of a table holds what: as the user says, or as its header and its values show."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ...errors import InputError, some
from ..cells import bare_uri, require_column
from .codes import are_codes
from .headers import (
    DESCRIPTION_KEYS,
    DIRECTED_PAIRS,
    ID_KEYS,
    NAME_KEYS,
    SYNONYM_KEYS,
    is_id_field,
    pick,
    words,
)
from .records import NO_PARENT

OPTIONS = "to say which is which, set id_column, parent_column, name_column, level_columns or parent_separator"

Row = tuple[str, dict[str, Any]]
"""Where a record stands, and its fields."""


class Columns(NamedTuple):
    """What the user said. Numbers count the columns of a table that has no header, from 1."""

    id: str | int | None = None
    parent: str | int | None = None
    name: str | int | None = None
    levels: Sequence[str | int] = ()
    parent_separator: str | None = None

    @property
    def given(self) -> list[str | int]:
        return [column for column in (self.id, self.parent, self.name, *self.levels) if column is not None]

    @property
    def are_numbered(self) -> bool:
        return bool(self.given) and all(isinstance(column, int) for column in self.given)


def said(column: str | int | None, fields: Sequence[str]) -> str | None:
    return None if column is None else require_column(str(column), fields, "it")


def text_in(row: dict[str, Any], field: str | None) -> str:
    value = row.get(field or "")
    return bare_uri(value.strip()) if isinstance(value, str) else ""


def column_of(rows: Sequence[Row], field: str | None) -> list[str]:
    return [text_in(row, field) for _, row in rows]


def share_among(values: Sequence[str], known: Sequence[str]) -> float:
    distinct = {value.removesuffix(".0") for value in values if value.casefold() not in NO_PARENT}
    return len(distinct.intersection(known)) / max(len(distinct), 1)


def parent_by_values(rows: Sequence[Row], fields: Sequence[str], key: str | None = None) -> str | None:
    """A column that, whatever its name, has a top and otherwise holds the ids or names of other rows."""
    for own in filter(None, [key] if key else [next(filter(is_id_field, fields), None), pick(NAME_KEYS, fields)]):
        ids = column_of(rows, own)
        columns = {field: column_of(rows, field) for field in fields if field != own}
        found = [field for field, values in columns.items() if _are_parents(values, ids)]
        if found:
            return max(found, key=lambda field: len(set(columns[field])))  # a column of flags has few values

    return None


def _are_parents(values: Sequence[str], ids: Sequence[str]) -> bool:
    own_parents = sum(own == value for own, value in zip(ids, values))
    has_top = own_parents == 1 or any(value.casefold() in NO_PARENT for value in values)
    return has_top and own_parents <= 1 and share_among(values, ids) == 1


def key_field(rows: Sequence[Row], fields: Sequence[str], parent: str | None) -> str:
    """The column that identifies a label: one whose name says so, unless the parents are found in another."""
    others = [field for field in fields if field != parent]
    if parent is None:
        codes = [field for field in others if field.casefold().endswith(("code", "notation"))]
        found = next(iter(codes), None) or pick(ID_KEYS, others) or next(filter(is_id_field, others), None)
        return _required(found or pick(NAME_KEYS, others), fields)

    parents = column_of(rows, parent)
    shares = {field: share_among(parents, column_of(rows, field)) for field in others}
    like_parent = [field for field in others if set(words(field)) < set(words(parent))]
    by_name = pick(ID_KEYS, others) or pick(NAME_KEYS + tuple(second for _, second in DIRECTED_PAIRS), others)
    by_name = by_name or next(iter(like_parent if len(others) > 1 else others), None)

    best = max(shares, key=shares.__getitem__, default="")
    is_settled = by_name and shares[best] in (shares[by_name], shares.get(pick(NAME_KEYS, others) or ""))
    return _required(best if shares.get(best) and not is_settled else by_name, fields)


def _required(key: str | None, fields: Sequence[str]) -> str:
    if key is None:
        raise InputError(f"cannot tell which of {some(fields, most=10)} identifies a label")
    return key


def name_field(rows: Sequence[Row], fields: Sequence[str], ids: Sequence[str]) -> str | None:
    """One whose name says so. Beside codes, also the first that gives nearly every row words of its own."""
    by_ending = (field for field in fields if words(field)[-1:] in (["name"], ["title"]))
    named = pick(NAME_KEYS, fields) or next(by_ending, None)
    if named or not are_codes(ids):
        return named

    by_values = (field for field in fields if not pick(SYNONYM_KEYS, [field]) and _are_names(column_of(rows, field)))
    return pick(DESCRIPTION_KEYS, fields) or next(by_values, None)


def _are_names(values: Sequence[str]) -> bool:
    worded = {value for value in values if any(map(str.isalpha, value))}
    return 2 * len(worded) > len(values) and not are_codes(list(worded))
