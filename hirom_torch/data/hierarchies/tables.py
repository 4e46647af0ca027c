"""Hierarchies in the rows of a table, and in records with named fields. Headers and options give the columns their
roles. Values can only refuse a reading."""

from collections.abc import Sequence
from typing import Any

from ...errors import InputError, some
from ...hierarchy import Hierarchy, join_path, split_path
from ...hierarchy.spellings import whole_number
from ..cells import bare_uri, find_column, is_gap, require_column
from . import headers
from .codes import are_codes, parents_by_prefix, prefix_parents
from .document import Document, HoldsData, Unsettled
from .headers import Level, is_id_field, level_fields, parent_field, pick, subject_of, words
from .records import Entry, count_repeats, from_entries, from_paths, is_retired, successors_of, with_meanings
from .rows import Row, column_of, fields_of, text_in

FEWEST_FIELDS_OF_ITEMS = 8
REPEATED_SHARE = 0.1  # publishers list a few paths twice; where more repeat, the rows are items or a level is lost
NESTED_SHARE = 0.25  # a column of paths has the separator in so many cells; one of names has it only by chance
PLAIN_LIST = "if the labels have no hierarchy, set format to flat"


def from_rows(rows: Sequence[Row], document: Document) -> Hierarchy:
    """A row that names another as the accepted one, as in Darwin Core, is a synonym of that label."""
    fields = fields_of(rows)
    if not (accepted := pick(headers.ACCEPTED_KEYS, fields)):
        return _from_labels(rows, document)

    parent = parent_field(fields)
    keys = [field for field in fields if is_id_field(field) and field not in (accepted, parent)]
    title = document.name_column or headers.name_field([field for field in fields if field != accepted], "id")
    spellings = zip(*(column_of(rows, field) for field in [*keys, find_column(str(title), fields)]))

    labels, synonyms = [], []
    names_of: dict[str, tuple[str, ...]] = {}
    for (location, row), names, other in zip(rows, spellings, column_of(rows, accepted)):
        if is_gap(other) or other in names:
            labels.append((location, row))
            names_of |= dict.fromkeys(names, names)
        else:
            synonyms.append((location, names, other))

    moved = {name: other for _, names, other in synonyms for name in names if name and name not in names_of}
    for _, row in labels:
        row |= {parent: moved[old]} if parent and (old := text_in(row, parent)) in moved else {}
    hierarchy = _from_labels(labels, document)
    count_repeats(len(synonyms))

    saved: dict[str, Any] = {"synonyms": {}} | hierarchy.to_dict()
    for location, names, other in synonyms:
        label = next((name for name in names_of.get(moved.get(other, other), ()) if name in hierarchy), None)
        if label is None:
            raise InputError(f"{location}: it is a synonym of {other[:80]!r}, which is no label")
        label = hierarchy.names[hierarchy.index(label)]
        known = saved["synonyms"].setdefault(label, [])
        known += [name for name in names[-1:] if name and name not in known]
        for name in filter(moved.__contains__, names):
            saved["aliases"].setdefault(name, label)
    return Hierarchy(**saved)


