"""Training rows that wait on disk, so that memory holds only a few numbers for each."""

import os
import pickle
import tempfile
import weakref
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse

from .._util.progress import progress
from ..errors import InputError
from .rows import Rows, object_array

CHUNK_ROWS = 2_000
SAMPLED_ROWS = 10_000
MOST_HELD_OUT = 5_000
OPTIONAL = ("groups", "weights", "unknown")


class Stream:
    """Reads its chunks once, into a temporary file from which any row can be fetched.

    Attributes:
        numbers: Of the rows to learn from.
        first_of_label: For each label as written, the first row that has it.
    """

    def __init__(self, chunks: Iterable[Rows]) -> None:
        handle, self.path = tempfile.mkstemp(prefix="hirom-rows-")
        weakref.finalize(self, _remove, self.path, os.getpid())
        self.first_of_label: dict[str, int] = {}

        sizes = [np.zeros(1, np.int64)]
        keys = []
        count = 0
        with open(handle, "wb") as file:
            for rows in progress("Reading", chunks, unit=" chunks"):
                records = list(_records_of(rows))
                sizes.append(np.array([file.write(pickle.dumps(record)) for record in records], np.int64))
                keys.append(np.array([_key_of(record) for record in records], np.uint32))

                for number, labels in enumerate(rows.labels, count):
                    for label in labels or ():
                        self.first_of_label.setdefault(label, number)
                count += len(rows)
                self._empty = rows.take([])

        if count < 2:
            raise InputError("training needs at least two rows, and at least one label among them")
        self._starts = np.concatenate(sizes).cumsum()
        self._keys = np.concatenate(keys)
        self.numbers = np.arange(count)

    @property
    def count(self) -> int:
        return len(self.numbers)

    def take(self, numbers: np.ndarray) -> Rows:
        with open(self.path, "rb") as file:
            records = [self._read(file, number) for number in numbers]

        inputs, labels, ids, places, *optional = zip(*records)
        like = self._empty.inputs
        is_table = isinstance(like, pd.DataFrame)
        joined = (
            pd.DataFrame(list(inputs), columns=like.columns, dtype=object).astype(like.dtypes) if is_table else None
        )

        groups, weights, unknown = (object_array(values) for values in optional)
        return replace(
            self._empty,
            inputs=object_array(inputs) if joined is None else joined,
            labels=list(labels),
            ids=list(ids),
            places=list(places),
            groups=None if self._empty.groups is None else groups,
            weights=None if None in optional[1] else weights.astype(float),
            unknown=unknown if any(optional[2]) else None,
        )

    def chunks(self, name: str) -> Iterator[Rows]:
        """The rows to learn from, in their order."""
        for start in progress(name, range(0, self.count, CHUNK_ROWS), unit=" chunks"):
            yield self.take(self.numbers[start : start + CHUNK_ROWS])

    def hold_out(self, share: float) -> Rows | None:
        """Equal rows, and those of one group, leave together. Every label keeps a row to learn from."""
        wanted = min(MOST_HELD_OUT, round(share * self.count))
        is_held = self._keys < np.partition(self._keys, wanted)[wanted]
        is_held &= ~np.isin(self._keys, self._keys[list(self.first_of_label.values())])
        if not is_held.any():
            return None

        self.numbers = np.flatnonzero(~is_held)
        return self.take(np.flatnonzero(is_held))

    def sample(self) -> Rows:
        """Random rows, and one of each label. Vocabularies and scales are fitted on them."""
        picks = np.random.default_rng(0).choice(self.numbers, min(self.count, SAMPLED_ROWS), replace=False)
        return self.take(np.union1d(picks, list(self.first_of_label.values())).astype(int))

    def _read(self, file: Any, number: int) -> tuple[Any, ...]:
        file.seek(self._starts[number])
        return pickle.loads(file.read(self._starts[number + 1] - self._starts[number]))  # what `__init__` wrote


def _records_of(rows: Rows) -> Iterator[tuple[Any, ...]]:
    if scipy.sparse.issparse(rows.inputs):
        raise InputError("stream takes texts, images, sequences and tables; sparse rows are read whole")

    inputs = rows.inputs.itertuples(index=False, name=None) if isinstance(rows.inputs, pd.DataFrame) else rows.inputs
    optional = ([None] * len(rows) if (own := getattr(rows, name)) is None else own for name in OPTIONAL)
    return zip(inputs, rows.labels, rows.ids, rows.places, *optional)


def _key_of(record: tuple[Any, ...]) -> int:
    inputs, _, _, _, group, *_ = record
    return zlib.crc32(repr(group or inputs).encode(errors="replace")) * 0x9E3779B1 & 0xFFFFFFFF


def _remove(path: str, owner: int) -> None:
    """A forked worker leaves the file to its parent."""
    if os.getpid() == owner:
        os.unlink(path)
