"""Running a model over labelled rows, which may be `Rows` or any iterable of batches, less a training file's."""

import tempfile
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from .._util.devices import evaluating
from .._util.progress import log, progress
from ..batch import Batch, Precomputed, labelled_batch, named_batch, sparse_batches
from ..data.copies import named_groups
from ..data.provenance import Digest, fingerprint, handed_back, joined
from ..data.rows import Rows, row_numbers
from ..data.targets import encode_targets, encode_unknown
from ..decoding.predictions import UNRANKED, Predictions
from ..errors import InputError
from ..hierarchy.passes import graph_of
from ..inference.predictor import Predictor
from ..inputs import kind_of
from ..inputs.fit_rows import FEWEST_UNSEEN, digests_of
from ..metrics.accumulator import where_known
from ..model import HierarchicalClassifier
from ..targets import both_known
from .ranking import DEEPEST_RANK, RankAccumulator, coarse_rows

KEPT_ENTRIES = 1 << 26

Labelled = Rows | Iterable[Any]
"""What `read_data` or `make_rows` returns, or batches of `(inputs, target)`, such as a `DataLoader` gives."""


class LabelledBatches:
    """Labelled rows as checked batches with CSR targets. After one pass, it knows all targets and the fingerprint.

    Attributes:
        unknown: How often each label was met that the model does not know.
        unknown_entries: Those that are marked as not known, if any are. The target is False there.
        weights: Of the rows, if they have any.
        groups: A number that rows share which the user named as a group, or which are positions of one input.
    """

    def __init__(self, predictor: Predictor, source: Labelled) -> None:
        if isinstance(source, str | Tensor) or not isinstance(source, Rows | Iterable):
            found = type(source).__name__
            raise InputError(f"expected batches of (inputs, target), or rows from hr.read_data; found {found}")

        self.predictor = predictor
        self.hierarchy = predictor.model.hierarchy
        self.source = source
        self.unknown = Counter[str]()
        self.last_inputs: Any = None  # of the latest batch, as a reader returned them
        self._digest = Digest()
        self._batches_read = 0
        self.unknown_entries: scipy.sparse.csr_array | None = None
        self.weights: np.ndarray | None = None
        if isinstance(source, Rows):
            self.target, self.unknown = encode_targets(source, self.hierarchy, strict=False)
            self.unknown_entries = encode_unknown(source, self.hierarchy, self.target)
            self.weights = source.weights
            self.groups = named_groups(source.groups, len(source))
            self.unknown_per_row = np.array([len(self.unknown.keys() & (labels or ())) for labels in source.labels])

    def __iter__(self) -> Iterator[Batch]:
        return self._from_rows(self.source) if isinstance(self.source, Rows) else self._from_batches(self.source)

    @property
    def ids(self) -> list[str]:
        return self.source.ids if isinstance(self.source, Rows) else row_numbers(self.target.shape[0])

    def fingerprint(self) -> str:
        if isinstance(self.source, Rows):
            return fingerprint(self.target, kind_of(self.source.schema).digest(self.source.inputs, self.source.schema))
        return fingerprint(self.target, self._digest)

    def _from_rows(self, rows: Rows) -> Iterator[Batch]:
        for own, (raw, inputs) in zip(self.predictor.slices(rows.inputs), self.predictor.input_batches(rows.inputs)):
            self.last_inputs = raw
            yield labelled_batch(inputs, own, self.target, self.weights, self.unknown_entries)

    def _digested(self, batches: Iterable[Any]) -> Iterator[Batch]:
        for batch in map(named_batch, batches):
            if not isinstance(batch.inputs, Precomputed):
                self._digest.add(batch.inputs)
            self._batches_read += 1
            yield batch

    def _features(self, x: Any) -> Tensor:
        with evaluating(self.predictor.model):
            return self.predictor.model.prediction_features(x)

    def _from_batches(self, batches: Iterable[Any]) -> Iterator[Batch]:
        targets = []
        weights = []
        unknown = []
        groups = []
        for batch in sparse_batches(self._digested(batches), self.hierarchy, self._features):
            row = batch.inputs.row if isinstance(batch.inputs, Precomputed) else None
            within = np.arange(batch.target.shape[0]) if row is None else row.cpu().numpy()
            groups.append((self._batches_read << 32) + within)
            unknown.append(
                scipy.sparse.csr_array(batch.target.shape if batch.known is None else ~batch.known.numpy(), dtype=bool)
            )
            weights.append(np.ones(batch.target.shape[0]) if batch.weights is None else batch.weights.numpy())
            targets.append(batch.target > unknown[-1] if unknown[-1].nnz else batch.target)
            yield batch

        if not sum(target.shape[0] for target in targets):
            raise InputError(
                "the batches hold no rows that count; -100 is ignored, and a generator can be used only once"
            )
        self.target = scipy.sparse.vstack(targets, format="csr")
        self.groups = np.concatenate(groups)
        self.unknown_per_row = np.zeros(self.target.shape[0], int)
        if any(part.nnz for part in unknown):
            self.unknown_entries = scipy.sparse.vstack(unknown, format="csr")
        if any((part != 1).any() for part in weights):
            self.weights = np.concatenate(weights).astype(float)


