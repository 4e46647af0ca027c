"""Users' tables about labels: a map from an earlier model's labels to today's, and some labels' own costs."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._util.files import PathLike
from ..costs import checked_confusion_costs
from ..errors import InputError, at
from ..hierarchy import Hierarchy, join_path, split_path
from ..hierarchy.spellings import whole_number
from .cells import cell_text, find_column, require_column, require_columns
from .features import conform
from .frames import read_frames
from .options import ReadOptions
from .rows import Rows
from .targets import class_numbers, hierarchy_of

LabelMap = Sequence[tuple[str, str]]


class LabelCosts(NamedTuple):
    """By the labels' names."""

    costs: dict[str, float]
    miss_costs: dict[str, float]
    confusion_costs: dict[tuple[str, str], float]


def read_label_map(source: PathLike | Mapping[str, str | None] | None) -> list[tuple[str, str]]:
    """Pairs of `old` and `new`. `new` is empty for a label that is dropped."""
    if isinstance(source, Mapping):
        return [(cell_text(old), cell_text(new)) for old, new in source.items()]

    pairs = []
    for frame, *_ in read_frames(source, ReadOptions(), ["old", "new"]) if source else ():
        cells = frame[require_columns(["old", "new"], list(frame), source)].to_numpy(object)
        pairs += [(cell_text(old), cell_text(new)) for old, new in cells if cell_text(old)]

    if source and not pairs:
        raise InputError(f"{source} has no rows below old and new")
    return pairs


def continued_hierarchy(earlier: Hierarchy, rows: Rows, label_map: LabelMap) -> Hierarchy:
    """Where no file says what today's labels are. A few new rows lack most labels, which is no reason to drop them."""
    if rows.hierarchy:
        return rows.hierarchy

    is_tree_of_paths = all(split_path(child)[:-1] == split_path(parent) for parent, child in earlier.edges)
    has_only_known = not label_map and all(label in earlier for labels in rows.labels for label in labels or ())
    if has_only_known or not is_tree_of_paths or (not label_map and class_numbers(rows, earlier)):
        return earlier

    with at("the label map's old labels"):
        renamed = {earlier.names[earlier.index(old)]: new for old, new in label_map}
    kept = filter(None, (renamed_path(name, renamed) for name in earlier.names))

    of_rows = hierarchy_of(rows)
    with at("the label map's new labels"):  # or a slip of the pen would become a label
        for new in filter(None, renamed.values()):
            (earlier if new in earlier else of_rows).index(new)

    as_floats = {join_path(map(whole_number, split_path(name))): name for name in earlier.names if ".0" in name}
    as_floats = {name: own for name, own in as_floats.items() if name not in earlier.names and own not in renamed}
    hierarchy = Hierarchy.from_paths([*kept, *(renamed_path(name, as_floats) for name in of_rows.names)])
    titles = {name: title for name, title in zip(earlier.names, earlier.titles) if name in hierarchy}
    return hierarchy.replace(titles=titles) if earlier.has_titles else hierarchy


def renamed_path(name: str, renamed: Mapping[str, str]) -> str:
    """The paths below a renamed path follow it, and those below a dropped one come out empty."""
    parts = split_path(name)
    for depth in range(len(parts), 0, -1):
        prefix = name if depth == len(parts) else join_path(parts[:depth])
        if prefix in renamed:
            return renamed[prefix] and join_path([*split_path(renamed[prefix]), *parts[depth:]])
    return name


def read_label_costs(path: PathLike | None, hierarchy: Hierarchy) -> LabelCosts:
    """Each row has a `label` with a `cost` or a `miss_cost`; or a `true` and an `answered` label with a `cost`.

    An empty cell leaves the default.
    """
    found = LabelCosts({}, {}, {})
    expected = ["label", "cost", "miss_cost", "true", "answered"]
    for frame, locations, decimal, *_ in read_frames(path, ReadOptions(), expected) if path else ():
        has_pairs = find_column("true", frame) or find_column("answered", frame)
        names = ["true", "answered", *["label"] * bool(find_column("label", frame))] if has_pairs else ["label"]
        labels = {name: frame[require_column(name, list(frame), path)].tolist() for name in names}

        types = {name: "number" for name in ("cost", "miss_cost") if find_column(name, frame)}
        for kind, column in conform(frame, types, path, locations.__getitem__, None, decimal).items():
            for row in np.flatnonzero(column.notna()):
                with at(locations[row]):
                    named = {name: text for name in names if (text := cell_text(labels[name][row]))}
                    _add_cost(found, named, str(kind), float(column.iloc[row]), hierarchy)

    if path and not any(found):
        raise InputError(f"{path} needs a column cost or miss_cost with a number in it")
    return found


def _add_cost(found: LabelCosts, named: dict[str, str], kind: str, value: float, hierarchy: Hierarchy) -> None:
    table: dict[Any, float]
    key: Any
    if named.keys() == {"label"}:
        table = found.costs if kind == "cost" else found.miss_costs
        key = hierarchy.names[hierarchy.index(named["label"])]
    elif named.keys() == {"true", "answered"} and kind == "cost":
        table = found.confusion_costs
        [key] = checked_confusion_costs({(named["true"], named["answered"]): value}, hierarchy)
    else:
        raise InputError("a row needs a label with its cost or miss_cost, or else true and answered with a cost")

    if table.setdefault(key, value) != value:
        raise InputError(f"{key!r} already has another {kind}")
