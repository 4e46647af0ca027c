"""Labels that do not stand in one cell of their row: in a second file, or in a row of their own each."""

import warnings
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
import scipy.sparse

from ..._util.progress import log
from ...data.cells import NotLabelled, cell_text, column_key, find_column
from ...data.frames import Chunk, read_frames
from ...data.labels import label_columns_in, refuse_verdicts, require_label_columns, table_labels
from ...data.options import ReadOptions, as_list
from ...data.reviews import input_keys
from ...data.rows import Rows
from ...errors import InputError, InputWarning, some
from ...hierarchy.spellings import value_key

ID_NAMES = ("id", "entryid", "entry", "accession", "protein", "image", "file", "filename")
LABEL_NAMES = ("labels", "label", "term", "terms")
REPEATED_SHARE = 0.3
FEW_UNLISTED = 0.05


def with_label_file(rows: Rows, options: ReadOptions) -> Rows:
    """Nothing says whether a row that the file does not mention has no labels, so only a few may be left out."""
    if options.unlisted_rows not in (None, "none", "unlabelled"):
        raise InputError(f"unlisted_rows must be none or unlabelled; found {options.unlisted_rows!r}")
    if rows.is_numbered:
        raise InputError(f"the labels in {options.labels} are joined by id, and the rows have none; set id_column")

    # An image goes by its path within the folder, or by its file's name, with or without the extension.
    is_folder = rows.schema.kind == "image" and not rows.schema.columns
    spellings = [[row_id, Path(row_id).name, Path(row_id).stem] if is_folder else [row_id] for row_id in rows.ids]
    by_id = _read_label_file(options, {spelling for own in spellings for spelling in own})
    by_id = _in_our_spelling(by_id, rows.ids)
    labels = [next((by_id[spelling] for spelling in own if spelling in by_id), None) for own in spellings]

    lacking = [row_id for row_id, own in zip(rows.ids, labels) if own is None]
    if len(lacking) == len(rows):
        raise InputError(
            f"{options.labels} has the ids {some(by_id, most=3)}, and the rows have {some(rows.ids, most=3)}"
        )
    if options.unlisted_rows == "none":
        return replace(rows, labels=[own or [] for own in labels])
    if options.unlisted_rows is None and len(lacking) > max(1, FEW_UNLISTED * len(rows)):
        raise InputError(
            f"{options.labels} lacks {len(lacking):,} of {len(rows):,} rows, such as {some(lacking, most=3)}, and has "
            f"ids such as {some(by_id, most=3)}. If those rows belong nowhere, set unlisted_rows to none; "
            "if they are not labelled yet, to unlabelled"
        )
    if lacking:
        message = f"{len(lacking):,} rows are left out, which {options.labels} lacks: {some(lacking, most=3)}"
        warnings.warn(message, InputWarning, stacklevel=2)

    return replace(rows, labels=labels).take([row for row, own in enumerate(labels) if own is not None])


def _in_our_spelling(by_id: dict[str, list[str]], ids: list[str]) -> dict[str, list[str]]:
    """Programs turn 001 into 1 or 1.0. They are one id, unless either file tells such spellings apart."""
    ours, theirs = ({name: value_key(name) for name in names} for names in (ids, by_id))
    uses = Counter(ours.values()) | Counter(theirs.values())
    spelling = {key: name for name, key in ours.items() if uses[key] == 1}
    return {spelling.get(key, name): by_id[name] for name, key in theirs.items()}


def _read_label_file(options: ReadOptions, ids: set[str]) -> dict[str, list[str]]:
    path = options.labels
    assert path is not None
    options = replace(options.for_other_files(), encoding=options.encoding)
    id_names = [options.id_column] if options.id_column else ID_NAMES

    by_id: dict[str, dict[str, None]] = {}
    expected = [*id_names, *LABEL_NAMES, *as_list(options.label_column)]
    for number, chunk in enumerate(read_frames(path, options, expected)):
        first, *others = chunk.frame.columns
        id_column = next(filter(None, (find_column(name, chunk.frame) for name in id_names)), None)
        if id_column is None and len(others) == 1:  # two columns need no header
            id_column, options = first, options.changed(label_column=others[0])
            chunk = _with_header_as_row(chunk) if number == 0 and first in ids else chunk
        elif id_column is None:
            raise InputError(f"{path} has no column of ids; call it id, or set id_column")
        elif not (options.label_column or label_columns_in(chunk.frame, options)):
            usual = (name for name in chunk.frame if column_key(name) in LABEL_NAMES)
            options = replace(options, label_column=next(usual, None))

        columns = require_label_columns(chunk.frame, options, path)
        refuse_verdicts(chunk.frame, options, path)
        labels = table_labels(chunk, columns, options)
        for row_id, own, cell in zip(chunk.frame[id_column].tolist(), labels, chunk.frame[columns[0]].tolist()):
            if own or not isinstance(cell, NotLabelled):
                by_id.setdefault(cell_text(row_id), {}).update(dict.fromkeys(own))

    return {row_id: list(labels) for row_id, labels in by_id.items()}


def _with_header_as_row(chunk: Chunk) -> Chunk:
    header = pd.DataFrame([list(chunk.frame)], columns=chunk.frame.columns, dtype=object)
    return Chunk(pd.concat([header, chunk.frame]), [chunk.locations[0].rpartition(" ")[0] + " 1", *chunk.locations])


def with_one_row_an_id(rows: Rows) -> Rows:
    """Rows that share their id and their inputs are one row, if the file gives such rows different labels."""
    has_own_ids = not rows.is_numbered and len(set(rows.ids)) == len(rows)
    if has_own_ids or scipy.sparse.issparse(rows.inputs) or None in rows.labels:
        return rows

    is_table = isinstance(rows.inputs, pd.DataFrame)
    inputs = input_keys(rows).tolist()
    keys = inputs if rows.is_numbered else list(zip(rows.ids, inputs))
    times = Counter(keys)

    first_row: dict[object, int] = {}
    merged: dict[int, dict[str, None]] = {}
    for row, key in enumerate(keys):
        if times[key] > 1:
            merged.setdefault(first_row.setdefault(key, row), {}).update(dict.fromkeys(rows.labels[row] or ()))

    differing = sum(times[keys[row]] for row, labels in merged.items() if len(labels) > len(rows.labels[row] or ()))
    if not differing or (rows.is_numbered and (is_table or not _has_a_row_for_each_label(rows, keys, differing))):
        return rows

    kept = [row for row, key in enumerate(keys) if first_row.get(key, row) == row]
    log.info(
        "%s rows become %s, since rows with the same input hold one label each.", f"{len(rows):,}", f"{len(kept):,}"
    )
    labels = [list(merged[row]) if row in merged else own for row, own in enumerate(rows.labels)]
    return replace(rows, labels=labels).take(kept)


def _has_a_row_for_each_label(rows: Rows, keys: list[Any], differing: int) -> bool:
    """Without ids. Where people merely disagree, they sometimes agree too, and a row then stands twice."""
    pairs = {(key, tuple(labels or ())) for key, labels in zip(keys, rows.labels)}
    return differing > REPEATED_SHARE * len(rows) and len(pairs) >= 0.98 * len(rows)
