"""Predictions to CSV, Excel, JSON Lines, Parquet, NumPy and CAFA files, a chunk at a time."""

import csv
import itertools
import json
import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from torch import Tensor

from .._util.batches import batched
from .._util.files import PathLike, replacing
from ..errors import InputError, some
from ..hierarchy import Hierarchy
from .cells import FORMULA_START, cell_text, column_key, find_column
from .labels import as_cell, label_column_names
from .options import ReadOptions
from .rows import CHUNK_ROWS, Rows

TABLES = (".csv", ".tsv", ".xlsx", ".jsonl", ".parquet")
SHEET_ROWS = 1_048_575
SHEET_COLUMNS = 16_384
SHEET_CELL = 32_767  # characters
_SIGNED_NUMBER = re.compile(r"-[\d.,]*(e[-+]?\d+)?")
_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


class DenseRows(NamedTuple):
    ids: list[str]
    marginals: Tensor
    pred: Tensor
    familiarity: np.ndarray | None


def write_records(path: PathLike, records: Iterable[dict[str, Any]], fields: dict[str, Any], separator: str) -> None:
    """The extension chooses the format. `fields` gives their types. If anything fails, `path` stays as it was."""
    suffix = check_output(path, TABLES)
    with replacing(path) as scratch:
        if suffix == ".parquet":
            _write_parquet(scratch, records, fields)
        elif suffix == ".xlsx":
            _write_sheet(scratch, records, fields, separator)
        elif suffix == ".jsonl":
            with open(scratch, "w", encoding="utf-8", newline="") as stream:
                stream.writelines(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
        else:
            rows = itertools.chain([fields], (record.values() for record in records))
            _write_delimited(scratch, rows, separator, delimiter="," if suffix == ".csv" else "\t")


def write_cafa(path: PathLike, chunks: Iterable[list[tuple[str, str, float]]]) -> None:
    """Protein, term and score, with tabs between them and no header."""
    if Path(path).suffix.lower() not in (".tsv", ".txt"):
        raise InputError(f"cannot write {path}: the name of a CAFA file must end in .tsv or .txt")

    rows = ((protein, term, f"{score:.3f}") for chunk in chunks for protein, term, score in chunk)
    with replacing(path) as scratch:
        _write_delimited(scratch, rows, "", delimiter="\t", lineterminator="\n")


def _write_delimited(path: Path, rows: Iterable[Iterable[Any]], separator: str, **dialect: Any) -> None:
    with open(path, "w", encoding="utf-8", newline="") as stream:
        csv.writer(stream, **dialect).writerows([_cell(value, separator) for value in row] for row in rows)


def check_output(path: PathLike, suffixes: tuple[str, ...] = (*TABLES, ".npz")) -> str:
    suffix = Path(path).suffix.lower()
    if suffix not in suffixes:
        raise InputError(f"cannot write {path}: the name must end in {', '.join(suffixes[:-1])} or {suffixes[-1]}")
    return suffix


def _cell(value: Any, separator: str) -> Any:
    """Spreadsheets run a cell that starts like a formula, unless an apostrophe comes first."""
    text = as_cell(list(map(str, value)), separator) if isinstance(value, list) else value
    if isinstance(text, str) and FORMULA_START.match(text) and not _SIGNED_NUMBER.fullmatch(text):
        return f"'{text}"
    return text


def _write_sheet(path: Path, records: Iterable[dict[str, Any]], fields: dict[str, Any], separator: str) -> None:
    import openpyxl
    from openpyxl.utils import get_column_letter

    if len(fields) > SHEET_COLUMNS:
        raise InputError(f"a worksheet holds {SHEET_COLUMNS:,} columns, and there are {len(fields):,}; write .csv")

    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet("rows")
    sheet.freeze_panes = "B2"
    for number, (name, kind) in enumerate(fields.items(), start=1):
        is_wide = kind in (str, list[str]) and name != "id"
        sheet.column_dimensions[get_column_letter(number)].width = 45 if is_wide else 14

    try:
        sheet.append([_sheet_cell(sheet, name, separator) for name in fields])
        for number, record in enumerate(records, start=1):
            if number > SHEET_ROWS:
                raise InputError(f"a worksheet holds {SHEET_ROWS:,} rows, and there are more; write .csv or .parquet")
            sheet.append([_sheet_cell(sheet, value, separator) for value in record.values()])
    finally:
        book.save(path)  # which also removes openpyxl's own scratch file


def _sheet_cell(sheet: Any, value: Any, separator: str) -> Any:
    """Text is marked as text, so that it stays so also when someone edits it."""
    from openpyxl.cell import WriteOnlyCell
    from openpyxl.styles import Alignment

    has_several_labels = isinstance(value, list) and len(value) > 1 and isinstance(value[0], str)
    if isinstance(value, list):
        is_one_number = len(value) == 1 and isinstance(value[0], float)
        value = value[0] if is_one_number else as_cell(list(map(str, value)), separator)
    if not isinstance(value, str):
        return value
    if len(value) > SHEET_CELL:
        raise InputError(f"a worksheet's cell holds {SHEET_CELL:,} characters, and {value[:40]!r} has more; write .csv")

    cell = WriteOnlyCell(sheet, _NOT_IN_XML.sub(" ", value))
    cell.data_type = "s"
    cell.number_format = "@"
    if has_several_labels:  # or only the first would show
        cell.alignment = Alignment(wrap_text=True)
    return cell


def _write_parquet(path: Path, records: Iterable[dict[str, Any]], fields: dict[str, Any]) -> None:
    import pyarrow as pa
    import pyarrow.parquet

    types = {str: pa.string(), bool: pa.bool_(), float: pa.float64()}
    types |= {list[str]: pa.list_(pa.string()), list[float]: pa.list_(pa.float64())}
    schema = pa.schema((name, types[kind]) for name, kind in fields.items())
    with pyarrow.parquet.ParquetWriter(path, schema) as writer:
        for batch in batched(records, CHUNK_ROWS):
            writer.write_table(pa.Table.from_pylist(batch, schema))


def write_arrays(path: PathLike, chunks: Iterable[DenseRows], hierarchy: Hierarchy) -> None:
    """An array's header gives its number of rows, so the rows wait on disk until all are counted."""
    with (
        replacing(path) as scratch,
        tempfile.TemporaryFile(dir=scratch.parent) as marginals,
        tempfile.TemporaryFile(dir=scratch.parent) as labels,
    ):
        ids = []
        familiarity = []
        for chunk in chunks:
            marginals.write(chunk.marginals.float().numpy().tobytes())
            labels.write(chunk.pred.numpy().tobytes())
            ids.append(np.array(chunk.ids))
            familiarity += [] if chunk.familiarity is None else [chunk.familiarity]

        small: dict[str, Any] = {"names": np.array(hierarchy.names), "ids": np.concatenate(ids)}
        small |= {"familiarity": np.concatenate(familiarity)} if familiarity else {}
        with open(scratch, "wb") as stream:
            np.savez(stream, **small)

        shape = (sum(map(len, ids)), len(hierarchy))
        with zipfile.ZipFile(scratch, "a") as archive:
            for name, spool, dtype in [("marginals", marginals, np.float32), ("labels", labels, np.bool_)]:
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape}
                    np.lib.format.write_array_header_1_0(member, header)
                    spool.seek(0)
                    shutil.copyfileobj(spool, member)