class PredictedBatch(NamedTuple):
    """In the slots of the `predictions`. Where `known` is False, the marginals are zero."""

    predictions: Predictions
    marginals: Tensor
    target: Tensor
    known: Tensor | None

    def decode(self, **decoding: Any) -> Tensor:
        return where_known(self.predictions.decode(**decoding), self.known)

    def take(self, rows: Tensor) -> "PredictedBatch":
        known = None if self.known is None else self.known[rows]
        return PredictedBatch(self.predictions.take(rows), self.marginals[rows], self.target[rows], known)


class PredictedRows:
    """A model's predictions about labelled rows, which can be gone through many times in bounded memory.

    Past `KEPT_ENTRIES`, the dense ones of `Rows` are computed anew for each pass. Batches may come in another order
    each time, or only once, so theirs wait in a temporary file.

    Args:
        unknown_below: Read a row that stops at an inner label as coarse, even if the model does not.
        options: Those of `Predictor`. Decoding at a lower miss cost is served too.

    Attributes:
        row_weights: With a mean of 1. So are `weights`, which are None if the rows have none.
    """

    def __init__(
        self,
        model: HierarchicalClassifier,
        source: Labelled,
        with_familiarity: bool = False,
        unknown_below: bool = False,
        **options: Any,
    ) -> None:
        self.model = model
        self.unknown_below = unknown_below or model.unknown_below
        self.with_familiarity = with_familiarity
        self.familiarity: np.ndarray | None = None  # of all rows, after one pass
        self.unlisted = torch.zeros(())  # and each label's mean probability where it had no slot
        self.predictor = Predictor(model, k=DEEPEST_RANK, **options)
        self.labelled = LabelledBatches(self.predictor, source)

        is_large = isinstance(source, Rows) and len(source) * len(model.hierarchy) > KEPT_ENTRIES
        self._kept = None if is_large and not self.predictor.has_candidates else _Spool(self._compute())
        self.target = self.labelled.target
        self.ids = self.labelled.ids

        weights = self.labelled.weights
        if weights is not None and not weights.any():
            raise InputError("all rows have the weight 0")
        self.weights = None if weights is None else weights / weights.mean()
        self.row_weights = np.ones(len(self)) if self.weights is None else self.weights

    def __len__(self) -> int:
        return self.target.shape[0]

    def __iter__(self) -> Iterator[PredictedBatch]:
        hierarchy = self.model.hierarchy
        start = 0
        for tensors in self._kept or self._compute():
            predictions = Predictions(hierarchy, **tensors)
            rows = self.target[start : start + len(predictions)]
            target = predictions.sets_at_candidates(rows)
            known = self._known_above_stop_nodes(predictions, rows)
            if (unknown := self.labelled.unknown_entries) is not None:
                known = both_known(known, ~predictions.sets_at_candidates(unknown[start : start + len(target)]))
            yield PredictedBatch(predictions, where_known(predictions.marginals, known), target, known)
            start += len(target)

    @property
    def marginals(self) -> Iterable[tuple[Tensor, Tensor]]:
        """Pairs of marginals and target, which can also be gone through many times."""
        return _Pairs(self)

    def marginals_of(self, rows: np.ndarray) -> Iterable[tuple[Tensor, Tensor]]:
        """The same for some rows."""
        return _Pairs(self, np.isin(np.arange(len(self)), rows))

    def take(self, rows: np.ndarray) -> list[PredictedBatch]:
        """The rows with these numbers, in rising order."""
        taken = []
        start = 0
        for batch in self:
            end = start + len(batch.target)
            picks = torch.from_numpy(np.sort(rows[(rows >= start) & (rows < end)]) - start)
            if len(picks):
                taken.append(batch.take(picks))
            start = end

        return taken

    def rank_accumulator(self, rows: np.ndarray | slice = slice(None)) -> RankAccumulator:
        entries = self.labelled.unknown_entries
        truth = self.target[rows], self.labelled.unknown_per_row[rows], self.row_weights[rows], self.unknown_below
        return RankAccumulator(self.model.hierarchy, *truth, None if entries is None else entries[rows])

    def rankable(self, scores: Tensor, predictions: Predictions, rows: slice) -> Tensor:
        """Scores in the slots of these rows' predictions. A label that is marked as not known is passed over."""
        unknown = self.labelled.unknown_entries
        return (
            scores if unknown is None else scores.masked_fill(predictions.sets_at_candidates(unknown[rows]), UNRANKED)
        )

    def with_weights(self) -> Iterator[tuple[slice, Tensor | None, PredictedBatch]]:
        """Each batch after its rows and their weights."""
        start = 0
        for batch in self:
            rows = slice(start, start + len(batch.target))
            yield rows, None if self.weights is None else torch.from_numpy(self.weights[rows]), batch
            start = rows.stop

    def wholly_known(self) -> np.ndarray:
        """False for a row that is coarse or has an unknown cell, where a wrong answer can look right."""
        is_coarse = coarse_rows(self.target, self.model.hierarchy, self.labelled.unknown_per_row) & self.unknown_below
        unknown = self.labelled.unknown_entries
        return ~is_coarse if unknown is None else ~is_coarse & (unknown.sum(1) == 0)

    def _known_above_stop_nodes(self, predictions: Predictions, target: scipy.sparse.csr_array) -> Tensor | None:
        """What `unknown_below` leaves known, in the slots of the predictions."""
        if not self.unknown_below:
            return None

        known = graph_of(self.model.hierarchy, torch.device("cpu")).known(torch.from_numpy(target.toarray()))
        return known if predictions.columns is None else known.gather(1, predictions.columns.clamp(min=0))

    def _compute(self) -> Iterator[dict[str, Tensor]]:
        total = len(self.labelled.source) if isinstance(self.labelled.source, Rows) else None
        familiarity: list[np.ndarray] = []
        unlisted, rows = torch.zeros(()), 0
        with progress("Scoring", total=total, unit=" rows") as bar:
            for batch in self.labelled:
                inputs = self.labelled.last_inputs if self.with_familiarity else None
                predictions = self.predictor(batch.inputs, batch.fold, inputs)
                familiarity += [] if predictions.familiarity is None else [predictions.familiarity]
                check_row_counts(len(predictions), batch)
                unlisted, rows = unlisted + predictions.unlisted(), rows + len(predictions)
                yield {name: own.cpu() for name, own in predictions.including(batch.target).tensors.items()}
                bar.update(batch.target.shape[0])

        self.familiarity = np.concatenate(familiarity) if familiarity else None
        self.unlisted = unlisted / max(1, rows)


