"""Hierarchies in JSON and YAML: nested, or as records that refer to each other."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import yaml

from ..._util import limits
from ..._util.files import whole_text
from ...errors import InputError
from ...hierarchy import Hierarchy, split_path
from ..label_studio import is_label_studio_task
from ..sanity import check_depth, check_flat_labels
from .codes import are_codes
from .document import Document
from .headers import (
    CHILD_KEYS,
    ID_KEYS,
    PARENT_WORDS,
    PATH_KEYS,
    RELATION_WORDS,
    RETIRED_KEYS,
    level_fields,
    parent_field,
    pick,
    words,
)
from .ontology import from_terms, obograph_terms
from .records import Meaning, from_nesting, identity, is_retired, meaning_of
from .tables import INPUT_KEYS, ROWS_OF_DATA, HoldsData, are_paths, from_rows

NOTHING = (None, "", "~", "null", "Null", "NULL")
WRAPPER_KEYS = ("categories", "taxonomy", "labels", "classes", "data", "items", "tree", "results", "nodes", "verticals")
VALUES_PER_CHARACTER = 100  # YAML's aliases repeat a branch; more than this, and they multiply
_NUMBER = re.compile(r"-?\d+(\.\d+)?([eE][-+]?\d+)?")


class _Label(NamedTuple):
    path: tuple[str, ...]
    title: str
    meaning: Meaning
    number: str = ""  # that is its whole value, as in {"cat": 0}


class _TextLoader(yaml.BaseLoader):
    """Keeps every scalar as text: YAML would read the ids 01, 01.10 and no as 1, 1.1 and False."""

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        return _mapping(self.construct_pairs(node, deep=True))


def read_nested(document: Document, format: str, namespace: str | None) -> Hierarchy:
    text = whole_text(document.path, document.options.encoding)
    try:
        if format == "json":
            content = json.loads(text, parse_int=str, parse_float=str, object_pairs_hook=_mapping)
        else:
            content = yaml.load(text, _TextLoader)
            limits.check("the number of values", _size(content, {}), VALUES_PER_CHARACTER * len(text) + 1)

        if isinstance(content, dict) and "graphs" in content:
            return from_terms(obograph_terms(content), namespace)
        if namespace:
            raise InputError("it is not an OBO-graph file, and only those have namespaces")
        return _interpret(_unwrapped(content), document)
    except (json.JSONDecodeError, yaml.YAMLError) as error:
        raise InputError(f"not valid {format.upper()}: {' '.join(str(error).split())}") from None
    except RecursionError:
        raise InputError("it is nested too deeply; give it as an edge list") from None


def _mapping(pairs: list[tuple[Any, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if not isinstance(key, str):
            raise InputError("a key is a list or an object, and must be text")
        if key in mapping:
            raise InputError(f"the key {key[:60]!r} stands twice in one object")
        mapping[key] = value
    return mapping


def _size(content: Any, sizes: dict[int, int]) -> int:
    """The number of values once YAML's aliases are expanded, found without expanding them."""
    if not isinstance(content, (dict, list)):
        return 1
    if id(content) not in sizes:
        inside = content.values() if isinstance(content, dict) else content
        sizes[id(content)] = min(10**18, 1 + sum(_size(value, sizes) for value in inside))
    return sizes[id(content)]


def _unwrapped(content: Any) -> Any:
    """The records of `{"version": 2, "categories": [...]}`, or those of an object whose keys are their ids."""
    if not isinstance(content, dict) or identity(content)[0] and _children(content):
        return content
    if pick(CHILD_KEYS, content) and all(pick(CHILD_KEYS + RETIRED_KEYS, [key]) for key in content):
        return _children(content)
    if "nodes" in content and ("links" in content or "edges" in content):
        raise InputError(
            "it is a graph of nodes and links, which does not say whether a link leads to the child or to the parent; "
            "save the links as a table with the columns parent and child"
        )

    if named := _names_by_id(content):
        return named

    values = list(content.values())
    if values and all(
        isinstance(value, dict) and (parent_field(tuple(value)) or identity(value)[0]) for value in values
    ):
        is_keyed_by_id = any(parent_field(tuple(value)) or _are_ids(_children(value), content) for value in values)
        if is_keyed_by_id:
            return [{"id": key, **value} for key, value in content.items()]

    lists = {key: value for key, value in content.items() if isinstance(value, list) and value}
    records = [value for value in lists.values() if all(isinstance(item, dict) and identity(item)[0] for item in value)]
    referring = [value for value in records if _are_rows(value, needs_reference=True)]
    if len(referring) == 1:
        return referring[0]

    wrapper = pick(WRAPPER_KEYS, content)
    has_one_part = sum(isinstance(value, list | dict) for value in values) == 1
    if wrapper and has_one_part and (records or len(content) > 1 or wrapper.casefold() == "data"):
        return _unwrapped(content[wrapper])
    return content


def _names_by_id(content: dict[str, Any]) -> list[dict[str, str]]:
    """The records of `{"0": "tench"}` or `{"0": ["n01440764", "tench"]}`, as models list their classes."""
    pairs = [[key, value] if isinstance(value, str) else value for key, value in content.items()]
    are_pairs = all(isinstance(pair, list) and list(map(type, pair)) == [str, str] for pair in pairs)
    if len(pairs) < 2 or not are_pairs or not are_codes(list(content)):
        return []

    ids, names = zip(*pairs)
    if not are_codes(ids) or are_codes(names) or 2 * len(set(names)) <= len(names):
        return []
    return [{"id": code, "name": name} for code, name in pairs]


