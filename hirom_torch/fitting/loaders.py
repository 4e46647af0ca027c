"""The user's own loaders as the rows of a fit. One pass over their batches shows what a file would."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader

from .._util.devices import map_tensors
from .._util.progress import log, progress
from ..batch import Batch, as_sparse_batch, named_batch, unknown_cells, weights_of
from ..data.label_tables import read_label_map
from ..data.rows import Schema
from ..errors import InputError
from ..hierarchy import Hierarchy
from ..hierarchy.counts import terminals_of
from ..hierarchy.passes import graph_of
from ..inputs.reading.training_rows import hierarchy_from
from ..recipe import Run
from ..targets import SOFT_ROUNDING
from .settings import Settings

if TYPE_CHECKING:
    from ..training.data import OwnData

MOST_ROWS = 2_000_000  # whose targets are read; the positions of maps soon come to that many
FIRST_ROWS = 10_000  # of a loader without a length, which may never end
SAMPLE_ROWS = 2_000
SAMPLE_ENTRIES = 1 << 25


@dataclass(kw_only=True)
class LoaderRows:
    """What `TrainingRows` tells of the labels, for rows that stay in their loaders.

    Attributes:
        target: Of the training rows. It has none if the loaders could not be read before training.
        sample: The inputs of the first training batches.
        has_unknown: Whether some cells are marked as not known.
        row_terminals: Where the training rows end, other than at leaves.
        schema: Of the raw inputs, if the backbone comes with a preparation of them.
        rarity: If stray second paths are dropped, how often each label stands alone.
    """

    data: "OwnData"
    hierarchy: Hierarchy
    target: scipy.sparse.csr_array
    val_target: scipy.sparse.csr_array
    unknown_below: bool
    label_map: Sequence[tuple[str, str]]
    seed: int
    sample: list[Any] = field(default_factory=list)
    batch_size: int | None = None
    weights: np.ndarray | None = None
    has_unknown: bool = False
    row_terminals: list[str] = field(default_factory=list)
    rarity: Tensor | None = None
    schema: Schema | None = None
    val = True
    stream = None

    @property
    def count(self) -> int:
        return self.target.shape[0]

    def training_targets(self) -> Iterator[scipy.sparse.csr_array]:
        yield self.target

    def terminals(self) -> Iterator[str]:
        return iter(self.row_terminals)

    def located_targets(self) -> Iterator[tuple[Any, scipy.sparse.csr_array]]:
        yield "row {} of the training loader".format, self.target
        yield "row {} of the validation loader".format, self.val_target

    def with_targets(self, target: Any, val_target: Any, rarity: Any) -> "LoaderRows":
        return replace(self, target=target, val_target=val_target, rarity=torch.from_numpy(rarity))

    def batches(self, stage: str) -> Iterator[Batch]:
        """With hard targets. Of a mixed or smoothed row, the labels count that have the greater share."""
        with self.mended():
            for batch in map(named_batch, self.data.batches(stage)):
                is_soft = isinstance(batch.target, Tensor) and batch.target.is_floating_point()
                yield batch._replace(target=batch.target.to_dense() > 0.5 + SOFT_ROUNDING) if is_soft else batch

    @contextmanager
    def mended(self) -> Iterator[None]:
        """While it lasts, a row with a stray second path keeps its rarest, as it would in a file."""
        if self.rarity is None:
            yield
        else:
            with self.data.changing_batches(self._with_one_path):
                yield

    def _with_one_path(self, batch: Any) -> Any:
        target = named_batch(batch).target
        assert self.rarity is not None
        graph = graph_of(self.hierarchy, target.device)

        last_labels = graph.most_specific(target.to_dense().bool())
        rarest = torch.where(last_labels, self.rarity.to(target.device), torch.inf).argmin(-1, keepdim=True)
        mended = graph.fill(last_labels & torch.zeros_like(last_labels).scatter(-1, rarest, True))
        return map_tensors(lambda part: mended if part is target else part, batch)


def read_loaders(train: Any, settings: Settings, run: Run) -> LoaderRows:
    from ..training.data import OwnData  # Lightning is slow to import

    val = settings.data.get("val")
    if val is not None and not isinstance(train, DataLoader):
        raise InputError("a DataModule has its own val_dataloader; leave val out")

    data = OwnData.of(train, val, settings.seed)
    data.require("val_dataloader", "to calibrate the model")
    is_readable = data.can_be_read_now()

    of_earlier = settings.earlier.hierarchy if settings.earlier else None
    given = settings.data["hierarchy"] if "hierarchy" in settings.data else data.hierarchy(or_else=of_earlier)
    hierarchy = hierarchy_from(given, settings.data.get("hierarchy_options", {}))
    data.labels = hierarchy
    data.check_labels()

    no_rows = scipy.sparse.csr_array((0, len(hierarchy)), dtype=bool)
    rows = LoaderRows(
        data=data,
        hierarchy=hierarchy,
        target=no_rows,
        val_target=no_rows,
        unknown_below=settings.data.get("unknown_below", False),
        label_map=[(old, new) for old, new in read_label_map(settings.data.get("label_map")) if new],
        seed=settings.seed,
    )
    if not is_readable:
        log.info("These loaders need a running Trainer. If each row has one path, say so with --model.exclusive true.")
        return rows

    most = 1 if run.trainer.get("fast_dev_run") else MOST_ROWS
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(settings.seed)  # so that every process sees the same first batches
        rows.target = _targets(rows, data.stage_to_look_at, most, is_training=True)
        rows.val_target = _targets(rows, "val", most, is_training=False)

    if not rows.target.nnz:
        raise InputError("training needs at least one row with a label, and the training loader gives none")
    if not data.has_length("train") and next(iter(data.batches(data.stage_to_look_at)), None) is None:
        raise InputError("the training loader gave its rows once and is now empty; let its __iter__ start anew")
    return rows


def _targets(rows: LoaderRows, stage: str, most: int, is_training: bool) -> scipy.sparse.csr_array:
    """It also notes in `rows` what else the batches show."""
    most = most if rows.data.has_length(stage) else min(most, FIRST_ROWS)
    targets, unknown, weights = [rows.target[:0]], [rows.target[:0]], [np.zeros(0)]
    count = entries = 0

    for given in progress("Reading labels", rows.batches(stage)):
        batch = as_sparse_batch(given, rows.hierarchy)
        counted = (weights_of(batch) > 0).numpy()
        weights.append(weights_of(batch).numpy()[counted])
        unknown.append(unknown_cells(batch)[counted])
        targets.append(batch.target[counted] > unknown[-1])

        if is_training and count < SAMPLE_ROWS and entries < SAMPLE_ENTRIES:
            entries += sum(part.numel() for part in tree_leaves(given.inputs) if isinstance(part, Tensor))
            rows.sample.append(given.inputs)
            rows.batch_size = rows.batch_size or given.target.shape[0]

        count += batch.target.shape[0]
        if count >= most:
            break

    target, not_known = (scipy.sparse.vstack(parts, format="csr") for parts in (targets, unknown))
    if is_training:
        rows.weights, rows.has_unknown = np.concatenate(weights), bool(not_known.nnz)
        rows.row_terminals = terminals_of(target, rows.hierarchy, rows.unknown_below, not_known)
    return target
