"""Delimited text and worksheets as numbered records, and where among records the header stands.

openpyxl streams the cells with their number formats. It cannot then tell the merged ones, which calamine does.
"""

import csv
import itertools
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from typing import Any

from .._util import limits
from .._util.files import PathLike, text_lines
from ..errors import InputError, some
from .cells import Shown, cell_text, column_key
from .options import ReadOptions

Record = tuple[int, Sequence[Any]]
"""A line number, and the cells that start on that line."""

Expected = Callable[[str], bool]
"""Whether a header is one that the reader is looking for."""

DELIMITERS = ("\t", ";", ",", "|")
HEAD = 40  # the header is looked for among this many records
NO_QUOTES = "if quotation marks are ordinary characters in this file, set quotes to false"
_DIGITS = re.compile(r"(0+)(?:\.(0+))?")

Merged = list[tuple[tuple[int, int], tuple[int, int]]]
"""The first and the last cell of each range, as (row, column) from 0. The lowest range comes first."""


def delimited_records(path: PathLike, delimiter: str, options: ReadOptions, strict: bool = True) -> Iterator[Record]:
    """Also those that are blank."""
    delimiter = "\t" if delimiter in ("\\t", "tab") else delimiter
    if len(delimiter) != 1:
        raise InputError(f"delimiter must be one character; found {delimiter!r}")

    csv.field_size_limit(max(csv.field_size_limit(), limits.CELL))
    quoting: Any = csv.QUOTE_MINIMAL if options.quotes else csv.QUOTE_NONE
    lines = text_lines(path, options.encoding)
    reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=strict)

    line = 1
    try:
        for cells in reader:
            if reader.line_num > line and delimiter == "\t" and _are_whole_rows(cells):
                raise InputError(f"{path}, line {line}: a quotation mark joins whole rows into one; {NO_QUOTES}")
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        problem = f"a quotation mark is not closed or not doubled ({error}); {NO_QUOTES}"
        if "field limit" in str(error):
            problem = f"a cell is longer than the limit of {limits.CELL:,} characters"
        raise InputError(f"{path}, line {line}: {problem}") from None


def choose_delimiter(path: PathLike, options: ReadOptions, expected: Expected) -> str:
    """The delimiter under which the header shows the expected columns and the rows have its width.

    Where no header shows any, the one that divides the most lines.
    """

    def merit(delimiter: str) -> tuple[float, ...]:
        head = [cells for _, cells in first_records(delimited_records(path, delimiter, options, strict=False))]
        if not head:
            raise InputError(f"{path} is empty")
        body = head[find_header(head, expected) :]
        width = len(body[0])
        matches = matches_of(body[0], expected)
        if not matches:
            return 0, sum(len(cells) > 1 for cells in head) / len(head)
        return matches, sum(len(cells) == width for cells in body) / len(body), width

    return options.delimiter or max(DELIMITERS, key=merit)


def find_header(head: Sequence[Sequence[Any]], expected: Expected) -> int:
    """Which of the first records is the header. Those above it are titles."""
    filled = [sum(bool(cell_text(cell)) for cell in cells) for cells in head]
    usual = Counter(filled[::-1]).most_common(1)[0][0]
    matches = [matches_of(cells, expected) for cells in head]
    wide = [i for i in range(len(head)) if filled[i] >= usual]
    # A title can be the word "Labels", and a cell far down can be the word "text".
    candidates = [i for i in range(len(head)) if matches[i] > 1 or (matches[i] and filled[i] >= usual - 1)]
    return max(candidates, key=lambda i: (matches[i], filled[i] > 1, -i)) if candidates else wide[0]


def first_records(records: Iterator[Record]) -> list[Record]:
    """Of those that are not blank."""
    return list(itertools.islice((record for record in records if not is_blank(record[1])), HEAD))


def is_blank(cells: Sequence[Any]) -> bool:
    return not any(map(cell_text, cells))


def matches_of(cells: Sequence[Any], expected: Expected) -> int:
    return len({column_key(text) for text in map(cell_text, cells) if text and expected(text)})


def among(names: Iterable[str]) -> Expected:
    keys = set(map(column_key, names))
    return lambda header: column_key(header) in keys


