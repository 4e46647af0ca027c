"""What was understood of some rows, in a few lines for people to check."""

import re

import numpy as np
import scipy.sparse

from ...data.rows import Rows, Schema
from ...errors import some
from ...hierarchy import Hierarchy, join_path, split_path
from ...hierarchy.label_text import has_meaningful_names

SHOWN = 6


def summary(rows: Rows, hierarchy: Hierarchy, target: scipy.sparse.csr_array) -> list[str]:
    schema = rows.schema
    lines = [f"Rows: {len(rows):,}, of {schema.kind} data. Without labels: {(np.diff(target.indptr) == 0).sum():,}."]
    for use, columns in columns_by_use(schema).items():
        lines.append(f"{use[0].upper()}{use[1:]}: {some(columns, SHOWN)}")

    kind = (
        "flat" if hierarchy.depth == 1 else f"in a {'tree' if hierarchy.is_tree else 'DAG'} of depth {hierarchy.depth}"
    )
    names = "" if has_meaningful_names(hierarchy) else " They are codes, and have no names."
    return [*lines, f"Labels: {len(hierarchy):,}, {kind}.{names} For example: {example_path(hierarchy, target)}"]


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


def example_path(hierarchy: Hierarchy, target: scipy.sparse.csr_array | None = None) -> str:
    """From the top to the deepest label of the first row that has one, or else of the hierarchy."""
    label = len(hierarchy) - 1
    if target is not None and target.nnz:
        label = int(target[[int(np.flatnonzero(np.diff(target.indptr))[0])]].indices.max())

    parts: list[str] = []
    while label >= 0:
        title = hierarchy.titles[label]
        parts.append(split_path(title)[-1] if title == hierarchy.names[label] and split_path(title) else title)
        label = int(hierarchy.structure.main_parent[label])

    return join_path(parts[::-1] if len(parts) < 12 else [*parts[:-6:-1], "...", *parts[4::-1]])
