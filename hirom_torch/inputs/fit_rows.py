"""The rows of one fit, and which of them belong together."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse

from .._util.progress import log
from ..data import copies
from ..data.copies import find_groups, hold_out
from ..data.provenance import Digest, Provenance, can_be_guessed, fingerprint, is_among, row_digests
from ..data.rows import Rows, Schema
from ..data.stream import Stream
from ..data.targets import encode_targets, encode_unknown
from ..errors import InputError
from ..hierarchy import Hierarchy
from ..hierarchy.counts import terminals_of
from . import KINDS, Preprocessor, kind_of

FEWEST_UNSEEN = 20
FOLDS = 10
FOLD_ROWS = 20_000  # with more rows than this, a plain held-out share is large enough
MOST_HELD_OUT = 10_000


@dataclass(frozen=True)
class TrainingRows:
    """All that a fit takes from its data. `batch_size` and `workers` are None where the fit is to choose.

    Attributes:
        test: Where the test rows are. A fit never reads them.
        stream: A `Stream` of all training rows, if they are not held in memory. `train` is then a sample of them.
        audit_folds: For an audit, into how many folds scorers divide all rows. No group is then split.
        groups: After `grouped`, the first row of each training row's group.
        val_has_twin: After `grouped`, the validation rows that have a near copy among the training rows.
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
    audit_folds: int | None = None
    groups: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    val_has_twin: np.ndarray = field(default_factory=lambda: np.zeros(0, bool))

    @property
    def count(self) -> int:
        """Of the rows to learn from."""
        return self.stream.count if self.stream else len(self.train)

    @cached_property
    def unknown(self) -> scipy.sparse.csr_array | None:
        return encode_unknown(self.train, self.hierarchy, self.target)

    @property
    def has_unknown(self) -> bool:
        return self.unknown is not None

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

    def training_targets(self) -> Iterator[scipy.sparse.csr_array]:
        return (target for _, target in self.training_sets())

    def terminals(self) -> Iterator[str]:
        """Where the training rows end, other than at leaves."""
        for rows, target in self.training_sets():
            unknown = encode_unknown(rows, self.hierarchy, target) if self.stream else self.unknown
            yield from terminals_of(target, self.hierarchy, self.unknown_below, unknown)

    def located_targets(self) -> Iterator[tuple[Any, scipy.sparse.csr_array]]:
        """With that of the validation rows too, and with each a function that says where a row stands."""
        for rows, target in self.training_sets():
            yield rows.locations.__getitem__, target
        if self.val:
            yield self.val.locations.__getitem__, self.val_target

    def with_targets(self, target: Any, val_target: Any, rarity: Any) -> "TrainingRows":
        return replace(self, target=target, val_target=val_target if self.val else None)

    def take(self, picks: np.ndarray) -> "TrainingRows":
        """With only some of the training rows."""
        return replace(self, train=self.train.take(picks), target=self.target[picks])

    def holding_out(self, held: np.ndarray) -> "TrainingRows":
        """With these training rows as its validation rows."""
        learn = np.setdiff1d(np.arange(len(self.train)), held)
        kept = replace(self.take(learn), val=self.train.take(held), val_target=self.target[held])
        if not len(self.groups):
            return kept
        _, firsts, group = np.unique(self.groups[learn], return_index=True, return_inverse=True)
        return replace(kept, groups=firsts[group])

    def with_inputs(self, pick: Callable[[Any], Any]) -> "TrainingRows":
        """With only the texts or the images of rows that may have several inputs."""
        kind = kind_of(self.train.schema).main_kind(self.train.schema)
        schema = Schema(next(name for name, own in KINDS.items() if type(own) is type(kind)))
        train, val = (
            rows and replace(rows, inputs=pick(rows.inputs), schema=schema) for rows in (self.train, self.val)
        )
        return replace(self, train=train, val=val)  # type: ignore[arg-type]

    def grouped(self, preprocessor: Preprocessor, earlier: Provenance | None = None) -> "TrainingRows":
        """With its near copies found. An `earlier` model's rows are twins too."""
        named = self.train.groups
        if named is not None and len(set(named)) == 1 and len(named) > 1:
            raise InputError(
                f"all rows are in the one group {named[0]!r}, so none could be held out; name other groups"
            )
        if not len(self.train):
            return self

        signatures = preprocessor.signatures(self.train.inputs)
        rows = replace(self, groups=find_groups(named, signatures))
        if not self.val:
            return rows

        of_val = preprocessor.signatures(self.val.inputs)
        has_twin = is_among(digests_of(self.val, earlier.salt), earlier.learned) if earlier else False
        shares_group = np.zeros(len(self.val), bool)
        for chunk in self.stream.chunks("Comparing rows") if self.stream else [self.train]:
            has_twin |= copies.has_copy_in(of_val, preprocessor.signatures(chunk.inputs) if self.stream else signatures)
            shares_group |= _shares_a_group(self.val, chunk)
        return rows._with_val(np.flatnonzero(~shares_group), has_twin)

    def _with_val(self, kept: np.ndarray, has_twin: Any) -> "TrainingRows":
        """If too few validation rows are new to the model, training rows are held out in their place."""
        assert self.val is not None
        if len(kept) < len(self.val):
            log.info("%s validation rows are left out: training has their groups.", f"{len(self.val) - len(kept):,}")
        if (~has_twin[kept]).sum() >= min(FEWEST_UNSEEN, len(self.val)):
            return replace(self, val=self.val.take(kept), val_target=self.val_target[kept], val_has_twin=has_twin[kept])

        problem = "nearly all validation rows are near copies of training rows, or share their groups"
        if self.stream:
            raise InputError(f"{problem}; give others with --data.val")
        log.info("Training rows are held out, since %s.", problem)
        return replace(self, val=None, val_target=None)

    def seen_by(self, provenance: Provenance) -> Provenance:
        """With these rows added."""
        chunks = self.stream.chunks("Noting rows") if self.stream else [self.train]
        learned = np.concatenate([digests_of(chunk, provenance.salt) for chunk in chunks])
        calibrated = digests_of(self.val, provenance.salt) if self.val else learned[:0]
        return provenance.including(self.fingerprints, learned, calibrated, are_guessable(self.train))

    def report_groups(self) -> None:
        sizes = np.bincount(self.groups)
        if (sizes > 1).any():
            why = (
                "equal or nearly equal rows"
                if self.train.groups is None
                else "rows that share a name or are near copies"
            )
            log.info("%s rows lie in groups of %s.", f"{sizes[sizes > 1].sum():,}", why)

    @cached_property
    def fingerprints(self) -> tuple[str, ...]:
        kind = kind_of(self.train.schema)
        sets = [(self.train, self.target), *([(self.val, self.val_target)] if self.val else [])]
        return tuple(fingerprint(target, kind.digest(rows.inputs, rows.schema)) for rows, target in sets)

    @property
    def identities(self) -> list[str]:
        """The fingerprints, with all else that changes what is learned. Only the same rows may resume a fit."""
        identities = []
        for rows, own in zip((self.train, self.val), self.fingerprints):
            assert rows is not None
            extras = (rows.weights, rows.unknown, rows.groups, self.stream and self.stream.checksum)
            identities.append(f"{own}:{Digest().add(extras).hexdigest()}")
        return identities

    @property
    def salt(self) -> int:
        """For the digests of rows, so that those of two models cannot be compared."""
        return int(self.fingerprints[0].partition(":")[2][:12], 16)


