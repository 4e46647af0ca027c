"""Running a model over labelled rows, which may be `Rows` or any iterable of batches, less a training file's."""

import tempfile
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse
import torch
from torch import Tensor

from .._util.devices import evaluating
from .._util.progress import log, progress
from ..batch import Batch, Precomputed, labelled_batch, named_batch, sparse_batches, unknown_cells, weights_of
from ..data.copies import named_groups
from ..data.provenance import Digest, fingerprint, handed_back, joined
from ..data.rows import Rows, row_numbers
from ..data.targets import encode_targets, encode_unknown
from ..decoding.predictions import Predictions
from ..errors import InputError
from ..inference.predictor import Predictor
from ..inputs import kind_of
from ..inputs.fit_rows import FEWEST_UNSEEN, digests_of
from ..metrics.accumulator import where_known
from ..metrics.curves import PrecisionCurve, true_cells
from ..model import HierarchicalClassifier
from .ranking import DEEPEST_RANK
from .truth import TrueLabels

KEPT_ENTRIES = 1 << 26

Cells = tuple[Tensor, Tensor]  # a batch's scores, and their target
Labelled = Rows | Iterable[Any]
"""What `read_data` or `make_rows` returns, or batches of `(inputs, target)`, such as a `DataLoader` gives."""


class LabelledBatches:
    """Labelled rows as checked batches with CSR targets. After one pass, it knows all targets and the fingerprint.

    Args:
        unknown_below: Read a row that stops at an inner label as coarse, even if the model does not.

    Attributes:
        unknown: How often each label was met that the model does not know.
        groups: A number that rows share which the user named as a group, or which are positions of one input.
    """

    def __init__(self, predictor: Predictor, source: Labelled, unknown_below: bool = False) -> None:
        if isinstance(source, str | Tensor | pd.DataFrame) or not isinstance(source, Rows | Iterable):
            expected = "batches of (inputs, target), or rows from hr.read_data or hr.make_rows"
            raise InputError(f"expected {expected}; found {type(source).__name__}")

        self.predictor = predictor
        self.hierarchy = predictor.model.hierarchy
        self.source = source
        self.unknown_below = unknown_below or predictor.model.unknown_below
        self.unknown = Counter[str]()
        self.last_inputs: Any = None  # of the latest batch, as a reader returned them
        self._digest = Digest()
        self._batches_read = 0
        if isinstance(source, Rows):
            self.target, self.unknown = encode_targets(source, self.hierarchy, strict=False)
            self.groups = named_groups(source.groups, len(source))
            unknown = encode_unknown(source, self.hierarchy, self.target)
            lacking = np.array([len(self.unknown.keys() & (labels or ())) for labels in source.labels])
            weights = np.ones(len(source)) if source.weights is None else source.weights
            self.truth = TrueLabels(self.hierarchy, self.target, unknown, lacking, weights, self.unknown_below)

    def __iter__(self) -> Iterator[Batch]:
        return self._from_rows(self.source) if isinstance(self.source, Rows) else self._from_batches(self.source)

    def fingerprint(self) -> str:
        if isinstance(self.source, Rows):
            return fingerprint(self.target, kind_of(self.source.schema).digest(self.source.inputs, self.source.schema))
        return fingerprint(self.target, self._digest)

    def _from_rows(self, rows: Rows) -> Iterator[Batch]:
        for own, (raw, inputs) in zip(self.predictor.slices(rows.inputs), self.predictor.input_batches(rows.inputs)):
            self.last_inputs = raw
            yield labelled_batch(inputs, own, self.target, rows.weights, self.truth.unknown)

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
        targets, unknown, weights, groups = [], [], [], []
        for batch in sparse_batches(self._digested(batches), self.hierarchy, self._features):
            row = batch.inputs.row if isinstance(batch.inputs, Precomputed) else None
            within = np.arange(batch.target.shape[0]) if row is None else row.cpu().numpy()
            groups.append((self._batches_read << 32) + within)
            targets.append(batch.target)
            unknown.append(unknown_cells(batch))
            weights.append(weights_of(batch))
            yield batch

        if not sum(map(len, groups)):
            raise InputError(
                "the batches hold no rows that count; -100 is ignored, and a generator can be used only once"
            )
        target, cells = (scipy.sparse.vstack(parts, format="csr") for parts in (targets, unknown))
        self.target, self.groups = target > cells, np.concatenate(groups)
        of_rows = np.zeros(len(self.groups), int), torch.cat(weights).double().numpy()
        self.truth = TrueLabels(self.hierarchy, self.target, cells if cells.nnz else None, *of_rows, self.unknown_below)


