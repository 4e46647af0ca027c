"""Where a network's batches come from: rows that we prepare, or the user's loaders. Lightning is imported on use."""

import copy
import itertools
from dataclasses import replace
from typing import Any, Protocol, Self

import numpy as np
import torch
from torch import Tensor, nn

from .._util.progress import log
from ..batch import Batch, as_sparse_batch
from ..errors import InputError
from ..evaluation.scoring import LabelledBatches
from ..inference.predictor import Predictor
from ..inputs import CombinedPreprocessor, FunctionPreprocessor, ImagePreprocessor
from ..inputs.combined import FittedParts
from ..inputs.encoding import encode_once
from ..inputs.fit_rows import TrainingRows
from ..inputs.pretrained import PRETRAINED_OPTIONS, find_preparation, input_kind, pretrained_input
from ..model import HierarchicalClassifier
from ..recipe import Recipe, Run
from .calibration import count_from, precomputed
from .labels import Source
from .loaders import LoaderRows
from .networks import NAME_SCALE_ROWS, Network, sample_embeddings
from .plan import NETWORKS, Plan
from .warm_start import WarmStart

LEVELS = 255  # of a colour
ROUNDING = 0.05  # of a level


class Feed(Protocol):
    model: HierarchicalClassifier

    @property
    def rows(self) -> Source: ...

    def embeddings(self, fitted: FittedParts, device: torch.device) -> Tensor:
        """The encoder's, for a few of the training rows."""

    def train(self, recipe: Recipe, asked_for: Recipe, run: Run) -> None:
        """`recipe` is filled in, and `asked_for` has only what the user gave."""

    def for_others(self) -> Self:
        """In the form in which it is sent to the other processes, which then need not prepare anything."""

    def arrive(self, train: Any, val: Any, device: torch.device) -> None:
        """In one of those, whose own arguments these are."""

    def training_batches(self, most_rows: int | None = None) -> list[Batch]:
        """`Precomputed` ones, of all rows or of a sample."""

    def held_out(self) -> list[Batch]:
        """`Precomputed` batches of the validation rows."""