class KeptColumns:
    """A column whose name is `taken`, or that holds the old labels, gets the prefix `input_`."""

    def __init__(self, first: Rows, options: ReadOptions, taken: Iterable[str]) -> None:
        cells = _cells_of(first)
        self.columns = set(cells)
        self.new_names: dict[str, str] = {}

        written_anyway = None if options.id_column else find_column("id", cells)
        reserved = set(map(column_key, ["id", *taken, *label_column_names(cells, options)]))
        in_use = reserved | set(map(column_key, cells))
        for name in cells:
            new = name
            while column_key(new) in (reserved if new == name else in_use):
                new = f"input_{new}"

            in_use.add(column_key(new))
            if name != written_anyway:
                self.new_names[name] = new

    def of(self, rows: Rows) -> list[dict[str, str]]:
        cells = _cells_of(rows)
        if further := [name for name in cells if name not in self.columns]:
            raise InputError(
                f"{rows.locations[0]}: keep_columns needs the same columns throughout; found {some(further)}"
            )

        values = cells.reindex(columns=list(self.new_names)).to_numpy(object)
        return [dict(zip(self.new_names.values(), map(_as_text, row))) for row in values]


def _cells_of(rows: Rows) -> pd.DataFrame:
    cells = rows.inputs if rows.cells is None else rows.cells
    if not isinstance(cells, pd.DataFrame):
        raise InputError(f"{rows.locations[0]}: keep_columns needs a table, and this has no columns")
    return cells


def _as_text(cell: Any) -> str:
    if isinstance(cell, str):
        return cell
    if isinstance(cell, bytes):
        return f"({len(cell):,} bytes)"
    if isinstance(cell, list | dict | np.ndarray):
        return json.dumps(cell.tolist() if isinstance(cell, np.ndarray) else cell, ensure_ascii=False, default=_as_text)
    return cell_text(cell)