def wholly_right(answers: scipy.sparse.csr_array, target: scipy.sparse.csr_array, unknown: np.ndarray) -> np.ndarray:
    """A row with a label that the model lacks never is. `unknown` counts those labels."""
    return ((answers != target).sum(1) == 0) & (unknown == 0)


def check_row_counts(input_rows: int, batch: Batch) -> None:
    if input_rows != batch.target.shape[0]:
        raise InputError(f"a batch has {input_rows} rows of input and {batch.target.shape[0]} of target")


class _Pairs:
    def __init__(self, scored: PredictedRows, is_wanted: np.ndarray | None = None) -> None:
        self.scored = scored
        self.is_wanted = is_wanted

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        start = 0
        for _, marginals, target, _ in self.scored:
            rows: Any = slice(None) if self.is_wanted is None else self.is_wanted[start : start + len(target)]
            start += len(target)
            yield marginals[rows], target[rows]


class _Spool:
    """Tensors in memory, or past `KEPT_ENTRIES` in a temporary file."""

    def __init__(self, groups: Iterable[dict[str, Tensor]]) -> None:
        self.file = tempfile.SpooledTemporaryFile(4 * KEPT_ENTRIES + 1)  # noqa: SIM115
        weakref.finalize(self, self.file.close)

        self.locations = []
        for tensors in groups:
            self.locations.append((self.file.tell(), list(tensors)))
            for tensor in tensors.values():
                np.save(self.file, tensor.numpy())

    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        for start, names in self.locations:
            self.file.seek(start)
            yield {name: torch.from_numpy(np.load(self.file)) for name in names}


