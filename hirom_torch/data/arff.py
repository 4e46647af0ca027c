"""Hierarchical ARFF, as Clus writes it. No general ARFF library reads its `hierarchical` attribute."""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse

from .._util.batches import batched
from .._util.files import PathLike
from ..errors import InputError, at, some
from ..hierarchy import Hierarchy
from .cells import require_column
from .features import conform
from .line_formats import located_lines
from .options import ReadOptions, as_list
from .rows import CHUNK_ROWS, Rows, Schema, chunk_rows, require_kind
from .sanity import check_depth

FIRST_LOOK = 50
DENSE_ATTRIBUTES = 2_000  # with more than this, sparse numeric rows stay sparse
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_ATTRIBUTE = re.compile(rf"@attribute\s+({_QUOTED}|[^\s{{]+)\s*(.+)", re.IGNORECASE)
_FIELD = re.compile(rf"""\s*+((?:\d+\s+)?(?:{_QUOTED})\s*|(?!['"])[^,%]*)(,|%.*|$)""")

Records = Iterator[tuple[str, bool, dict[int, str]]]
"""Where each row stands, whether it is sparse, and its values by attribute."""


class Attribute(NamedTuple):
    name: str
    kind: str  # number, category, id or labels
    levels: tuple[str, ...] = ()


def read_arff_hierarchy(path: PathLike, encoding: str) -> Hierarchy:
    _, hierarchy, _ = _opened(path, encoding, needs_labels=True)
    assert hierarchy is not None
    return hierarchy


