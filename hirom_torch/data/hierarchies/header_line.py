"""Finding a table's header among the first lines of a hierarchy file, and the rows below it."""

import itertools
import re

from ...errors import InputError, some
from ...hierarchy import Hierarchy
from ..cells import find_column
from ..grids import HEAD
from .codes import are_codes
from .columns import OPTIONS, Columns, Row, column_of, parent_by_values
from .document import Document, Lines
from .headers import (
    ABOVE_PATHS,
    ID_KEYS,
    MEANING_KEYS,
    NAME_KEYS,
    PATH_KEYS,
    is_id_field,
    level_fields,
    parent_field,
    pick,
)
from .tables import INPUT_KEYS, ROWS_OF_DATA, HoldsData, are_paths, from_rows

DELIMITERS = ("\t", ";", ",", "|")
TAG_KEYS = ("categories", "tags", "product category", "product type")
FEWEST_FIELDS_OF_ITEMS = 8


def read_table(document: Document) -> Hierarchy | None:
    if document.columns.are_numbered:
        rows = _numbered(document.cells(_widest_delimiter(document)))
        return from_rows(rows, document.format, document.separator, document.columns)

    first_look = document.start(HEAD)
    places = [(mark, place) for mark in _delimiters(first_look) for place in range(len(first_look.cells(mark)))]
    places += [(" ", 0)] * bool(first_look.cells(" "))

    # A title above the header can have the word "ID" in it, so a header that names parents comes first.
    places.sort(key=lambda pair: parent_field(tuple(first_look.cells(pair[0])[pair[1]][1])) is None)
    for delimiter, place in places:
        if _is_header(first_look.cells(delimiter), place, document, delimiter):
            rows = _named(document.cells(delimiter)[place:], document.width(delimiter, place))
            return from_rows(rows, document.format, document.separator, document.columns)

    if document.columns.given:
        raise InputError(f"no header has the columns {some(document.columns.given)}")
    return None


def read_table_without_header(document: Document) -> Hierarchy | None:
    """Codes in the first column, and in another the code of each row's parent."""
    lines = document.cells(_widest_delimiter(document))
    if not lines or min(len(cells) for _, cells in lines) < 3:
        return None

    rows = _numbered(lines)
    ids = column_of(rows, "1")
    parent = are_codes(ids) and len(set(ids)) == len(ids) and parent_by_values(rows, list(rows[0][1]), key="1")
    return from_rows(rows, None, document.separator, Columns("1", parent)) if parent else None


def advice_for_table(document: Document) -> str:
    """For any refusal of a file that has columns."""
    start = document.start(HEAD)
    lines = [cells for _, cells in start.cells(_widest_delimiter(start))]
    widest = max(map(len, lines), default=0)
    if 2 * sum(len(cells) > 1 for cells in lines) <= len(lines):
        return ""

    first = next(cells for cells in lines if 2 * len(cells) > widest)
    return f". Its first row is {some([cell[:40] for cell in first], most=30)}; {OPTIONS}"


def _delimiters(start: Document) -> list[str]:
    """The one that makes a table of the most lines; and the first, under which one column stays whole."""
    return list(dict.fromkeys([_widest_delimiter(start), *DELIMITERS[:1]]))


def _widest_delimiter(document: Document) -> str:
    start = document.start(HEAD)

    def merit(delimiter: str) -> tuple[bool, int]:
        lines = [cells for _, cells in start.cells(delimiter)]
        is_whole = not any(cell in DELIMITERS for cells in lines for cell in cells)  # NCBI writes tab, bar, tab
        return is_whole, sum(len(cells) > 1 for cells in lines)

    return max(DELIMITERS, key=merit)


def _is_header(head: Lines, place: int, document: Document, delimiter: str) -> bool:
    cells = head[place][1]
    if document.columns.given:
        return all(find_column(str(name), cells) for name in document.columns.given)
    if document.format == "children" or any(document.separator in cell for cell in cells):
        return False
    if len(cells) == 1 and re.search(r"[\t,;|]", cells[0]):  # `Category,Path` is not the column `category path`
        return False

    fields = tuple(filter(None, cells))
    is_first = all(len(above) < len(cells) for _, above in head[:place])
    stands_alone = is_first and not any(set(fields) & set(other) for _, other in head[place + 1 :] if other != cells)
    has_key = any(map(is_id_field, fields)) or pick(ID_KEYS + NAME_KEYS, fields) is not None

    if is_first and len(fields) >= FEWEST_FIELDS_OF_ITEMS and pick(TAG_KEYS, fields) and not document.format:
        raise HoldsData(ROWS_OF_DATA)  # a shop's export also has a parent, for the variants of a product
    if parent_field(fields) and len(fields) > 1 and (has_key or (stands_alone and delimiter != " ")):
        return True
    if is_first and pick(["labels", "label"], fields) and (pick(INPUT_KEYS, fields) or _holds_features(head[place:])):
        raise HoldsData(ROWS_OF_DATA)

    others = [field for field in fields if not pick(PATH_KEYS + ID_KEYS + NAME_KEYS + MEANING_KEYS, [field])]
    if not others and pick(PATH_KEYS, fields):
        return True
    if document.format in ("edges", "child_first") or delimiter == " " or not stands_alone:
        return False

    if _heads_paths(head[place:], document.separator):
        return True

    levels = level_fields(fields)
    are_levels = bool(levels) and sum(field not in levels and not is_id_field(field) for field in others) <= 1
    return are_levels or (any(map(is_id_field, fields)) and len(fields) > 1) or (not others and has_key)


def _heads_paths(lines: Lines, separator: str) -> bool:
    """Whether a word such as `Category` stands above paths, whatever the other columns are."""
    (_, header), *body = lines
    columns = itertools.zip_longest(*(cells for _, cells in body), fillvalue="")
    return any(pick(ABOVE_PATHS, [field]) and are_paths(column, separator) for field, column in zip(header, columns))


def _holds_features(lines: Lines) -> bool:
    """Whether `labels` stands beside columns that say nothing about labels."""
    header = lines[0][1]
    about_labels = PATH_KEYS + ID_KEYS + NAME_KEYS + MEANING_KEYS
    return "labels" in map(str.casefold, header) and not all(pick(about_labels, [field]) for field in header)


def _named(lines: Lines, width: int) -> list[Row]:
    """`width` counts the header's empty cells too, whose columns are passed over."""
    (_, header), *body = lines
    for line, cells in body:
        if len(cells) > width:
            raise InputError(f"line {line}: expected {width} cells as in the header; found {len(cells)}")

    return [
        (f"line {line}", dict(itertools.zip_longest(header, cells[: len(header)], fillvalue="")))
        for line, cells in body
        if cells != header
    ]


def _numbered(lines: Lines) -> list[Row]:
    width = max((len(cells) for _, cells in lines), default=0)
    return _named([(0, [str(number) for number in range(1, width + 1)]), *lines], width)
