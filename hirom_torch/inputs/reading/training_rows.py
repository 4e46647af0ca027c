"""Reading all that a fit takes from its data, and saying in a few lines what was understood."""

import inspect
import os
import re
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse

from ..._util.batches import batched
from ..._util.progress import log
from ...data import datasets
from ...data.cells import column_key
from ...data.hierarchies import read_hierarchy
from ...data.hugging_face import as_frame_if_table, class_names_in, is_iterable_dataset, with_label_names
from ...data.images import splits_of
from ...data.label_tables import continued_hierarchy, read_label_map
from ...data.labels import NoLabelColumn
from ...data.options import ReadOptions, as_list
from ...data.rows import Rows, Schema, concatenate, object_array
from ...data.stream import CHUNK_ROWS, Stream
from ...data.targets import encode_targets, hierarchy_of, warn_of_unseen
from ...errors import InputError, InputWarning, some
from ...hierarchy import Hierarchy
from ...hierarchy.counts import most_specific
from ...hierarchy.label_text import example_paths, has_meaningful_names, labels_by_level
from ..fit_rows import TrainingRows
from .files import all_rows, as_paths, chunks_in, read_data, refuse_unused
from .memory import make_rows

FEW_EMPTY_ROWS = 20
FEW_EMPTY_SHARE = 0.2
HIERARCHY_OPTIONS = list(inspect.signature(read_hierarchy).parameters)[1:]
SHOWN = 6
SHOWN_LEVELS = 20


def read_training_rows(
    train: str | list[str] | None = None,
    val: str | list[str] | None = None,
    test: str | list[str] | None = None,
    dataset: str | None = None,
    hierarchy: str | None = None,
    hierarchy_options: dict[str, Any] | None = None,
    unknown_below: bool = False,
    val_fraction: float = 0.1,
    batch_size: int | None = None,
    workers: int | None = None,
    label_map: str | dict[str, str] | None = None,
    empty_labels: str | None = None,
    stream: bool = False,
    predict: str | list[str] | None = None,
    _earlier: Schema | None = None,
    _earlier_labels: Hierarchy | None = None,
    **options: Any,
) -> TrainingRows:
    """Files to learn from.

    Args:
        train: A table, an ARFF or LIBSVM file or an image folder, or a list of them.
        val: Rows for early stopping and calibration. Default: rows held out from train.
        test: Rows for the test command. Fitting never reads them.
        predict: Rows for the predict command, when it is given a config. Default: the test rows.
        dataset: The name of a public set, such as eisen_FUN, in place of the files.
        hierarchy: A hierarchy file. Default: the one that the data declares, or the tree of its paths.
        hierarchy_options: For read_hierarchy, such as {format: edges} or {namespace: molecular_function}.
        unknown_below: Take a label that stops at an inner node for "unknown below", not "none below".
        val_fraction: The share of rows to hold out from one network that is trained end to end.
        batch_size: Rows per step and process. Default: chosen for the backbone.
        workers: Processes that prepare batches. Default: none on a CPU, several for images on a GPU.
        label_map: With init_from, a table with the columns old and new, for labels that were renamed or dropped.
        empty_labels: What a row without labels means: none, if it belongs nowhere, or unlabelled, to leave it out.
            Default: none, unless many rows are empty and the others have one path each.
        stream: Keep the training rows on disk, and train one network end to end on a batch of them at a time.
        _earlier: That model's schema. Its columns are read unless others are named.
        _earlier_labels: That model's labels. They stay, unless a hierarchy file or the map drops them.
    """
    reading = reading_options(ReadOptions(**options), _earlier)
    train, val, test = sources_of(train, val, test, dataset)
    if not train and hierarchy is None:
        raise InputError("name the training data with --data.train FILE, or give --data.hierarchy FILE alone")
    if not 0 < val_fraction < 1 or (batch_size is not None and batch_size < 1):
        raise InputError("val_fraction must lie between 0 and 1, and batch_size must be 1 or more")
    sources = [own for source in (train, val, test, predict) if source is not None for own in as_paths(source)]
    if train and all(isinstance(source, str | os.PathLike) for source in sources):
        refuse_unused(ReadOptions(**options).given, sources, reading)

    hierarchy_options = {"separator": reading.path_separator, **(hierarchy_options or {})}
    given = None if hierarchy is None else hierarchy_from(hierarchy, hierarchy_options)
    on_disk = None
    if stream or is_iterable_dataset(train):
        if _earlier or reading.labels or not train:
            raise InputError("stream needs training rows, and goes neither with init_from nor with a file of labels")
        on_disk = Stream(_teaching(rows, empty_labels) for rows in chunks_of(train, reading))
        train, val = _sample_and_val(on_disk, val, val_fraction)

    train_rows = _teaching(_read_training(train, given, reading, _earlier), None)
    pairs = read_label_map(label_map)
    if given is None and _earlier_labels is not None:
        labels = continued_hierarchy(_earlier_labels, train_rows, pairs)
    else:
        labels = given or hierarchy_of(train_rows)
    target = encode_targets(train_rows, labels, strict=True).closed

    train_rows, target = _without_unlabelled(train_rows, target, labels, empty_labels)

    val_rows = val_target = None
    if val is not None:
        val_rows, val_target = read_labelled(val, train_rows.schema, labels, strict=bool(given))
    if val_rows and empty_labels == "unlabelled":
        val_rows, val_target = _without_unlabelled(val_rows, val_target, labels, empty_labels)

    are_scores = train_rows.schema.kind == "scores"
    if train and (len(train_rows) or not are_scores):  # given scores need no rows
        if len(train_rows) < 2 - bool(_earlier) or not target.nnz:
            raise InputError("training needs at least two rows, and at least one label among them")
        if on_disk:
            log.info("%s rows wait on disk. Of a sample of them:", f"{on_disk.count:,}")
        log.info("\n".join(summary(train_rows, labels, target)))
        if not (_earlier or are_scores):
            warn_of_unseen(target, labels)

    return TrainingRows(
        train=train_rows,
        target=target,
        hierarchy=labels,
        val=val_rows,
        val_target=val_target,
        test=test,
        unknown_below=unknown_below,
        label_map=[(old, new) for old, new in pairs if new],
        val_fraction=val_fraction,
        batch_size=batch_size,
        workers=workers,
        stream=on_disk,
    )


