"""A table of users' own costs for some labels."""

from .._util.files import PathLike
from ..errors import InputError, at
from ..hierarchy import Hierarchy
from .cells import cell_text, find_column, require_column
from .features import conform
from .frames import read_frames
from .options import ReadOptions

LabelCosts = tuple[dict[str, float], dict[str, float]]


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
