"""Hierarchies in the rows of a table, and in records with named fields."""

import re
from collections.abc import Sequence
from typing import Any

from ...errors import InputError
from ...hierarchy import Hierarchy, join_path, split_path
from ..cells import MISSING, bare_uri
from ..sanity import check_depth
from .codes import are_codes, parents_by_prefix
from .columns import Columns, Row, column_of, key_field, name_field, parent_by_values, said, share_among, text_in
from .headers import CHILD_KEYS, ID_KEYS, MEANING_KEYS, PATH_KEYS, is_id_field, level_fields, parent_field, pick, words
from .records import NO_PARENT, Entry, from_entries, identity, is_retired, meaning_of, successors_of, with_meanings

INPUT_KEYS = ("text", "image", "sequence")
NESTED_SHARE = 0.25  # a column of paths has the separator in so many cells; one of names has it only by chance
ROWS_OF_DATA = "it holds rows of data, and no hierarchy; without a hierarchy file, their labels give one"


class HoldsData(InputError):
    """The file that was given as a hierarchy holds rows of data."""


def from_rows(all_rows: Sequence[Row], format: str | None, separator: str, columns: Columns) -> Hierarchy:
    """By a column of parents or children, of paths, of levels, or of codes; and failing those, flat."""
    rows = [(place, row) for place, row in all_rows if not is_retired(row)]
    if not rows:
        raise InputError("it has a header and no labels")

    fields = tuple(dict.fromkeys(field for _, row in rows for field in row if field))
    key, parent, title = (said(column, fields) for column in columns[:3])
    if columns.levels:
        return _from_levels(rows, fields, [str(said(level, fields)) for level in columns.levels], key, title)

    levels = level_fields(fields)
    parent = parent or parent_field(fields) or (None if levels else parent_by_values(rows, fields, key))
    has_references = parent or pick(CHILD_KEYS, fields)
    path = pick(PATH_KEYS, fields)
    if not (path or levels or has_references) and format in (None, "table", "paths"):
        path = _path_by_values(rows, fields, separator)

    if path and (parent is None or format == "paths"):
        paths = [split_path(text, separator) for text in column_of(rows, path)]
        return _from_paths(rows, paths, key or pick(ID_KEYS, [field for field in fields if field != path]))
    if levels and (parent is None or format == "paths"):
        return _from_levels(rows, fields, levels, key, title)

    key = key or key_field(rows, fields, parent)
    others = [field for field in fields if field not in (key, parent)]
    title = title or name_field(rows, others, column_of(rows, key))
    live = set(column_of(rows, key))
    retired = {text_in(row, key): successors_of(row) for _, row in all_rows if text_in(row, key) not in live}

    if has_references:
        hierarchy = _from_references(rows, key, title, parent, format, columns.parent_separator, retired)
    else:
        unused = [field for field in others if field != title and not pick(MEANING_KEYS, [field])]
        hierarchy = _from_codes(rows, key, title, format, unused)

    hierarchy.obsolete = retired
    return hierarchy


def are_paths(cells: Sequence[str], separator: str) -> bool:
    nested = sum(separator in cell and len(split_path(cell, separator)) > 1 for cell in cells)
    return nested >= NESTED_SHARE * len(cells)


def _path_by_values(rows: Sequence[Row], fields: Sequence[str], separator: str) -> str | None:
    """A column of paths, whatever its name. In a hierarchy they do not repeat."""
    candidates = [field for field in fields if not pick(MEANING_KEYS + INPUT_KEYS, [field])]
    path = next((field for field in candidates if are_paths(column_of(rows, field), separator)), None)

    if path and len(fields) > 1 and (pick(INPUT_KEYS, fields) or 2 * len(set(column_of(rows, path))) <= len(rows)):
        raise HoldsData(ROWS_OF_DATA)
    return path


def _from_references(
    rows: Sequence[Row],
    key: str,
    title: str | None,
    parent: str | None,
    format: str | None,
    between_parents: str | None,
    retired: dict[str, list[str]],
) -> Hierarchy:
    # A list of edges, or of names with their groups, need not give a parent a row of its own.
    ids = column_of(rows, key)
    named = [value for value in column_of(rows, parent) if value.casefold() not in NO_PARENT]
    are_groups = parent == "supercategory" or not share_among(named, ids + column_of(rows, title))
    parents_have_ids = not (named and are_groups and are_codes(ids) and not are_codes(named))
    has_ids = is_id_field(key) or (are_codes(ids) and share_among(named, ids) == 1)
    is_edges = format == "edges" or "child" in words(key) or not (has_ids and parents_have_ids)

    between_parents = between_parents or _between_parents(named, ids) or (None if is_edges else "|")

    entries = []
    for (place, row), label in zip(rows, ids):
        parents = _references(place, row.get(parent or ""), key, between_parents)
        if is_edges and not label and parents:
            label = parents.pop()

        children = _references(place, row.get(pick(CHILD_KEYS, row) or ""), key, "|")
        parents, children = ([other for other in own if other not in retired] for own in (parents, children))
        entries.append(Entry(place, label, text_in(row, title), parents, children, meaning_of(row)))

    return from_entries(entries, all_declared=not is_edges)


