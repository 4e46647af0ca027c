"""The DataModule that reads users' files and prepares their rows for a model, and what a fit needs of their own."""

import os
import random
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import lightning.pytorch as pl
import numpy as np
import scipy.sparse
import torch
from lightning.fabric.utilities.data import sized_len
from lightning.pytorch.trainer.states import TrainerStatus
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning.pytorch.utilities.seed import isolate_rng
from torch.utils.data import DataLoader

from .._util.workers import make_loader, workers_for
from ..backbones import Composite
from ..data.rows import Rows
from ..data.targets import encode_targets, encode_unknown
from ..errors import InputError
from ..evaluation.scoring import without_seen
from ..hierarchy import Hierarchy
from ..inference.predictor import Predictor
from ..inputs import CombinedPreprocessor
from ..inputs.encoding import as_views, prepare_views
from ..inputs.fit_rows import TrainingRows, divide
from ..inputs.loading import sending_bytes
from ..inputs.reading.training_rows import read_labelled, read_training_rows
from ..model import HierarchicalClassifier
from .batches import SharedBatches, Split, StreamedRows


class Splits:
    """Each split is prepared when it is first needed, so that scoring a model never prepares its training rows.

    Args:
        prepared: All training rows, if they are already prepared for the model.

    Attributes:
        processes: Those that share this machine's cores.
        is_short_of_memory: Whether the device has run out of it, so that no batch may be larger than `batch_size`.
    """

    def __init__(
        self,
        rows: TrainingRows,
        model: HierarchicalClassifier,
        device: torch.device,
        batch_size: int | None = None,
        prepared: Any = None,
    ) -> None:
        if model.preprocessor is None:
            raise InputError("a DataModule prepares rows by the model's preprocessor, and this model has none")

        self.rows = rows
        self.model = model
        self.preprocessor = model.preprocessor
        self.device = device
        self.batch_size = batch_size or rows.batch_size or 32
        self.processes = 1
        self.is_short_of_memory = False
        self._prepared = prepared

    @cached_property
    def division(self) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        rows = self.rows
        return divide(
            rows if len(rows.groups) or rows.val else rows.grouped(self.preprocessor), self.model.head.members
        )

    @cached_property
    def train(self) -> Split:
        whole = self.prepare(self.rows.train, self.rows.target, self._prepared)
        learn, _, folds = self.division
        return replace(whole, rows=learn, folds=folds)

    @cached_property
    def val(self) -> Split:
        rows = self.rows
        if rows.val:
            return self.prepare(rows.val, rows.val_target)

        _, held, folds = self.division
        if self._prepared is not None:
            return replace(self.train, rows=held)

        split = self.prepare(rows.train.take(held), rows.target[held])
        return split if folds is None else replace(split, folds=folds[held])

    @property
    def training_rows(self) -> int:
        return self.rows.count if self.rows.stream else len(self.train)

    @property
    def scoring_batch_size(self) -> int:
        if self.is_short_of_memory:
            return self.batch_size
        return max(self.batch_size, Predictor(self.model, needs_all=True).batch_size // self.model.head.members)

    @property
    def workers(self) -> int:
        if self.rows.stream and self._is_frozen:  # the encoder then runs while a batch is prepared
            return 0
        if self.rows.workers is not None:
            return self.rows.workers

        reads_each_epoch = (self.preprocessor.reads_files or self.rows.stream) and not self._is_frozen
        return workers_for(self.training_rows, self.device.type == "cpu", self.processes) if reads_each_epoch else 0

    def for_trainer(self, split: Split) -> Split:
        """Its images travel as bytes, which Lightning's move to the device turns into the encoder's input."""
        if self._is_frozen or not self.preprocessor.reads_files or (self.device.type == "cpu" and not self.workers):
            return split
        return replace(split, to_batch=sending_bytes(self.preprocessor).batch)

    def prepare(self, rows: Rows, target: scipy.sparse.csr_array | None = None, prepared: Any = None) -> Split:
        hierarchy = self.rows.hierarchy
        target = encode_targets(rows, hierarchy, strict=False).closed if target is None else target
        labelled = (target, np.arange(len(rows)), rows.weights, encode_unknown(rows, hierarchy, target))

        if self._is_frozen:
            encoder = self.model.backbone.encoder
            parts = CombinedPreprocessor.of(self.preprocessor, encoder is not None)
            prepared = prepared or prepare_views(parts, encoder, rows.inputs, self.device)
            return Split(prepared, partial(as_views, parts), *labelled)

        prepared = self.preprocessor.prepare(rows.inputs) if prepared is None else prepared
        return Split(prepared, self.preprocessor.batch, *labelled, lengths=self.preprocessor.lengths(rows.inputs))

    @property
    def _is_frozen(self) -> bool:
        return isinstance(self.model.backbone, Composite) and self.model.backbone.config["is_frozen"]


class DataModule(pl.LightningDataModule):
    """Files as batches, prepared for the model of the `Task` that the Trainer runs.

    Args:
        arguments: With `options`, the `--data.*` options, as `read_training_rows` and `ReadOptions` describe them.

    Attributes:
        hierarchy: The labels.
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__()
        self._splits: Splits | None = options.pop("_splits", None)
        if self._splits:
            self.rows = self._splits.rows
        else:
            self.rows = replace(
                read_training_rows(*arguments, **options), seed=int(os.environ.get("PL_GLOBAL_SEED", 0))
            )
        self.hierarchy = self.rows.hierarchy

    @property
    def splits(self) -> Splits:
        model = getattr(self.trainer.lightning_module, "model", None) if self.trainer else None
        if isinstance(model, HierarchicalClassifier) and (self._splits is None or self._splits.model is not model):
            if model.hierarchy.names != self.hierarchy.names:
                raise InputError("the model has other labels than the DataModule: give both the same hierarchy")
            self._splits = Splits(self.rows, model, model.device)
        if self._splits is None:
            raise InputError("rows are prepared for a model: give the DataModule to a Trainer, with an hr.Task")

        self._splits.processes = self.trainer.num_devices if self.trainer else 1
        return self._splits

    def train_dataloader(self) -> DataLoader:
        first_epoch = self.trainer.current_epoch if self.trainer else 0
        splits = self.splits
        if self.rows.stream is None:
            return self._loader(splits.train, splits.batch_size, (self.rows.seed, first_epoch))

        batches = SharedBatches(self.rows.stream, splits.batch_size, *self._place, self.rows.seed, first_epoch)
        rows = StreamedRows(self.rows.stream, self._prepare, self.rows.seed)
        return make_loader(rows, None, batches, splits.workers, splits.device.type)

    def val_dataloader(self) -> DataLoader:
        return self._loader(self.splits.val, self.splits.scoring_batch_size)

    def test_dataloader(self) -> DataLoader:
        if not self.rows.test:
            raise InputError("name the test data with --data.test FILE")

        rows, _ = read_labelled(self.rows.test, self.rows.train.schema, self.hierarchy, strict=False)
        unseen: Any = without_seen(self.splits.model, rows)[0]
        return self._loader(self.splits.prepare(unseen), self.splits.scoring_batch_size)

    @property
    def _place(self) -> tuple[int, int]:
        """This process's rank, and the number of processes."""
        return (self.trainer.global_rank, self.trainer.world_size) if self.trainer else (0, 1)

    def _loader(self, split: Split, batch_size: int, shuffle: tuple[int, int] | None = None) -> DataLoader:
        return self._as_sent(split).loader(batch_size, self.splits.workers, *self._place, shuffle, self.splits.device)

    def _prepare(self, rows: Rows) -> Split:
        return self._as_sent(self.splits.prepare(rows))

    def _as_sent(self, split: Split) -> Split:
        """Outside a Trainer's run, nothing might move the batches."""
        is_running = self.trainer and self.trainer.state.status == TrainerStatus.RUNNING
        return self.splits.for_trainer(split) if is_running else split


class Loaders(pl.LightningDataModule):
    def __init__(self, train: DataLoader, val: Any) -> None:
        super().__init__()
        if not isinstance(val, DataLoader):
            raise InputError("beside a DataLoader, give another as val=..., on whose rows the model is calibrated")
        self.loaders = train, val

    def train_dataloader(self) -> DataLoader:
        return self.loaders[0]

    def val_dataloader(self) -> DataLoader:
        return self.loaders[1]


class OwnData:
    """The user's DataModule, outside a Trainer.

    Args:
        seed: Every `setup` starts from it, so that a split by chance is the same in each process, stage and command.
        labels: Those of the model, which the module's targets must be for.
    """

    def __init__(self, module: pl.LightningDataModule, seed: int = 0, labels: Hierarchy | None = None) -> None:
        self.module = module
        self.seed = seed
        self.labels = labels

    @classmethod
    def of(cls, train: Any, val: Any, seed: int) -> "OwnData":
        """From the arguments of `fit`: two loaders, or a DataModule."""
        return cls(Loaders(train, val) if isinstance(train, DataLoader) else train, seed)

    def hierarchy(self, or_else: Any = None) -> Any:
        own = getattr(self.module, "hierarchy", None)
        if (found := or_else if own is None else own) is None:
            raise InputError(
                "the labels are not known: give the DataModule an attribute hierarchy, or name a file with "
                "--hierarchy; hr.fit takes hierarchy=..."
            )
        return found

    def require(self, hook: str, purpose: str) -> None:
        if not is_overridden(hook, self.module):
            raise InputError(f"{type(self.module).__name__} needs a {hook} {purpose}")

    def check_labels(self) -> None:
        """A target has no names, so under other labels or another order it would silently mean something else."""
        own = getattr(self.module, "hierarchy", None)
        if isinstance(own, Hierarchy) and self.labels is not None and own.names != self.labels.names:
            raise InputError(
                f"the hierarchy of {type(self.module).__name__} has other labels than the model's, or the same in "
                "another order. Encode its targets with the model's hierarchy"
            )

    def can_be_read_now(self) -> bool:
        """It sets the module up. One that asks for its Trainer or its process group has to wait for them."""
        try:
            self._set_up("fit")
            return all(self._loaders(stage) for stage in ("train", "val"))
        except (AttributeError, ValueError, RuntimeError) as error:
            lacks_trainer = isinstance(error, AttributeError) and error.name is not None and error.obj is None
            modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
            if lacks_trainer or any(module.startswith("torch.distributed") for module in modules):
                return False
            raise

    def has_length(self, stage: str) -> bool:
        return all(sized_len(loader) is not None for loader in self._loaders(stage))

    @property
    def stage_to_look_at(self) -> str:
        """A look at an iterator would take its rows away from training, so the validation rows stand in for them."""
        sources = [own for loader in self._loaders("train") for own in (loader, getattr(loader, "dataset", None))]
        return "val" if any(isinstance(source, Iterator) for source in sources) else "train"

    def batches(self, stage: str) -> Iterator[Any]:
        """Of all its loaders for `train`, `val`, `test` or `predict`, one after the other."""
        if stage in ("test", "predict"):
            self.require(f"{stage}_dataloader", f"to {stage}")
            self._set_up(stage)

        try:
            loaders = self._loaders(stage)
        except (AttributeError, TypeError):  # `setup` has not run yet, or only in the Trainer's own processes
            self._set_up("fit")
            loaders = self._loaders(stage)

        if stage != "predict":
            self.check_labels()
        for loader in loaders:
            for batch in loader:
                yield self.module.on_after_batch_transfer(self.module.on_before_batch_transfer(batch, 0), 0)

    def changing_batches(self, change: Callable[[Any], Any]) -> AbstractContextManager[None]:
        """Each batch goes through `change`, after the module's own hook for batches on the host."""
        own_hook = self.module.on_before_batch_transfer
        return self._with_hook("on_before_batch_transfer", lambda batch, index: change(own_hook(batch, index)))

    def splitting_alike(self) -> AbstractContextManager[None]:
        """For a Trainer, which sets the module up again."""
        return self._with_hook("setup", partial(_seeded_setup, self.module, self.seed))

    @contextmanager
    def _with_hook(self, name: str, hook: Callable[..., Any]) -> Iterator[None]:
        vars(self.module)[name] = hook
        try:
            yield
        finally:
            vars(self.module).pop(name, None)

    def _loaders(self, stage: str) -> list[Any]:
        loaders = getattr(self.module, f"{stage}_dataloader")()
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # from torch, about Lightning's code
            return CombinedLoader(loaders).flattened

    def _set_up(self, stage: str) -> None:
        self.module.prepare_data()
        _seeded_setup(self.module, self.seed, stage)


def _seeded_setup(module: pl.LightningDataModule, seed: int, stage: str) -> None:
    with isolate_rng(include_cuda=False):
        for set_seed in (torch.default_generator.manual_seed, np.random.seed, random.seed):  # noqa: NPY002
            set_seed(seed % 2**32)  # type: ignore[operator]
        type(module).setup(module, stage)
