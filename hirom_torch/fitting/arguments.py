"""Sorting the arguments of `fit` and `audit` into rows, settings and a run."""

import copy
import os
from collections.abc import Collection, Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import pandas as pd
from torch import nn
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
from ..inputs.reading.memory import require_same_order, with_values_per_row
from ..inputs.reading.training_rows import read_training_rows, reading_options
from ..model import HierarchicalClassifier
from ..recipe import Run
from ..storage import load, read
from .labels import Source
from .loaders import read_loaders
from .needs import Need, refuse_unmet
from .settings import DEFAULTS, Settings, resolve

READ_OPTIONS = {field.name for field in fields(ReadOptions)}
OTHER_ARGUMENTS = {"init_from", "groups", "weights", "known", "out", "seed", "trainer"}
USUAL_TRAINER_OPTIONS = {"accelerator", "devices", "enable_progress_bar", "max_epochs"}


def read_arguments(
    train: Any, labels: Any, options: dict[str, Any], run: Run, seed: int = 0, **per_row: Any
) -> tuple[Source, Settings]:
    """`per_row` may hold the rows' `groups`, `weights` and `known`."""
    if isinstance(labels, str | os.PathLike):
        options = {**options, "labels": os.fspath(labels)}
        labels = None

    if isinstance(train, Mapping) and "train" in train:  # a `DatasetDict`
        options = {"val": train.get("validation"), **options}
        train = train["train"]

    options = {name: value if name == "val" else plain(value) for name, value in options.items()}
    _check_names(options, DEFAULTS.keys() | OTHER_ARGUMENTS, "fit")
    earlier = _open_earlier(options.pop("init_from", None), options.get("backbone"))
    settings = resolve(options, run, seed, earlier)

    has_loaders = isinstance(train, DataLoader) or hasattr(train, "train_dataloader")
    refuse_unmet(settings.changes, set(Need) - _unmet_by_arguments(train, has_loaders, settings))
    if not has_loaders:
        return replace(_read(as_frame_if_table(train), labels, per_row, settings), seed=settings.seed), settings

    if any(values is not None for values in (labels, *per_row.values())):
        raise InputError("a loader's batches hold their own labels, weights and masks; give none beside it")
    if isinstance(rows := getattr(train, "rows", None), TrainingRows):  # our own DataModule, which has read its files
        return replace(rows, seed=settings.seed), settings
    return read_loaders(train, settings, run), settings


def trainer_run(trainer: dict[str, Any] | None, out: PathLike | None) -> Run:
    trainer = plain(trainer or {})
    if trainer.keys() - USUAL_TRAINER_OPTIONS:
        from ..training.running import TRAINER_OPTIONS  # Lightning is slow to import

        _check_names(trainer, TRAINER_OPTIONS, "the trainer")

    # For several devices Lightning would run the user's script again.
    trainer = trainer if launch() else {"devices": 1, **trainer}
    return Run(None if out is None or trainer.get("fast_dev_run") else Path(out), trainer)


def _unmet_by_arguments(train: Any, has_loaders: bool, settings: Settings) -> set[Need]:
    def is_path(source: Any) -> bool:
        return isinstance(source, str | os.PathLike)

    sources = [train, *(settings.data.get(name) for name in ("val", "test", "predict", "labels", "dataset"))]
    facts = {
        Need.ROWS: not has_loaders,
        Need.FILES: any(is_path(own[0] if isinstance(own, list) and own else own) for own in sources),
        Need.HIERARCHY_FILE: is_path(settings.data.get("hierarchy", getattr(train, "hierarchy", None))),
        Need.EARLIER: settings.earlier is not None,
        Need.HELD_SHARE: "val" not in settings.data,
    }
    return {need for need, is_met in facts.items() if not is_met}


def _open_earlier(source: Any, backbone: Any) -> HierarchicalClassifier | None:
    """A folder holds no code, so a module of the user's own comes from the option `backbone` again."""
    if isinstance(source, HierarchicalClassifier):
        return copy.deepcopy(source).cpu()
    if source is None:
        return None

    is_own = isinstance(backbone, nn.Module)
    try:
        return load(source, backbone if is_own else None)
    except InputError:
        saved = read(source)[0]["backbone"]
        if not is_own and all(part["type"] != "custom" for part in (saved, *saved.get("parts", {}).values())):
            raise
        raise InputError(
            f"the model in {source} needs your own module, built as it was then: give it again as backbone, which "
            "on the command line is --model.backbone my_package.MyNetwork"
        ) from None


def _check_names(given: dict[str, Any], known: Collection[str], owner: str) -> None:
    for name in given:
        if name not in known:
            raise InputError(f"{owner} has no option {name!r}{suggest(name, known)}")


def _read(train: Any, labels: Any, per_row: dict[str, Any], settings: Settings) -> TrainingRows:
    earlier = settings.earlier
    schema = earlier.schema if earlier else None
    options = {**settings.data, "_earlier": schema, "_earlier_labels": earlier.hierarchy if earlier else None}
    reading = reading_options(ReadOptions(**{name: options[name] for name in READ_OPTIONS & options.keys()}), schema)

    has_values = any(values is not None for values in per_row.values())
    if is_iterable_dataset(train) and (has_values or labels is not None):
        raise InputError("an IterableDataset holds its own labels, groups and weights: name their columns")

    require_same_order(train, labels=labels, **per_row)
    if labels is not None or isinstance(train, pd.DataFrame) or hasattr(train, "ndim"):
        train = make_rows(train, labels, options=reading)
    elif has_values:
        train = read_data(train, reading)
    if has_values:
        per_row = dict.fromkeys(("groups", "weights", "known")) | per_row
        hierarchy = options.get("hierarchy")
        train = with_values_per_row(train, hierarchy if isinstance(hierarchy, Hierarchy) else None, **per_row)

    if labels is not None and any(isinstance(own, list | tuple) and not own for own in labels):
        options = {"empty_labels": "none", **options}  # an empty list is no empty cell
    return read_training_rows(train, **options)
