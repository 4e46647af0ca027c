"""Users' tables about labels: a map from an earlier model's labels to today's, and some labels' own costs."""

from collections.abc import Mapping, Sequence

from .._util.files import PathLike
from ..errors import InputError, at
from ..hierarchy import Hierarchy, join_path, split_path
from .cells import cell_text, find_column, require_column
from .features import conform
from .frames import read_frames
from .options import ReadOptions
from .rows import Rows
from .targets import hierarchy_of

LabelMap = Sequence[tuple[str, str]]
LabelCosts = tuple[dict[str, float], dict[str, float]]


def read_label_map(source: PathLike | Mapping[str, str | None] | None) -> list[tuple[str, str]]:
    """Pairs of `old` and `new`. `new` is empty for a label that is dropped."""
    if isinstance(source, Mapping):
        return [(cell_text(old), cell_text(new)) for old, new in source.items()]

    pairs = []
    for frame, *_ in read_frames(source, ReadOptions(), ["old", "new"]) if source else ():
        old, new = (
            map(cell_text, frame[require_column(name, list(frame), source)].tolist()) for name in ("old", "new")
        )
        pairs += [pair for pair in zip(old, new) if pair[0]]

    if source and not pairs:
        raise InputError(f"{source} has no rows below old and new")
    return pairs


def continued_hierarchy(earlier: Hierarchy, rows: Rows, label_map: LabelMap) -> Hierarchy:
    """Where no file says what today's labels are. A few new rows lack most labels, which is no reason to drop them."""
    if rows.hierarchy:
        return rows.hierarchy

    is_tree_of_paths = all(split_path(child)[:-1] == split_path(parent) for parent, child in earlier.edges)
    has_only_known = not label_map and all(label in earlier for labels in rows.labels for label in labels or ())
    if has_only_known or not is_tree_of_paths:
        return earlier

    with at("the label map's old labels"):
        renamed = {earlier.names[earlier.index(old)]: new for old, new in label_map}
    kept = filter(None, (renamed_path(name, renamed) for name in earlier.names))

    of_rows = hierarchy_of(rows)
    with at("the label map's new labels"):  # or a slip of the pen would become a label
        for new in filter(None, renamed.values()):
            (earlier if new in earlier else of_rows).index(new)

    hierarchy = Hierarchy.from_paths([*kept, *of_rows.names])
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
    """Each named label's `cost` and `miss_cost`. An empty cell leaves the default."""
    if path is None:
        return {}, {}

    found: dict[str, dict[str, float]] = {"cost": {}, "miss_cost": {}}
    for frame, places, decimal, *_ in read_frames(path, ReadOptions(), ["label", *found]):
        labels = frame[require_column("label", list(frame), path)].tolist()
        types = {name: "number" for name in found if find_column(name, frame)}
        for name, column in conform(frame, types, path, places.__getitem__, None, decimal).items():
            for label, place, value in zip(labels, places, column.tolist()):
                with at(place):
                    known = hierarchy.names[hierarchy.index(cell_text(label))]
                    if value == value and found[name].setdefault(known, value) != value:
                        raise InputError(f"{known!r} already has another {name}")
    if not any(found.values()):
        raise InputError(f"{path} needs a column cost or miss_cost with a number in it")
    return found["cost"], found["miss_cost"]
