"""Hierarchies in JSON and YAML: nested, or as records that refer to each other."""

import json
import re
from typing import Any

import yaml

from ..._util import limits
from ..._util.files import whole_text
from ...errors import InputError
from ...hierarchy import Hierarchy, split_path
from ..cells import find_column
from ..line_formats import is_label_studio_task
from . import headers
from .checks import check_hierarchy
from .codes import are_codes
from .document import FAMILIES, Document, HoldsData, Unsettled
from .headers import CHILD_KEYS, ID_KEYS, NAME_KEYS, parent_field, pick, words
from .obo import read_obograph
from .records import Nested, from_nesting, from_paths, is_retired, successors_of
from .rows import Row, fields_of, showing, text_in
from .tables import from_rows

NOTHING = (None, "", "~", "null", "Null", "NULL")
WRAPPER_KEYS = (
    *("id2label", "categories", "taxonomy", "labels", "classes", "data"),
    *("items", "tree", "results", "nodes", "verticals"),
)
VALUES_PER_CHARACTER = 100  # YAML's aliases repeat a branch; more than this, and they multiply
FIELD_KEYS = ID_KEYS + NAME_KEYS + CHILD_KEYS + headers.MEANING_KEYS


class _TextLoader(yaml.BaseLoader):
    """Keeps every scalar as text: YAML would read the ids 01, 01.10 and no as 1, 1.1 and False."""

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        return _mapping(self.construct_pairs(node, deep=True))


def read_nested(document: Document, syntax: str, namespace: str | None) -> Hierarchy:
    try:
        content = _parsed(document, syntax)
        if isinstance(content, dict) and "graphs" in content:
            return check_hierarchy(read_obograph(content, namespace), document.format)
        if namespace:
            raise InputError("it is not an OBO-graph file, and only those have namespaces")

        content = _unwrapped(content, document)
        topmost = content if isinstance(content, list) else [content]
        with showing(lambda: _as_rows(topmost) if _are_records(topmost, document) else []):
            return check_hierarchy(_interpret(content, document), document.format, document.format not in FAMILIES)
    except RecursionError:
        raise InputError("it is nested too deeply; give it as a table with the columns parent and child") from None


def _parsed(document: Document, syntax: str) -> Any:
    text = whole_text(document.path, document.encoding)
    try:
        if syntax == "json":
            return json.loads(text, parse_int=str, parse_float=str, parse_constant=str, object_pairs_hook=_mapping)
        content = yaml.load(text, _TextLoader)
    except (json.JSONDecodeError, yaml.YAMLError) as error:
        raise InputError(f"not valid {syntax.upper()}: {' '.join(str(error).split())}") from None

    limits.check("the number of values", _size(content, {}), VALUES_PER_CHARACTER * len(text) + 1)
    return content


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


def _unwrapped(content: Any, document: Document) -> Any:
    """The labels within keys such as `{"version": 2, "categories": [...]}`, which are no labels themselves."""
    if not isinstance(content, dict):
        return content
    if "nodes" in content and ("links" in content or "edges" in content):
        raise InputError(
            "it is a graph of nodes and links, which does not say whether a link leads to the child or to the parent; "
            "save the links as a table with the columns parent and child"
        )
    if _identity(content, document)[0] and "id2label" not in content:
        is_label = _children(content, document, False) and not pick(["version"], content)
        if is_label or not any(isinstance(value, list | dict) for value in content.values()):
            return content
    if records := _keyed_records(content):
        return records

    parts = [key for key, value in content.items() if isinstance(value, list | dict)]
    holders = [key for key in parts if _holds_records(content[key], document)]
    known = pick(WRAPPER_KEYS + CHILD_KEYS, [key for key in holders or parts if key.islower()])
    if len(holders) == 1 or (known and (holders or len(parts) == 1 or known == "id2label")):
        return _unwrapped(content[known or holders[0]], document)
    return content


def _holds_records(node: Any, document: Document) -> bool:
    if isinstance(node, list):
        return _are_records(node, document)
    return isinstance(node, dict) and (
        bool(_keyed_records(node)) or any(_holds_records(value, document) for value in node.values())
    )


