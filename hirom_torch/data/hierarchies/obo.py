"""Ontologies in OBO format, version 1.4, and in OBO-graph JSON."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ..._util import limits
from ..._util.files import PathLike, text_lines
from ...errors import InputError, some
from ...hierarchy import Hierarchy

PART_OF = ("part_of", "BFO:0000050")
ESCAPES = {"n": "\n", "t": "\t", "W": " "}
_QUOTED = re.compile(r'"((?:[^"\\]|\\.)*+)"')
_BEFORE_COMMENT = re.compile(r"(?:[^!\\]|\\.)*+")
_QUALIFIERS = re.compile(r"\s\{[\w:-]+\s*=.*")
# Such a line holds only in some context, such as one species; or says what a term may be part of, or is no part of.
_NO_EDGE = re.compile(r'gci_relation|[{,]\s*(all_only\s*=\s*"?true|(maxC|c)ardinality\s*=\s*"?0\b)')

Stanza = dict[str, list[str]]


@dataclass
class Term:
    id: str
    name: str = ""
    namespace: str | None = None
    definition: str = ""
    synonyms: list[str] = field(default_factory=list)
    alt_ids: list[str] = field(default_factory=list)
    is_a: list[str] = field(default_factory=list)
    part_of: list[str] = field(default_factory=list)
    is_obsolete: bool = False
    replaced_by: list[str] = field(default_factory=list)


def from_terms(terms: list[Term], namespace: str | None) -> Hierarchy:
    """Live terms under `is_a`, and under `part_of` within a namespace. Other relations make cycles."""
    live = {term.id: term for term in terms if not term.is_obsolete}
    kept = {name: term for name, term in live.items() if namespace in (None, term.namespace)}
    if namespace and not kept:
        spaces = dict.fromkeys(term.namespace for term in live.values())
        raise InputError(f"there is no namespace {namespace!r}; there are {some(spaces)}")

    aliases = {other: name for name, term in kept.items() for other in term.alt_ids}
    edges: list[tuple[str | None, str]] = [(None, name) for name in kept]
    for name, term in kept.items():
        for mentioned in term.is_a + term.part_of:
            parent = mentioned if mentioned in kept else aliases.get(mentioned)
            if parent and (mentioned in term.is_a or kept[parent].namespace == term.namespace):
                edges.append((parent, name))

    hierarchy = Hierarchy.from_edges(
        edges,
        titles={name: term.name for name, term in kept.items()},
        aliases=aliases,
        synonyms={name: term.synonyms for name, term in kept.items()},
        descriptions={name: term.definition for name, term in kept.items()},
    )
    hierarchy.obsolete = {term.id: term.replaced_by for term in terms if term.is_obsolete}
    hierarchy.elsewhere = frozenset(
        other for name in live.keys() - kept.keys() for other in [name, *live[name].alt_ids]
    )
    return hierarchy


def obograph_terms(content: dict[str, Any]) -> list[Term]:
    try:
        graphs = content["graphs"]
        nodes = [node for graph in graphs for node in _classes(graph["nodes"])]
        terms = {node["id"]: _term(node) for node in nodes}

        for edge in (edge for graph in graphs for edge in graph.get("edges", []) if edge["sub"] in terms):
            if edge["pred"] in ("is_a", "rdfs:subClassOf"):
                terms[edge["sub"]].is_a.append(_short(edge["obj"]))
            elif _short(edge["pred"]) in PART_OF:
                terms[edge["sub"]].part_of.append(_short(edge["obj"]))
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"not valid OBO-graph JSON: {error!r}") from None

    return list(terms.values())


def _classes(nodes: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Where nodes have types, one without is only mentioned, as a subset or a kind of synonym is."""
    if any("type" in node for node in nodes):
        return [node for node in nodes if node.get("type") == "CLASS"]
    return [node for node in nodes if "lbl" in node]


