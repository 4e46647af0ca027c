"""SKOS thesauri, as Turtle, N-Triples or RDF/XML."""

import logging
import re
from collections import Counter
from typing import Any

from ..._util.files import PathLike, whole_text
from ..._util.progress import log
from ...errors import InputError, require, some
from ...hierarchy import Hierarchy

BASE = "http://unnamed.invalid/"  # for relative names, which would otherwise depend on where the file lies
SKOS_XL = "http://www.w3.org/2008/05/skos-xl#"
_RELATION = re.compile(r"[#/](broader|narrower)(Transitive|Generic|Partitive|Instantial)?$")


def read_skos(path: PathLike, language: str | None, encoding: str) -> Hierarchy:
    """Live concepts under `broader` and `narrower`, named by their URIs. Their notations and last parts work too."""
    rdflib = require("rdflib", "skos")
    skos = rdflib.SKOS
    graph = _parsed(whole_text(path, encoding), rdflib)

    _add_plain_labels(graph, rdflib)
    edges = _edges(graph)
    deprecated = {concept for concept, value in graph.subject_objects(rdflib.OWL.deprecated) if value.lower() == "true"}
    related = {end for edge in edges for end in edge}
    described = {*graph.subjects(rdflib.RDF.type, skos.Concept), *related.intersection(graph.subjects(skos.prefLabel))}
    concepts = sorted((described or related) - deprecated)
    if not concepts:
        raise InputError("it has no skos:Concept. Of RDF, only SKOS is read; an OWL ontology can be converted to OBO")

    language = _language([label for concept in concepts for label in graph.objects(concept, skos.prefLabel)], language)
    name_of = {concept: str(concept).removeprefix(BASE) for concept in concepts}

    def texts(concept: Any, *properties: Any) -> list[str]:
        found = (text for kind in properties for text in sorted(graph.objects(concept, kind)))
        return [str(text) for text in found if _tag(text) in (language, "")]

    def title(concept: Any) -> str:
        return str(next(iter(texts(concept, skos.prefLabel) or sorted(graph.objects(concept, skos.prefLabel))), ""))

    short_names = [(re.split("[/#]", name)[-1], name) for name in name_of.values()]
    short_names += [(notation, name_of[concept]) for concept in concepts for notation in texts(concept, skos.notation)]
    uses = Counter(short for short, _ in set(short_names))

    live = (edge for edge in edges if edge[0] != edge[1] and name_of.keys() >= set(edge))
    successors = rdflib.DCTERMS.isReplacedBy
    return Hierarchy(
        name_of.values(),
        [(name_of[above], name_of[below]) for above, below in live],
        titles={name: title(concept) for concept, name in name_of.items()},
        aliases={short: name for short, name in short_names if uses[short] == 1},
        synonyms={name: texts(concept, skos.altLabel, skos.hiddenLabel) for concept, name in name_of.items()},
        descriptions={name: " ".join(texts(own, skos.definition, skos.scopeNote)) for own, name in name_of.items()},
        obsolete={str(concept): sorted(map(str, graph.objects(concept, successors))) for concept in deprecated},
    )


def _add_plain_labels(graph: Any, rdflib: Any) -> None:
    """SKOS-XL gives each label an address of its own."""
    extended = rdflib.Namespace(SKOS_XL)
    for kind in ("prefLabel", "altLabel", "hiddenLabel"):
        for concept, text in list(graph.subject_objects(extended[kind] / extended.literalForm)):
            graph.add((concept, rdflib.SKOS[kind], text))


def _edges(graph: Any) -> set[tuple[Any, Any]]:
    """A transitive relation also lists distant ancestors, so it counts only where nothing else gives a parent."""
    direct: set[tuple[Any, Any]] = set()
    ancestors: dict[Any, set[Any]] = {}
    for relation in filter(None, map(_RELATION.search, set(graph.predicates()))):
        for pair in graph.subject_objects(relation.string):
            above, below = pair if relation[1] == "narrower" else pair[::-1]
            if relation[2] != "Transitive":
                direct.add((above, below))
            elif above != below:
                ancestors.setdefault(below, set()).add(above)

    for concept in ancestors.keys() - {below for _, below in direct}:
        distant = set().union(*(ancestors.get(above, ()) for above in ancestors[concept]))
        direct |= {(above, concept) for above in ancestors[concept] - distant}
    return direct


def _parsed(text: str, rdflib: Any) -> Any:
    """From the text, since given a name rdflib would also open URLs."""
    is_xml = re.match(r"\s*<[?!]|\s*<(\w+:)?RDF\b", text)
    if is_xml and re.search(r"<!ENTITY[^>]*(&\w+;|SYSTEM|PUBLIC|[^>]{1000})", text):
        raise InputError("its XML entities refer to other entities or files, which is not read; save it as Turtle")

    complaints: list[logging.LogRecord] = []
    logger: Any = logging.getLogger("rdflib.term")
    logger.addFilter(complaints.append)  # which returns None, and so drops them
    try:
        return rdflib.Graph().parse(data=text, format="xml" if is_xml else "turtle", publicID=BASE)
    except Exception as error:  # each of rdflib's parsers raises its own kinds
        raise InputError(
            f"not valid {'RDF/XML' if is_xml else 'Turtle'}: {' '.join(str(error).split())[:200]}"
        ) from None
    finally:
        logger.removeFilter(complaints.append)
        if complaints:
            log.info("Some addresses or values in the SKOS file are not well formed, and are taken as written.")


def _language(labels: list[Any], wanted: str | None) -> str:
    languages = sorted(set(map(_tag, labels)) - {""})
    chosen = (wanted or (languages[0] if len(languages) == 1 else "en")).lower().partition("-")[0]
    if languages and chosen not in languages:
        raise InputError(
            f"its names are in {some(languages, most=20)}, and not in {chosen!r}; set language to one of them"
        )
    return chosen


def _tag(text: Any) -> str:
    return (getattr(text, "language", None) or "").lower().partition("-")[0]