def _are_records(items: list[Any], document: Document) -> bool:
    """Records have a name, or fields in common. In plain nesting, each object has labels of its own for keys."""
    objects = [item for item in items if isinstance(item, dict)]
    has_fields = any(_identity(own, document)[0] or own.keys() & {"text", "children"} for own in objects)
    return has_fields or (len(objects) > 1 and bool(objects[0].keys() & objects[1]))


def _keyed_records(content: dict[str, Any]) -> list[dict[str, Any]]:
    """Those of an object whose keys are their ids or names; or of a model's `{"0": "tench"}`."""
    values = list(content.values())
    if len(values) > 1 and all(map(str.isdecimal, content)):
        pairs = [[key, value] if isinstance(value, str) else value for key, value in content.items()]
        are_pairs = all(isinstance(pair, list) and list(map(type, pair)) == [str, str] for pair in pairs)
        if are_pairs and are_codes([code for code, _ in pairs]) and not are_codes([name for _, name in pairs]):
            return [{"id": code, "name": name} for code, name in pairs]

    def is_record(value: dict[str, Any]) -> bool:
        texts = [field for field, own in value.items() if isinstance(own, str) and own not in NOTHING]
        parts = [field for field, own in value.items() if own not in NOTHING and field.islower()]
        own_fields = texts + [field for field in parts if not pick(ID_KEYS + NAME_KEYS, [field])]
        return bool(pick(FIELD_KEYS, own_fields) or parent_field(tuple(value)))

    if not (any(values) and all(isinstance(value, dict) and (is_record(value) or not value) for value in values)):
        return []
    return [{_role_of_key(own): key} | own for key, own in content.items()]


def _role_of_key(record: dict[str, Any]) -> str:
    return "name" if not pick(NAME_KEYS, record) else "key" if pick(ID_KEYS, record) else "id"


def _interpret(content: Any, document: Document) -> Hierarchy:
    if not isinstance(content, dict | list):
        raise InputError("expected an object or a list of labels")

    has_pairs = document.format in ("edges", "child_first")
    if has_pairs and isinstance(content, dict) and all(isinstance(own, str | None) for own in content.values()):
        content = [[key, "" if value in NOTHING else value] for key, value in content.items()]

    if isinstance(content, list) and all(isinstance(item, str) for item in content):
        limits.check_label_count(content)
        return from_paths([split_path(item, document.separator) for item in content])

    if isinstance(content, list) and all(isinstance(own, list) and set(map(type, own)) == {str} for own in content):
        limits.check_label_count(name for edge in content for name in edge)
        if set(map(len, content)) != {2} or document.format == "paths":
            return from_paths(content)
        pairs = (edge[:: -1 if document.format == "child_first" else 1] for edge in content)
        return Hierarchy.from_edges(pair if all(pair) else (None, "".join(pair)) for pair in pairs)

    if isinstance(content, list) and _is_table(content, document):
        return from_rows(_as_rows(content), document)
    return _from_nested(content, document)


def _as_rows(records: list[Any]) -> list[Row]:
    return [(f"record {number}", row) for number, row in enumerate(records, start=1) if isinstance(row, dict)]


def _is_table(records: list[Any], document: Document) -> bool:
    """Whether each record is one label, and holds no others within it."""
    if not (all(isinstance(record, dict) for record in records) and _are_records(records, document)):
        return False
    if is_label_studio_task(records[0]):
        raise HoldsData

    fields = fields_of(_as_rows(records))
    if parent_field(fields) and not pick(["children"], fields):
        return True

    uses_usual_name = any(pick(CHILD_KEYS, record) for record in records)
    children = [child for record in records for child in _children(record, document, uses_usual_name)]
    names = {name for record in records for name in _identity(record, document)}
    return all(isinstance(child, str) and child in names for child in children)


def _from_nested(content: Any, document: Document) -> Hierarchy:
    walk = _Walk(document)
    walk.visit(content, (), False)
    limits.check_label_count(label.path if document.path_names else label.path[-1] for label in walk.labels)

    # A key's one value may be its child, its parent, its description or its number.
    leaves = len({label.path for label in walk.labels} - {label.path[:-1] for label in walk.labels})
    numbers = [path for path in walk.values if re.fullmatch(r"-?[\d.]+", path[-1])]
    if len(numbers) == leaves and all(path[-1].isdecimal() and not are_codes(path[-2:-1]) for path in numbers):
        counts = set(numbers)
        walk.labels = [label for label in walk.labels if label.path not in counts]
    elif (numbers or 2 * len(walk.values) > leaves) and document.format not in ("json", "yaml"):
        *_, key, value = (numbers or walk.values)[0]
        raise InputError(
            f"{value[:60]!r} could be a label below {key[:60]!r}, or its parent, its id or a text about it. "
            "If it is a label below, set format to json or yaml; if it is the parent, to child_first"
        )

    hierarchy = from_nesting(walk.labels, document.path_names)
    hierarchy.obsolete = walk.retired
    return hierarchy


