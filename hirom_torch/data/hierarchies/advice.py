"""The options with which a refused file can be read.

Values suggest those options, and each is named only once it has worked.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import starmap
from typing import Any

from ...errors import InputError, some
from ...hierarchy import Hierarchy
from ...hierarchy.label_text import labels_by_level, whole_path
from ..sanity import path_separator_in
from . import headers
from .codes import are_codes
from .document import FAMILIES, Advised, Document, Unsettled
from .nested import records_in
from .records import NO_PARENT
from .tables import Row, are_names, are_paths, column_of, fields_of, header_of, rows_below

MOST_SHOWN = 2  # beside a flat reading
MOST_COLUMNS = 60
MOST_TRIALS = 4  # of one kind
SAMPLE = 5_000  # rows

Options = dict[str, Any]


def with_advice(
    error: Unsettled, document: Document, syntax: str | None, read: Callable[[Document], Hierarchy]
) -> InputError:
    plain = Document(document.path, document.encoding, document.sheet, is_trial=True)
    plain = replace(plain, separator=document.separator, parent_separator=document.parent_separator)

    def tried(proposals: Sequence[Options], least_depth: int = 2) -> list[tuple[Options, Hierarchy]]:
        worked = []
        for options in proposals[:MOST_TRIALS]:
            try:
                hierarchy = read(replace(plain, **options))
            except InputError:
                continue
            if hierarchy.depth >= least_depth:
                worked.append((options, hierarchy))
        return sorted(worked, key=lambda pair: not pair[1].is_tree)[:MOST_SHOWN]

    try:
        tables = [records_in(plain, syntax)] if syntax else _tables(plain)
    except InputError:
        tables = []

    found = tried([{"separator": error.separator}] if error.separator else [])
    found = found or next(filter(None, map(tried, _proposals(plain, syntax, tables))), [])
    is_weak = all(hierarchy.depth == 2 or "level_columns" in options for options, hierarchy in found)
    if is_weak and _may_be_flat(plain, syntax, tables, has_other_reading=bool(found)):
        found += tried([{"format": "flat"}], least_depth=1)

    columns = fields_of(tables[0]) if tables else ()
    message = str(error)
    has_no_header = bool(found) and found[0][0].get("format") in FAMILIES
    if len(columns) > 1 and not columns[0].isdecimal() and not has_no_header:
        message += f". Its columns are {some([name[:40] for name in columns], most=30)}"
    if found:
        return Advised(f"{message}. These hierarchy options were tried: {'; '.join(starmap(_described, found))}")
    return InputError(f"{message}; {error.remedy}" if error.remedy else message)


def _may_be_flat(document: Document, syntax: str | None, tables: list[list[Row]], has_other_reading: bool) -> bool:
    """Not if records within records would be lost, or if whole lines of cells would become names."""
    if syntax:
        values = (
            value for rows in tables for _, row in rows for value in row.values() if isinstance(value, list | dict)
        )
        inside = (own for value in values for own in (value.values() if isinstance(value, dict) else value))
        return any(tables) and not any(isinstance(own, dict) for own in inside)

    widest = max(len(cells) for _, cells in document.head)
    return bool(header_of(document)) or widest <= 1 + has_other_reading


def _tables(document: Document) -> list[list[Row]]:
    """The file's rows below a first line that could be a header, and with numbered columns if it need not be one."""
    if header := header_of(document):
        return [rows_below(header, document)]

    head = document.head
    widest = max(sum(map(bool, cells)) for _, cells in head)
    number, first = next(line for line in head if 2 * sum(map(bool, line[1])) > widest)
    elsewhere = {cell for line, cells in document.cells if line != number for cell in cells}

    is_apart = elsewhere.isdisjoint(filter(None, first)) and len(set(first)) == len(first)
    has_words = not any(map(str.isdecimal, first)) and not are_codes(first[:1])
    is_widest = all(len(cells) <= len(first) for _, cells in document.cells)

    lines = [(number, first), None] if is_apart and has_words and is_widest and len(head) > 2 else [None]
    return [rows_below(line, document) for line in lines]


def _proposals(document: Document, syntax: str | None, tables: list[list[Row]]) -> Iterator[list[Options]]:
    """Kinds of readings, from the strongest evidence to the weakest."""
    columns = [{field: column_of(rows, field) for field in fields_of(rows)[:MOST_COLUMNS]} for rows in tables if rows]
    widths = set() if syntax or header_of(document) else {len(cells) for _, cells in document.head}
    is_narrow = bool(syntax) or max(widths, default=3) <= 2

    yield [options for own in columns[:1] for options in _by_paths(own, document)]
    if len(widths) > 1 and _tops_among_parents(document) == 1:
        yield [{"format": "children"}]
    yield [options for own in columns for options in _by_parents(own) if not (is_narrow and widths)]
    if is_narrow:
        pairs = [own for own in columns if len(own) == 2 and "1" not in own and not syntax]
        named = [dict(zip(("parent_column", "id_column"), order)) for own in pairs for order in (own, reversed(own))]
        yield [*named, {"format": "edges"}, {"format": "child_first"}]
    if len(widths) > 2 or max(widths, default=0) > 10:
        yield [{"format": "children"}] if _has_a_line_for_each_parent(document) else []

    yield [options for own in columns for options in _by_codes(own)]
    yield [options for own in columns for options in _by_levels(own)]
    if max(widths, default=0) > 1 and _has_a_line_for_each_parent(document):
        yield [{"format": "children"}]

    if widths and (found := path_separator_in([text for _, text in document.texts])) and found[0] != ".":
        yield [{"separator": found[0]}]
    nameless = [own for own in columns if syntax and not headers.pick(headers.NAME_KEYS, own)]
    yield [{"name_column": field} for own in nameless for field in own if are_names(own[field])]
    yield [{"path_names": True}, *([{"format": syntax}] if syntax else [])]


