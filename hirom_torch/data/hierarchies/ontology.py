"""The terms of an ontology, as OBO and OBO-graph JSON give them, and the hierarchy that they make."""

import re
from dataclasses import dataclass, field
from typing import Any

from ...errors import InputError, some
from ...hierarchy import Hierarchy

PART_OF = ("part_of", "BFO:0000050")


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
