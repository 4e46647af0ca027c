"""Hierarchy files. A file is read only on evidence of what it is, and the result must pass `shape`."""

import re
from collections.abc import Sequence
from pathlib import Path

from ..._util.files import PathLike, extension, opening_text
from ...errors import InputError
from ...hierarchy import PATH_SEPARATOR, Hierarchy
from ..arff import read_arff_hierarchy
from ..options import ReadOptions
from .columns import Columns
from .document import Document
from .header_line import advice_for_table
from .lines import LAYOUTS, read_lines
from .nested import read_nested
from .obo import read_obo
from .shape import check_hierarchy
from .skos import read_skos
from .tables import HoldsData

__all__ = ["FORMATS", "HoldsData", "read_hierarchy"]

FORMATS = (*LAYOUTS, "json", "yaml", "obo", "arff", "skos")
BY_EXTENSION = {
    ".json": "json",
    **dict.fromkeys([".yaml", ".yml"], "yaml"),
    ".obo": "obo",
    **dict.fromkeys([".arff", ".harff"], "arff"),
    **dict.fromkeys([".ttl", ".rdf", ".nt", ".n3", ".skos"], "skos"),
}

# How a file of each syntax starts, whatever its name.
SIGNATURES = {
    "skos": r"(?ms)^\s*(@prefix|@base|PREFIX) |<rdf:RDF|^<\S+> <\S+> .+? \.$",
    "obo": r"(?m)^(format-version:|\[Term\])",
    "arff": r"(?mi)^@(relation|attribute) ",
    "json": r'\A\s*[\[{][\s\[{]*"',
}
DATA_SIGNATURES = {
    "FASTA sequences": r"\A\s*>.*\n[A-Za-z*-]+\s*\n",
    "GAF annotations": r"(?m)\A!gaf-version|^([^\t\n]*\t){4}GO:\d{7}(\t[^\t\n]*){10}",
    "fastText lines": r"__label__",
    "Annif documents": r"(?m)^[^<\t\n][^\t\n]*\t<\w+:\S+>( <\w+:\S+>)+$",
}
OTHER_SIGNATURES = {
    "XML that is not SKOS": r"\A\s*<[?!]?[A-Za-z][\w-]*(:\w+)?(\s|>)",
    "a Newick tree": r"\A(#NEXUS|\s*\((\s*\(|[^()\n]*,[^()\n]*[(:]|.*\)[^()]*;\s*\Z))",
    "a Graphviz or Mermaid graph": r"\A\s*((strict )?(di)?graph\b.*\{|(graph|flowchart) (TD|TB|LR|RL|BT)\b)",
    "a Markdown table": r"(?m)^\|[ :]*-{3}",
}


def read_hierarchy(
    path: PathLike,
    format: str | None = None,
    *,
    subtree: str | None = None,
    namespace: str | None = None,
    path_names: bool = False,
    separator: str = PATH_SEPARATOR,
    encoding: str = "utf-8-sig",
    language: str | None = None,
    sheet: str | None = None,
    id_column: str | int | None = None,
    parent_column: str | int | None = None,
    name_column: str | int | None = None,
    level_columns: Sequence[str | int] | None = None,
    parent_separator: str | None = None,
) -> Hierarchy:
    """Read a hierarchy from a file, which may be gzipped.

    Args:
        path: The file.
        format: table, paths, codes, flat, edges, child_first, children, outline, json, yaml, obo, arff or skos,
            if the file does not show which it is.
        subtree: Keep only this label and those below it.
        namespace: For OBO and OBO-graph JSON, keep only this namespace.
        path_names: For outlines and nested JSON and YAML, name labels by their paths, so that a repeated name is
            several labels and not one label with several parents.
        separator: What stands between the levels of a path.
        encoding: The encoding of the file.
        language: For SKOS, the language of names and notes. Default: English, or the only one there is.
        sheet: For a workbook, the worksheet to read.
        id_column: For a table or records, the column that identifies a label. Without a header, columns go by
            their numbers, from 1.
        parent_column: The column of parents.
        name_column: The column of display names.
        level_columns: One column for each level, from the top down, in place of parent_column.
        parent_separator: What stands between several parents in a cell.

    Returns:
        The hierarchy, with whatever names, synonyms and descriptions the file gives.

    >>> _ = Path("shop.txt").write_text("Home\\n  Knives\\nTea")
    >>> read_hierarchy("shop.txt").edges
    (('Home', 'Knives'),)
    """
    if format not in (None, *FORMATS):
        raise InputError(f"the hierarchy's format must be one of {', '.join(FORMATS)}; found {format!r}")
    if not Path(path).is_file():
        raise InputError(f"{path} {'is not a file' if Path(path).exists() else 'does not exist'}")

    columns = Columns(id_column, parent_column, name_column, level_columns or (), parent_separator)
    options = ReadOptions(path_separator=separator, encoding=encoding, sheet=sheet)
    document = Document(path, options, format, path_names, columns)

    try:
        syntax = format or _syntax_of(path, encoding)
        if namespace and syntax not in ("obo", "json"):
            raise InputError("it is not an OBO file, and only those have namespaces")

        if syntax == "obo":
            hierarchy = read_obo(path, namespace, encoding)
        elif syntax == "skos":
            hierarchy = read_skos(path, language, encoding)
        elif syntax == "arff":
            hierarchy = read_arff_hierarchy(path, encoding)
        elif syntax in ("json", "yaml"):
            hierarchy = read_nested(document, syntax, namespace)
        else:
            hierarchy = _of_lines(document)

        if format is None and syntax in ("json", "yaml"):
            check_hierarchy(hierarchy)
        return hierarchy if subtree is None else _below(hierarchy, subtree)
    except InputError as error:
        raise type(error)(str(error) if str(path) in str(error) else f"{path}: {error}") from None


def _of_lines(document: Document) -> Hierarchy:
    try:
        hierarchy = read_lines(document)
        if not (document.format or document.columns.given):
            check_hierarchy(hierarchy)
        return hierarchy
    except InputError as error:
        if isinstance(error, HoldsData) or "above the limit" in str(error) or str(document.path) in str(error):
            raise
        raise InputError(f"{error}{advice_for_table(document)}") from None


def _syntax_of(path: PathLike, encoding: str) -> str | None:
    """None for a file of lines or cells."""
    if extension(path) in (*BY_EXTENSION, ".xlsx"):
        return BY_EXTENSION.get(extension(path))

    opening = opening_text(path, encoding)
    for what, signature in DATA_SIGNATURES.items():
        if re.search(signature, opening):
            raise HoldsData(f"it holds {what}, and no hierarchy")

    syntax = next((name for name, signature in SIGNATURES.items() if re.search(signature, opening)), None)
    for what, signature in OTHER_SIGNATURES.items():
        if syntax is None and re.search(signature, opening):
            raise InputError(
                f"it is {what}, which is not read; convert it to a table with the columns parent and child"
            )
    return syntax


def _below(hierarchy: Hierarchy, top: str) -> Hierarchy:
    kept = {hierarchy.names[hierarchy.index(top)]}
    edges = []
    for parent, child in hierarchy.edges:  # they come level by level
        if parent in kept:
            kept.add(child)
            edges.append((parent, child))

    return hierarchy.replace(names=[name for name in hierarchy.names if name in kept], edges=edges)