def _has_a_line_for_each_parent(document: Document) -> bool:
    parents = [cells[0] for _, cells in document.cells]
    return len(set(parents)) > 0.9 * len(parents)


def _tops_among_parents(document: Document) -> int:
    children = {child for _, cells in document.cells for child in cells[1:]}
    return sum(cells[0] not in children for _, cells in document.cells)


def _by_paths(columns: dict[str, list[str]], document: Document) -> Iterator[Options]:
    for field, cells in columns.items():
        if are_paths(cells, document.separator) and len(set(cells)) == len(cells) and len(columns) > 1:
            ids = [other for other, own in columns.items() if len(set(own)) == len(own) and are_codes(own)]
            yield {"level_columns": [_named(field)]} | ({"id_column": _named(ids[0])} if ids else {})


def _by_parents(columns: dict[str, list[str]]) -> Iterator[Options]:
    """A column that holds the ids of other rows, unless its header ties it to a column that names something else."""
    for parent, cells in columns.items():
        is_own_id = _has_twin(parent, columns) or headers.pick(headers.ID_KEYS, [parent])
        named = {cell.removesuffix(".0") for cell in cells if cell.casefold() not in NO_PARENT}
        has_top = any(cell.casefold() in NO_PARENT for cell in cells)

        for key, ids in columns.items():
            is_among = len(named.difference(ids)) <= (not has_top) < len(named)
            has_own_top = has_top or not named.issubset(ids) or sum(map(str.__eq__, ids, cells)) == 1
            if key != parent and is_among and has_own_top and not is_own_id and len(set(ids)) > 0.75 * len(ids):
                yield {"id_column": _named(key), "parent_column": _named(parent)} | _names_beside(columns, key, parent)

    # Parents that have no rows of their own.
    known = headers.parent_field(tuple(columns))
    if known and not any(cell.casefold() in NO_PARENT for cell in columns[known]):
        yield {"format": "edges"}


def _by_codes(columns: dict[str, list[str]]) -> Iterator[Options]:
    for field, cells in columns.items():
        if are_codes(cells) and len(set(cells)) > 0.75 * len(cells):
            yield {"id_column": _named(field)} | _names_beside(columns, field)


def _by_levels(columns: dict[str, list[str]]) -> Iterator[Options]:
    """The columns of words in the file's order; or the longest chain in which each value decides that above it."""
    worded = {field: cells[:SAMPLE] for field, cells in columns.items() if _may_be_a_level(field, columns)}
    sizes = {field: len(set(cells)) for field, cells in worded.items()}

    def is_above(upper: str, lower: str) -> bool:
        pairs = set(zip(worded[upper], worded[lower]))
        return 1 < sizes[upper] < sizes[lower] == len(pairs) and all(worded[upper])

    chains: dict[str, list[str]] = {}
    for field in sorted(worded, key=sizes.__getitem__):
        above = (chain for upper, chain in chains.items() if is_above(upper, field))
        chains[field] = [*max(above, key=len, default=[]), field]
    longest = max(chains.values(), key=lambda chain: (sizes[chain[-1]], len(chain)), default=[])

    in_order = list(worded)
    if 1 < len(in_order) < 8 and in_order != longest and 4 * sizes[in_order[0]] <= 3 * len(worded[in_order[0]]):
        yield {"level_columns": list(map(_named, in_order))}
    if len(longest) > 1 + (len(worded) > 4):  # among many columns, some one always puts the rows into groups
        yield {"level_columns": list(map(_named, longest))}


def _may_be_a_level(field: str, columns: dict[str, list[str]]) -> bool:
    """Words do, and codes of one length; and ids of groups that have no names."""
    cells = columns[field]
    if headers.is_id_field(field):
        return not _has_twin(field, columns) and len(set(cells)) <= 0.75 * len(cells)

    has_codes = len(set(map(len, cells))) == 1 and len(cells[0]) > 1
    return not headers.pick(headers.MEANING_KEYS, [field]) and (has_codes or any(map(str.isalpha, "".join(cells))))


def _has_twin(field: str, columns: Iterable[str]) -> bool:
    """As `group_id` has in `group`."""
    subject = headers.subject_of(field)
    return bool(subject) and list(map(headers.subject_of, columns)).count(subject) > 1


def _names_beside(columns: dict[str, list[str]], *used: str) -> Options:
    others = [field for field in columns if field not in used]
    is_evident = headers.name_field(others, used[0]) or not are_codes(columns[used[0]])
    names = [field for field in others if not is_evident and are_names(columns[field])]
    return {"name_column": _named(names[0])} if names else {}


def _named(field: str) -> str | int:
    return int(field) if field.isdecimal() else field


def _described(options: Options, hierarchy: Hierarchy) -> str:
    """In YAML, as the command line takes them."""
    text = ", ".join(f"{name}: {json.dumps(value, ensure_ascii=False)}" for name, value in options.items())
    text = re.sub(r'"(?!(?i:y|n|yes|no|on|off|true|false|null)")([^\W\d]\w*)"', r"\1", text)

    sizes = labels_by_level(hierarchy)
    shape = f"{len(hierarchy):,} labels " + (f"on {len(sizes)} levels" if sizes[1:] else "in a flat list")
    return f"{{{text}}} gives {shape}, such as {whole_path(hierarchy, len(hierarchy) - 1)[:150]!r}"
