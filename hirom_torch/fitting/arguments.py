"""Sorting the arguments of `fit` and `audit` into rows, a recipe and a run."""

import copy
import inspect
import os
from collections.abc import Collection, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

import pandas as pd
from torch.utils.data import DataLoader

from .._util.checks import plain
from .._util.files import PathLike
from .._util.processes import launch
from ..data.hugging_face import as_frame_if_table, is_iterable_dataset
from ..data.options import ReadOptions
from ..errors import InputError, suggest
from ..hierarchy import Hierarchy
from ..inputs.fit_rows import TrainingRows
from ..inputs.reading import make_rows, read_data
from ..inputs.reading.memory import with_values_per_row
from ..inputs.reading.training_rows import read_training_rows, reading_options
from ..model import HierarchicalClassifier
from ..recipe import Recipe, Run
from ..storage import load

RECIPE_OPTIONS = {field.name for field in fields(Recipe)}
READ_OPTIONS = {field.name for field in fields(ReadOptions)}
NO_OPTIONS = {"train", "options", "_earlier", "_earlier_labels"}
DATA_OPTIONS = set(inspect.signature(read_training_rows).parameters) - NO_OPTIONS | {"init_from"}
OTHER_ARGUMENTS = {"groups", "weights", "known", "out", "seed", "trainer"}
USUAL_TRAINER_OPTIONS = {"accelerator", "devices", "enable_progress_bar", "max_epochs"}


def read_arguments(
    train: Any, labels: Any, options: dict[str, Any], groups: Any = None, weights: Any = None, known: Any = None
) -> tuple[TrainingRows, Recipe, HierarchicalClassifier | None]:
    """The rows, the recipe, and the model to start from."""
    if isinstance(labels, str | os.PathLike):
        options["labels"] = os.fspath(labels)
        labels = None

    if isinstance(train, Mapping) and "train" in train:  # a `DatasetDict`
        options = {"val": train.get("validation"), **options}
        train = train["train"]

    options = {name: value if name == "val" else plain(value) for name, value in options.items()}
    _check_names(options, RECIPE_OPTIONS | READ_OPTIONS | DATA_OPTIONS | OTHER_ARGUMENTS, "fit")
    recipe = Recipe(**{name: options.pop(name) for name in RECIPE_OPTIONS & options.keys()})

    earlier = _open_earlier(options.pop("init_from", None))
    if options.get("label_map") and earlier is None:
        raise InputError("a label map leads from an earlier model's labels: name that model with --init_from")

    per_row = {"groups": groups, "weights": weights, "known": known}
    return _read(as_frame_if_table(train), labels, per_row, options, earlier), recipe, earlier


def is_own_data(train: Any) -> bool:
    return isinstance(train, DataLoader) or hasattr(train, "train_dataloader")


def read_own_data(train: Any, options: dict[str, Any], *per_row: Any) -> tuple[Any, Any, Recipe]:
    """A DataModule, the hierarchy if one is given, and the recipe."""
    from ..training.data import Loaders  # Lightning is slow to import

    if any(values is not None for values in per_row):
        raise InputError("a loader's batches hold their own labels, weights and masks; give none beside it")

    data = Loaders(train, options.pop("val", None)) if isinstance(train, DataLoader) else train
    _check_names(options, RECIPE_OPTIONS | {"hierarchy"}, "a fit on loaders")
    return data, options.pop("hierarchy", None), Recipe(**plain(options))


def trainer_run(trainer: dict[str, Any] | None, out: PathLike | None) -> Run:
    trainer = plain(trainer or {})
    if trainer.keys() - USUAL_TRAINER_OPTIONS:
        from ..training.running import TRAINER_OPTIONS  # Lightning is slow to import

        _check_names(trainer, TRAINER_OPTIONS, "the trainer")

    # For several devices Lightning would run the user's script again.
    trainer = trainer if launch() else {"devices": 1, **trainer}
    return Run(None if out is None or trainer.get("fast_dev_run") else Path(out), trainer)


def _open_earlier(source: Any) -> HierarchicalClassifier | None:
    if isinstance(source, HierarchicalClassifier):
        return copy.deepcopy(source).cpu()
    return None if source is None else load(source)


def _check_names(given: dict[str, Any], known: Collection[str], owner: str) -> None:
    for name in given:
        if name not in known:
            raise InputError(f"{owner} has no option {name!r}{suggest(name, known)}")


def _read(
    train: Any, labels: Any, per_row: dict[str, Any], options: dict[str, Any], earlier: HierarchicalClassifier | None
) -> TrainingRows:
    schema = earlier.schema if earlier else None
    options = {**options, "_earlier": schema, "_earlier_labels": earlier.hierarchy if earlier else None}
    reading = reading_options(ReadOptions(**{name: options[name] for name in READ_OPTIONS & options.keys()}), schema)

    has_values = any(values is not None for values in per_row.values())
    if is_iterable_dataset(train) and (has_values or labels is not None):
        raise InputError("an IterableDataset holds its own labels, groups and weights: name their columns")

    if labels is not None or isinstance(train, pd.DataFrame) or hasattr(train, "ndim"):
        train = make_rows(train, labels, options=reading)
    elif has_values:
        train = read_data(train, reading)
    if has_values:
        hierarchy = options.get("hierarchy")
        train = with_values_per_row(train, hierarchy if isinstance(hierarchy, Hierarchy) else None, **per_row)

    if labels is not None and any(isinstance(own, list | tuple) and not own for own in labels):
        options = {"empty_labels": "none", **options}  # an empty list is no empty cell
    return read_training_rows(train, **options)
