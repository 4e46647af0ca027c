"""Labels given one per record, with an id, perhaps a name, and the ids of parents or children."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ..._util.progress import log
from ...errors import InputError, some
from ...hierarchy import Hierarchy, join_path
from ...hierarchy.spellings import distinct_keys, value_key, whole_number
from ..cells import MISSING
from ..sanity import check_depth
from . import headers
from .document import Unsettled
from .headers import value_of

OWL_ROOTS = {"owl:thing", "owl#thing", "http://www.w3.org/2002/07/owl#thing"}
NO_PARENT = MISSING | OWL_ROOTS | {"0", "-1", "~"}
RETIRED = {"obsolete", "deprecated", "retired", "withdrawn", "deleted", "inactive"}
MOST_NAMED = 10
PATH_NAMES = "if they are several labels, set path_names to true"


class Entry(NamedTuple):
    """A label as one record gives it. Its `record` may also hold synonyms and a description."""

    location: str
    name: str
    title: str = ""
    parents: Sequence[str] = ()
    children: Sequence[str] = ()
    record: Mapping[str, Any] = {}
    other_ids: Sequence[str] = ()


class Nested(NamedTuple):
    """A label with all that stands above it."""

    path: tuple[str, ...]
    title: str = ""
    record: Mapping[str, Any] = {}


def is_retired(record: Mapping[str, Any]) -> bool:
    def value(keys: Sequence[str]) -> str:
        return str(value_of(keys, record)).casefold()

    is_marked = value(headers.RETIRED_KEYS) in ("true", "yes", "y", "x", "1")
    return is_marked or value(headers.LIVE_KEYS) in ("false", "no", "n", "0") or value(headers.STATUS_KEYS) in RETIRED


def successors_of(record: Mapping[str, Any]) -> list[str]:
    found = value_of(headers.SUCCESSOR_KEYS, record) or []
    return found.split("|") if isinstance(found, str) else [name for name in found if isinstance(name, str)]


def count_repeats(count: int) -> None:
    if count:
        log.info("In the hierarchy, %s more records repeat one that is already a label.", f"{count:,}")


def with_meanings(hierarchy: Hierarchy, records: Iterable[tuple[str, Mapping[str, Any]]]) -> Hierarchy:
    """Labels are given as data would give them. One that stands in several records gets all their synonyms, which
    stand in a list, or in one text with bars or line breaks between them."""
    synonyms: dict[str, list[str]] = {}
    descriptions: dict[str, str] = {}
    for label, record in records:
        listed = value_of(headers.SYNONYM_KEYS, record)
        others = _texts_among(re.split(r"[|\n]", listed) if isinstance(listed, str) else listed)
        description = "".join(_texts_among([value_of(headers.DESCRIPTION_KEYS, record)]))
        if (others or description) and (column := hierarchy.find(label)) is not None:
            name = hierarchy.names[column]
            synonyms[name] = list(dict.fromkeys([*synonyms.get(name, ()), *others]))
            descriptions[name] = descriptions.get(name) or description

    return hierarchy.replace(synonyms=synonyms, descriptions=descriptions) if synonyms else hierarchy


def _texts_among(items: Any) -> list[str]:
    texts = (item.strip() for item in items if isinstance(item, str)) if isinstance(items, list) else ()
    return [text for text in texts if text.casefold() not in MISSING]


def from_entries(entries: Sequence[Entry], all_declared: bool, is_edge_list: bool = False) -> Hierarchy:
    """A reference names an entry by any of its ids, or by its name. With `all_declared`, any other is a slip."""
    titles = _titles(entries)
    names = {entry.name for entry in entries}
    nobody = NO_PARENT if all_declared or titles else MISSING | OWL_ROOTS
    numbers = sorted(filter(str.isdecimal, names))
    by_number = dict(zip(distinct_keys(numbers), numbers))

    owners: dict[str, set[str]] = {}
    for entry in entries:
        for spelling in filter(None, (entry.title, *entry.other_ids)):
            owners.setdefault(spelling, set()).add(entry.name)

    lacking: list[tuple[str, str]] = []

    def resolve(other: str, entry: Entry) -> str | None:
        bare = other if other in names else whole_number(other)  # pandas saves a column of ids with gaps as floats
        if bare in names or bare.casefold() in nobody:
            return bare if bare in names else None

        found = owners.get(bare, set()) - {entry.name} or owners.get(bare, set())
        if len(found) > 1:
            raise InputError(f"{entry.location}: {other!r} could be any of {some(sorted(found))}; give its id")
        known = next(iter(found), None) or by_number.get(value_key(other))
        if not known and other.casefold() != "root":
            lacking.append((entry.location, other))
        return known or (bare if numbers else other)

    edges: list[tuple[str | None, str]] = []
    for entry in entries:
        if not entry.name:
            raise Unsettled(f"{entry.location}: the label has no name")

        parents = [parent for other in entry.parents if (parent := resolve(other, entry)) not in (None, entry.name)]
        edges += [(parent, entry.name) for parent in parents] or [(None, entry.name)]
        edges += [(entry.name, child) for other in entry.children if (child := resolve(other, entry))]

    # A table that gives most parents a row, and its tops too, means to give them all one.
    with_rows = {parent for parent, _ in edges} & names
    has_tops = any(parent is None and child in with_rows for parent, child in edges)
    are_few = has_tops and len({other for _, other in lacking}) < len(with_rows)
    if lacking and (all_declared or (are_few and not is_edge_list)):
        listed = ", ".join(f"{location} ({other[:80]!r})" for location, other in lacking[:MOST_NAMED])
        more = f" and {len(lacking) - MOST_NAMED:,} more" * (len(lacking) > MOST_NAMED)
        raise Unsettled(f"a label that has no row of its own is named in {listed}{more}; correct it, or add its row")

    return _assembled(entries, edges, titles)


def _assembled(entries: Sequence[Entry], edges: list[tuple[str | None, str]], titles: dict[str, str]) -> Hierarchy:
    count_repeats(len(entries) - len({entry.name for entry in entries}))
    return with_meanings(Hierarchy.from_edges(edges, titles), ((entry.name, entry.record) for entry in entries))


def from_paths(paths: Sequence[Sequence[str]], aliases: Mapping[str, str] | None = None) -> Hierarchy:
    check_depth(paths)
    count_repeats(len(paths) - len(set(map(tuple, paths))))
    return Hierarchy.from_paths(paths, aliases=aliases)


def from_nesting(found: Sequence[Nested], path_names: bool) -> Hierarchy:
    """A name that stands in several places is one label with several parents, if nothing contradicts that."""
    if path_names:
        shown = {path: title for path, title, _ in found if title}
        paths = [[shown.get(path[:end], path[end - 1]) for end in range(1, len(path) + 1)] for path, _, _ in found]
        names = list(map(join_path, paths))
        aliases = {own.path[-1]: name for own, name in zip(found, names) if own.title}
        return with_meanings(from_paths(paths, aliases), zip(names, (own.record for own in found)))

    children: dict[tuple[str, ...], set[str]] = {}
    for path, _, _ in found:
        if path[-1] in path[:-1]:
            raise Unsettled(f"{join_path(path[path.index(path[-1]) :])[:200]} would be a cycle; {PATH_NAMES}")
        children.setdefault(path[:-1], set()).add(path[-1])

    first: dict[tuple[str, ...], tuple[str, ...]] = {}
    for path, below in children.items():
        other = first.setdefault(path[-1:], path)
        if children[other] != below:
            raise InputError(
                f"{join_path(other)!r} and {join_path(path)!r} would be one label, with other children; {PATH_NAMES}"
            )

    entries = [Entry(join_path(path), path[-1], title, record=record) for path, title, record in found]
    return _assembled(entries, [(path[-2] if path[1:] else None, path[-1]) for path, _, _ in found], _titles(entries))


def _titles(entries: Sequence[Entry]) -> dict[str, str]:
    first: dict[str, Entry] = {}
    for entry in entries:
        if entry.title and first.setdefault(entry.name, entry).title.casefold() != entry.title.casefold():
            other = first[entry.name]
            raise Unsettled(
                f"the id {entry.name!r} has two names: "
                f"{other.title!r} ({other.location}) and {entry.title!r} ({entry.location})"
            )

    return {name: entry.title for name, entry in first.items()}
