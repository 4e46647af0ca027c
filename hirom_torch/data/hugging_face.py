"""The tables of other libraries, such as `datasets`, Polars and Arrow, which are recognised without importing them."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pandas as pd
from torch.utils.data import IterableDataset

from ..errors import InputError, some


def is_dataset(thing: Any) -> bool:
    return hasattr(thing, "features") and hasattr(thing, "column_names") and hasattr(thing, "__len__")


def is_iterable_dataset(thing: Any) -> bool:
    """Torch's too."""
    return isinstance(thing, IterableDataset) or (hasattr(thing, "n_shards") and hasattr(thing, "features"))


def as_frame_if_table(thing: Any, columns: Collection[str] = ()) -> Any:
    """Images stay their files' bytes or paths. `columns` are those of a model, which tell a record from a batch."""
    if is_dataset(thing):
        return with_label_names(thing.to_pandas(), thing.features)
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


def with_label_names(frame: pd.DataFrame, features: Any) -> pd.DataFrame:
    """A `ClassLabel` holds numbers, of which -1 stands for no label."""
    named = {}
    for column, feature in (features or {}).items():
        if names := getattr(getattr(feature, "feature", feature), "names", None):
            named[column] = pd.Series([_named(cell, names) for cell in frame[column]], frame.index, object)
    return frame.assign(**named)


def _named(cell: Any, names: list[str]) -> Any:
    if getattr(cell, "ndim", 0) or isinstance(cell, list):
        return [names[number] for number in cell]
    return None if pd.isna(cell) or cell < 0 else names[int(cell)]