class RowFeed:
    def __init__(
        self, rows: TrainingRows, model: HierarchicalClassifier, device: torch.device, network: Network
    ) -> None:
        from ..training.data import Splits

        self.rows = rows
        self.model = model
        self.splits = Splits(rows, model, device, network.batch_size, network.prepared)

    def embeddings(self, fitted: FittedParts, device: torch.device) -> Tensor:
        assert fitted.parts.encoded is not None
        sample = fitted.parts.split(self.rows.train.inputs).embedding[:: len(self.rows.train) // NAME_SCALE_ROWS + 1]
        return torch.from_numpy(encode_once(fitted.encoder, fitted.parts.encoded, sample, device))

    def train(self, recipe: Recipe, asked_for: Recipe, run: Run) -> None:
        from ..training.running import train

        train(self.model, self.splits, recipe, asked_for, run)

    def for_others(self) -> Self:
        _ = self.splits.train, self.splits.val
        return self

    def arrive(self, train: Any, val: Any, device: torch.device) -> None:
        self.splits.device = device

    def training_batches(self, most_rows: int | None = None) -> list[Batch]:
        learned = np.random.default_rng(self.rows.seed).permutation(self.splits.train.rows)
        picks = np.sort(learned[:most_rows]) if most_rows else np.arange(len(self.rows.train))
        return self._precomputed(replace(self.splits.train, rows=picks), in_train=True)

    def held_out(self) -> list[Batch]:
        return self._precomputed(self.splits.val, in_train=not self.rows.val)

    def _precomputed(self, split: Any, in_train: bool) -> list[Batch]:
        model = self.model.to(self.splits.device)
        loader = split.loader(self.splits.scoring_batch_size, self.splits.workers)
        batches = precomputed(model, (as_sparse_batch(batch, model.hierarchy) for batch in loader))
        if not in_train:
            return batches

        numbers = torch.from_numpy(split.rows)
        return [batch._replace(inputs=batch.inputs._replace(row=numbers[batch.inputs.row])) for batch in batches]


class LoaderFeed:
    def __init__(
        self, rows: LoaderRows, model: HierarchicalClassifier, device: torch.device, asked_for: Recipe, is_update: bool
    ) -> None:
        self.rows = rows
        self.model = model
        self.device = device
        self._claim_only_what_training_uses(is_stated=is_update or asked_for.image_size is not None)

    def embeddings(self, fitted: FittedParts, device: torch.device) -> Tensor:
        return sample_embeddings(self.rows, fitted.encoder, device)

    def train(self, recipe: Recipe, asked_for: Recipe, run: Run) -> None:
        from ..training.running import run_trainer

        with self.rows.mended(), self.rows.data.splitting_alike():
            run_trainer(self.model, self.rows.data.module, recipe, asked_for, run, self.device)

    def for_others(self) -> Self:
        sent = copy.copy(self)
        sent.rows = replace(self.rows, data=None, sample=[])  # type: ignore[arg-type]
        return sent

    def arrive(self, train: Any, val: Any, device: torch.device) -> None:
        from ..training.data import OwnData

        self.rows.data = OwnData.of(train, val, self.rows.seed)
        self.device = device

    def training_batches(self, most_rows: int | None = None) -> list[Batch]:
        count = -(-(most_rows or self.rows.count) // (self.rows.batch_size or NAME_SCALE_ROWS))
        batches = itertools.islice(self.rows.batches(self.rows.data.stage_to_look_at), count)
        return precomputed(self.model, self._labelled(batches))

    def held_out(self) -> list[Batch]:
        labelled = self._labelled(self.rows.batches("val"))
        batches = precomputed(self.model, labelled)
        self.model.provenance = self.model.provenance.including([labelled.fingerprint()])
        if not self.rows.count:  # these are the first rows to show their labels
            self.rows.target = labelled.target
            count_from(self.model, labelled)
        return batches

    def _labelled(self, batches: Any) -> LabelledBatches:
        return LabelledBatches(Predictor(self.model.to(self.device).eval(), 1.0, "hirom"), batches)

    def _claim_only_what_training_uses(self, is_stated: bool) -> None:
        """Pixels show how they were normalised, but not how they were cropped, so the user must vouch for that."""
        model = self.model
        find_preparation(model)
        images = model.preprocessor
        if not isinstance(images, ImagePreprocessor) or (is_stated and _could_give(images, self.rows)):
            return

        log.info(
            "Your loader prepares the images, so the model takes tensors like its own. It can read image files only if "
            "image_size says that they are resized whole to that square, and they have the encoder's normalisation."
        )
        model.preprocessor = FunctionPreprocessor(takes_images=True)


def loader_inputs(rows: LoaderRows, plan: Plan, warm_start: WarmStart | None) -> FittedParts:
    """A pretrained encoder with its own preparation, if the backbone is one. Its images have the batches' size."""
    recipe = plan.recipe
    has_texts = any(isinstance(x, list | tuple) and isinstance(x[0], str) for x in rows.sample[:1])
    if has_texts and not isinstance(recipe.backbone, nn.Module):
        raise InputError("a loader must give tensors, such as a tokenizer's; for raw texts call hr.fit(texts, labels)")
    if warm_start:
        rows.schema = warm_start.model.schema
        return FittedParts(warm_start.parts, warm_start.backbone.encoder)
    if not isinstance(recipe.backbone, str) or recipe.backbone in NETWORKS:
        return FittedParts(CombinedPreprocessor())

    options = {name: getattr(recipe, name) for name in PRETRAINED_OPTIONS if hasattr(recipe, name)}
    options["kind"] = input_kind(recipe.backbone)
    shapes = {tuple(x.shape[2:]) for x in rows.sample if isinstance(x, Tensor) and x.ndim == 4}
    if options["kind"] == "image" and len(shapes) == 1 and len(set(shape := shapes.pop())) == 1:
        if recipe.image_size not in (None, shape[0]):
            raise InputError(
                f"image_size is {recipe.image_size}, and the loader's images have {shape[0]} pixels a side"
            )
        options["image_size"] = shape[0]

    rows.schema, (preprocessor, encoder) = pretrained_input(recipe.backbone, **options)
    return FittedParts(CombinedPreprocessor(encoded=preprocessor), encoder)


def _could_give(images: ImagePreprocessor, rows: LoaderRows) -> bool:
    """Whether the validation images have its size, and lie on the levels that it gives to the 256 of a colour."""
    x = next(rows.batches("val")).inputs if rows.count else None
    if not isinstance(x, Tensor) or x.shape[1:] != (3, images.size, images.size):
        return False

    mean, std = (torch.tensor(values)[:, None, None] for values in (images.mean, images.std))
    levels = (x.cpu().float() * std + mean) * LEVELS
    return bool(((levels - levels.round().clamp(0, LEVELS)).abs() < ROUNDING).all())
