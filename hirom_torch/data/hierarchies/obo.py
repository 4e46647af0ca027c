"""Ontologies in OBO format, version 1.4, and in OBO-graph JSON."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from ..._util import limits
from ..._util.files import PathLike, text_lines
from ...errors import InputError, some
from ...hierarchy import Hierarchy
from ...hierarchy.lookup import declared_by_edges

PART_OF = ("part_of", "BFO:0000050")
RELATIONS = {"is_a": "is_a", "rdfs:subClassOf": "is_a", **dict.fromkeys(PART_OF, "part_of")}

# OBO's tags, with how their addresses end in JSON.
PROPERTIES = {
    "namespace": "hasOBONamespace",
    "alt_id": "hasAlternativeId",
    "replaced_by": "IAO_0100001",
    "consider": "#consider",
}
PLAIN_TAGS = {*PROPERTIES, "id", "name", "default-namespace", "is_a", "relationship", "is_obsolete"}
ESCAPES = {"n": "\n", "t": "\t", "W": " "}
_QUOTED = re.compile(r'"((?:[^"\\]|\\.)*+)"')
_BEFORE_COMMENT = re.compile(r"^(?:[^!\\]|\\.)*+")
_QUALIFIERS = re.compile(r"\s\{[\w:-]+\s*=.*")
# Such a line holds only in some context, such as one species; or says what a term may be part of, or is no part of.
_NO_EDGE = re.compile(r'gci_relation|[{,]\s*(all_only\s*=\s*"?true|(maxC|c)ardinality\s*=\s*"?0\b)')

Term = defaultdict[str, list[str]]
"""The values under each of OBO's tags, and under `part_of`."""


def _from_terms(terms: dict[str, Term], namespace: str | None) -> Hierarchy:
    """Live terms under `is_a`, and under `part_of` within a namespace. Other relations make cycles."""
    spaces = {name: _first(term, "namespace") for name, term in terms.items() if "true" not in term["is_obsolete"]}
    kept = {name: terms[name] for name, space in spaces.items() if namespace in (None, space)}
    if namespace and not kept:
        raise InputError(f"there is no namespace {namespace!r}; there are {some(dict.fromkeys(spaces.values()))}")

    aliases = {other: name for name, term in kept.items() for other in term["alt_id"]}
    edges: list[tuple[str | None, str]] = [(None, name) for name in kept]
    for name, term in kept.items():
        for mentioned in term["is_a"] + term["part_of"]:
            parent = mentioned if mentioned in kept else aliases.get(mentioned)
            if parent and (mentioned in term["is_a"] or spaces[parent] == spaces[name]):
                edges.append((parent, name))

    return Hierarchy(
        *declared_by_edges(edges),
        titles={name: _first(term, "name") for name, term in kept.items()},
        aliases=aliases,
        synonyms={name: list(filter(None, term["synonym"])) for name, term in kept.items()},
        descriptions={name: _first(term, "def") for name, term in kept.items()},
        obsolete={name: term["replaced_by"] or term["consider"] for name, term in terms.items() if name not in spaces},
        elsewhere=[other for name in spaces.keys() - kept.keys() for other in [name, *terms[name]["alt_id"]]],
    )


def _first(term: Term, tag: str) -> str:
    return next(iter(term[tag]), "")


def read_obograph(content: dict[str, Any], namespace: str | None) -> Hierarchy:
    try:
        graphs = content["graphs"]
        terms = {_short(node["id"]): _term(node) for graph in graphs for node in _classes(graph["nodes"])}
        for edge in (edge for graph in graphs for edge in graph.get("edges", [])):
            if (tag := RELATIONS.get(_short(edge["pred"]))) and _short(edge["sub"]) in terms:
                terms[_short(edge["sub"])][tag].append(_short(edge["obj"]))
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"not valid OBO-graph JSON: {error!r}") from None
    return _from_terms(terms, namespace)


def _classes(nodes: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Where nodes have types, one without is only mentioned, as a subset or a kind of synonym is."""
    if any("type" in node for node in nodes):
        return [node for node in nodes if node.get("type") == "CLASS"]
    return [node for node in nodes if "lbl" in node]


def _term(node: dict[str, Any]) -> Term:
    meta = node.get("meta", {})
    term = Term(list, name=[node.get("lbl", "").strip()], is_obsolete=["true"] * (meta.get("deprecated") is True))
    term["def"] = [meta.get("definition", {}).get("val", "").strip()]
    term["synonym"] = [synonym["val"].strip() for synonym in meta.get("synonyms", [])]
    for tag, ending in PROPERTIES.items():
        term[tag] = [_short(own["val"]) for own in meta.get("basicPropertyValues", []) if own["pred"].endswith(ending)]
    return term


def _short(iri: str) -> str:
    return re.sub(r"^https?://purl\.obolibrary\.org/obo/([A-Za-z]+)_", r"\1:", iri)


def read_obo(path: PathLike, namespace: str | None, encoding: str) -> Hierarchy:
    stanzas = _stanzas(path, encoding)
    _, header = next(stanzas)

    terms: dict[str, Term] = {}
    part_of = set(PART_OF)
    for kind, stanza in stanzas:
        if not stanza["id"]:
            raise InputError(f"not a valid OBO file: a [{kind}] has no id")

        if kind == "Typedef" and "part of" in [name.replace("_", " ") for name in stanza["name"]]:
            part_of.add(stanza["id"][0])
        elif kind == "Term" and (term := terms.setdefault(stanza["id"][0], stanza)) is not stanza:
            term |= {tag: term[tag] + values for tag, values in stanza.items()}  # several may describe one term
        limits.check("the number of terms so far", len(terms), 2 * limits.LABELS)

    for term in terms.values():
        term["namespace"] += header["default-namespace"]
        term["part_of"] = [own[1] for own in map(str.split, term["relationship"]) if own[1:] and own[0] in part_of]
    return _from_terms(terms, namespace)


def _stanzas(path: PathLike, encoding: str) -> Iterator[tuple[str, Term]]:
    kind, stanza = "header", Term(list)
    for number, line in enumerate(map(str.strip, text_lines(path, encoding)), start=1):
        if line.startswith("["):
            yield kind, stanza
            kind, stanza = line[1:].partition("]")[0].strip(), Term(list)
        elif line and not line.startswith("!"):
            tag, colon, value = map(str.strip, line.partition(":"))
            if not colon:
                raise InputError(f"line {number}: not valid OBO; expected a tag and a colon, and found {line[:40]!r}")
            if tag in ("def", "synonym"):
                stanza[tag].append(_quoted(value))
            elif tag in PLAIN_TAGS and not _NO_EDGE.search(value):
                stanza[tag].append(_plain(value))

    yield kind, stanza


def _plain(value: str) -> str:
    """Without the comment and the qualifiers that may follow it."""
    return _unescaped(_QUALIFIERS.sub("", _BEFORE_COMMENT.findall(value)[0]).strip())


def _quoted(value: str) -> str:
    """The text of a synonym or a definition, without the scope and the references that follow it."""
    found = _QUOTED.match(value)
    return _unescaped(found[1]) if found else ""


def _unescaped(text: str) -> str:
    return re.sub(r"\\(.)", lambda found: ESCAPES.get(found[1], found[1]), text) if "\\" in text else text
