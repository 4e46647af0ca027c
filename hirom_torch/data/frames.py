"""Any table file as a stream of DataFrames, with each cell as the file has it."""

import codecs
import itertools
import json
import re
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from .._util import limits
from .._util.batches import batched
from .._util.files import PathLike, extension, opening_text, text_lines, whole_text
from ..errors import InputError, InputWarning, at
from . import grids, line_formats
from .cells import AFTER_SEMICOLONS, NotLabelled, cell_text, is_total, refuse_twins
from .grids import Expected, Record
from .hugging_face import class_names_in, features_in, with_label_names
from .options import ReadOptions
from .rows import CHUNK_CELLS, CHUNK_ROWS, chunk_rows

FORMATS = {
    **dict.fromkeys([".csv", ".tsv", ".tab", ".txt"], "csv"),
    **dict.fromkeys([".xlsx", ".xlsm"], "xlsx"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    ".json": "json",
    **dict.fromkeys([".jsonl", ".ndjson"], "jsonl"),
    **dict.fromkeys([".arff", ".harff"], "arff"),
    **dict.fromkeys([".svm", ".libsvm", ".svmlight"], "libsvm"),
    **dict.fromkeys([".fasta", ".fa", ".faa", ".fas", ".fna"], "fasta"),
    **{f".{name}": name for name in line_formats.READERS},
}
WIDE_OR_PACKED = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, b"\x1f\x8b")
NO_FIELD = NotLabelled.because("lack the field of labels ([] means no labels)")


class Chunk(NamedTuple):
    """Some rows of a table.

    Attributes:
        steps: How far each row's number is past the last one's, if blank rows were passed over.
        class_names: For Parquet, the names that stand in some columns in place of the file's numbers.
    """

    frame: pd.DataFrame
    locations: list[str]
    likely_decimal: str | None = None
    steps: Sequence[int] = ()
    class_names: Mapping[str, list[str]] = {}


def format_of(path: PathLike, options: ReadOptions) -> str | None:
    """None for a folder that holds no table."""
    if not Path(path).exists():
        raise InputError(f"{path} does not exist")

    found = FORMATS.get(f".{options.format}".lower() if options.format else extension(path))
    if Path(path).is_dir():
        is_annif = any(
            text.with_suffix(other).exists() for text in Path(path).glob("*.txt") for other in (".key", ".tsv")
        )
        return "parquet" if _parquet_files(path) else "annif" if is_annif or found == "annif" else None

    if not options.format and (found == "csv" or (found is None and is_text(path, options.encoding))):
        found = (line_formats.format_shown(opening_text(path, options.encoding)) or "").lower() or found
        if found == "libsvm":
            raise InputError(f"{path} seems to hold LIBSVM rows; set format libsvm, or give it the extension .svm")

    if found is None:
        known = ", ".join(dict.fromkeys(FORMATS.values()))
        raise InputError(f"cannot tell how to read {path}: save it as one of {known}, or set format to one")
    return found


def is_text(path: PathLike, encoding: str) -> bool:
    """No text holds a zero byte, unless it is in UTF-16 or gzipped. Nearly every other file does."""
    with open(path, "rb") as stream:
        start = stream.read(1_000)
    return b"\0" not in start or start.startswith(WIDE_OR_PACKED) or encoding != ReadOptions.encoding


def read_frames(
    path: PathLike, options: ReadOptions, names: Collection[str], every_row: bool = False, numbers: Collection[str] = ()
) -> Iterator[Chunk]:
    """`names` are columns by which to recognise the header. With `every_row`, none is taken for a header or a total.

    The columns in `numbers` stay numbers, even if the file has names for them.
    """
    form = format_of(path, options)
    expected = grids.among(names)
    if form == "csv":
        delimiter = grids.choose_delimiter(path, options, expected)
        chunks = _grid(grids.delimited_records(path, delimiter, options), path, expected, "line", every_row)
        return (chunk._replace(likely_decimal=AFTER_SEMICOLONS if delimiter == ";" else None) for chunk in chunks)

    if form == "xlsx":
        chunks = _grid(grids.sheet_records(path, options.sheet, expected), path, expected, "row", every_row)
    elif form == "parquet":
        chunks = (chunk for file in _parquet_files(path) for chunk in _parquet(file, numbers))
    elif form in ("json", "jsonl"):
        chunks = _objects(_json_values(path, options.encoding, form == "jsonl"))
    elif form in line_formats.READERS:
        chunks = _objects(line_formats.READERS[form](path, options.encoding))
    else:
        raise InputError(f"{path} is not a table")
    return map(_within_limit, chunks)


def _within_limit(chunk: Chunk) -> Chunk:
    for name, column in chunk.frame.select_dtypes(exclude="number").items():
        longest = max((len(cell) for cell in column.tolist() if isinstance(cell, str)), default=0)
        limits.check(f"{chunk.locations[0]} or after: the length of a cell in {name!r}", longest, limits.CELL)
    return chunk


