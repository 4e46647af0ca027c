"""The rows of one fit, and which of them belong together."""

from collections.abc import Sequence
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
from ..errors import InputError
from ..hierarchy import Hierarchy
from . import Preprocessor, kind_of

FEWEST_UNSEEN = 20


@dataclass(frozen=True)
class TrainingRows:
    """All that a fit takes from its data. `batch_size` and `workers` are None where the fit is to choose.

    Attributes:
        test: Where the test rows are. A fit never reads them.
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
    seed: int = 0
    signatures: np.ndarray = field(default_factory=lambda: copies.NO_SIGNATURES)
    groups: np.ndarray = field(default_factory=lambda: np.zeros(0, int))

    @property
    def count(self) -> int:
        """Of the rows to learn from."""
        return len(self.train)

    def labelled_sets(self) -> list[tuple[Rows, scipy.sparse.csr_array]]:
        """The training rows, and the validation rows if they were given, each with its target."""
        return [(self.train, self.target), *([(self.val, self.val_target)] if self.val else [])]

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
        unseen = np.flatnonzero(likeness_of(self.val, preprocessor, seen.salt, learned) == 0)
        if left_out := len(self.val) - len(unseen):
            log.info("%s validation rows are left out: they are near copies of training rows.", f"{left_out:,}")
        if left_out and len(unseen) < FEWEST_UNSEEN:
            return replace(self, val=None, val_target=None)
        return replace(self, val=self.val.take(unseen), val_target=self.val_target[unseen])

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
        return tuple(
            fingerprint(target, kind.digest(rows.inputs, rows.schema)) for rows, target in self.labelled_sets()
        )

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
