"""Which columns of a table are its labels and ids, and which kind of input the others are."""

import re
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile
from typing import Any

import numpy as np
import pandas as pd

from ..._util import limits
from ..._util.files import PathLike
from ...data.cells import (
    NotLabelled,
    as_numbers,
    cell_text,
    column_key,
    decimal_shown,
    find_column,
    is_number,
    require_column,
    require_columns,
    share_of_numbers,
    unescaped,
)
from ...data.frames import Chunk, read_frames
from ...data.labels import (
    label_columns_in,
    parse_labels,
    refuse_further_labels,
    refuse_verdicts,
    require_label_columns,
    table_labels,
    unknown_labels,
)
from ...data.options import ReadOptions, as_list
from ...data.reviews import review_of
from ...data.rows import Rows, Schema, object_array
from ...errors import InputError, InputWarning, some
from ...hierarchy.spellings import value_key
from .. import KINDS, kind_of

NOT_NAMED = "not named in text_columns or feature_columns"
OUR_COLUMNS = re.compile(
    r"(ranked[ _]?)?(probabilities|names)|ranked|accepted|safe[ _](label|name)|explanation|id|input .*"
    r"|familiarity|checked|predicted"
)
COUNTED_ROWS = 10
USUAL_HEADERS = ("id", "labels", "label", "text", "image", "sequence")


def read_table(path: PathLike, options: ReadOptions, schema: Schema | None, labelled: bool) -> Iterator[Rows]:
    label_names = options.level_columns or as_list(options.label_columns or options.label_column) or ["labels", "label"]
    input_names = as_list(options.text_columns) or [*as_list(options.image_column or "image"), "text", "sequence"]
    expected = [*label_names, options.id_column or "id", *(schema.columns if schema else input_names)]
    has_labels = labelled and not options.labels

    decimal = schema.decimal if schema else None
    features = dict(schema.columns) if schema else {}
    numbers = [name for name, kind in features.items() if kind == "number"]
    unlabelled: Counter[str] = Counter()
    for number, chunk in enumerate(read_frames(path, options, expected, not labelled, numbers)):
        frame = chunk.frame
        if not number and not any(find_column(name, frame) for name in [*USUAL_HEADERS, *features]):
            _require_header(frame, path)
        if _is_reviewed(frame, options):
            options = options.changed(label_column=None, lists_are_paths=False)

        label_columns = require_label_columns(frame, options, path) if has_labels else label_columns_in(frame, options)
        if options.id_column and (schema is None or options.id_column != schema.options.id_column):
            require_column(options.id_column, list(frame), path)

        if has_labels:
            refuse_verdicts(frame, options, path, features)

        # A number such as 1.200 is read as the file's other numbers show, or else as those of training did.
        schema = schema or infer_schema(frame, label_columns, options, path)
        decimal = _decimal_of(frame, schema) or decimal
        chunk = chunk._replace(likely_decimal=decimal or chunk.likely_decimal)

        rows = table_rows(chunk, label_columns if has_labels else [], schema, options, path)
        rows = rows if labelled else replace(rows, cells=frame)
        yield without_unlabelled(rows, frame[label_columns], unlabelled) if has_labels else rows

    warn_of_unlabelled(unlabelled, path)


def without_unlabelled(rows: Rows, label_cells: pd.DataFrame, reasons: Counter[str]) -> Rows:
    """Rows that their source marks as not labelled are left out, and counted in `reasons`."""
    cells = zip(*(column.tolist() for _, column in label_cells.items()))
    gaps = {row: own[0].reason for row, own in enumerate(cells) if all(type(cell) is NotLabelled for cell in own)}
    reasons.update(gaps.values())
    return rows.take([row for row in range(len(rows)) if row not in gaps]) if gaps else rows


def warn_of_unlabelled(reasons: Counter[str], source: object) -> None:
    for reason, count in reasons.items():
        warnings.warn(f"{source}: {count:,} records {reason}, and are left out", InputWarning, stacklevel=2)


def _require_header(frame: pd.DataFrame, source: object) -> None:
    """A first row of data has numbers above numbers. Headers that are numbers, as years are, come in order."""
    columns = {str(name): column for name, column in frame.head(1_000).items()}
    worded = {name: column for name, column in columns.items() if not is_number(name)}
    if any(any(map(cell_text, column)) and share_of_numbers(column) == 1 for column in worded.values()):
        return

    numbers = pd.to_numeric(pd.Series([name for name in columns if name not in worded]), errors="coerce")
    counts_columns = len(numbers) > 1 and bool((numbers.diff()[1:] == 1).all())
    is_like_data = (len(numbers) and not counts_columns) or any(len(name.split()) > 3 for name in worded)
    recurs = any(name in map(cell_text, column) for name, column in columns.items())
    is_in_order = numbers.is_monotonic_increasing or numbers.is_monotonic_decreasing
    if (is_like_data and recurs) or (len(numbers) > len(worded) and not is_in_order):
        raise InputError(
            f"{source}: a header is missing, since the first row holds data: {some(name[:40] for name in columns)}. "
            "Add a first line that names the columns, such as id,text,labels"
        )


def _decimal_of(frame: pd.DataFrame, schema: Schema) -> str | None:
    numbers = {column_key(name) for name, kind in schema.columns.items() if kind == "number"}
    return decimal_shown(column for name, column in frame.items() if column_key(name) in numbers)


