"""Labels by their names and paths, and what pairs or paths declare. A sole top label `root` is the implicit root."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from .._util import limits
from ..errors import InputError, some
from .spellings import value_key, whole_number

PATH_SEPARATOR = ">"

# The mark is no separator where it starts a level such as `>65`, or closes an address such as `<http://x/1>`.
_MAY_BE_NO_SEPARATOR = re.compile(r"(^\s*|>\s+)>=?\d|://")
_LEVEL = re.compile(r"(?:(?:^\s*|(?<=>)\s+)>(?==?\d))?(?:<\w+://[^\s<>]*>|[^>])+")
_INVISIBLE = re.compile("[\u00ad\u061c\u200b\u200e\u200f\u202a-\u202e\u2060\u2066-\u2069\ufeff]")
Edges = list[tuple[str, str]]
Tables = list[dict[str, set[int]]]


def split_path(path: str, separator: str = PATH_SEPARATOR) -> list[str]:
    if separator == PATH_SEPARATOR and _MAY_BE_NO_SEPARATOR.search(path):
        return [part.strip() for part in _LEVEL.findall(path) if part.strip()]
    return [part.strip() for part in path.split(separator) if part.strip()]


def join_path(parts: Iterable[str]) -> str:
    return f" {PATH_SEPARATOR} ".join(parts)


def visible(text: str) -> str:
    """Without marks of direction and other characters that neither show nor join letters."""
    return text if text.isascii() else _INVISIBLE.sub("", text).strip()


def fold(text: str) -> str:
    """One spelling for texts that differ only in letter case, spacing or Unicode composition."""
    parts = split_path(unicodedata.normalize("NFC", visible(text)).casefold())
    return join_path(" ".join(part.split()) for part in parts)


@dataclass
class Lookup:
    """Tries the exact name, other ids, display names, the end of a path, their keys, and then a path of names."""

    names: Sequence[str]
    titles: Mapping[str, str]
    aliases: Mapping[str, str]
    parents_of: Callable[[int], Sequence[int]]

    def __post_init__(self) -> None:
        self.columns = {name: column for column, name in enumerate(self.names)}

    def find(self, text: str) -> int | None:
        if text in self.columns:
            return self.columns[text]
        found = self._matches(text)
        parts = split_path(text)
        if not found and len(parts) > 1:
            if parts[0].casefold() == "root":
                return self.find(join_path(parts[1:]))
            found = self._matches(parts[0])
            for part in parts[1:]:
                found = {label for label in self._matches(part) if found.intersection(self.parents_of(label))}
        if len(found) > 1:
            raise InputError(f"the label {text!r} could be {some(self.names[i] for i in sorted(found))}")
        return next(iter(found), None)

    def _matches(self, text: str) -> set[int]:
        name = self.aliases.get(text, text)
        if name in self.columns:
            return {self.columns[name]}
        found = _found_in(self._by_spelling, self._folded(text))
        if not (found or (text[:1] == "0" and text.isdecimal() and self._has_nested_numbers)):  # 0111 is not below 11
            found = _found_in(self._by_key, self._key(text))
        return {label for label in found if self.titles.get(self.names[label]) == text} or found

    def _folded(self, text: str) -> str:
        """A spreadsheet may write the id 11 as 11.0."""
        return fold(text if self._has_dotted_codes else whole_number(text))

    def _key(self, text: str) -> str:
        """A fraction keeps its spelling, since 1.10 may be another code than 1.1. So may 1.0 and 1, beside 1.1."""
        keys = ((part, value_key(part)) for part in split_path(fold(text)))
        return join_path(part if "." in (key + part if self._has_dotted_codes else key) else key for part, key in keys)

    @cached_property
    def _has_dotted_codes(self) -> bool:
        return any(self._extends_a_parent(own, ".") for own, name in enumerate(self.names) if name[:1].isdecimal())

    @cached_property
    def _has_nested_numbers(self) -> bool:
        return any(self._extends_a_parent(own, "") for own, name in enumerate(self.names) if name.isdecimal())

    def _extends_a_parent(self, label: int, mark: str) -> bool:
        name = self.names[label]
        return mark in name and any(name.startswith(self.names[parent] + mark) for parent in self.parents_of(label))

    @cached_property
    def _by_spelling(self) -> Tables:
        return self._tables(self._folded)

    @cached_property
    def _by_key(self) -> Tables:
        return self._tables(self._key)

    def _tables(self, key_of: Callable[[str], str]) -> Tables:
        whole: dict[str, set[int]] = {}
        ends: dict[str, set[int]] = {}
        titled = ((title, name) for name, title in self.titles.items())
        for text, name in [*zip(self.names, self.names), *self.aliases.items(), *titled]:
            key = key_of(text)
            whole.setdefault(key, set()).add(self.columns[name])
            if PATH_SEPARATOR in key:
                ends.setdefault(split_path(key)[-1], set()).add(self.columns[name])
        return [whole, ends]


def _found_in(tables: Tables, key: str) -> set[int]:
    return next((table[key] for table in tables if key in table), set())


def in_order(items: Iterable[Any]) -> Iterable[Any]:
    """A set's own order differs from one process to the next, and with it the columns would."""
    return sorted(items, key=repr) if isinstance(items, set | frozenset) else items


def declared_by_edges(edges: Iterable[Sequence[Any]]) -> tuple[list[str], Edges]:
    names: dict[str, None] = {}
    pairs = []
    for edge in in_order(edges):
        if isinstance(edge, str) or len(edge) != 2 or edge[1] is None:
            raise InputError(f"an edge is a (parent, child) pair; found {edge!r}")

        parent, child = edge
        if parent is not None:
            names[str(parent)] = None
            pairs.append((str(parent), str(child)))
        names[str(child)] = None

    tops = names.keys() - {child for _, child in pairs}
    if len(tops) == 1 and pairs and (top := tops.pop()).casefold() == "root":
        del names[top]
        pairs = [pair for pair in pairs if pair[0] != top]
    return list(names), pairs


def declared_by_paths(
    paths: Iterable[str | Sequence[str]], separator: str, aliases: Mapping[str, str] | None
) -> tuple[list[str], Edges, Mapping[str, str] | None]:
    if isinstance(paths, str):
        raise InputError(f"expected a list of paths; found the single text {paths!r}")

    split = [
        split_path(path, separator) if isinstance(path, str) else [str(part).strip() for part in path]
        for path in in_order(paths)
    ]
    split = [parts for parts in split if parts]
    if {parts[0].casefold() for parts in split} == {"root"} and any(parts[1:] for parts in split):
        split = [parts[1:] for parts in split]
        aliases = {alias: join_path(split_path(name)[1:]) for alias, name in (aliases or {}).items()}

    parent_of: dict[str, str | None] = {}
    for parts in split:
        limits.check("the depth of the hierarchy", len(parts), limits.DEPTH)
        parent = None
        for part in parts:
            name: str = part if parent is None else join_path([parent, part])
            parent_of[name] = parent
            parent = name

    edges = [(parent, name) for name, parent in parent_of.items() if parent is not None]
    return list(parent_of), edges, aliases