def read_labelled(
    source: Any, schema: Schema, hierarchy: Hierarchy, strict: bool
) -> tuple[Rows, scipy.sparse.csr_array]:
    if isinstance(source, tuple):
        source = make_rows(source[0], source[1], schema)
    elif is_iterable_dataset(source):
        source = concatenate(list(chunks_of(source, schema.options, schema)))
    elif isinstance(table := as_frame_if_table(source), pd.DataFrame):
        source = make_rows(table, schema=schema)

    rows = source if isinstance(source, Rows) else read_data(source, schema.options, schema)
    target, unknown = encode_targets(rows, hierarchy, strict)
    if unknown:
        message = f"{len(unknown):,} labels that training lacks count only by their ancestors: {some(unknown)}"
        warnings.warn(message, InputWarning, stacklevel=2)
    return rows, target


def reading_options(given: ReadOptions, earlier: Schema | None) -> ReadOptions:
    return earlier.options.for_other_files().changed_by(given) if earlier else given


def sources_of(train: Any, val: Any, test: Any, dataset: str | None) -> list[Any]:
    named: Any = datasets.locate(dataset) if dataset else (None, None, None)
    if not is_iterable_dataset(train) and (splits := splits_of(train)):
        log.info("%s holds the splits %s.", train, some(splits))
        named = [splits.get(role) for role in ("train", "val", "test")]
        train = None
    return [(found or None) if _is_unsaid(given) else given for given, found in zip((train, val, test), named)]


def _is_unsaid(source: Any) -> bool:
    return source is None or (isinstance(source, str | list) and not source)


def hierarchy_from(source: Any, options: dict[str, Any]) -> Hierarchy:
    if isinstance(source, Hierarchy):
        return source
    if unknown := options.keys() - set(HIERARCHY_OPTIONS):
        raise InputError(f"hierarchy_options takes {', '.join(HIERARCHY_OPTIONS)}; found {some(unknown)}")

    return read_hierarchy(source, **options)


def _read_training(source: Any, hierarchy: Hierarchy | None, reading: ReadOptions, earlier: Schema | None) -> Rows:
    if not source:
        assert hierarchy is not None
        return _no_rows(hierarchy, reading)

    try:
        rows = source if isinstance(source, Rows) else all_rows(chunks_in(source, reading), reading)
    except NoLabelColumn:
        if not (hierarchy and reading.score_columns):
            raise
        log.info("The rows have no column of labels, so the scores stay uncalibrated.")
        return next(chunks_in(source, reading, labelled=False)).take([])

    if earlier and earlier.kind == rows.schema.kind:
        _check_same_columns(earlier, rows.schema)
    return rows


def _sample_and_val(stream: Stream, val: Any, val_fraction: float) -> tuple[Any, Any]:
    val = stream.hold_out(val_fraction) if val is None else val
    if val is None:
        raise InputError("stream could hold out none of these rows; give --data.val FILE, or leave stream out")
    return stream.sample(), val


def _teaching(rows: Rows, empty_labels: str | None) -> Rows:
    """A row of weight 0 must not even reach a vocabulary."""
    teaches = np.ones(len(rows), bool) if rows.weights is None else rows.weights > 0
    if empty_labels == "unlabelled":
        teaches &= [bool(labels) for labels in rows.labels]
    return rows if teaches.all() else rows.take(np.flatnonzero(teaches))