def _from_labels(all_rows: Sequence[Row], document: Document) -> Hierarchy:
    """By a column of parents, of paths, of levels, of children or of codes; and failing those, flat."""
    fields = fields_of(all_rows)
    rows = [(location, row) for location, row in all_rows if not is_retired(row)]
    if not rows:
        raise InputError("it has a header and no labels")
    if _are_items(fields) and not (document.format or document.named_columns):
        raise HoldsData

    key, parent, title, *levels = (
        None if name is None else require_column(str(name), fields, "it")
        for name in (document.id_column, document.parent_column, document.name_column, *document.level_columns)
    )
    parent = None if levels or document.format in ("paths", "flat") else parent or parent_field(fields)
    parent = parent or (fields[0] if document.format == "edges" and len(fields) == 2 and not key else None)
    if levels:
        return _from_levels(rows, [_with_its_ids(str(name), fields) for name in levels], key, title, document)
    if not parent and (path := pick(headers.PATH_KEYS, fields)) and path != key:
        return _from_levels(rows, [Level(path)], key, title, document)
    if not (parent or key or document.format in ("codes", "flat")) and (found := level_fields(fields)):
        return _from_levels(rows, found, key, title, document)

    key = key or headers.key_field([field for field in fields if field != title], parent) or title
    key = key or pick(headers.ABOVE_PATHS, fields) or (fields[0] if document.format and not fields[1:] else None)
    if key is None:
        raise Unsettled("no header says which column identifies a label")

    others = [field for field in fields if field not in (key, parent)]
    title = title or headers.name_field(others, key) or _only_other(rows, others)
    live = set(column_of(rows, key))
    named_rows = zip(column_of(all_rows, key), all_rows)
    retired = {name: successors_of(row) for name, (_, row) in named_rows if name not in live}

    if parent or (pick(headers.CHILD_KEYS, others) and document.format != "flat"):
        hierarchy = _from_references(rows, key, title, parent, retired, document)
    elif document.format != "flat" and _are_paths(column_of(rows, title or key), document.separator):
        hierarchy = _from_levels(rows, [Level(title or key)], key if title else None, None, document)
    else:
        hierarchy = _from_codes(rows, key, title, [field for field in others if field != title], document)

    hierarchy.obsolete = retired
    return hierarchy


def _are_paths(cells: Sequence[str], separator: str) -> bool:
    nested = sum(separator in cell and len(split_path(cell, separator)) > 1 for cell in cells)
    return nested >= NESTED_SHARE * len(cells)


def _are_names(cells: Sequence[str]) -> bool:
    """Whether most rows have words of their own."""
    worded = {cell for cell in cells if any(map(str.isalpha, cell))}
    return 4 * len(worded) > 3 * len(cells) and not are_codes(list(worded))


def _are_items(fields: tuple[str, ...]) -> bool:
    """A shop's export also has a parent, for the variants of a product."""
    if len(fields) >= FEWEST_FIELDS_OF_ITEMS and pick(headers.TAG_KEYS, fields):
        return True

    has_features = not all(map(headers.is_known, fields)) and "labels" in map(str.casefold, fields)
    has_inputs = pick(headers.INPUT_KEYS, fields) and pick(("labels", "label", *headers.TAG_KEYS), fields)
    return bool(has_features or has_inputs) and not parent_field(fields)


def _only_other(rows: Sequence[Row], others: Sequence[str]) -> str | None:
    """Beside ids and parents, one further column can only be the names."""
    is_free = len(others) == 1 and not headers.is_known(others[0])
    return others[0] if is_free and _are_names(column_of(rows, others[0])) else None


def _with_its_ids(names: str, fields: Sequence[str]) -> Level:
    ids = (
        field for field in fields if field != names and is_id_field(field) and subject_of(field) == subject_of(names)
    )
    return Level(names, next(ids, None) if subject_of(names) else None)


def _from_references(
    rows: Sequence[Row], key: str, title: str | None, parent: str | None, retired: dict[str, Any], document: Document
) -> Hierarchy:
    ids = column_of(rows, key)

    # A list of edges, or of names with their groups, need not give a parent a row of its own.
    names_parents = {"name", "label", "title", "supercategory"}.intersection(words(parent or ""))
    has_ids = (is_id_field(key) or (title and (key.isdecimal() or are_codes(ids)))) and "child" not in words(key)
    all_declared = bool(has_ids and not names_parents and document.format != "edges")

    known = {*ids, *column_of(rows, title)}
    other_ids = [field for field in fields_of(rows) if is_id_field(field) and field not in (key, parent)]
    other_ids = [field for field in other_ids if not headers.PARENT_WORDS.intersection(words(field))]

    entries = []
    for (index, row), label in zip(rows, ids):
        cells = (row.get(field) if field else None for field in (parent, pick(headers.CHILD_KEYS, row.keys() - {key})))
        parents, children = (
            [own for own in _references(index, cell, key, known, document) if whole_number(own) not in retired]
            for cell in cells
        )
        label = parents.pop() if parents and not label and not all_declared else label
        spellings = [text_in(row, field) for field in other_ids]
        entries.append(Entry(index, label, text_in(row, title), parents, children, row, spellings))

    is_edge_list = document.format == "edges" or bool({"child", "target", "to", "dst"}.intersection(words(key)))
    return from_entries(entries, all_declared, is_edge_list)


