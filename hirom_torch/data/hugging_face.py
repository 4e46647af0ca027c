"""The tables of other libraries, such as `datasets`, Polars and Arrow, which are recognised without importing them."""

import json
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pandas as pd
from torch.utils.data import IterableDataset

from ..errors import InputError, some
from .cells import NotLabelled

NO_CLASS = NotLabelled.because("have the class -1, or none")


def is_iterable_dataset(thing: Any) -> bool:
    """Torch's too."""
    return isinstance(thing, IterableDataset) or (hasattr(thing, "n_shards") and hasattr(thing, "features"))


def as_frame_if_table(thing: Any, columns: Collection[str] = ()) -> Any:
    """Images stay their files' bytes or paths. `columns` are those of a model, which tell a record from a batch."""
    if all(hasattr(thing, name) for name in ("features", "column_names", "__len__")):  # a `datasets.Dataset`
        return with_label_names(thing.to_pandas(), class_names_in(thing.features))
    if hasattr(thing, "to_pandas") and not is_iterable_dataset(thing):
        return thing.to_pandas()
    if not (isinstance(thing, Mapping) and thing and all(_is_column(*item, columns) for item in thing.items())):
        return thing

    if len(lengths := set(map(len, thing.values()))) > 1:
        raise InputError(f"the columns have {some(sorted(lengths))} rows; for a single row, give a list of one record")
    return pd.DataFrame({name: pd.Series(list(values), dtype=object) for name, values in thing.items()})


def _is_column(name: Any, values: Any, columns: Collection[str]) -> bool:
    """One row's cell may be an embedding, or the pixels of an image."""
    if not isinstance(values, list | tuple) and not getattr(values, "ndim", 0):
        return False
    if f"{name}[0]" in columns:
        return not len(values) or np.ndim(next(iter(values))) > 0
    return not (getattr(values, "dtype", None) == np.uint8 and values.ndim in (2, 3))


def with_label_names(frame: pd.DataFrame, classes: Mapping[str, list[str]]) -> pd.DataFrame:
    """A `ClassLabel` holds numbers, of which -1 stands for "not labelled"."""
    named = {
        column: pd.Series([_named(cell, names, column) for cell in frame[column].tolist()], frame.index, object)
        for column, names in classes.items()
        if column in frame
    }
    return frame.assign(**named)


def class_names_in(features: Any) -> dict[str, list[str]]:
    """For each column of classes, or of lists of them. The features are those of `datasets`, or their JSON."""

    def names_of(feature: Any) -> Any:
        if isinstance(feature, list):
            return names_of(feature[0]) if feature else None
        fields = feature if isinstance(feature, dict) else getattr(feature, "__dict__", {})
        return names_of(fields["feature"]) if "feature" in fields else fields.get("names")

    found = {column: names_of(feature) for column, feature in (features or {}).items()}
    return {column: list(map(str, names)) for column, names in found.items() if names and isinstance(names, list)}


def features_in(metadata: Mapping[bytes, bytes] | None) -> dict[str, Any]:
    """What `datasets` wrote into a Parquet file."""
    try:
        return dict(json.loads((metadata or {}).get(b"huggingface", b"{}")).get("info", {}).get("features") or {})
    except (ValueError, TypeError, AttributeError):
        raise InputError("its metadata for Hugging Face, which may name its classes, is damaged") from None


def _named(cell: Any, names: list[str], column: str) -> Any:
    if getattr(cell, "ndim", 0) or isinstance(cell, list):
        found = [_named(number, names, column) for number in cell]
        return NO_CLASS if any(name is NO_CLASS for name in found) else found
    if not isinstance(cell, int | float | np.number | None):
        return cell
    if cell is None or not cell >= 0:
        return NO_CLASS
    if cell >= len(names):
        raise InputError(f"the column {column!r} has the class {cell}, and names for only {len(names):,} classes")
    return names[int(cell)]