def without_seen(
    model: HierarchicalClassifier, rows: Labelled, counts_calibration: bool = True
) -> tuple[Labelled, int]:
    """The rows less any of its own that were handed back, and how many those are. Batches all stay."""
    if not isinstance(rows, Rows):
        return rows, 0

    unseen = unseen_by([model], [rows], counts_calibration)
    return rows if len(unseen) == len(rows) else rows.take(unseen), len(rows) - len(unseen)


def unseen_by(
    models: list[HierarchicalClassifier], readings: list[Rows], counts_calibration: bool = True
) -> np.ndarray:
    """The numbers of the rows that are handed back to none of the models. Each has its own reading of them."""
    rows = readings[0]
    is_seen = np.zeros(len(rows), bool)
    for model, own in zip(models, readings):
        is_seen |= _are_seen(model, own, counts_calibration) if model.provenance.fitted_on else False

    unseen = np.flatnonzero(~is_seen)
    left_out = len(rows) - len(unseen)
    if not left_out:
        return unseen

    found = f"{left_out:,} of these {len(rows):,} rows"
    if len(unseen) < min(FEWEST_UNSEEN, left_out):
        raise InputError(
            f"the model saw {found}, and too few are left to judge it. Give rows that fit never saw. "
            "To score these all the same, evaluate takes include_seen"
        )

    log.info("The model saw %s, far more than chance explains. Those are left out.", found)
    return unseen


def _are_seen(model: HierarchicalClassifier, rows: Rows, counts_calibration: bool) -> np.ndarray:
    provenance = model.provenance
    if not len(provenance.learned) + len(provenance.calibrated):
        # It knows only whole sets, of which it learned the first.
        target = encode_targets(rows, model.hierarchy, strict=False).closed
        whole = fingerprint(target, kind_of(rows.schema).digest(rows.inputs, rows.schema))
        return np.full(len(rows), provenance.has_seen(whole, None if counts_calibration else 1))

    digests = digests_of(rows, provenance.salt)
    all_seen = joined(provenance.learned, provenance.calibrated) if counts_calibration else provenance.learned
    return handed_back(digests, provenance.learned) | handed_back(digests, all_seen)
