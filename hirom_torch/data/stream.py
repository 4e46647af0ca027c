"""Training rows that wait on disk, so that memory holds only a few numbers for each."""

import hashlib
import mmap
import os
import pickle
import sys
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
from .reviews import input_keys, kept_after_review
from .rows import Review, Rows, object_array

CHUNK_ROWS = 2_000
SAMPLED_ROWS = 10_000
MOST_HELD_OUT = 5_000
OPTIONAL = ("groups", "weights", "unknown")


class Stream:
    """Reads its chunks once, into a file from which any row can be fetched.

    The file has no name, so it cannot outlive the process.

    Attributes:
        numbers: Of the rows to learn from.
        checksum: Of all rows, with their labels and weights.
    """

    def __init__(self, chunks: Iterable[Rows]) -> None:
        checksum = hashlib.sha256()
        self._first_with: dict[str, int] = {}  # for each label as written, a row that has it

        sizes = [np.zeros(1, np.int64)]
        keys = []
        inputs = []
        reviews = []
        with tempfile.TemporaryFile() as file:
            for rows in progress("Reading", chunks, unit=" chunks"):
                records = list(_records_of(rows))
                sizes.append(np.array([file.write(pickle.dumps(record)) for record in records], np.int64))
                keys.append(np.array([_key_of(record) for record in records], np.uint32))
                inputs.append(input_keys(rows))
                reviews.append(np.full(len(rows), Review.NO_SHEET, np.int8) if rows.review is None else rows.review)

                for key, (_, labels, _, _, *optional) in zip(inputs[-1].tolist(), records):
                    checksum.update(repr((key, labels, optional)).encode(errors="replace"))
                self._empty = replace(rows.take([]), review=None)

            if sum(map(len, keys)) < 2:
                raise InputError("training needs at least two rows, and at least one label among them")
            file.flush()
            self._open(os.dup(file.fileno()))

        self.checksum = checksum.hexdigest()
        self._starts = np.concatenate(sizes).cumsum()
        self._keys = np.concatenate(keys)

        review = np.concatenate(reviews)
        has_sheet = (review != Review.NO_SHEET).any()
        self.numbers = kept_after_review(np.concatenate(inputs), review) if has_sheet else np.arange(len(review))
        for number in self.numbers.tolist():
            for label in self._read(number)[1] or ():
                self._first_with.setdefault(label, number)

    def __getstate__(self) -> dict[str, Any]:
        """On Linux another process opens the same file. Elsewhere it gets a copy."""
        path = f"/proc/{os.getpid()}/fd/{self._handle}"
        return vars(self) | {"_content": path if sys.platform == "linux" else bytes(self._content)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if isinstance(state["_content"], str):
            self._open(os.open(state["_content"], os.O_RDONLY))

    @property
    def count(self) -> int:
        return len(self.numbers)

    def take(self, numbers: np.ndarray) -> Rows:
        inputs, labels, ids, locations, *optional = zip(*map(self._read, numbers))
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
            locations=list(locations),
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
        keys = self._keys[self.numbers]
        is_held = (keys < np.partition(keys, wanted)[wanted]) & ~np.isin(keys, self._keys[[*self._first_with.values()]])
        if not is_held.any():
            return None

        held = self.take(self.numbers[is_held])
        self.numbers = self.numbers[~is_held]
        return held

    def sample(self) -> Rows:
        """Random rows, and one of each label. Vocabularies and scales are fitted on them."""
        picks = np.random.default_rng(0).choice(self.numbers, min(self.count, SAMPLED_ROWS), replace=False)
        return self.take(np.union1d(picks, list(self._first_with.values())).astype(int))

    def _open(self, handle: int) -> None:
        self._handle = handle
        self._content = mmap.mmap(handle, 0, access=mmap.ACCESS_READ)
        weakref.finalize(self, os.close, handle)

    def _read(self, number: int) -> tuple[Any, ...]:
        return pickle.loads(self._content[self._starts[number] : self._starts[number + 1]])  # what `__init__` wrote


def _records_of(rows: Rows) -> Iterator[tuple[Any, ...]]:
    if scipy.sparse.issparse(rows.inputs):
        raise InputError("stream takes texts, images, sequences and tables; sparse rows are read whole")

    inputs = rows.inputs.itertuples(index=False, name=None) if isinstance(rows.inputs, pd.DataFrame) else rows.inputs
    optional = ([None] * len(rows) if (own := getattr(rows, name)) is None else own for name in OPTIONAL)
    return zip(inputs, rows.labels, rows.ids, rows.locations, *optional)


def _key_of(record: tuple[Any, ...]) -> int:
    inputs, _, _, _, group, *_ = record
    return zlib.crc32(repr(group or inputs).encode(errors="replace")) * 0x9E3779B1 & 0xFFFFFFFF