def _grid(records: Iterator[Record], path: PathLike, expected: Expected, unit: str, every_row: bool) -> Iterator[Chunk]:
    ahead, records = itertools.tee(records)
    head = grids.first_records(ahead)
    del ahead  # or it would hold every record
    if not head:
        raise InputError(f"{path} is empty")

    start = grids.find_header([cells for _, cells in head], expected)
    header_line, header_cells = head[start]
    header = [cell_text(cell) for cell in header_cells]
    named = [index for index, name in enumerate(header) if name]
    names = [header[index] for index in named]
    refuse_twins(names, path, "; is its header missing?")
    unnamed = [index for index, name in enumerate(header) if index and not name]  # the first may number the rows

    def named_cells(line: int, cells: Sequence[Any]) -> Sequence[Any]:
        if len(cells) == len(header) == len(named):
            return cells
        where = f"{path}, {unit} {line}"
        if any(map(cell_text, cells[len(header) :])) or (unit == "line" and len(cells) <= named[-1]):
            raise InputError(f"{where}: expected {len(header)} cells as in the header; found {len(cells)}")
        if stray := next((index for index in unnamed if index < len(cells) and cell_text(cells[index])), None):
            raise InputError(f"{where}: column {stray + 1} has a value and no header; name it, or delete it")
        return [cells[index] if index < len(cells) else None for index in named]

    # Files that were joined end to end repeat their header.
    body = (record for record in records if record[0] > header_line and (every_row or record[1] != header_cells))
    rows = _with_steps(body, len(header))
    for batch in batched(rows if every_row else _without_total(rows, path), chunk_rows(len(header))):
        frame = pd.DataFrame([named_cells(line, cells) for line, cells, _ in batch], columns=names, dtype=object)
        yield Chunk(frame, [f"{path}, {unit} {line}" for line, *_ in batch], steps=[step for *_, step in batch])


def _with_steps(records: Iterator[Record], width: int) -> Iterator[tuple[int, Sequence[Any], int]]:
    """The rows, each with how far its number is past the last one's. A blank line keeps its number, unless every
    row has one above it, as when line ends were doubled. In one column, an empty text in quotation marks is a row."""
    opening = list(itertools.islice(records, grids.HEAD))
    is_double_spaced = len(opening) > 2 and all(not cells for _, cells in opening[::2])

    step = 1
    for line, cells in itertools.chain(opening, records):
        if not grids.is_blank(cells) or (width == 1 and cells == [""]):
            yield line, cells, step
            step = 1
        elif cells or not is_double_spaced:
            step += 1


def _without_total(rows: Iterator[Any], path: PathLike) -> Iterator[Any]:
    last = next(rows, None)
    for row in rows:
        yield last
        last = row

    if last and is_total(last[1]):
        warnings.warn(f"{path}: the last row is a total, and is left out", InputWarning, stacklevel=2)
    elif last:
        yield last


def _parquet_files(path: PathLike) -> list[PathLike]:
    """A folder's parts, as Spark and Hugging Face write them."""
    if not Path(path).is_dir():
        return [path]

    parts = sorted(Path(path).glob("*.parquet"))
    if partition := next(Path(path).glob("*=*/*.parquet"), None):
        raise InputError(f"{path} keeps a column in its folders' names ({partition.parent.name}); save it as one file")
    if len({match[1] for part in parts if (match := re.match(r"(train|val|test|dev)", part.name))}) > 1:
        raise InputError(f"{path} holds several splits; name the files of one, such as {parts[-1]}")
    return list(parts)


def _parquet(path: PathLike, numbers: Collection[str]) -> Iterator[Chunk]:
    import pyarrow
    import pyarrow.parquet

    done = 0
    try:
        with pyarrow.parquet.ParquetFile(Path(path), pre_buffer=False) as file, at(path):
            features = features_in(file.schema_arrow.metadata)
            classes = {name: own for name, own in class_names_in(features).items() if name not in numbers}
            names = [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]
            for batch in file.iter_batches(chunk_rows(len(names)), columns=names):
                frame = with_label_names(batch.to_pandas(ignore_metadata=True, integer_object_nulls=True), classes)
                locations = [f"{path}, row {done + row + 1}" for row in range(len(frame))]
                yield Chunk(frame, locations, class_names=classes)
                done += len(frame)
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} is not a readable Parquet file: {error}") from None


def _json_values(path: PathLike, encoding: str, lines: bool) -> Iterator[tuple[str, Any]]:
    def parse(text: str, first_line: int) -> Any:
        try:
            return json.loads(text)
        except (ValueError, RecursionError) as error:
            line = first_line + getattr(error, "lineno", 1) - 1
            hint = "; for one object a line, set format to jsonl" if "Extra data" in str(error) else ""
            raise InputError(f"{path}, line {line}: not valid JSON ({getattr(error, 'msg', error)}){hint}") from None

    if lines:
        numbered = enumerate(text_lines(path, encoding), start=1)
        yield from ((f"{path}, line {n}", parse(text.strip(), n)) for n, text in numbered if text.strip())
        return

    content = parse(whole_text(path, encoding), 1)
    if isinstance(content, dict):  # such as {"version": 1, "data": [...]}
        lists = [value for value in content.values() if isinstance(value, list) and value]
        content = lists[0] if len(lists) == 1 and isinstance(lists[0][0], dict) else None
    if not isinstance(content, list):
        raise InputError(f"{path} must hold a list of objects, one per row")
    for number, value in enumerate(content, start=1):
        is_task = line_formats.is_label_studio_task(value)
        yield f"{path}, record {number}", line_formats.as_record(value) if is_task else value


def _objects(values: Iterable[tuple[str, Any]]) -> Iterator[Chunk]:
    names: dict[str, None] = {}
    for batch in batched(values, CHUNK_ROWS):
        for location, value in batch:
            if not isinstance(value, dict):
                raise InputError(f"{location}: expected an object with named fields; found {type(value).__name__}")
            names.update(dict.fromkeys(value))

        limits.check("the number of fields times records", len(names) * len(batch), 100 * CHUNK_CELLS)
        locations, records = zip(*batch)
        table = [[record.get(name, NO_FIELD) for name in names] for record in records]
        yield Chunk(pd.DataFrame(table, columns=list(names), dtype=object), list(locations))
