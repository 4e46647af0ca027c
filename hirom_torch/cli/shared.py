"""What several commands do with their options and their results."""

import textwrap
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import pandas as pd

from .._util.showing import decimals
from ..costs import per_label
from ..data.label_costs import read_label_costs
from ..data.options import WAYS_TO_LABEL, ReadOptions
from ..data.rows import Rows, Schema
from ..errors import InputError
from ..inference.predictor import adopt_schema
from ..inputs.reading.files import read_data
from ..model import HierarchicalClassifier
from .parser import names


def files(options: Namespace) -> list[str]:
    try:
        return [path for given in options.file for path in ([given] if Path(given).exists() else names(given))]
    except ValueError as error:
        raise InputError(f"cannot read the list of files {error}") from None


def read_options(options: Namespace, schema: Schema | None = None) -> ReadOptions:
    given = {field.name: getattr(options, field.name, None) for field in fields(ReadOptions)}
    base = schema.options.for_other_files() if schema else ReadOptions()
    if any(given[name] for name in WAYS_TO_LABEL):
        base = replace(base, **dict.fromkeys(WAYS_TO_LABEL))  # type: ignore[arg-type]
    return replace(base, **{name: value for name, value in given.items() if value is not None})


def labelled_rows(options: Namespace, model: HierarchicalClassifier) -> Rows:
    rows = read_data(files(options), read_options(options, model.schema), model.schema)
    adopt_schema(model, rows)
    return rows


def decoding_options(options: Namespace, model: HierarchicalClassifier) -> dict[str, Any]:
    """A table's costs take the place of the model's own for the labels that it names."""
    costs, miss_costs = read_label_costs(options.label_costs, model.hierarchy)
    miss_cost = model.resolve_miss_cost(options.miss_cost)
    if miss_costs:
        miss_cost = per_label(miss_costs, "miss_cost", model.hierarchy, miss_cost)
    return {"miss_cost": miss_cost, "max_labels": options.max_labels, "rule": options.rule, "costs": costs or None}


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


def check_report_name(path: str) -> None:
    """Also keeps a slip of the keyboard from writing over the data."""
    if Path(path).suffix.lower() not in (".html", ".htm"):
        raise InputError(f"the report's name must end in .html; found {path}")
