"""Delimited text as numbered records, and where among records the header stands."""

import csv
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from .._util import limits
from .._util.files import PathLike, text_lines
from ..errors import InputError
from .cells import cell_text, column_key
from .options import ReadOptions

Record = tuple[int, Sequence[Any]]
"""A line number, and the cells that start on that line."""

Expected = Callable[[str], bool]
"""Whether a header is one that the reader is looking for."""

DELIMITERS = ("\t", ";", ",", "|")
HEAD = 40  # the header is looked for among this many records
NO_QUOTES = "if quotation marks are ordinary characters in this file, set quotes to false"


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
                raise InputError(
                    f"{path}, line {line}: a quotation mark joins several whole rows into one; {NO_QUOTES}"
                )
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise InputError(
                f"{path}, line {line}: a cell is longer than the limit of {limits.CELL:,} characters"
            ) from None
        raise InputError(
            f"{path}, line {line}: a quotation mark is not closed or not doubled ({error}); {NO_QUOTES}"
        ) from None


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