def read_arff(path: PathLike, options: ReadOptions, schema: Schema | None, labelled: bool) -> Iterator[Rows]:
    require_kind(schema, path, "table", "sparse")
    attributes, hierarchy, records = _opened(path, options.encoding, labelled)
    names = [attribute.name for attribute in attributes]
    role = {attribute.kind: i for i, attribute in enumerate(attributes)}
    if options.id_column in names:
        role["id"] = names.index(options.id_column)

    ignored = [] if schema else [require_column(name, names, path) for name in as_list(options.ignore_columns)]
    skipped = {role.get("id"), role.get("labels"), *map(names.index, ignored)}
    features = [i for i in range(len(names)) if i not in skipped]
    if not features:
        raise InputError(f"{path} has no attribute to learn from")

    for batch in batched(records, chunk_rows(len(names)) if len(names) <= DENSE_ATTRIBUTES else CHUNK_ROWS // 10):
        locations, are_sparse, rows = map(list, zip(*batch))
        if schema is None:
            categorical = {require_column(name, names, path) for name in as_list(options.categorical)}
            types = {names[i]: "category" if names[i] in categorical else attributes[i].kind for i in features}
            sparse = are_sparse[0] and len(types) > DENSE_ATTRIBUTES and "category" not in types.values()
            schema = Schema("sparse", {}, options) if sparse else Schema("table", types, options)
        if schema.kind == "sparse":
            inputs = _sparse(rows, features, locations)
        else:
            frame = pd.DataFrame({names[i]: _column(rows, i, attributes[i], locations) for i in features}, dtype=object)
            inputs = conform(frame, schema.columns, path, locations.__getitem__)
        ids = [row.get(role.get("id", -1), str(number)) for number, row in enumerate(rows, start=1)]
        labels = [_labels(row.get(role["labels"], ""), hierarchy) if labelled else None for row in rows]
        yield Rows(schema, inputs, labels, ids, locations, hierarchy, is_numbered="id" not in role)


def _opened(path: PathLike, encoding: str, needs_labels: bool) -> tuple[list[Attribute], Hierarchy | None, Records]:
    """The first rows settle what the header leaves open."""
    stripped = ((location, line.strip()) for location, line in located_lines(path, encoding))
    lines = (line for line in stripped if not line[1].startswith("%"))
    attributes, declared_at, declared = _read_header(lines, path)
    if needs_labels and not declared:
        raise InputError(f"{path} declares no attribute of type hierarchical")

    width = len(attributes)
    label_index = next((i for i, attribute in enumerate(attributes) if attribute.kind == "labels"), -1)
    head = list(itertools.islice(lines, FIRST_LOOK))
    with at(declared_at):
        entries = _fields(declared[len("hierarchical") :].strip(" \t{}"))
    sparse_rows = [row for _, is_sparse, row in _records(head, width, None) if is_sparse]
    first_index = _first_index(sparse_rows, width, label_index, entries)

    cells = (row.get(label_index, "") for *_, row in _records(head, width, first_index))
    used = {label for cell in cells for label in _labels(cell) or []}
    with at(declared_at):
        hierarchy = _read_hierarchy(entries, used) if declared else None
    return attributes, hierarchy, _records(itertools.chain(head, lines), width, first_index)


def _first_index(rows: list[dict[int, str]], width: int, label_index: int, entries: list[str]) -> int:
    """Sparse rows count from 0 in Weka, and from 1 in Clus. An index at either end shows which, or else the labels."""
    if any(0 in row for row in rows):
        return 0
    if any(width in row for row in rows):
        return 1

    known = {name for entry in entries for name in [entry, *entry.split("/")]}
    fits = [sum(row.get(label_index + first, "").split("@")[0] in known for row in rows) for first in (0, 1)]
    return int(fits[1] > fits[0])


def _read_header(lines: Iterator[tuple[str, str]], path: PathLike) -> tuple[list[Attribute], str, str]:
    """The attributes, and the place and the type of the hierarchical one."""
    attributes: dict[str, Attribute] = {}
    declared_at = declared = ""
    for location, text in lines:
        if text.lower().startswith("@data"):
            return list(attributes.values()), declared_at, declared
        if text.lower().startswith("@relation"):
            continue
        with at(location):
            match = _ATTRIBUTE.fullmatch(text)
            if match is None:
                raise InputError(f"expected @RELATION, @ATTRIBUTE or @DATA; found {text[:60]!r}")
            name, kind = _unquote(match[1]), match[2]
            if kind == declared:
                continue
            if kind.lower().startswith("hierarchical"):
                if declared:
                    raise InputError("a second hierarchical attribute; only one is supported")
                declared_at, declared = location, kind
            spellings = (f"{name}.{copies}" if copies else name for copies in itertools.count())
            unique = next(spelling for spelling in spellings if spelling not in attributes)
            attributes[unique] = _attribute(unique, kind)
    raise InputError(f"{path} has no @DATA line")


def _attribute(name: str, kind: str) -> Attribute:
    if kind.startswith("{") and "}" in kind:
        return Attribute(name, "category", tuple(map(_unquote, _fields(kind[1 : kind.rindex("}")]))))
    word = re.split(r"[^a-z]", kind.lower())[0]
    if word == "key" or (word == "string" and name.lower() == "id"):
        return Attribute(name, "id")
    kinds = {**dict.fromkeys(["numeric", "real", "integer"], "number"), "string": "category", "date": "category"}
    if word not in (*kinds, "hierarchical"):
        raise InputError(f"the attribute {name!r} has the unknown type {kind[:40]!r}")
    return Attribute(name, kinds.get(word, "labels"))


def _read_hierarchy(fields: list[str], used: set[str]) -> Hierarchy:
    """Paths of a tree; or edges of a DAG, which name `root`, or whose children the rows use by their own names."""
    texts = [_unquote(field) for field in fields if field]
    mark = "." if not any("/" in text for text in texts) and _are_dotted_paths(texts) else "/"
    entries = [[part.strip() for part in text.split(mark)] for text in texts]
    entries = [parts for parts in entries if [part.lower() for part in parts] != ["root"]]
    check_depth(entries)

    tops = {parts[0] for parts in entries}
    is_by_edges = "root" in map(str.lower, tops) or any(parts[-1] in used - tops for parts in entries)
    if is_by_edges and all(len(parts) == 2 for parts in entries):
        return Hierarchy.from_edges(entries, aliases={mark.join(parts): parts[1] for parts in entries})

    paths = ((parts[:depth], parts[: depth + 1]) for parts in entries for depth in range(len(parts)))
    return Hierarchy.from_edges((mark.join(above) or None, mark.join(own)) for above, own in paths)


def _are_dotted_paths(texts: list[str]) -> bool:
    prefixes = [text.rpartition(".")[0] for text in texts if "." in text]
    return len(set(prefixes)) < len(prefixes) or not set(prefixes).isdisjoint(texts)


def _fields(text: str) -> list[str]:
    fields = []
    position = 0
    while True:
        match = _FIELD.match(text, position)
        if match is None:
            raise InputError(f"a quotation mark is not closed, or text follows it: {text[position:][:40]!r}")
        fields.append(match[1].strip())
        if match[2] != ",":
            return fields
        position = match.end()


def _unquote(field: str) -> str:
    return re.sub(r"\\(.)", r"\1", field[1:-1]) if field[:1] in ("'", '"') else field


def _records(lines: Iterable[tuple[str, str]], width: int, first_index: int | None) -> Records:
    """Without `first_index`, a sparse row keeps its own numbers."""
    for location, text in lines:
        with at(location):
            row = _sparse_row(text, width, first_index) if text[0] == "{" else _dense_row(text, width)
        yield location, text[0] == "{", row


def _dense_row(text: str, width: int) -> dict[int, str]:
    cells = list(map(_unquote, _fields(text))) if re.search(r"""['"%\s]""", text) else text.split(",")
    if len(cells) != width:
        raise InputError(f"expected {width} values, one per attribute; found {len(cells)}")
    return dict(enumerate(cells))


def _sparse_row(text: str, width: int, first_index: int | None) -> dict[int, str]:
    if "}" not in text:
        raise InputError("a sparse row must end with }")

    first, last = first_index or 0, width - (first_index == 0)
    row = {}
    for field in filter(None, _fields(text[1 : text.rindex("}")])):
        match = re.fullmatch(r"(\d{1,9})\s+(.+)", field)
        if match is None or not first <= int(match[1]) <= last:
            raise InputError(f"expected an attribute number from {first} to {last} and a value; found {field[:40]!r}")
        row[int(match[1]) - first] = _unquote(match[2])
    return row


def _column(rows: list[dict[int, str]], index: int, attribute: Attribute, locations: list[str]) -> list[Any]:
    left_out = "0" if attribute.kind == "number" else next(iter(attribute.levels), "?")
    cells = [row.get(index, left_out) for row in rows]
    if attribute.levels and (odd := set(cells) - {*attribute.levels, "?"}):
        row = min(map(cells.index, odd))
        raise InputError(
            f"{locations[row]}: {cells[row]!r} is not among the values of {attribute.name!r} ({some(attribute.levels)})"
        )
    return cells


def _sparse(rows: list[dict[int, str]], features: list[int], locations: list[str]) -> scipy.sparse.csr_array:
    column_of = {index: column for column, index in enumerate(features)}
    cells = [(r, column_of[i], value) for r, row in enumerate(rows) for i, value in row.items() if i in column_of]
    frame = pd.DataFrame(cells, columns=["row", "column", "value"], dtype=object)
    values = conform(frame, {"value": "number"}, location=lambda cell: locations[cells[cell][0]])["value"]
    coordinates = tuple(frame[name].to_numpy(np.int32) for name in ("row", "column"))
    return scipy.sparse.csr_array((values.fillna(0).to_numpy(np.float32), coordinates), (len(rows), len(features)))


def _labels(cell: str, hierarchy: Hierarchy | None = None) -> list[str] | None:
    labels = [label.strip() for label in cell.split("@")]
    if labels == ["n"] and not (hierarchy and "n" in hierarchy.names):  # as Clus writes the empty set
        return []
    return None if labels == ["?"] else [label for label in labels if label.lower() not in ("", "root")]