def _references(location: str, cell: Any, key: str, known: set[str], document: Document) -> list[str]:
    """A cell that names no row may fall into several that do."""
    if isinstance(cell, str) and cell not in known:
        splits = (split_path(cell, mark) for mark in ";, ")
        usual = next((parts for parts in splits if parts and known.issuperset(parts)), None) or split_path(cell, "|")
        cell = split_path(cell, document.parent_separator) if document.parent_separator else usual

    listed = cell if isinstance(cell, list) else [cell] if cell else []
    listed = [
        text_in(own, key) or text_in(own, headers.key_field(list(own), None)) if isinstance(own, dict) else own
        for own in listed
    ]
    if not all(isinstance(other, str) for other in listed):
        raise InputError(f"{location}: its parents and children must be ids")
    return [bare_uri(other.strip()) for other in listed]


def _from_codes(rows: Sequence[Row], key: str, title: str | None, unused: list[str], document: Document) -> Hierarchy:
    codes = column_of(rows, key)
    is_flat = document.format == "flat" or not (are_codes(codes) or document.format == "codes")
    parents = {} if is_flat else parents_by_prefix(codes, document.format == "codes")

    if not parents and document.format != "flat":
        if is_flat and title and 2 * len(nested := prefix_parents(codes)) > len(codes):
            raise InputError(
                f"ids such as {next(iter(nested))!r} start with others; "
                f"if those are their parents, set format to codes, and {PLAIN_LIST}"
            )
        for field in unused:
            if _may_hold_parents(rows, field, {*codes, *column_of(rows, title)} - {""}):
                raise Unsettled(
                    f"no header names a column of parents or levels, though {field!r} may be one; {PLAIN_LIST}"
                )
    if not (title or is_id_field(key)):
        _refuse_lost(rows, codes, [key])

    entries = [
        Entry(location, code, text_in(row, title), [parents.get(code, "")], record=row)
        for (location, row), code in zip(rows, codes)
    ]
    return from_entries(entries, all_declared=False)


def _may_hold_parents(rows: Sequence[Row], field: str, ids: set[str]) -> bool:
    """Any column may, unless its header gives it another role and it neither groups the rows nor mentions others."""
    filled = [row[field] for _, row in rows if row.get(field)]
    if not filled or pick(headers.MEANING_KEYS + headers.STATE_KEYS, [field]):
        return False

    cells = set(column_of(rows, field)) - {""}
    is_repeated = len(cells) <= 0.75 * len(filled)
    mentions = sum(text_in(row, field) in ids and text_in(row, field) not in _beside(row, field) for _, row in rows)
    return not headers.is_known(field) or is_repeated or 2 * mentions >= len(filled)


def _beside(row: dict[str, Any], field: str | None) -> list[Any]:
    return [value for other, value in row.items() if other != field]


