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

from .copies import NO_SIGNATURES, distinct, is_common

DIGITS = 16


@dataclass(frozen=True)
class Provenance:
    """What a fit and any later calibration saw.

    Attributes:
        fitted_on: The `fingerprint` of each whole set of rows.
        learned: The signatures of single training rows and of their groups' names, under this `salt`.
            Models before format 3 have none.
        calibrated: The same for rows that only stopped the training or calibrated the model.
    """

    seed: int | None = None
    fitted_on: tuple[str, ...] = ()
    salt: int = 0
    learned: np.ndarray = field(default_factory=lambda: NO_SIGNATURES, compare=False, repr=False)
    calibrated: np.ndarray = field(default_factory=lambda: NO_SIGNATURES, compare=False, repr=False)

    def including(
        self, fingerprints: Iterable[str], learned: np.ndarray | None = None, calibrated: np.ndarray | None = None
    ) -> "Provenance":
        def joined(old: np.ndarray, new: np.ndarray | None) -> np.ndarray:
            return old if new is None else distinct(np.concatenate([old, new[~is_common(new)]]))

        fitted_on = (*self.fitted_on, *fingerprints)
        return Provenance(
            self.seed, fitted_on, self.salt, joined(self.learned, learned), joined(self.calibrated, calibrated)
        )

    def has_seen(self, rows_fingerprint: str) -> bool:
        return any(same_rows(seen, rows_fingerprint) for seen in self.fitted_on)


def same_rows(saved: str, current: str) -> bool:
    """Format 1 kept the digest of the labels alone, with which a fingerprint starts."""
    return current.startswith(saved)


class Digest:
    """A running hash of inputs, which does not depend on how their rows are divided into batches."""

    def __init__(self) -> None:
        self._parts: dict[tuple[Any, ...], Any] = {}

    def add(self, values: Any, place: tuple[Any, ...] = ()) -> "Digest":
        if scipy.sparse.issparse(values):
            values = (np.diff(values.indptr).astype("<i8"), values.indices.astype("<i8"), values.data)

        if isinstance(values, Mapping | tuple | list):
            for key, part in values.items() if isinstance(values, Mapping) else enumerate(values):
                self.add(part, (*place, key))
        else:
            self._parts.setdefault(place, hashlib.sha256()).update(_as_bytes(values))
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
