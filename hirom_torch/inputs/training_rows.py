"""The rows of one fit, and which of them belong together."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse

from .._util.progress import log
from ..data import copies
from ..data.holding_out import find_groups
from ..data.provenance import Provenance, fingerprint
from ..data.rows import Rows
from ..data.stream import Stream
from ..data.targets import encode_targets, encode_unknown
from ..errors import InputError
from ..hierarchy import Hierarchy
from . import Preprocessor, kind_of

FEWEST_UNSEEN = 20
MOST_REMEMBERED = 1_000_000  # of streamed rows, to recognise them later


@dataclass(frozen=True)
class TrainingRows:
    """All that a fit takes from its data. `batch_size` and `workers` are None where the fit is to choose.

    Attributes:
        test: Where the test rows are. A fit never reads them.
        stream: A `Stream` of all training rows, if they are not held in memory. `train` is then a sample of them.
        signatures: After `grouped`, of the training rows.
        groups: After `grouped`, the first row of each training row's group.
    """

    train: Rows
    target: scipy.sparse.csr_array
    hierarchy: Hierarchy
    val: Rows | None
    val_target: Any
    test: Any
    unknown_below: bool
    label_map: Sequence[tuple[str, str]]
    val_fraction: float
    batch_size: int | None
    workers: int | None
    stream: Stream | None = None
    seed: int = 0
    signatures: np.ndarray = field(default_factory=lambda: copies.NO_SIGNATURES)
    groups: np.ndarray = field(default_factory=lambda: np.zeros(0, int))

    @property
    def count(self) -> int:
        """Of the rows to learn from."""
        return self.stream.count if self.stream else len(self.train)

    @cached_property
    def unknown(self) -> scipy.sparse.csr_array | None:
        return encode_unknown(self.train, self.hierarchy, self.target)

    @cached_property
    def val_unknown(self) -> scipy.sparse.csr_array | None:
        return encode_unknown(self.val, self.hierarchy, self.val_target) if self.val else None

    def training_sets(self) -> Iterator[tuple[Rows, scipy.sparse.csr_array]]:
        """All training rows, perhaps a chunk at a time, with their target."""
        if self.stream is None:
            yield self.train, self.target
        else:
            for rows in self.stream.chunks("Checking labels"):
                yield rows, encode_targets(rows, self.hierarchy, strict=True).closed

    def labelled_sets(self) -> Iterator[tuple[Rows, scipy.sparse.csr_array]]:
        """With the validation rows too, if there are any."""
        yield from self.training_sets()
        if self.val:
            yield self.val, self.val_target

    def take(self, picks: np.ndarray) -> "TrainingRows":
        """With only some of the training rows."""
        return replace(self, train=self.train.take(picks), target=self.target[picks])

    def grouped(self, preprocessor: Preprocessor, salt: int) -> "TrainingRows":
        named = self.train.groups
        if named is not None and len(set(named)) == 1 and len(named) > 1:
            raise InputError(
                f"all rows are in the one group {named[0]!r}, so none could be held out; name other groups"
            )
        if not len(self.train):
            return self

        signatures = preprocessor.signatures(self.train.inputs, salt)
        return replace(self, signatures=signatures, groups=find_groups(named, signatures))

    def without_copies_in_val(self, preprocessor: Preprocessor, seen: Provenance) -> "TrainingRows":
        """A validation row says nothing if its twin is learned. If too few are left, training rows are held out."""
        if not self.val:
            return self

        learned = seen.including((), self.signatures_with_groups(seen.salt)).learned
        likeness = likeness_of(self.val, preprocessor, seen.salt, learned)
        if self.stream:
            return self._without_copies_in_stream(self.val, likeness, preprocessor, seen.salt)

        unseen = np.flatnonzero(likeness == 0)
        if left_out := len(self.val) - len(unseen):
            log.info("%s validation rows are left out: they are near copies of training rows.", f"{left_out:,}")
        if left_out and len(unseen) < FEWEST_UNSEEN:
            return replace(self, val=None, val_target=None)
        return replace(self, val=self.val.take(unseen), val_target=self.val_target[unseen])

    def _without_copies_in_stream(
        self, val: Rows, likeness: np.ndarray, preprocessor: Preprocessor, salt: int
    ) -> "TrainingRows":
        """The same pass gathers the signatures by which the model will know its training rows."""
        assert self.stream is not None
        of_val = preprocessor.signatures(val.inputs, salt)
        step = math.ceil(self.count / MOST_REMEMBERED)

        remembered = []
        for rows in self.stream.chunks("Comparing rows"):
            signatures = preprocessor.signatures(rows.inputs, salt)
            likeness += copies.likeness_to(of_val, signatures[~copies.is_common(signatures)])
            remembered.append(signatures[::step].copy())

        unseen = np.flatnonzero(likeness == 0)
        if len(unseen) < min(FEWEST_UNSEEN, len(val)):
            raise InputError("nearly all validation rows are near copies of training rows; give others with --data.val")
        return replace(
            self, val=val.take(unseen), val_target=self.val_target[unseen], signatures=np.concatenate(remembered)
        )

    def signatures_with_groups(self, salt: int) -> np.ndarray:
        return np.concatenate([self.signatures, copies.distinct(_of_group_names(self.train, salt)[0])])

    def report_groups(self) -> None:
        sizes = np.bincount(self.groups)
        if (sizes > 1).any():
            found = f"{sizes[sizes > 1].sum():,} rows lie in {(sizes > 1).sum():,} groups"
            why = (
                "equal or nearly equal rows"
                if self.train.groups is None
                else "rows that share a name or are near copies"
            )
            log.info("%s of %s, each of which is held out whole.", found, why)

    @cached_property
    def fingerprints(self) -> tuple[str, ...]:
        kind = kind_of(self.train.schema)
        sets = [(self.train, self.target), *([(self.val, self.val_target)] if self.val else [])]
        return tuple(fingerprint(target, kind.digest(rows.inputs, rows.schema)) for rows, target in sets)

    @property
    def salt(self) -> int:
        """For signatures, so that those of two models cannot be compared."""
        return int(self.fingerprints[0].partition(":")[2][:12], 16)


def signatures_of(rows: Rows, preprocessor: Preprocessor | None, salt: int) -> np.ndarray | None:
    return preprocessor.signatures(rows.inputs, salt) if preprocessor else None


def likeness_of(rows: Rows, preprocessor: Preprocessor, salt: int, seen: np.ndarray) -> np.ndarray:
    """As `copies.likeness_to`, where a row of a group that was seen counts as seen."""
    likeness = copies.likeness_to(preprocessor.signatures(rows.inputs, salt), seen)
    of_names, named = _of_group_names(rows, salt)
    if len(named):
        likeness[named] = np.maximum(likeness[named], copies.likeness_to(of_names, seen) == 1)
    return likeness


def _of_group_names(rows: Rows, salt: int) -> tuple[np.ndarray, np.ndarray]:
    """Their signatures, and the rows that have one. Only a column names the same groups in every file."""
    has_names = rows.groups is not None and rows.schema.options.group_column
    named = np.flatnonzero(rows.groups != "") if has_names else np.zeros(0, int)
    names = (rows.groups[row].encode(errors="replace") for row in named)  # type: ignore[index]
    return copies.of_exact(names, salt), named