def digests_of(rows: Rows, salt: int) -> np.ndarray:
    return row_digests(kind_of(rows.schema).row_contents(rows.inputs, rows.schema), salt)


def are_guessable(rows: Rows) -> bool:
    return rows.schema.kind == "table" and can_be_guessed(rows.inputs)


def _shares_a_group(rows: Rows, others: Rows) -> Any:
    """Only a column names the same groups in every file."""
    if rows.groups is None or others.groups is None or not rows.schema.options.group_column:
        return False
    return pd.Index(rows.groups).isin(set(others.groups) - {""})


def divide(rows: TrainingRows, members: int) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """For one network: the rows to learn from, those held out, and each row's fold if members hold out one each."""
    everything = np.arange(len(rows.train))
    if rows.val:
        return everything, everything[:0], None

    # Each member leaves out another tenth of the rows, so held-out rows are still learned from.
    if members > 1 and len(everything) <= FOLD_ROWS and rows.val_fraction == 1 / FOLDS:
        folds = (hold_out(rows.groups, rows.seed) * max(FOLDS, members)).astype(np.int64)
        folds -= folds.min()
        return everything, everything[folds < members], folds

    # Never take the only row that shows a label, if others will do.
    has_one_row = np.bincount(rows.target.indices, minlength=len(rows.hierarchy)) == 1
    positions = hold_out(rows.groups, rows.seed, rows.target @ has_one_row)

    share = min(rows.val_fraction, MOST_HELD_OUT / len(everything), np.nextafter(positions.max(), 0))
    is_held = positions <= max(share, positions.min())
    return everything[~is_held | is_held.all()], everything[is_held], None