def infer_schema(frame: pd.DataFrame, label_columns: list[str], options: ReadOptions, source: object) -> Schema:
    limits.check_columns(frame.shape[1])
    require_columns(as_list(options.ignore_columns), list(frame), source)
    others = frame.loc[:, ~frame.columns.isin([*label_columns, find_column(options.id_column or "id", frame)])]
    left_out = _no_features(others, label_columns, options, source)
    roles = {options.group_column: "it names the groups", options.weight_column: "it holds the weights"}
    left_out |= {require_column(name, list(frame), source): reason for name, reason in roles.items() if name}
    features = others.loc[:, ~others.columns.isin(list(left_out))]

    detections = (kind.claim_table(features, options, source) for kind in reversed(KINDS.values()))
    schema = next(filter(None, detections))

    # Columns beside a text or an image are used only when named, since they often give the answer away.
    used = {column_key(re.sub(r"\[0\]$", "", name)) for name in schema.columns} | set(map(column_key, schema.columns))
    unused = {name: NOT_NAMED for name in features if column_key(name) not in used}
    decimal = options.decimal or _decimal_of(frame, schema)
    return replace(schema, decimal=decimal, left_out=left_out | unused | schema.left_out)


def table_rows(chunk: Chunk, label_columns: list[str], schema: Schema, options: ReadOptions, source: object) -> Rows:
    """For a file's chunk and for a DataFrame alike."""
    labels: list[Any] = table_labels(chunk, label_columns, options) if label_columns else [None] * len(chunk.frame)
    inputs = kind_of(schema).from_table(chunk, schema, options, source)
    id_column = find_column(options.id_column or "id", chunk.frame)
    if id_column is None:
        ids = list(map(str, np.cumsum(chunk.steps or [1] * len(labels))))
    else:
        ids = [unescaped(cell_text(cell)) for cell in chunk.frame[id_column].tolist()]

    rows = Rows(schema, inputs, labels, ids, chunk.locations, is_numbered=id_column is None)
    if label_columns:
        rows.review = review_of(chunk, labels, options)
        rows.unknown = unknown_labels(chunk, label_columns, options)
        rows.stated = parse_labels(label_columns, options, "") if options.label_columns else ()
        rows.class_names = chunk.class_names.get(label_columns[0], ())
    group_column = options.group_column and find_column(options.group_column, chunk.frame)
    rows.groups = group_keys(chunk.frame[group_column]) if group_column else None
    return replace(rows, weights=row_weights(chunk, options))


def row_weights(chunk: Chunk, options: ReadOptions) -> np.ndarray | None:
    column = options.weight_column and find_column(options.weight_column, chunk.frame)
    if not column:
        return None

    weights = as_numbers(chunk.frame[column], chunk.locations.__getitem__, options.decimal, chunk.likely_decimal)
    if len(bad := np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))):
        raise InputError(f"{chunk.locations[bad[0]]}: the weight in {column!r} must be a number, 0 or more")
    return weights


def group_keys(names: Any) -> np.ndarray:
    texts = list(map(cell_text, names.tolist() if hasattr(names, "tolist") else names))
    keys = {text: value_key(text) if "." not in value_key(text) else text for text in set(texts)}  # 1.10 is not 1.1
    return object_array([keys[text].casefold() for text in texts])


def _is_reviewed(frame: pd.DataFrame, options: ReadOptions) -> bool:
    """`predict` writes the column `labels`, whichever columns the training files had them in."""
    is_ours = find_column("probabilities", frame) and find_column("labels", frame)
    return bool(is_ours) and not label_columns_in(frame, options)


def _no_features(frame: pd.DataFrame, label_columns: list[str], options: ReadOptions, source: object) -> dict[str, str]:
    """Columns that would give the answer away, each with the reason. One that the user named is never among them."""
    given = (options.text_columns, options.feature_columns, options.categorical)
    named = {column_key(name) for names in given for name in as_list(names)}
    candidates = frame.loc[:, [column_key(name) not in named for name in frame]]
    ignored = filter(None, (find_column(name, frame) for name in as_list(options.ignore_columns)))

    reasons = {name: "it counts the rows" for name, column in candidates.items() if _counts_rows(str(name), column)}
    reasons = reasons if len(reasons) < frame.shape[1] else {}
    if find_column("probabilities", frame):
        reasons |= {name: "hirom predict wrote it" for name in candidates if OUR_COLUMNS.fullmatch(column_key(name))}

    reasons |= dict.fromkeys(ignored, "in ignore_columns")
    if not options.label_columns:
        refuse_further_labels(candidates.drop(columns=list(reasons), errors="ignore"), label_columns, source)
    return {str(name): reason for name, reason in reasons.items()}


def _counts_rows(name: str, column: pd.Series) -> bool:
    """Files are often sorted by label, and such a column then predicts it."""
    if re.fullmatch(r"Unnamed: 0(\.\d+)?", name):
        return True

    cells = column.array[:1_000]
    texts = list(takewhile(lambda text: text.isascii() and text.isdecimal() and len(text) < 18, map(cell_text, cells)))
    if len(texts) < max(3, len(cells)):
        return False

    numbers = np.array(texts, dtype=np.int64)
    if re.search(r"(?i:(^|[\W_])(id|index|idx|row|no|nr|number))$|[a-z]I[dD]$", name):
        return bool((np.diff(numbers) == 1).all()) or (len(numbers) >= COUNTED_ROWS and len(set(texts)) == len(texts))
    return len(numbers) >= COUNTED_ROWS and numbers[0] < 2 and bool((np.diff(numbers) == 1).all())