def _from_levels(
    rows: Sequence[Row], levels: Sequence[Level], key: str | None, title: str | None, document: Document
) -> Hierarchy:
    """Where each row brings one more code, labels go by their codes. Otherwise they go by their paths."""
    fields = fields_of(rows)
    used = [field for level in levels for field in level if field]
    others = [field for field in fields if field not in used]
    paths = _filled_down(rows, [level.names for level in levels], document.separator)
    few_repeat = len(paths) - len(set(map(tuple, paths))) <= max(2, REPEATED_SHARE * len(paths))
    if not (document.level_columns or (few_repeat and len(levels) == 1)):
        _refuse_lost(rows, list(map(tuple, paths)), used, pick(headers.ID_KEYS, others) if few_repeat else None)
    if not document.level_columns and len(levels) > 1:
        _refuse_further_level(rows, fields[: fields.index(levels[-1].names)], used)

    tops, lasts = {path[0] for path in paths}, [path[-1] for path in paths]
    has_only_children = len(levels) > 1 and len({tuple(path[:2]) for path in paths}) == len(tops)
    if has_only_children and len(tops) > max(2, len(set(lasts))):
        raise Unsettled(f"{levels[0].names!r} has more values than the levels below it")

    has_codes = are_codes(lasts)
    name = None if has_codes or title or document.level_columns or not levels[1:] else pick(["name"], others)
    if name and not set(column_of(rows, name)) <= {"", *lasts}:
        raise Unsettled(f"no header says whether {name!r} is a level below {levels[-1].names!r}")

    title = title or (headers.name_field(others, "code") or _only_other(rows, others) if has_codes else None)
    is_named = title and (document.name_column or not title.isdecimal())  # by a header, or by the user
    if is_named and len(set(lasts)) == len(lasts) and {part for path in paths for part in path} == set(lasts):
        entries = [
            Entry(location, path[-1], text_in(row, title), path[-2:-1], record=row)
            for (location, row), path in zip(rows, paths)
        ]
        return from_entries(entries, all_declared=True)

    # Where two levels count their ids alike, an id means the deepest label that has it.
    upper_ids = [(depth + 1, level.ids) for depth, level in enumerate(levels[:-1])]
    id_columns = [*upper_ids, (None, levels[-1].ids), (None, key or pick(headers.ID_KEYS, others))]
    aliases = {
        code: join_path(path[:end])
        for end, ids in id_columns
        for code, path in zip(column_of(rows, ids), paths)
        if code
    }

    names = list(map(join_path, paths))
    hierarchy = with_meanings(from_paths(paths, aliases), zip(names, (row for _, row in rows)))
    return hierarchy.replace(titles=dict(zip(names, column_of(rows, title)))) if title else hierarchy


def _refuse_lost(rows: Sequence[Row], labels: Sequence[Any], used: Sequence[str], key: str | None = None) -> None:
    """Rows that differ in more than their `key` must not become one label."""
    first: dict[Any, Row] = {}
    for (location, row), label in zip(rows, labels):
        other_location, other = first.setdefault(label, (location, row))
        if other is not row and _beside(other, key) != _beside(row, key):
            raise Unsettled(
                f"{other_location} and {location} differ, but {some(used)} would make them one label; "
                "if that is right, name those columns in level_columns"
            )


def _refuse_further_level(rows: Sequence[Row], before_last: Sequence[str], used: list[str]) -> None:
    """A column of another name above the last level may be a level too."""
    for field in before_last:
        cells = column_of(rows, field)
        if field not in used and 1 < len(set(cells)) < len(cells) and any(map(str.isalpha, "".join(cells))):
            raise Unsettled(f"no header says whether {field!r} is a level, as {some(used)} are")


def _filled_down(rows: Sequence[Row], levels: Sequence[str], separator: str) -> list[list[str]]:
    """Levels that are blank at the start of a row are those of the row above. A sole column holds whole paths."""
    paths: list[list[str]] = [[]]
    for (location, _), cells in zip(rows, map(list, zip(*(column_of(rows, level) for level in levels)))):
        while cells[1:] and is_gap(cells[-1]) and not cells[-1].istitle():  # Na and None may be names
            cells.pop()

        blank = next((depth for depth, cell in enumerate(cells) if cell), len(cells))
        if blank > min(len(paths[-1]), len(cells) - 1):
            raise Unsettled(
                f"{location}: {levels[blank - 1]!r} is empty, and so are the levels that could stand for it"
            )
        own = split_path(cells[0], separator) if len(levels) == 1 else filter(None, cells)
        paths.append([*paths[-1][:blank], *own])
        if not paths[-1]:
            raise InputError(f"{location}: the label has no name")

    return paths[1:]