class _Walk:
    """Gathers every label. What lies below a retired record, or one that repeats its parent's id, moves up.

    Attributes:
        values: The paths of the labels that are a key's whole value.
    """

    def __init__(self, document: Document) -> None:
        self.document = document
        self.labels: list[Nested] = []
        self.values: list[tuple[str, ...]] = []
        self.retired: dict[str, list[str]] = {}

    def visit(self, node: Any, above: tuple[str, ...], uses_usual_name: bool, is_below_key: bool = False) -> None:
        if isinstance(node, str) and node not in NOTHING:
            self.labels.append(Nested((*above, node.strip())))
        elif isinstance(node, list):
            objects = [item for item in node if isinstance(item, dict)]
            if _are_records(objects, self.document) and not all(_identity(own, self.document)[0] for own in objects):
                raise Unsettled("no field says which of its records is which label")
            uses_usual_name = uses_usual_name or any(pick(CHILD_KEYS, own) for own in objects[:50])
            for item in node:
                self.visit(item, above, uses_usual_name, is_below_key)
        elif isinstance(node, dict) and _identity(node, self.document)[0]:
            self._visit_record(node, above, uses_usual_name, is_below_key)
        elif isinstance(node, dict) and (records := _keyed_records(node)):
            self.visit(records, above, uses_usual_name, is_below_key)
        elif isinstance(node, dict):
            for key, below in node.items():
                self.labels.append(Nested((*above, key.strip())))
                self.visit(below, (*above, key.strip()), uses_usual_name, is_below_key=True)
                self.values += [self.labels[-1].path] if isinstance(below, str) and below not in NOTHING else []

    def _visit_record(
        self, record: dict[str, Any], above: tuple[str, ...], uses_usual_name: bool, is_below_key: bool
    ) -> None:
        if is_below_key and self.document.format not in ("json", "yaml"):
            raise Unsettled(
                f"{above[-1][:60]!r} holds records, and could be only a wrapper; "
                "if it is a label, set format to json or yaml"
            )

        name, title = _identity(record, self.document)
        path = above
        if is_retired(record):
            self.retired[name] = successors_of(record)
        elif title and above[-1:] == (name,):
            self.labels.append(Nested(above))  # so that it is counted
        else:
            path = (*above, name)
            self.labels.append(Nested(path, title, record))

        uses_usual_name = uses_usual_name or bool(pick(CHILD_KEYS, record))
        self.visit(_children(record, self.document, uses_usual_name), path, uses_usual_name)


def _identity(record: dict[str, Any], document: Document) -> tuple[str, str]:
    """A record's name and display name; empty if its keys are themselves labels."""
    code, title = (
        text_in(record, pick(usual, record) if named is None else find_column(str(named), record))
        for named, usual in [(document.id_column, ID_KEYS), (document.name_column, NAME_KEYS)]
    )
    return (code, title) if code else (title if title not in NOTHING else "", "")


def _children(record: dict[str, Any], document: Document, uses_usual_name: bool) -> list[Any]:
    """Under a usual name; or, in a file that uses none, under any field that holds records and names no relation."""
    fields = list(filter(None, [pick(CHILD_KEYS, record)]))
    if not fields and not uses_usual_name:
        lists = (name for name, value in record.items() if isinstance(value, list) and _are_records(value, document))
        fields = [name for name in lists if (headers.PARENT_WORDS | headers.RELATION_WORDS).isdisjoint(words(name))]
    if len(fields) > 1:
        raise InputError(f"{fields[0]!r} and {fields[1]!r} could each hold a record's children; call those children")

    value = record[fields[0]] if fields else None
    return value if isinstance(value, list) else [] if value in NOTHING else [value]
