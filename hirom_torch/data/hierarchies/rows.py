"""The lines of a table, or a DataFrame, as rows with named fields; and how a refusal shows them."""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import pandas as pd

from ..._util import limits
from ...errors import InputError, some
from ...hierarchy.spellings import whole_number
from ..cells import bare_uri, cell_text, find_column, refuse_twins
from ..grids import find_header, matches_of
from . import headers
from .codes import are_codes
from .document import FAMILIES, Document, Line, Unsettled, field_text
from .headers import level_fields, parent_field, pick

MOST_TITLES = 3  # lines above a header that are as wide as it
SHOWN_COLUMNS = 30
_CODE_OR_ROOT = re.compile(r"\d|^[A-Z]\W?$|^(?i:root)$")
EXAMPLES = """Name the columns in the hierarchy's options, by header or, where there is none, by number. For example:
  ids with parents: {id_column: Code, parent_column: Group, name_column: Title}
  one column a level: {level_columns: [Department, Aisle, Shelf]}
  one column of paths: {level_columns: [Path], separator: /}
For any other layout, make such a DataFrame with pandas, and give it to read_hierarchy."""

Row = tuple[str, dict[str, Any]]
"""Where a record stands, and its fields."""


def header_of(document: Document) -> Line | None:
    """The line that says what the columns hold. Only titles may stand above it."""
    head = document.head
    index = find_header([cells for _, cells in head], document.is_expected)
    number, cells = head[index]
    fields = tuple(filter(None, cells))
    if document.named_columns:
        named = [name for name in document.named_columns if isinstance(name, str)]
        return head[index] if named and all(find_column(name, fields) for name in named) else None

    stands_out = matches_of(fields, document.is_expected) == len(fields) > 1 or number > head[index - 1][0] + 1
    stands_out = stands_out or pick(headers.PATH_KEYS, fields) is not None
    are_titles = all(sum(map(bool, above)) < len(fields) for _, above in head[:index])
    if not (are_titles or (stands_out and index <= MOST_TITLES)) or any(document.separator in cell for cell in fields):
        return None

    if len(fields) == 1:
        return head[index] if pick(headers.ABOVE_PATHS + headers.ID_KEYS, fields) else None
    if document.format in FAMILIES or parent_field(fields):
        return head[index] if parent_field(fields) else None

    has_role = headers.key_field(fields, None) or level_fields(fields) or pick(headers.ABOVE_PATHS, fields)
    return head[index] if has_role and (len(fields) < 4 or document.format or _is_even(head[index:])) else None


def _is_even(lines: Sequence[Line]) -> bool:
    """A parent with its children may hold a word such as `Industry`, but later lines are then often longer."""
    return all(len(cells) <= len(lines[0][1]) + 1 for _, cells in lines)


def rows_below(header: Line, document: Document) -> list[Row]:
    """A column whose header is empty goes by its number, from 1. It is read if the user names it, or may hold names."""
    start, names = header
    body = [(number, cells) for number, cells in document.cells if number > start and cells != names]
    refuse_twins(filter(None, names), "it")

    # A stray comma moves every later cell. After tabs, a last column may simply lack its header.
    wide = [(number, cells) for number, cells in body if len(cells) > len(names)]
    if wide and names and document.delimiter != "\t":
        raise InputError(f"line {wide[0][0]}: expected {len(names)} cells as in the header; found {len(wide[0][1])}")

    width = max(len(cells) for cells in [names, *(cells for _, cells in wide)])
    fields = [
        name or (str(number) if not names or number in document.named_columns or len(wide) == len(body) else "")
        for number, name in itertools.zip_longest(range(1, width + 1), names)
    ]

    pairs = ((number, itertools.zip_longest(fields, cells, fillvalue="")) for number, cells in body)
    return [(f"line {number}", {name: cell for name, cell in own if name}) for number, own in pairs]


def numbered_rows(document: Document) -> list[Row]:
    """Of a file that the user says has no header. A header or a title would become labels."""
    rows = rows_below((0, []), document)
    named = [[cell for column in document.named_columns if (cell := row.get(str(column)))] for _, row in rows]
    first, *others = list(filter(None, named)) or [[""]]
    tops, later = Counter(cells[0] for cells in others), others[len(others) // 2 :]

    is_known = len(first) > 1 and all(map(headers.is_known, first))
    is_uncoded = len(others) > 1 and are_codes([cells[0] for cells in later]) and not _CODE_OR_ROOT.search(first[0])
    are_full = all(len(cells) > 1 for cells in itertools.dropwhile(lambda cells: len(cells) == 1, others))
    is_unlike = are_full and len(others[-1]) > 1 if others and len(first) == 1 else min(tops.values(), default=0) > 1
    if is_known or is_uncoded or (document.level_columns and is_unlike and first[0] not in tops):
        raise Unsettled(
            f"{first[0][:60]!r} seems to be a title or a header. Name the columns by their headers, "
            "adding a header if there is none, or start that line with '# '"
        )
    return rows


def rows_of_frame(frame: pd.DataFrame) -> list[Row]:
    """An index that has a name is a column too."""
    if named := [name for name in frame.index.names if name is not None and name not in frame]:
        frame = frame.reset_index(named)
    names = list(map(cell_text, frame.columns))
    refuse_twins(filter(None, names), "it")
    limits.check("the number of rows", len(frame), 10 * limits.LABELS)

    def field(cell: Any) -> Any:
        return list(map(field, cell)) if pd.api.types.is_list_like(cell) else field_text(cell)

    rows = ((f"row {index}", dict(zip(names, map(field, cells)))) for index, *cells in frame.itertuples(name=None))
    return [(location, row) for location, row in rows if any(row.values())]


def fields_of(rows: Sequence[Row]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(field for _, row in rows for field in row if field))


def text_in(row: dict[str, Any], field: str | None) -> str:
    value = row.get(field) if field else None
    return bare_uri(value.strip()) if isinstance(value, str) else ""


def column_of(rows: Sequence[Row], field: str | None) -> list[str]:
    """A spreadsheet may have written whole ids as `11.0`. Beside `11.1`, that is another id."""
    cells = [text_in(row, field) for _, row in rows]
    numbers = list(map(whole_number, cells))
    return numbers if all(number.removeprefix("-").isdecimal() for number in numbers if number) else cells


def first_rows(document: Document) -> list[Row]:
    """The first rows below a header that is known; or else, with numbered columns, those below any titles."""
    head = document.head
    if header := head and header_of(document):
        return [("", dict(zip(header[1], cells))) for number, cells in head if number > header[0]]

    widest = max((sum(map(bool, cells)) for _, cells in head), default=0)
    lines = itertools.dropwhile(lambda line: sum(map(bool, line[1])) < min(2, widest), head)
    return [("", {str(number): cell for number, cell in enumerate(cells, start=1)}) for _, cells in lines]


@contextmanager
def showing(rows: Callable[[], Sequence[Row]]) -> Iterator[None]:
    """What is `Unsettled` is refused with these rows' columns. The user knows the file, and chooses."""
    try:
        yield
    except Unsettled as problem:
        shown = rows()
        fields = fields_of(shown)[:SHOWN_COLUMNS]
        values = ([str(row[field])[:30] for _, row in shown[:100] if row.get(field)][:3] for field in fields)
        lines = [f"  {field[:40]}: {some(own)}" for field, own in zip(fields, values) if own]
        heading = ["Its columns, with their first values:"] if lines else []
        raise InputError("\n".join([f"{problem}.", *heading, *lines, EXAMPLES])) from None
