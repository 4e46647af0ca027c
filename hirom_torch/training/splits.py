"""The rows of an end-to-end fit, divided and prepared for one model."""

import os
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import scipy.sparse
import torch

from ..backbones import Composite
from ..data.rows import Rows
from ..data.targets import encode_targets, encode_unknown
from ..errors import InputError
from ..inference.predictor import Predictor
from ..inputs import CombinedPreprocessor
from ..inputs.encoding import as_views, prepare_views
from ..inputs.training_rows import TrainingRows, divide
from ..model import HierarchicalClassifier
from .batches import CAN_FORK, Split

MOST_WORKERS = 8


class Splits:
    """Each split is prepared when it is first needed, so that scoring a model never prepares its training rows.

    Args:
        prepared: All training rows, if they are already prepared for the model.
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
        self._prepared = prepared

    @cached_property
    def division(self) -> tuple[np.ndarray, np.ndarray]:
        rows = self.rows
        return divide(rows if len(rows.groups) or rows.val else rows.grouped(self.preprocessor))

    @cached_property
    def train(self) -> Split:
        whole = self.prepare(self.rows.train, self.rows.target, self._prepared)
        return replace(whole, rows=self.division[0])

    @cached_property
    def val(self) -> Split:
        rows = self.rows
        if rows.val:
            return self.prepare(rows.val, rows.val_target)

        _, held = self.division
        if self._prepared is not None:
            return replace(self.train, rows=held)
        return self.prepare(rows.train.take(held), rows.target[held])

    @property
    def training_rows(self) -> int:
        return self.rows.count if self.rows.stream else len(self.train)

    @property
    def scoring_batch_size(self) -> int:
        return max(self.batch_size, Predictor(self.model, needs_all=True).batch_size // self.model.head.members)

    @property
    def workers(self) -> int:
        if self.rows.stream and self._is_frozen:  # the encoder then runs while a batch is prepared
            return 0
        if self.rows.workers is not None:
            return self.rows.workers

        reads_each_epoch = (self.preprocessor.reads_files or self.rows.stream) and not self._is_frozen
        if not (reads_each_epoch and CAN_FORK) or self.device.type == "cpu":
            return 0
        return max(1, min(MOST_WORKERS, len(os.sched_getaffinity(0)) // max(1, torch.cuda.device_count())))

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