def _without_unlabelled(rows: Rows, target: Any, hierarchy: Hierarchy, meaning: str | None) -> tuple[Rows, Any]:
    if meaning not in (None, "none", "unlabelled"):
        raise InputError(f"empty_labels must be none or unlabelled; found {meaning!r}")

    labelled = np.flatnonzero([bool(labels) for labels in rows.labels])
    empty = len(rows) - len(labelled)
    if meaning == "unlabelled" and empty:
        log.info("%s rows without labels are left out.", f"{empty:,}")
        return rows.take(labelled), target[labelled]

    # A 0 in a column of its own, or a format in which every row lists its labels, leaves no doubt.
    options = rows.schema.options
    is_explicit = options.label_columns or options.unlisted_rows or rows.hierarchy or rows.schema.kind == "sparse"
    if meaning is None and not is_explicit and empty > max(FEW_EMPTY_ROWS, FEW_EMPTY_SHARE * len(rows)):
        terminals = most_specific(target[labelled], hierarchy)
        if len(np.unique(terminals.indices)) > 1 and (np.diff(terminals.indptr) == 1).mean() > 0.9:
            raise InputError(
                f"{empty:,} of {len(rows):,} rows have no label, and the others one path each. If those are not "
                "labelled yet, give --data.empty_labels unlabelled; if they belong nowhere, --data.empty_labels none"
            )
    return rows, target


def _check_same_columns(earlier: Schema, now: Schema) -> None:
    """Texts and images go by their place, so only their number must agree."""

    def described(schema: Schema) -> list[str]:
        kinds = ((name, kind) for name, kind in schema.columns.items() if kind != "image")
        return sorted(kind if kind == "text" else f"{column_key(name)} ({kind})" for name, kind in kinds)

    if described(earlier) != described(now):
        raise InputError(f"the earlier model reads the columns {some(earlier.columns)}; found {some(now.columns)}")


def _no_rows(hierarchy: Hierarchy, options: ReadOptions) -> Rows:
    """What a fit from the labels' names alone starts from."""
    if options.feature_columns or (options.image_column and options.text_columns):
        raise InputError("the labels' names can be compared with texts or with images alone: give --data.train FILE")
    if not has_meaningful_names(hierarchy):
        raise InputError(
            f"without training rows the labels need names, and these are only codes: {some(hierarchy.titles, most=3)}. "
            "Add a column name or description to the hierarchy file, or give --data.train FILE"
        )

    kind = "image" if options.image_column else "text"
    log.info("There are no training rows, so %ss are compared with the labels' names alone.", kind)
    schema = Schema(kind, dict.fromkeys(as_list(options.image_column or options.text_columns or "text"), kind), options)
    return Rows(schema, object_array([]), [], [], [])


def chunks_of(source: Any, options: ReadOptions, schema: Schema | None = None) -> Iterator[Rows]:
    if isinstance(source, Rows):
        return iter([source])
    if is_iterable_dataset(source):
        return _chunks_of_records(source, options, schema)
    return chunks_in(source, options)


def _chunks_of_records(source: Any, options: ReadOptions, schema: Schema | None) -> Iterator[Rows]:
    """Images stay their files' bytes or paths."""
    features = getattr(source, "features", None)
    classes = class_names_in(features)
    source = source.decode(False) if features and hasattr(source, "decode") else source

    for chunk, records in enumerate(batched(source, CHUNK_ROWS)):
        if not isinstance(records[0], Mapping):
            raise InputError(
                "an IterableDataset must give dictionaries, like a table's rows; for tensors, give a DataLoader"
            )

        rows = make_rows(with_label_names(pd.DataFrame(records), classes), schema=schema, options=options)
        schema = rows.schema
        yield replace(rows, locations=[f"row {chunk * CHUNK_ROWS + row}" for row in range(len(rows))])


def summary(rows: Rows, hierarchy: Hierarchy, target: scipy.sparse.csr_array) -> list[str]:
    schema = rows.schema
    lines = [f"Rows: {len(rows):,}, of {schema.kind} data. Without labels: {(np.diff(target.indptr) == 0).sum():,}."]
    for use, columns in columns_by_use(schema).items():
        lines.append(f"{use[0].upper()}{use[1:]}: {some(columns, SHOWN)}")

    shape = "tree" if hierarchy.is_tree else "DAG"
    kind = "flat" if hierarchy.depth == 1 else f"in a {shape} of depth {hierarchy.depth}"
    names = "" if has_meaningful_names(hierarchy) else " They are codes, and have no names."
    sizes = labels_by_level(hierarchy)
    by_level = f" By level: {', '.join(f'{size:,}' for size in sizes[:SHOWN_LEVELS])}." if sizes[1:] else ""

    lines.append(f"Labels: {len(hierarchy):,}, {kind}.{by_level}{names}")
    return lines + [f"For example: {path}" for path in example_paths(hierarchy)]


def columns_by_use(schema: Schema) -> dict[str, list[str]]:
    options = schema.options
    uses: dict[str, dict[str, None]] = {}
    for name, kind in schema.columns.items():
        use = {"number": "numbers", "category": "categories"}.get(kind, kind)
        uses.setdefault(f"as {use}", {})[re.sub(r"\[\d+\]$", "[...]", name)] = None
    for name, reason in schema.left_out.items():
        uses.setdefault(f"left out ({reason})", {})[name] = None

    source = options.labels or options.label_columns or options.level_columns or options.label_column
    given = {"labels from": [source] if isinstance(source, str) else list(source)} if source else {}
    return given | {use: list(names) for use, names in uses.items()}