def _term(node: dict[str, Any]) -> Term:
    meta = node.get("meta", {})

    def values(ending: str) -> list[str]:
        return [_short(item["val"]) for item in meta.get("basicPropertyValues", []) if item["pred"].endswith(ending)]

    return Term(
        _short(node["id"]),
        node.get("lbl", "").strip(),
        namespace=next(iter(values("hasOBONamespace")), None),
        definition=meta.get("definition", {}).get("val", "").strip(),
        synonyms=[synonym["val"].strip() for synonym in meta.get("synonyms", [])],
        alt_ids=values("hasAlternativeId"),
        is_obsolete=meta.get("deprecated") is True,
        replaced_by=values("IAO_0100001") or values("#consider"),
    )


def _short(iri: str) -> str:
    return re.sub(r"^https?://purl\.obolibrary\.org/obo/([A-Za-z]+)_", r"\1:", iri)


def read_obo(path: PathLike, namespace: str | None, encoding: str) -> Hierarchy:
    stanzas = _stanzas(path, encoding)
    _, header = next(stanzas)
    default = next(map(_plain, header.get("default-namespace", [])), None)

    by_id: dict[str, Stanza] = {}
    part_of = set(PART_OF)
    for kind, stanza in stanzas:
        if "id" not in stanza:
            raise InputError(f"not a valid OBO file: a [{kind}] has no id")

        if kind == "Typedef" and "part of" in [_plain(name).replace("_", " ") for name in stanza.get("name", [])]:
            part_of.add(_plain(stanza["id"][0]))
        elif kind == "Term":  # several stanzas may describe one term
            merged = by_id.setdefault(_plain(stanza["id"][0]), {})
            merged |= {tag: merged.get(tag, []) + values for tag, values in stanza.items()}
            limits.check("the number of terms so far", len(by_id), 2 * limits.LABELS)

    return from_terms([_term_of_stanza(name, stanza, default, part_of) for name, stanza in by_id.items()], namespace)


def _stanzas(path: PathLike, encoding: str) -> Iterator[tuple[str, Stanza]]:
    kind = "header"
    stanza: Stanza = {}
    for number, line in enumerate(map(str.strip, text_lines(path, encoding)), start=1):
        if line.startswith("["):
            yield kind, stanza
            kind = line[1:].partition("]")[0].strip()
            stanza = {}
        elif line and not line.startswith("!"):
            tag, colon, value = line.partition(":")
            if not colon:
                raise InputError(f"line {number}: not valid OBO; expected a tag and a colon, and found {line[:40]!r}")
            stanza.setdefault(tag.strip(), []).append(value.strip())

    yield kind, stanza


def _term_of_stanza(name: str, stanza: Stanza, default_namespace: str | None, part_of: set[str]) -> Term:
    def values(tag: str) -> list[str]:
        return [_plain(value) for value in stanza.get(tag, []) if not _NO_EDGE.search(value)]

    relations = [value.split() for value in values("relationship")]
    return Term(
        name,
        next(iter(values("name")), ""),
        namespace=next(iter(values("namespace")), default_namespace),
        definition=next(map(_quoted, stanza.get("def", [])), ""),
        synonyms=list(filter(None, map(_quoted, stanza.get("synonym", [])))),
        alt_ids=values("alt_id"),
        is_a=values("is_a"),
        part_of=[relation[1] for relation in relations if len(relation) > 1 and relation[0] in part_of],
        is_obsolete="true" in values("is_obsolete"),
        replaced_by=values("replaced_by") or values("consider"),
    )


def _plain(value: str) -> str:
    """Without the comment and the qualifiers that may follow it."""
    found = _BEFORE_COMMENT.match(value)
    assert found is not None
    return _unescaped(_QUALIFIERS.sub("", found[0]).strip())


def _quoted(value: str) -> str:
    """The text of a synonym or a definition, without the scope and the references that follow it."""
    found = _QUOTED.match(value)
    return _unescaped(found[1]) if found else ""


def _unescaped(text: str) -> str:
    return re.sub(r"\\(.)", lambda found: ESCAPES.get(found[1], found[1]), text) if "\\" in text else text
