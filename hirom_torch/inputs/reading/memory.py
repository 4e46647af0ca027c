"""Rows from arrays, DataFrames and lists that are already in memory, with what `hr.fit` is given for each."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
import torch

from ..._util import limits
from ...data.frames import Chunk
from ...data.hugging_face import as_frame_if_table, class_names_in, with_label_names
from ...data.labels import (
    label_columns_in,
    label_lists,
    parse_labels,
    refuse_verdicts,
    require_label_columns,
    table_labels,
)
from ...data.options import ReadOptions
from ...data.reviews import with_reviews_applied
from ...data.rows import Rows, Schema, object_array, row_numbers
from ...data.targets import encode_targets
from ...errors import InputError, some
from ...hierarchy import Hierarchy
from ...hierarchy.counts import labels_by_row
from ...targets import check_known, check_weights
from .. import KINDS, kind_of
from ..base import require_input
from .tables import group_keys, infer_schema, table_rows, warn_of_unlabelled, without_unlabelled

SOURCE = "the data"


def make_rows(
    inputs: Any, labels: Iterable[Any] | None = None, schema: Schema | None = None, options: ReadOptions | None = None
) -> Rows:
    """Labelled rows from data in memory, for `evaluate`, `diagnose` and `calibrate`.

    Args:
        inputs: Texts, sequences, images, an array, a sparse matrix, or a DataFrame or a `datasets.Dataset`, which
            are read like a table file.
        labels: Each row's label names or paths. Default: the DataFrame's column of labels, which is then no feature.
        schema: A model's `schema`, to take the columns that it was trained on.
        options: How to read a DataFrame, if there is no `schema`.

    Returns:
        What `read_data` returns for a file.

    >>> len(hr.make_rows(texts, paths))
    30
    """
    if classes := class_names_in({"labels": getattr(labels, "features", None)}):  # a Dataset's column
        cells = with_label_names(pd.DataFrame({"labels": list(labels or ())}), classes)
        rows = replace(make_rows(inputs, cells["labels"].tolist(), schema, options), class_names=classes["labels"])
        return _labelled(rows, cells)

    options = schema.options if schema else options or ReadOptions()
    inputs = as_frame_if_table(inputs)
    require_same_order(inputs, labels=labels)
    count = inputs.shape[0] if hasattr(inputs, "shape") else len(inputs)
    locations = [f"row {row}" for row in range(count)]

    if labels is None and not isinstance(inputs, pd.DataFrame):
        raise InputError("give each row's labels too; only a DataFrame or a file can hold its own")

    names: Any = None if labels is None else label_lists(labels, options)
    if not count or (names is not None and len(names) != count):
        raise InputError(f"there are {count} rows of input and {len(names or ())} of labels")

    claims = (kind.claim_values(inputs, options) for kind in reversed(KINDS.values()))
    if not isinstance(inputs, pd.DataFrame) and (detected := next(filter(None, claims), None)):
        values = kind_of(detected).from_values(inputs)
        require_input(kind_of(detected).lacks_input(values, detected))
        return Rows(schema or detected, values, names, row_numbers(count), locations, is_numbered=True)

    frame = (inputs if isinstance(inputs, pd.DataFrame) else _as_frame(inputs, schema)).rename(columns=str)
    label_columns = [] if names else require_label_columns(frame, options, SOURCE)
    if label_columns:
        refuse_verdicts(frame, options, SOURCE, schema.columns if schema else ())
    if schema is None:
        schema = _schema_of(frame, names or table_labels(Chunk(frame, locations), label_columns, options), options)

    rows = table_rows(Chunk(frame, locations, schema.decimal), label_columns, schema, options, SOURCE)
    require_input(kind_of(schema).lacks_input(rows.inputs, schema))
    rows = replace(rows, labels=names or rows.labels, ids=row_numbers(count), is_numbered=True)

    return with_reviews_applied(_labelled(rows, frame[label_columns]))


def _labelled(rows: Rows, label_cells: pd.DataFrame) -> Rows:
    unlabelled: Counter[str] = Counter()
    rows = without_unlabelled(rows, label_cells, unlabelled)
    if not len(rows):
        raise InputError(f"no row is labelled: all {next(iter(unlabelled))}")
    warn_of_unlabelled(unlabelled, SOURCE)
    return rows


def require_same_order(inputs: Any, **per_row: Any) -> None:
    """Rows are paired by position, and pandas would pair them by index. A fresh index beside another says nothing."""
    given = {"inputs": inputs, **per_row}.items()
    indexes = [(name, own.index) for name, own in given if isinstance(own, pd.Series | pd.DataFrame)]
    for (name, index), (other_name, other) in combinations(indexes, 2):
        is_fresh = any(own.equals(pd.RangeIndex(len(own))) for own in (index, other))
        if len(index) == len(other) and not index.equals(other) and (not is_fresh or set(index) == set(other)):
            raise InputError(
                f"{name} and {other_name} have different indexes ({some(index, most=3)}; {some(other, most=3)}). "
                f"To pair them by index, give {other_name}.loc[{name}.index]; by position, {other_name}.to_numpy()"
            )


def _schema_of(frame: pd.DataFrame, labels: list[list[str]], options: ReadOptions) -> Schema:
    limits.check_columns(frame.shape[1])
    label_columns = label_columns_in(frame, options)

    # As in `make_rows(frame, frame["category"])`.
    copies = [name for name, column in frame.items() if _holds(column, labels, options)]
    if copies and len(copies) < frame.shape[1]:
        if not label_columns:
            options = replace(options, label_column=str(copies[0]))
        label_columns += copies

    return infer_schema(frame, label_columns, options, SOURCE)


def _holds(column: pd.Series, labels: list[list[str]], options: ReadOptions) -> bool:
    try:
        return all(parse_labels(cell, options, SOURCE) == row for cell, row in zip(column, labels))
    except InputError:
        return False


def _as_frame(inputs: Any, schema: Schema | None) -> pd.DataFrame:
    frame = pd.DataFrame(inputs if isinstance(inputs, list) else np.asarray(inputs))
    if schema and len(schema.columns) == frame.shape[1] and isinstance(frame.columns, pd.RangeIndex):
        frame.columns = pd.Index(schema.columns)
    return frame


def with_values_per_row(rows: Rows, hierarchy: Hierarchy | None, groups: Any, weights: Any, known: Any) -> Rows:
    for name, column, values in [("groups", "group_column", groups), ("weights", "weight_column", weights)]:
        if values is not None and (isinstance(values, str) or len(values) != len(rows)):
            found = f"the text {values!r}; a column goes in {column}" if isinstance(values, str) else len(values)
            raise InputError(f"{name} must have a value for each of the {len(rows):,} rows; found {found}")

    if groups is not None:
        rows = replace(rows, groups=group_keys(groups))
    if weights is not None:
        rows = replace(rows, weights=check_weights(weights, torch.empty(len(rows), 0)).double().cpu().numpy())
    return rows if known is None else _with_known(rows, hierarchy, known)


def _with_known(rows: Rows, hierarchy: Hierarchy | None, known: Any) -> Rows:
    if hierarchy is None:
        raise InputError("known has a column for each label, so give a Hierarchy that says their order")

    target = encode_targets(rows, hierarchy, strict=True).closed
    is_known = check_known(known, torch.empty(()).expand(target.shape)).numpy()

    def names_in(sets: Any) -> list[Any]:
        return [[hierarchy.names[label] for label in own] for own in labels_by_row(scipy.sparse.csr_array(sets))]

    labels = names_in(target.toarray() & is_known)
    return replace(rows, labels=labels, unknown=object_array(names_in(~is_known)), stated=hierarchy.names)
