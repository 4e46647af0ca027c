"""Which rows a model was fitted on, kept as digests so that the same rows are recognised later."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
import torch
from torch import Tensor

DIGITS = 16
ROW_BYTES = 4  # enough to know a row again, and too few to spell one out
GUESSABLE_BITS = 64  # of all the rows that a table's columns allow; so few could be tried one by one
SPARE_BITS = 7  # of a short digest: up to one in 128 of any other rows matches one
NO_ROWS = np.zeros(0, np.int32)
FEW_VALUES = 25  # with no more distinct inputs, new rows can be the same ones by design
BEYOND_CHANCE = 4.0  # standard deviations
LEAST_SURPLUS = 0.1  # of a file's rows; ordinary files repeat a few training rows


@dataclass(frozen=True)
class Provenance:
    """What a fit and any later calibration saw.

    Attributes:
        fitted_on: The `fingerprint` of each whole set of rows.
        learned: The `row_digests` of the training rows under this `salt`, sorted. Models before format 4 have none.
            Those of rows that could be guessed are `_shortened`, so compare others with them by `is_among`.
        calibrated: The same for rows that only stopped the training or calibrated the model.
    """

    seed: int | None = None
    fitted_on: tuple[str, ...] = ()
    salt: int = 0
    learned: np.ndarray = field(default_factory=lambda: NO_ROWS, compare=False, repr=False)
    calibrated: np.ndarray = field(default_factory=lambda: NO_ROWS, compare=False, repr=False)

    def including(
        self,
        fingerprints: Iterable[str],
        learned: np.ndarray = NO_ROWS,
        calibrated: np.ndarray = NO_ROWS,
        are_guessable: bool = False,
    ) -> "Provenance":
        rows = sum(map(len, (self.learned, self.calibrated, learned, calibrated)))
        bits = rows.bit_length() + SPARE_BITS if are_guessable else None
        digests = joined(self.learned, learned, bits), joined(self.calibrated, calibrated, bits)
        return Provenance(self.seed, (*self.fitted_on, *fingerprints), self.salt, *digests)

    def has_seen(self, rows_fingerprint: str, first_sets: int | None = None) -> bool:
        """Format 1 kept the digest of the labels alone, with which a fingerprint starts."""
        return rows_fingerprint.startswith(self.fitted_on[:first_sets])


def contents_of(inputs: Any) -> Iterable[bytes]:
    """Equal for rows whose inputs are."""
    if scipy.sparse.issparse(inputs):
        rows = inputs.sorted_indices()
        entries = np.rec.fromarrays([rows.indices.astype("<i8"), rows.data.astype("<f4")])
        return (row.tobytes() for row in np.split(entries, rows.indptr[1:])[:-1])
    if isinstance(inputs, pd.DataFrame):
        return map(np.uint64.tobytes, pd.util.hash_pandas_object(inputs, index=False).to_numpy())
    return map(_as_bytes, inputs)


def row_digests(contents: Iterable[bytes], salt: int) -> np.ndarray:
    digests = (hashlib.blake2b(content, digest_size=ROW_BYTES, key=salt.to_bytes(8)).digest() for content in contents)
    return np.frombuffer(b"".join(digests), "<i4")


def can_be_guessed(table: pd.DataFrame) -> bool:
    """Whether someone could list every row that its columns allow, and keep those whose digests match."""
    bits = 0.0
    for _, column in table.items():
        values = column.dropna().unique()
        if pd.api.types.is_float_dtype(column) and len(values := np.sort(values[np.isfinite(values)])) > 1:
            bits += np.log2(np.ptp(values) / np.diff(values).min() + 1)
        else:
            bits += np.log2(max(1, len(values)))
        if bits > GUESSABLE_BITS:
            return False
    return True


def is_among(digests: np.ndarray, earlier: np.ndarray) -> np.ndarray:
    return _times_in(digests, earlier) > 0


def come_again(digests: np.ndarray, earlier: np.ndarray) -> np.ndarray:
    """Which rows are among the `earlier` ones. Each of those accounts for one row, however often that is repeated."""
    repeats_above = pd.Series(digests).groupby(digests).cumcount().to_numpy()
    return repeats_above < _times_in(digests, earlier)


def joined(old: np.ndarray, new: np.ndarray, bits: int | None = None) -> np.ndarray:
    """With `bits`, the new ones are shortened."""
    new = new[~come_again(new, old)]
    return np.sort(np.concatenate([old, new if bits is None else _shortened(new, bits)]))


def handed_back(digests: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """The rows that were seen, if there are far more of them than in new rows from the same source.

    New rows repeat a seen one about as often as seen rows repeat each other (Good, 1953).
    """
    if len(digests) == len(seen) and come_again(digests, seen).all() and len(np.unique(seen)) > FEW_VALUES:
        return np.ones(len(digests), bool)

    times = _times_in(digests, seen)
    usual = ((_times_in(seen, seen) > 1).sum() + 1) / (len(seen) + 2)
    deviation = np.sqrt(usual * (1 - usual) * (1 / len(digests) + 2 / max(1, len(seen))))
    is_far_more = (times > 0).mean() - usual > max(BEYOND_CHANCE * deviation, LEAST_SURPLUS)
    return (times > 0) & is_far_more


def _times_in(digests: np.ndarray, among: np.ndarray) -> np.ndarray:
    among = np.sort(among)
    lengths = np.unique(among.astype(np.int64) >> 32)
    whole = np.where(digests.astype(np.int64) >> 32 > 0, -1 << 32, digests.astype(np.int64))
    forms = [whole, *(_shortened(digests, bits) for bits in lengths[lengths > 0])]
    return np.sum([among.searchsorted(own, side="right") - among.searchsorted(own) for own in forms], axis=0)


def _shortened(digests: np.ndarray, bits: int) -> np.ndarray:
    """Their last bits, below the number of those. So many wrong guesses match them that a match proves nothing."""
    return digests.astype(np.int64) & ((1 << min(bits, 32)) - 1) | bits << 32


class Digest:
    """A running hash of inputs, which does not depend on how their rows are divided into batches."""

    def __init__(self) -> None:
        self._parts: dict[tuple[Any, ...], Any] = {}

    def add(self, values: Any, path: tuple[Any, ...] = ()) -> "Digest":
        if scipy.sparse.issparse(values):
            values = (np.diff(values.indptr).astype("<i8"), values.indices.astype("<i8"), values.data)

        if isinstance(values, Mapping | tuple | list):
            for key, part in values.items() if isinstance(values, Mapping) else enumerate(values):
                self.add(part, (*path, key))
        else:
            self._parts.setdefault(path, hashlib.sha256()).update(_as_bytes(values))
        return self

    def hexdigest(self) -> str:
        return hashlib.sha256(b"".join(part.digest() for part in self._parts.values())).hexdigest()


def fingerprint(target: scipy.sparse.csr_array, inputs: Digest) -> str:
    labels = hashlib.sha256(np.concatenate([target.indptr, target.indices]).astype("<i8").tobytes())
    return f"{labels.hexdigest()[:DIGITS]}:{inputs.hexdigest()[:DIGITS]}"


def _as_bytes(values: Any) -> bytes:
    if isinstance(values, Tensor):
        return values.detach().cpu().to_dense().contiguous().flatten().view(torch.uint8).numpy().tobytes()
    if isinstance(values, pd.DataFrame):
        return pd.util.hash_pandas_object(values, index=False).to_numpy().tobytes()
    if isinstance(values, np.ndarray):
        return b"".join(_as_bytes(item) + b"\0" for item in values) if values.dtype == object else values.tobytes()
    return values if isinstance(values, bytes) else str(values).encode(errors="replace")