def _interpret(content: Any, document: Document) -> Hierarchy:
    separator = document.separator
    if not isinstance(content, dict | list):
        raise InputError("expected an object or a list of labels")

    if isinstance(content, list) and content:
        if all(isinstance(item, str) for item in content):
            limits.check_label_count(content)
            check_depth(split_path(item, separator) for item in content)
            check_flat_labels(content, path_option="separator", literal_option="the labels as keys of an object")
            return Hierarchy.from_paths(content, separator)

        if all(isinstance(item, list) and all(isinstance(part, str) for part in item) for item in content):
            limits.check_label_count(name for edge in content for name in edge)
            check_depth(content)
            return Hierarchy.from_edges(content) if set(map(len, content)) == {2} else Hierarchy.from_paths(content)

        are_records = all(isinstance(item, dict) for item in content)
        if are_records and (
            document.columns.given or _are_rows(content, needs_reference=False) or _have_paths(content, separator)
        ):
            rows = [(f"record {number}", row) for number, row in enumerate(content, start=1)]
            return from_rows(rows, None, separator, document.columns)

    path_names = document.path_names
    limits.check_label_count(label.path if path_names else label.path[-1] for label in _walk(content, ()))
    labels = list(_walk(content, ()))
    _check_numbers(labels)
    return from_nesting([(label.path, label.title, label.meaning) for label in labels], path_names)


def _check_numbers(labels: list[_Label]) -> None:
    """A whole number for every leaf is an id or a count. Any other number could be a label, or a setting."""
    inner = {label.path[:-1] for label in labels}
    numbered = [label for label in labels if label.number]
    if numbered and not all(label.number.isdecimal() for label in labels if label.path not in inner):
        name, number = numbered[0].path[-1], numbered[0].number
        raise InputError(
            f"{number} could be a label below {name[:60]!r}, or an id, a count or a setting; "
            f"if it is a label, put it in a list, as [{number}], and otherwise leave it out"
        )


def _are_rows(records: list[dict[str, Any]], needs_reference: bool) -> bool:
    """Whether each record is one label, and none holds others within it."""
    fields = tuple({field: None for record in records for field in record})
    has_labelled_inputs = pick(["labels", "label"], fields) and pick(INPUT_KEYS, fields)
    if (has_labelled_inputs and not parent_field(fields)) or is_label_studio_task(records[0]):
        raise HoldsData(ROWS_OF_DATA)
    if any(isinstance(child, dict) for record in records for child in _children(record)):
        return False

    names_children = any(_children(record) and pick(ID_KEYS, record) for record in records)
    if parent_field(fields) or names_children:
        return True

    are_labels = all(identity(record)[0] and not _children(record) for record in records)
    is_table = all(pick(PATH_KEYS, record) or level_fields(list(record)) for record in records)
    return not needs_reference and (are_labels or is_table)


def _have_paths(records: list[dict[str, Any]], separator: str) -> bool:
    """Whether they are flat records in which one field holds paths, whatever its name."""
    fields = records[0].keys()
    are_alike = all(record.keys() == fields for record in records)
    are_flat = not any(isinstance(value, list | dict) for record in records for value in record.values())

    columns = ([str(record[field]) for record in records] for field in fields)
    return are_alike and are_flat and any(are_paths(column, separator) for column in columns)


def _are_ids(children: list[Any], records: dict[str, Any]) -> bool:
    return bool(children) and all(isinstance(child, str) and child in records for child in children)


def _children(record: dict[str, Any], has_usual_name: bool = False) -> list[Any]:
    """Under a usual name; or, unless its parent used one, under any other if they are named records themselves."""
    field = pick(CHILD_KEYS, record)
    if field is None and not has_usual_name:
        lists = (name for name, value in record.items() if isinstance(value, list) and value and _is_named(value[0]))
        field = next((name for name in lists if (PARENT_WORDS | RELATION_WORDS).isdisjoint(words(name))), None)

    value = record.get(field or "")
    return value if isinstance(value, list) else [] if value in NOTHING else [value]


def _is_named(node: Any) -> bool:
    return isinstance(node, dict) and bool(identity(node)[0])


def _walk(node: Any, above: tuple[str, ...], has_usual_name: bool = False) -> Iterator[_Label]:
    """Every label at or below `node`. What lies below a retired record moves up."""
    if isinstance(node, list):
        for item in node:
            yield from _walk(item, above, has_usual_name)
    elif _is_named(node):
        name, title = identity(node)
        path = above if is_retired(node) else (*above, name)
        if path != above:
            yield _Label(path, title, meaning_of(node))
        yield from _walk(_children(node, has_usual_name), path, has_usual_name or bool(pick(CHILD_KEYS, node)))
    elif isinstance(node, dict):
        for key, below in node.items():
            path = (*above, key.strip())
            is_number = isinstance(below, str) and bool(_NUMBER.fullmatch(below)) and not are_codes([key])
            yield _Label(path, "", Meaning(), below if is_number else "")
            yield from _walk(None if is_number else below, path)
    elif isinstance(node, str) and node not in NOTHING:
        yield _Label((*above, node.strip()), "", Meaning())
