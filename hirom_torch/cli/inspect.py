"""`hirom inspect`."""

import json
import warnings
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from .. import storage
from .._util.files import extension
from .._util.progress import log
from ..data.hierarchies import HoldsData
from ..data.hierarchies.headers import parent_field
from ..data.images import splits_of
from ..data.labels import NoLabelColumn
from ..data.options import WAYS_TO_LABEL
from ..data.rows import Rows, Schema
from ..data.targets import encode_targets, hierarchy_of
from ..errors import InputError, some
from ..hierarchy import Hierarchy
from ..hierarchy.label_text import example_paths, labels_by_level
from ..inputs.reading.files import read_data
from ..inputs.reading.training_rows import columns_by_use, hierarchy_from
from .shared import read_options

DATA_OPTIONS = (*WAYS_TO_LABEL, "labels", "text_columns", "image_column", "id_column", "format")
DATA_EXTENSIONS = (".jsonl", ".ndjson", ".parquet", ".svm", ".libsvm", ".fasta")


def run(options: Namespace) -> None:
    source = Path(options.source)
    data = options.data
    facts: dict[str, Any] = {}
    rows = schema = None

    if (source / storage.MANIFEST).exists() or any(source.glob("*.safetensors")):
        hierarchy, schema, facts = _of_model(source, None if data else options.rare)
    else:
        found = _read(source, options)
        rows = found if isinstance(found, Rows) else None
        hierarchy = hierarchy_of(found) if isinstance(found, Rows) else found

    rows = read_data(data, read_options(options, schema), schema) if data else rows
    if rows:
        target, unknown = encode_targets(rows, hierarchy, strict=False)
        facts |= {"input": rows.schema.kind, "rows": len(rows), "columns": columns_by_use(rows.schema)}
        facts["labels_per_row"] = target.nnz / len(rows)
        facts["rows_without_labels"] = int((np.diff(target.indptr) == 0).sum())
        facts |= _coverage(hierarchy, np.bincount(target.indices, minlength=len(hierarchy)), options.rare)
        facts["unknown_labels"] = list(unknown)

    facts = _shape(hierarchy) | facts
    if options.json:
        print(json.dumps(facts, indent=2))
    else:
        _print(facts, options.rare)


def _print(facts: dict[str, Any], rare: int) -> None:
    for name, value in facts.items():
        if name == "columns":
            print(*(f"{use:27} {some(names, most=100)}" for use, names in value.items()), sep="\n")
        else:
            title = f"rare labels (under {rare} rows)" if name == "rare_labels" else name.replace("_", " ")
            print(f"{title:28}{_shown(value)}")


def _of_model(folder: Path, rare: int | None) -> tuple[Hierarchy, Schema | None, dict[str, Any]]:
    """Only the description is read, so this also works for a model with its owner's own backbone."""
    saved, tensors = storage.read(folder)
    hierarchy = Hierarchy(**saved["hierarchy"])
    schema = Schema.from_dict(saved["schema"])
    facts = {
        "input": schema and schema.kind,
        **{key: saved[key] for key in ("rule", "miss_cost", "miss_costs", "settings")},
    }
    if schema and schema.columns:
        facts["columns"] = columns_by_use(schema)

    positives, eligible = tensors["label_counts"].numpy()
    if eligible[0] and rare:
        facts |= {"training_rows": int(eligible[0]), **_coverage(hierarchy, positives, rare)}
    return hierarchy, schema, facts


def _read(source: Path, options: Namespace) -> Rows | Hierarchy:
    """Data, if it reads as that and has no column of parents. If neither reads, the error of what it seems to be."""
    if options.hierarchy_options:
        return _as_hierarchy(source, options)
    names_columns = not options.data and any(getattr(options, name) for name in DATA_OPTIONS)
    if source.is_dir() or extension(source) in DATA_EXTENSIONS or names_columns:
        return read_data(splits_of(source).get("train", source), read_options(options))

    try:
        with warnings.catch_warnings(record=True) as caught:
            rows = read_data(source, read_options(options))
    except InputError as data_error:
        if extension(source) in (".arff", ".harff") and "has no rows" not in str(data_error):
            raise
        try:
            return _as_hierarchy(source, options)
        except HoldsData:
            return _with_likely_labels(source, options, data_error)
        except InputError as error:
            raise InputError(f"as data, {data_error}.\nAs a hierarchy, {error}") from None

    has_inputs = rows.hierarchy or {"text", "image"} & set(rows.schema.columns)
    if parent_field((*rows.schema.columns, *rows.schema.left_out)) and not has_inputs:
        return _as_hierarchy(source, options)
    for warning in caught:
        warnings.warn(warning.message, stacklevel=1)
    return rows


def _with_likely_labels(source: Path, options: Namespace, error: InputError) -> Rows:
    if not (isinstance(error, NoLabelColumn) and error.likely):
        raise error from None

    log.info(
        "This is a data file, and its labels seem to be in %r. Tell fit so with --data.label_column.", error.likely
    )
    return read_data(source, replace(read_options(options), label_column=error.likely))


def _as_hierarchy(source: Path, options: Namespace) -> Hierarchy:
    """Beside a data file, `sheet` is for that file, and `encoding` for any text."""
    flags = {"encoding": options.encoding, "sheet": options.sheet, "separator": options.path_separator}
    if options.data:
        flags |= {"sheet": None, "encoding": extension(source) != ".xlsx" and options.encoding}
    given = {name: value for name, value in flags.items() if value}
    return hierarchy_from(source, given | (options.hierarchy_options or {}))


def _shape(hierarchy: Hierarchy) -> dict[str, Any]:
    return {
        "labels": len(hierarchy),
        "kind": "tree" if hierarchy.is_tree else "DAG",
        "depth": hierarchy.depth,
        "leaves": int(hierarchy.leaves.sum()),
        "with_several_parents": len(hierarchy.structure.joins),
        "labels_per_level": labels_by_level(hierarchy),
        "top_labels": list(hierarchy.titles[: hierarchy.structure.level_start[1]]),
        **dict(zip(("example", "another_example"), example_paths(hierarchy))),
        "with_display_names": sum(name != title for name, title in zip(hierarchy.names, hierarchy.titles)),
        "with_synonyms": sum(map(bool, hierarchy.synonyms)),
        "with_descriptions": sum(map(bool, hierarchy.descriptions)),
    }


def _coverage(hierarchy: Hierarchy, counts: np.ndarray, rare: int) -> dict[str, list[str]]:
    masks = {"rare_labels": (counts > 0) & (counts < rare), "unseen_labels": counts == 0}
    return {name: [hierarchy.titles[i] for i in np.flatnonzero(mask)] for name, mask in masks.items()}


def _shown(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key} {_shown(item)}" for key, item in value.items() if key != "fitted_on")
    if isinstance(value, list) and value and isinstance(value[0], int):
        return " ".join(map(str, value[:30])) + " ..." * (len(value) > 30)
    if isinstance(value, list):
        return f"{len(value):,}: {some(value, most=4)}" if value else "0"
    return f"{value:.4g}" if isinstance(value, float) else f"{value:,}" if type(value) is int else str(value)
