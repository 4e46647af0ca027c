"""What was understood of some rows, in a few lines for people to check."""

import re

import numpy as np
import scipy.sparse

from ...data.rows import Rows, Schema
from ...errors import some
from ...hierarchy import Hierarchy
from ...hierarchy.label_text import has_meaningful_names, whole_path

SHOWN = 6
SHOWN_LEVELS = 20


def summary(rows: Rows, hierarchy: Hierarchy, target: scipy.sparse.csr_array) -> list[str]:
    schema = rows.schema
    lines = [f"Rows: {len(rows):,}, of {schema.kind} data. Without labels: {(np.diff(target.indptr) == 0).sum():,}."]
    for use, columns in columns_by_use(schema).items():
        lines.append(f"{use[0].upper()}{use[1:]}: {some(columns, SHOWN)}")

    kind = (
        "flat" if hierarchy.depth == 1 else f"in a {'tree' if hierarchy.is_tree else 'DAG'} of depth {hierarchy.depth}"
    )
    names = "" if has_meaningful_names(hierarchy) else " They are codes, and have no names."
    sizes = labels_by_level(hierarchy)
    by_level = f" By level: {', '.join(f'{size:,}' for size in sizes[:SHOWN_LEVELS])}." if sizes[1:] else ""

    lines.append(f"Labels: {len(hierarchy):,}, {kind}.{by_level}{names}")
    return lines + [f"For example: {path}" for path in example_paths(hierarchy)]


def columns_by_use(schema: Schema) -> dict[str, list[str]]:
    options = schema.options
    uses: dict[str, dict[str, None]] = {}
    for name, kind in schema.columns.items():
        use = {"number": "numbers", "category": "categories"}.get(kind, kind)
        uses.setdefault(f"as {use}", {})[re.sub(r"\[\d+\]$", "[...]", name)] = None
    for name, reason in schema.left_out.items():
        uses.setdefault(f"left out ({reason})", {})[name] = None

    source = options.labels or options.label_columns or options.level_columns or options.label_column
    given = {"labels from": [source] if isinstance(source, str) else list(source)} if source else {}
    return given | {use: list(names) for use, names in uses.items()}


def labels_by_level(hierarchy: Hierarchy) -> list[int]:
    return np.diff(hierarchy.structure.level_start).tolist()


def example_paths(hierarchy: Hierarchy) -> list[str]:
    """To the first leaf and to the last, which is among the deepest."""
    first_leaf = int(hierarchy.leaves.int().argmax())
    return [whole_path(hierarchy, label) for label in dict.fromkeys([len(hierarchy) - 1, first_leaf])]