def _are_whole_rows(cells: Sequence[str]) -> bool:
    """Many programs write tabs and never quote, and then two stray quotation marks join the rows between them."""
    lines = filter(None, "\t".join(cells).split("\n"))
    return len(cells) > 1 and all(line.count("\t") == len(cells) - 1 for line in lines)


def sheet_records(path: PathLike, sheet: str | None, expected: Expected) -> Iterator[Record]:
    """Of the named sheet, or else of the visible one that shows the most `expected` columns."""
    import openpyxl
    from python_calamine import CalamineError

    with open(path, "rb") as stream:
        try:
            unpacked = sum(member.file_size for member in zipfile.ZipFile(stream).infolist())
            limits.check(f"the unpacked size of {path}", unpacked, limits.SHEET)

            with closing(openpyxl.load_workbook(stream, read_only=True, data_only=True)) as book:
                if sheet is not None and sheet not in book.sheetnames:
                    raise InputError(f"{path} has no sheet {sheet!r}; it has {some(book.sheetnames)}")

                chosen = _likely_sheet(book, path, expected) if sheet is None else book[sheet]
                yield from _checked_records(chosen, path)
        except (zipfile.BadZipFile, zlib.error, KeyError, SyntaxError, CalamineError) as error:
            raise InputError(f"{path} is not a readable .xlsx workbook: {error}") from None


def _likely_sheet(book: Any, path: PathLike, expected: Expected) -> Any:
    def merit(worksheet: Any) -> int:
        head = first_records(_records(worksheet, [], set()))
        return max((matches_of(cells, expected) for _, cells in head), default=-1)

    merits = {sheet.title: merit(sheet) for sheet in book.worksheets if sheet.sheet_state == "visible"}
    best = [name for name in merits if merits[name] == max(merits.values())]
    if not best or (len(best) > 1 and merits[best[0]] >= 0):
        raise InputError(f"{path} could mean the worksheets {some(best or book.sheetnames)}; set sheet to one of them")
    return book[best[0]]


def _checked_records(worksheet: Any, path: PathLike) -> Iterator[Record]:
    """A formula that was never computed reads as an empty cell, so a second pass looks at those."""
    import openpyxl
    from python_calamine import load_workbook

    with load_workbook(str(path)) as book:
        merged = book.get_sheet_by_name(worksheet.title, load_merged_cells=True).merged_cell_ranges or []

    empty: set[str] = set()
    yield from _records(worksheet, sorted(merged, reverse=True), empty)
    if not empty:
        return

    with closing(openpyxl.load_workbook(path, read_only=True)) as book:
        for cell in (cell for row in _rows(book[worksheet.title]) for cell in row):
            if cell.data_type == "f" and cell.coordinate in empty:
                raise InputError(
                    f"{path}: the formula in {cell.coordinate} has no saved value; "
                    "open the workbook in a spreadsheet program and save it again"
                )


def _records(worksheet: Any, merged: Merged, empty: set[str]) -> Iterator[Record]:
    """A cell that is merged downwards stands in each of its rows. Cells that are stored with no value join `empty`."""
    carried: dict[int, tuple[int, Any]] = {}
    for number, row in enumerate(_rows(worksheet)):
        cells = [_as_shown(cell) for cell in row]
        stored = (cell for cell in row if hasattr(cell, "coordinate"))
        empty.update(cell.coordinate for cell in stored if cell.value is None and cell.data_type == "n")
        while merged and merged[-1][0][0] <= number:
            (_, column), (last_row, _) = merged.pop()
            carried[column] = (last_row, cells[column] if column < len(cells) else None)

        for column, (last_row, value) in carried.items():
            if number <= last_row and not is_blank(cells):
                cells += [None] * (column + 1 - len(cells))
                cells[column] = value
        yield number + 1, cells


def _rows(worksheet: Any) -> Iterator[Any]:
    worksheet.reset_dimensions()  # some programs store a wrong size
    return worksheet.iter_rows()


def _as_shown(cell: Any) -> Any:
    """A format that only adds zeros makes a number a code, such as 0117 or 1.10."""
    value = cell.value
    if isinstance(value, str) and "_x" in value:
        from openpyxl.utils.escape import unescape

        return unescape(value)

    digits = _DIGITS.fullmatch(cell.number_format or "") if type(value) in (int, float) else None
    if digits is None:
        return value

    text = f"{value:0{len(digits[0])}.{len(digits[2] or '')}f}"
    return Shown(text) if float(text) == value else value
