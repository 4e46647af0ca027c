"""Labels given one per record, with an id, perhaps a name, and the ids of parents or children."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ...errors import InputError, suggest
from ...hierarchy import Hierarchy, join_path
from ..cells import MISSING
from .headers import (
    DESCRIPTION_KEYS,
    ID_KEYS,
    LIVE_KEYS,
    NAME_KEYS,
    RETIRED_KEYS,
    STATUS_KEYS,
    SUCCESSOR_KEYS,
    SYNONYM_KEYS,
    pick,
)

OWL_ROOTS = {"owl:thing", "owl#thing", "http://www.w3.org/2002/07/owl#thing"}
NO_PARENT = MISSING | OWL_ROOTS | {"0", "-1", "~"}
RETIRED = {"obsolete", "deprecated", "retired", "withdrawn", "deleted", "inactive"}


class Meaning(NamedTuple):
    synonyms: Sequence[str] = ()
    description: str = ""


class Entry(NamedTuple):
    place: str
    name: str
    title: str = ""
    parents: Sequence[str] = ()
    children: Sequence[str] = ()
    meaning: Meaning = Meaning()


def identity(record: Mapping[str, Any]) -> tuple[str, str]:
    """A record's name and display name; empty if its keys are themselves labels."""
    values = [record.get(pick(keys, record) or "") for keys in (ID_KEYS, NAME_KEYS)]
    code, title = (value.strip() if isinstance(value, str) else "" for value in values)
    return code or title, title


def is_retired(record: Mapping[str, Any]) -> bool:
    def value(keys: Sequence[str]) -> str:
        return str(record.get(pick(keys, record) or "", "")).casefold()

    is_marked = value(RETIRED_KEYS) in ("true", "yes", "y", "x", "1") or value(LIVE_KEYS) in ("false", "no", "n", "0")
    return is_marked or value(STATUS_KEYS) in RETIRED


def successors_of(record: Mapping[str, Any]) -> list[str]:
    found = record.get(pick(SUCCESSOR_KEYS, record) or "") or []
    return found.split("|") if isinstance(found, str) else [name for name in found if isinstance(name, str)]


def meaning_of(record: Mapping[str, Any]) -> Meaning:
    """Synonyms stand in a list, or in one text with bars or line breaks between them."""
    listed = record.get(pick(SYNONYM_KEYS, record) or "")
    items = re.split(r"[|\n]", listed) if isinstance(listed, str) else listed if isinstance(listed, list) else []
    synonyms = [item.strip() for item in items if isinstance(item, str) and item.strip().casefold() not in MISSING]

    text = record.get(pick(DESCRIPTION_KEYS, record) or "")
    is_described = isinstance(text, str) and text.strip().casefold() not in MISSING
    return Meaning(synonyms, str(text).strip() if is_described else "")


def with_meanings(hierarchy: Hierarchy, meanings: Iterable[tuple[str, Meaning]]) -> Hierarchy:
    """Labels are given as data would give them. One that stands in several records gets all their synonyms."""
    synonyms: dict[str, dict[str, None]] = {}
    descriptions: dict[str, str] = {}
    for label, meaning in meanings:
        column = hierarchy.find(label) if any(meaning) else None
        if column is not None:
            name = hierarchy.names[column]
            synonyms.setdefault(name, {}).update(dict.fromkeys(meaning.synonyms))
            descriptions[name] = descriptions.get(name) or meaning.description

    if not synonyms:
        return hierarchy
    return hierarchy.replace(
        synonyms={name: list(found) for name, found in synonyms.items()}, descriptions=descriptions
    )


def from_entries(entries: Sequence[Entry], all_declared: bool) -> Hierarchy:
    """With `all_declared`, every label has an entry of its own, so any other id is a slip."""
    names = {entry.name for entry in entries}
    titles = _titles(entries)
    by_title = {title: name for name, title in titles.items()}
    nobody = NO_PARENT if all_declared else MISSING | OWL_ROOTS

    def resolve(other: str, entry: Entry) -> str | None:
        whole_number = re.sub(r"^(-?\d+)\.0$", r"\1", other)  # as pandas saves a column of ids that has gaps
        for spelling in (other, by_title.get(other), whole_number):
            if spelling in names:
                return spelling

        if whole_number.casefold() in nobody:
            return None
        if all_declared and other.casefold() != "root":
            raise InputError(f"{entry.place}: no label has the id {other!r}{suggest(other, names)}")
        return other

    edges: list[tuple[str | None, str]] = []
    for entry in entries:
        if not entry.name:
            raise InputError(f"{entry.place}: the label has no name")

        parents = {resolve(parent, entry): None for parent in entry.parents}
        edges += [(parent, entry.name) for parent in parents if parent not in (None, entry.name)] or [
            (None, entry.name)
        ]
        edges += [(entry.name, child) for other in entry.children if (child := resolve(other, entry))]

    return with_meanings(Hierarchy.from_edges(edges, titles), ((entry.name, entry.meaning) for entry in entries))


def from_nesting(found: Sequence[tuple[tuple[str, ...], str, Meaning]], path_names: bool) -> Hierarchy:
    """From the path to each label, with the label's display name and meaning."""
    if path_names:
        hierarchy = Hierarchy.from_paths([path for path, _, _ in found])
        return with_meanings(hierarchy, ((join_path(path), meaning) for path, _, meaning in found))

    for path, _, _ in found:
        if path[-1] in path[:-1]:
            raise InputError(f"{join_path(path)} is a cycle; if these are different labels, set path_names")

    edges = [(path[-2] if len(path) > 1 else None, path[-1]) for path, _, _ in found]
    titles = _titles([Entry(join_path(path), path[-1], title) for path, title, _ in found if title])
    return with_meanings(Hierarchy.from_edges(edges, titles), ((path[-1], meaning) for path, _, meaning in found))


def _titles(entries: Sequence[Entry]) -> dict[str, str]:
    first: dict[str, Entry] = {}
    for entry in entries:
        if entry.title and first.setdefault(entry.name, entry).title.casefold() != entry.title.casefold():
            other = first[entry.name]
            raise InputError(
                f"the id {entry.name!r} has two names: "
                f"{other.title!r} ({other.place}) and {entry.title!r} ({entry.place})"
            )

    return {name: entry.title for name, entry in first.items()}
