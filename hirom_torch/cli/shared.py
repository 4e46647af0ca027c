"""What several commands do with their options, the code that those name, and their results."""

import json
import os
import pkgutil
import sys
import textwrap
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

import pandas as pd
import yaml
from torch import nn

from ..costs import per_label
from ..data.label_tables import read_label_costs
from ..data.options import ReadOptions
from ..data.rows import Rows, Schema
from ..errors import InputError, decimals
from ..inference.predictor import adopt_schema
from ..inputs.own import FunctionPreprocessor
from ..inputs.reading.files import read_data
from ..model import HierarchicalClassifier
from ..storage import load
from .parser import names


def files(options: Namespace) -> list[str]:
    try:
        return [path for given in options.file for path in ([given] if Path(given).exists() else names(given))]
    except ValueError as error:
        raise InputError(f"cannot read the list of files {error}") from None


def read_options(options: Namespace, schema: Schema | None = None) -> ReadOptions:
    given = {field.name: getattr(options, field.name, None) for field in fields(ReadOptions)}
    base = schema.options.for_other_files() if schema else ReadOptions()
    return base.changed(**{name: value for name, value in given.items() if value is not None})


def labelled_rows(options: Namespace, model: HierarchicalClassifier) -> Rows:
    rows = read_data(files(options), read_options(options, model.schema), model.schema)
    adopt_schema(model, rows)
    return rows


def decoding_options(options: Namespace, model: HierarchicalClassifier) -> dict[str, Any]:
    """A table's costs take the place of the model's own for the labels that it names."""
    costs, miss_costs, confusion_costs = read_label_costs(options.label_costs, model.hierarchy)
    miss_cost = model.resolve_miss_cost(options.miss_cost, options.rule)
    if miss_costs:
        miss_cost = per_label(miss_costs, "miss_cost", model.hierarchy, miss_cost)

    prices = {"miss_cost": miss_cost, "costs": costs or None, "confusion_costs": confusion_costs or None}
    return prices | {"max_labels": options.max_labels, "rule": options.rule}


def print_table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    cells = [list(header), *([_shown(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells)]
    for first, *others in cells:
        print("  ".join([first.ljust(widths[0]), *(cell.rjust(w) for cell, w in zip(others, widths[1:]))]).rstrip())


def _shown(cell: Any) -> str:
    if isinstance(cell, float):
        return "-" if cell != cell else decimals(cell, 4)
    return "-" if cell is None else str(cell)


def print_findings(paragraphs: Sequence[str], table: pd.DataFrame) -> None:
    print("\n".join(textwrap.fill(paragraph, 100) for paragraph in paragraphs) + "\n")
    print_table(list(table), list(table.itertuples(index=False)))


def open_model(folder: str, backbone: str | None, device: str = "cpu") -> HierarchicalClassifier:
    """`backbone` names a function or a class that gives the user's module, or their whole model."""
    own = None if backbone is None else built_module(backbone)
    if not isinstance(own, HierarchicalClassifier):
        return load(folder, own, device)

    prepare = own.preprocessor.function if isinstance(own.preprocessor, FunctionPreprocessor) else None
    return load(folder, own.backbone, device, head=type(own.head), prepare=prepare)


def as_option(config: Any) -> str:
    """What `--backbone` takes, for a config's `class_path` and `init_args`."""
    return json.dumps(config) if config.get("init_args") else config["class_path"]


@contextmanager
def importing_from_here() -> Iterator[None]:
    """As `python -m` does, but only for the names that the user gave."""
    before = list(sys.path)
    sys.path.append(os.getcwd())
    try:
        yield
    finally:
        sys.path[:] = before


def built_module(name: str) -> nn.Module:
    with importing_from_here():
        try:
            own = _from_config(yaml.safe_load(name)) if name.lstrip().startswith("{") else pkgutil.resolve_name(name)
            own = own if isinstance(own, nn.Module) else own()
        except (ImportError, AttributeError, ValueError, TypeError, yaml.YAMLError) as error:
            raise InputError(
                f"--backbone must name a function or a class that takes no arguments, as my_package.make_model: {error}"
            ) from None

    if not isinstance(own, nn.Module):
        raise InputError(f"--backbone {name} must give a torch module; found {type(own).__name__}")
    return own


def _from_config(config: dict[str, Any]) -> nn.Module:
    from jsonargparse import ArgumentError, ArgumentParser

    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--backbone", type=nn.Module)
    try:
        return parser.instantiate(parser.parse_object({"backbone": config})).backbone
    except ArgumentError as error:
        raise ValueError(error) from None
