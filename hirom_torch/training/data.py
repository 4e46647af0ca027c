"""The LightningDataModule that reads users' files."""

import os
from dataclasses import replace
from typing import Any

import lightning.pytorch as pl
from torch.utils.data import DataLoader

from ..errors import InputError
from ..evaluation.seen import without_seen
from ..inputs.reading.training_rows import read_labelled, read_training_rows
from ..model import HierarchicalClassifier
from .batches import Split, make_loader
from .splits import Splits
from .streaming import SharedBatches, StreamedRows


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
            self._splits = Splits(self.rows, model, model.device)
        if self._splits is None:
            raise InputError("rows are prepared for a model: give the DataModule to a Trainer, with an hr.Task")
        return self._splits

    def train_dataloader(self) -> DataLoader:
        first_epoch = self.trainer.current_epoch if self.trainer else 0
        splits = self.splits
        if self.rows.stream is None:
            return self._loader(splits.train, splits.batch_size, (self.rows.seed, first_epoch))

        batches = SharedBatches(self.rows.stream, splits.batch_size, *self._place, self.rows.seed, first_epoch)
        rows = StreamedRows(self.rows.stream, splits.prepare, self.rows.seed)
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
        return split.loader(batch_size, self.splits.workers, *self._place, shuffle, self.splits.device)
