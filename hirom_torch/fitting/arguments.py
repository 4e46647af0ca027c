"""Sorting the arguments of `fit` and `audit` into rows, a recipe and a run."""

import copy
import inspect
import os
from collections.abc import Collection
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import pandas as pd

from .._util.checks import plain
from .._util.files import PathLike
from .._util.processes import launch
from ..data.cells import cell_text
from ..data.options import ReadOptions
from ..data.rows import object_array
from ..errors import InputError, suggest
from ..inputs.reading import make_rows
from ..inputs.reading.training_rows import read_training_rows, reading_options
from ..inputs.training_rows import TrainingRows
from ..model import HierarchicalClassifier, load
from ..recipe import Recipe, Run

RECIPE_OPTIONS = {field.name for field in fields(Recipe)}
READ_OPTIONS = {field.name for field in fields(ReadOptions)}
NO_OPTIONS = {"train", "options", "_earlier", "_earlier_labels"}
DATA_OPTIONS = set(inspect.signature(read_training_rows).parameters) - NO_OPTIONS | {"init_from"}
USUAL_TRAINER_OPTIONS = {"accelerator", "devices", "enable_progress_bar", "max_epochs"}


def read_arguments(
    train: Any, labels: Any, groups: Any, options: dict[str, Any]
) -> tuple[TrainingRows, Recipe, HierarchicalClassifier | None]:
    """The rows, the recipe, and the model to start from."""
    if isinstance(labels, str | os.PathLike):
        options["labels"] = os.fspath(labels)
        labels = None

    options = {name: value if name == "val" else plain(value) for name, value in options.items()}
    _check_names(options, RECIPE_OPTIONS | READ_OPTIONS | DATA_OPTIONS | {"groups", "out", "seed", "trainer"}, "fit")
    recipe = Recipe(**{name: options.pop(name) for name in RECIPE_OPTIONS & options.keys()})

    earlier = _open_earlier(options.pop("init_from", None))
    if options.get("label_map") and earlier is None:
        raise InputError("a label map leads from an earlier model's labels: name that model with --init_from")

    rows = _read(train, labels, options, earlier)
    return rows if groups is None else _with_groups(rows, groups), recipe, earlier


def trainer_run(trainer: dict[str, Any] | None, out: PathLike | None) -> Run:
    trainer = plain(trainer or {})
    if trainer.keys() - USUAL_TRAINER_OPTIONS:
        from ..training.trainer import TRAINER_OPTIONS  # Lightning is slow to import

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


def _read(train: Any, labels: Any, options: dict[str, Any], earlier: HierarchicalClassifier | None) -> TrainingRows:
    schema = earlier.schema if earlier else None
    options = {**options, "_earlier": schema, "_earlier_labels": earlier.hierarchy if earlier else None}
    if labels is None and not hasattr(train, "shape"):
        return read_training_rows(train, **options)

    reading = ReadOptions(**{name: value for name, value in options.items() if name in READ_OPTIONS})
    rows: Any = make_rows(train, labels, options=reading_options(reading, schema))

    if labels is not None and any(isinstance(own, list | tuple) and not own for own in labels):
        options = {"empty_labels": "none", **options}  # an empty list is no empty cell

    val = options.get("val")
    if isinstance(val, pd.DataFrame):
        val = make_rows(val, schema=rows.schema)
    elif isinstance(val, tuple):
        val = make_rows(val[0], val[1], rows.schema)
    options = {**options, "val": val}
    return read_training_rows(rows, **options)


def _with_groups(rows: TrainingRows, groups: Any) -> TrainingRows:
    if isinstance(groups, str) or len(groups) != len(rows.train):
        found = f"the text {groups!r}; a column goes in group_column" if isinstance(groups, str) else len(groups)
        raise InputError(f"groups must have a name for each of the {len(rows.train):,} rows; found {found}")

    names = groups.tolist() if hasattr(groups, "tolist") else groups
    return replace(rows, train=replace(rows.train, groups=object_array([cell_text(name) for name in names])))
