"""Labelled rows a chunk at a time, from files or from an iterable of records."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import pandas as pd

from ..._util.batches import batched
from ...data.hugging_face import is_iterable_dataset, with_label_names
from ...data.options import ReadOptions
from ...data.rows import Rows, Schema
from ...data.stream import CHUNK_ROWS
from ...errors import InputError
from .files import read_chunks
from .memory import make_rows


def chunks_of(source: Any, options: ReadOptions, schema: Schema | None = None) -> Iterator[Rows]:
    if isinstance(source, Rows):
        return iter([source])
    if is_iterable_dataset(source):
        return _chunks_of_records(source, options, schema)
    return read_chunks(source, options)


def _chunks_of_records(source: Any, options: ReadOptions, schema: Schema | None) -> Iterator[Rows]:
    """Images stay their files' bytes or paths."""
    features = getattr(source, "features", None)
    source = source.decode(False) if features and hasattr(source, "decode") else source

    for chunk, records in enumerate(batched(source, CHUNK_ROWS)):
        if not isinstance(records[0], Mapping):
            raise InputError(
                "an IterableDataset must give dictionaries, like a table's rows; for tensors, give a DataLoader"
            )

        rows = make_rows(with_label_names(pd.DataFrame(records), features), schema=schema, options=options)
        schema = rows.schema
        yield replace(rows, places=[f"row {chunk * CHUNK_ROWS + row}" for row in range(len(rows))])