class PredictedBatch(NamedTuple):
    """In the slots of the `predictions`. Where `known` is False, the marginals are zero.

    `rows` is its place among all the rows, and `weights` is None if those all weigh the same.
    """

    predictions: Predictions
    marginals: Tensor
    target: Tensor
    known: Tensor | None
    rows: slice
    weights: Tensor | None

    def decode(self, **decoding: Any) -> Tensor:
        return where_known(self.predictions.decode(**decoding), self.known)


def _own_cells(batch: PredictedBatch) -> Cells:
    return batch.marginals, batch.target


class PredictedRows:
    """A model's predictions about labelled rows, which can be gone through many times in bounded memory.

    Past `KEPT_ENTRIES`, the dense ones of `Rows` are computed anew for each pass. Batches may come in another order
    each time, or only once, so theirs wait in a temporary file.

    Args:
        options: Those of `Predictor`. Decoding at a lower miss cost is served too.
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
        self.with_familiarity = with_familiarity
        self.familiarity: np.ndarray | None = None  # of all rows, after one pass
        self.unlisted = torch.zeros(())  # and each label's mean probability where it had no slot
        self.predictor = Predictor(model, k=DEEPEST_RANK, **options)
        self.labelled = LabelledBatches(self.predictor, source, unknown_below)

        is_large = isinstance(source, Rows) and len(source) * len(model.hierarchy) > KEPT_ENTRIES
        self._kept = None if is_large and not self.predictor.has_candidates else _Spool(self._compute())
        self.truth = self.labelled.truth
        self.target = self.truth.target
        self.weights = self.truth.weights
        self.ids = source.ids if isinstance(source, Rows) else row_numbers(len(self))

    def __len__(self) -> int:
        return len(self.weights)

    def __iter__(self) -> Iterator[PredictedBatch]:
        hierarchy = self.model.hierarchy
        return _batches((Predictions(hierarchy, **tensors) for tensors in self._kept or self._compute()), self.truth)

    @property
    def marginals(self) -> Iterator[Cells]:
        """Each batch's, with its target."""
        return ((batch.marginals, batch.target) for batch in self)

    def take(self, rows: np.ndarray) -> list[PredictedBatch]:
        """Batches in memory of the rows with these rising numbers, which go with `truth.take(rows)`."""
        is_wanted = torch.from_numpy(np.isin(np.arange(len(self)), rows))
        parts = (batch.predictions.take(is_wanted[batch.rows]) for batch in self)
        return list(_batches(filter(len, parts), self.truth.take(rows)))

    def precision_curve(self, cells_of: Callable[[PredictedBatch], Cells] = _own_cells) -> PrecisionCurve:
        true = [true_cells(*cells_of(batch), self.weights[batch.rows]) for batch in self]
        curve = PrecisionCurve(*map(np.concatenate, zip(*true)))
        for batch in self:
            curve.count(cells_of(batch)[0].numpy(), batch.weights)
        return curve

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


def _batches(parts: Iterable[Predictions], truth: TrueLabels) -> Iterator[PredictedBatch]:
    are_equal = (truth.weights == 1).all()
    rows = slice(0)
    for predictions in parts:
        rows = slice(rows.stop, rows.stop + len(predictions))
        target, known = predictions.sets_at_candidates(truth.target[rows]), truth.known(rows, predictions.columns)
        weights = None if are_equal else torch.from_numpy(truth.weights[rows])
        yield PredictedBatch(predictions, where_known(predictions.marginals, known), target, known, rows, weights)


def check_row_counts(input_rows: int, batch: Batch) -> None:
    if input_rows != batch.target.shape[0]:
        raise InputError(f"a batch has {input_rows} rows of input and {batch.target.shape[0]} of target")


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
