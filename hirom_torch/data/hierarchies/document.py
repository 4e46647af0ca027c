"""A hierarchy file as lines, and as cells under each delimiter."""

import itertools
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from ..._util.files import PathLike, extension, text_lines
from ..cells import cell_text
from ..grids import delimited_records
from ..options import ReadOptions
from ..sheets import sheet_records
from .columns import Columns
from .headers import SHEET_HEADERS

COMMENT = re.compile(r"\s*(#(\s|#|$)|```|sep=.$)")

Lines = list[tuple[int, list[str]]]
"""Line numbers with their cells."""


@dataclass
class Document:
    """With all that the user said about it. `format` is a layout, and `most` a number of lines."""

    path: PathLike
    options: ReadOptions
    format: str | None
    path_names: bool
    columns: Columns
    most: int | None = None
    _cells: dict[str, Lines] = field(default_factory=dict, init=False)

    @property
    def separator(self) -> str:
        return self.options.path_separator

    def start(self, lines: int) -> "Document":
        """For a first look."""
        return self if self.most == lines else replace(self, most=lines)

    @cached_property
    def lines(self) -> list[str]:
        """With their indentation, and with the comments."""
        return list(itertools.islice(self.stream_lines(), self.most))

    @cached_property
    def texts(self) -> list[str]:
        """The lines without comments, quotation marks around them, and space at their ends."""
        return ["\t".join(cells) for _, cells in self.cells("\t")]

    def cells(self, delimiter: str) -> Lines:
        """Without comments, and without empty cells at the end of a line."""
        if delimiter not in self._cells:
            self._cells[delimiter] = list(itertools.islice(self.stream_cells(delimiter), self.most))
        return self._cells[delimiter]

    def width(self, delimiter: str, place: int) -> int:
        """The number of cells, empty or not, on the line that has this place among `cells`."""
        wanted, _ = self.cells(delimiter)[place]
        return next(len(raw) for line, raw in self._records(delimiter) if line == wanted)

    def stream_lines(self) -> Iterator[str]:
        if extension(self.path) == ".xlsx":
            return ("\t".join(cells) for _, cells in self.stream_cells("\t"))
        lines = text_lines(self.path, self.options.encoding)
        return (unicodedata.normalize("NFC", line.rstrip()) for line in lines if not line.isspace())

    def stream_cells(self, delimiter: str) -> Iterator[tuple[int, list[str]]]:
        for line, raw in self._records(delimiter):
            cells = [unicodedata.normalize("NFC", cell_text(cell)) for cell in raw]
            while cells and not cells[-1]:
                cells.pop()
            if cells and not COMMENT.match(cells[0]):
                yield line, cells

    def _records(self, delimiter: str) -> Iterator[tuple[int, Any]]:
        if extension(self.path) == ".xlsx":
            return sheet_records(self.path, self.options.sheet, SHEET_HEADERS)
        return delimited_records(self.path, delimiter, self.options, strict=False)
