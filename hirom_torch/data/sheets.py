"""Worksheets as numbered records, with each cell as it is shown.

openpyxl streams the cells with their number formats. It cannot then tell the merged ones, which calamine does.
"""

import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from .._util import limits
from .._util.files import PathLike
from ..errors import InputError, some
from .cells import Shown
from .grids import Expected, Record, first_records, is_blank, matches_of

_DIGITS = re.compile(r"(0+)(?:\.(0+))?")

Merged = list[tuple[tuple[int, int], tuple[int, int]]]
"""The first and the last cell of each range, as (row, column) from 0. The lowest range comes first."""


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
        merged = book.get_sheet_by_name(worksheet.title).merged_cell_ranges or []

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
        empty.update(cell.coordinate for cell in row if _may_be_formula(cell))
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


def _may_be_formula(cell: Any) -> bool:
    return cell.value is None and cell.data_type == "n" and hasattr(cell, "coordinate")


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
