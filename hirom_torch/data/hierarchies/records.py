"""Labels given one per record, with an id, perhaps a name, and the ids of parents or children."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ...errors import InputError, suggest
from ...hierarchy import Hierarchy
from ..cells import MISSING, column_key

ID_KEYS = ("child", "child id", "childid", "id", "unique id", "category id", "label id", "node id", "code", "labelname")
NAME_KEYS = ("name", "display name", "child name", "category name", "title", "label", "category", "node")
PARENT_KEYS = ("parent id", "parentid", "parent ids", "parent code", "parent", "parents", "parent name")
NO_PARENT = MISSING | {"0", "-1", "~"}


class Entry(NamedTuple):
    place: str
    name: str
    title: str = ""
    parents: Sequence[str] = ()
    children: Sequence[str] = ()


def pick(keys: Sequence[str], fields: Iterable[str]) -> str | None:
    """The field that goes by the earliest of `keys`."""
    by_key = {column_key(field): field for field in fields}
    return next((by_key[key] for key in keys if key in by_key), None)


def from_entries(entries: Sequence[Entry], all_declared: bool) -> Hierarchy:
    """With `all_declared`, every label has an entry of its own, so any other id is a slip."""
    names = {entry.name for entry in entries}
    titles = {entry.name: entry.title for entry in entries if entry.title}
    by_title = {title: name for name, title in titles.items()}

    def resolve(other: str, entry: Entry) -> str:
        other = other if other in names else by_title.get(other, other)
        if all_declared and other not in names and other.casefold() != "root":
            raise InputError(f"{entry.place}: no label has the id {other!r}{suggest(other, names)}")
        return other

    edges: list[tuple[str | None, str]] = []
    nobody = NO_PARENT if all_declared else MISSING
    for entry in entries:
        if not entry.name:
            raise InputError(f"{entry.place}: the label has no name")
        parents = [resolve(p, entry) for p in entry.parents if p in names or p.casefold() not in nobody]
        edges += [(parent, entry.name) for parent in parents if parent != entry.name] or [(None, entry.name)]
        edges += [(entry.name, resolve(child, entry)) for child in entry.children]
    return Hierarchy.from_edges(edges, titles)