def _between_parents(cells: Sequence[str], ids: Sequence[str]) -> str | None:
    """The mark at which cells that name no row fall into the ids of several."""
    known = set(ids)
    unknown = set(cells) - known
    for mark in "|;, ":
        if any(len(parts := split_path(cell, mark)) > 1 and known.issuperset(parts) for cell in unknown):
            return mark
    return None


def _references(place: str, cell: Any, key: str, between: str | None) -> list[str]:
    if isinstance(cell, str) and between:
        cell = split_path(cell, between)

    listed = cell if isinstance(cell, list) else [cell] if cell else []
    listed = [text_in(other, key) or identity(other)[0] if isinstance(other, dict) else other for other in listed]
    if not all(isinstance(other, str) for other in listed):
        raise InputError(f"{place}: its parents and children must be ids")
    return [bare_uri(other.strip()) for other in listed]


def _from_codes(rows: Sequence[Row], key: str, title: str | None, format: str | None, unused: list[str]) -> Hierarchy:
    codes = column_of(rows, key)
    parents = {} if format == "flat" or not are_codes(codes) else parents_by_prefix(codes, format == "codes")
    if not parents and format != "flat":
        for field in unused:
            if _may_hold_parents(column_of(rows, field), set(codes)):
                raise InputError(
                    f"no column is known to hold parents, though {field!r} may; if the labels are a flat list, "
                    "set format to flat"
                )

    entries = [
        Entry(place, code, text_in(row, title), [parents.get(code, "")], meaning=meaning_of(row))
        for (place, row), code in zip(rows, codes)
    ]
    return from_entries(entries, all_declared=False)


def _may_hold_parents(cells: Sequence[str], ids: set[str]) -> bool:
    """Whether the column puts the rows into groups, or mentions other rows."""
    filled = list(filter(None, cells))
    mentions = sum(not ids.isdisjoint(re.findall(r"[\w.-]+", cell)) for cell in filled)
    return len(set(filled)) <= 0.75 * len(filled) > 0 or 2 * mentions > len(cells)


def _from_levels(
    rows: Sequence[Row], fields: Sequence[str], levels: Sequence[str], key: str | None, title: str | None
) -> Hierarchy:
    """Where each row brings one more code, labels go by their codes. Otherwise they go by their paths."""
    paths = _filled_down(rows, levels)
    others = [field for field in fields if field not in levels]
    codes = [path[-1] if path else "" for path in paths]

    is_one_a_row = len(set(codes)) == len(codes) and {part for path in paths for part in path} == set(codes)
    title = title or (name_field(rows, others, codes) if is_one_a_row and are_codes(codes) else None)
    if title and is_one_a_row:
        entries = [
            Entry(place, path[-1], text_in(row, title), path[-2:-1], meaning=meaning_of(row))
            for (place, row), path in zip(rows, paths)
        ]
        return from_entries(entries, all_declared=True)

    hierarchy = _from_paths(rows, paths, key or pick(ID_KEYS, others))
    title = title or (name_field(rows, others, codes) if are_codes(codes) else None)
    return hierarchy.replace(titles=dict(zip(map(join_path, paths), column_of(rows, title)))) if title else hierarchy


def _from_paths(rows: Sequence[Row], paths: list[list[str]], key: str | None) -> Hierarchy:
    check_depth(paths)
    aliases = {code: join_path(parts) for code, parts in zip(column_of(rows, key), paths) if code}
    meanings = ((join_path(parts), meaning_of(row)) for (_, row), parts in zip(rows, paths))
    return with_meanings(Hierarchy.from_paths(paths, aliases=aliases), meanings)


def _filled_down(rows: Sequence[Row], levels: Sequence[str]) -> list[list[str]]:
    """Levels that are blank at the start of a row are those of the row above."""
    paths: list[list[str]] = [[]]
    for place, row in rows:
        cells = [text_in(row, level) for level in levels]
        while cells[1:] and cells[-1].casefold() in MISSING:
            cells.pop()

        blank = next((depth for depth, cell in enumerate(cells) if cell), 0)
        if blank > len(paths[-1]):
            raise InputError(f"{place}: {levels[blank - 1]!r} is empty, here and in the row above")
        paths.append([*paths[-1][:blank], *filter(None, cells)])

    return paths[1:]
