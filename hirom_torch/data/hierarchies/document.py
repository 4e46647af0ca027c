"""A hierarchy file as lines and as cells, with all that the user said about it."""

import itertools
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from ..._util import limits
from ..._util.files import PathLike, extension, text_lines
from ...errors import InputError
from ...hierarchy import split_path
from ..cells import bare_uri, cell_text, column_key
from ..grids import HEAD, choose_delimiter, delimited_records, sheet_records
from ..options import ReadOptions
from .headers import is_known

COMMENT = re.compile(r"\s*(#(\s|#|$)|```|sep=.?$)")
FAMILIES = ("edges", "child_first", "children")

Line = tuple[int, list[str]]
"""A line's number, with its cells."""


class HoldsData(InputError):
    """The file that was given as a hierarchy holds rows of data."""

    def __init__(self, message: str = "it holds rows of data, and no hierarchy; their labels give one") -> None:
        super().__init__(message)


class Unsettled(InputError):
    """The user may mend it by saying what the columns hold, so the refusal shows those."""


def field_text(cell: object) -> str:
    return bare_uri(unicodedata.normalize("NFC", cell_text(cell)))


@dataclass(frozen=True)
class Document:
    """The fields are the arguments of `read_hierarchy`."""

    path: PathLike
    format: str | None
    encoding: str
    sheet: str | None
    path_names: bool
    separator: str
    id_column: str | int | None
    parent_column: str | int | None
    name_column: str | int | None
    level_columns: Sequence[str | int]
    parent_separator: str | None

    @property
    def named_columns(self) -> list[str | int]:
        given = (self.id_column, self.parent_column, self.name_column, *self.level_columns)
        return [column for column in given if column is not None]

    @cached_property
    def delimiter(self) -> str:
        options = ReadOptions(encoding=self.encoding)
        return "\t" if self._is_sheet else choose_delimiter(self.path, options, self.is_expected)

    @cached_property
    def head(self) -> list[Line]:
        return self._divided(list(itertools.islice(self._cells(self.delimiter), HEAD)))

    @cached_property
    def cells(self) -> list[Line]:
        """Of all lines but comments, without the empty cells at their ends."""
        return self._divided(list(self._cells(self.delimiter, is_strict=self.delimiter != "\t")))

    @cached_property
    def texts(self) -> list[tuple[int, str]]:
        """Whole lines, without quotation marks around them and a spreadsheet's empty columns after them."""
        texts = ((number, "\t".join(cells).rstrip(",; ")) for number, cells in self._cells("\t"))
        return [(number, text) for number, text in texts if text]

    def lines(self) -> Iterator[tuple[int, str]]:
        """With their indentation, and with the comments."""
        if self._is_sheet:
            return iter(self.texts)
        lines = enumerate(text_lines(self.path, self.encoding), start=1)
        return ((number, unicodedata.normalize("NFC", line.rstrip())) for number, line in lines if line.strip())

    def is_expected(self, header: str) -> bool:
        is_named = any(isinstance(name, str) and column_key(name) == column_key(header) for name in self.named_columns)
        return is_named or (is_known(header) and self.separator not in header)

    def check_size(self) -> None:
        """Count the labels of a long file before anything is built. No column has more values than there are labels."""
        if next(itertools.islice(self.lines(), limits.LABELS, None), None):
            for index in range(min(3, len(self.head[-1][1]))):
                limits.check_label_count(
                    "".join(line.split(self.delimiter)[index : index + 1]) for _, line in self.lines()
                )

    @property
    def _is_sheet(self) -> bool:
        return extension(self.path) == ".xlsx"

    def _cells(self, delimiter: str, is_strict: bool = False) -> Iterator[Line]:
        if self._is_sheet:
            records = sheet_records(self.path, self.sheet, self.is_expected)
        else:
            records = delimited_records(self.path, delimiter, ReadOptions(encoding=self.encoding), is_strict)

        for number, raw in records:
            cells = list(map(field_text, raw))
            while cells and not cells[-1]:
                cells.pop()
            if cells and not (COMMENT.match(cells[0]) and (cells[0] != "#" or len(cells) == 1)):  # `#` heads a column
                yield number, cells

    def _divided(self, lines: list[Line]) -> list[Line]:
        """A parent and its children may also stand apart by arrows, or else by spaces."""
        if self.format not in FAMILIES:
            return lines

        texts = [(number, self.delimiter.join(cells)) for number, cells in lines]
        if self.delimiter != "\t" or all(len(cells) == 1 for _, cells in lines):
            if 2 * sum("->" in text for _, text in texts) > len(lines):
                return [(number, split_path(text, "->") or [""]) for number, text in texts]
            if all(len(cells) == 1 for _, cells in lines):
                return [(number, text.split()) for number, text in texts]
        return lines
