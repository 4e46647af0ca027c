"""The objects of the library `datasets`, which are recognised without importing it."""

from typing import Any

import pandas as pd
from torch.utils.data import IterableDataset


def is_dataset(thing: Any) -> bool:
    return hasattr(thing, "features") and hasattr(thing, "column_names") and hasattr(thing, "__len__")


def is_iterable_dataset(thing: Any) -> bool:
    """Torch's too."""
    return isinstance(thing, IterableDataset) or (hasattr(thing, "n_shards") and hasattr(thing, "features"))


def as_frame_if_dataset(thing: Any) -> Any:
    """Images stay their files' bytes or paths."""
    return with_label_names(thing.to_pandas(), thing.features) if is_dataset(thing) else thing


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
