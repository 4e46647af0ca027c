"""Hierarchy files. One that does not state its structure is refused, and the user says what its columns hold."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

import pandas as pd

from ..._util.files import PathLike, extension, opening_text
from ..._util.progress import log
from ...errors import InputError, some
from ...hierarchy import PATH_SEPARATOR, Hierarchy, join_path
from ..arff import read_arff_hierarchy
from ..frames import is_text
from ..line_formats import FASTTEXT_PREFIX, format_shown
from .checks import CONVERT, check_hierarchy
from .document import FAMILIES, Document, HoldsData
from .lines import read_lines
from .nested import read_nested
from .obo import read_obo
from .rows import rows_of_frame, showing
from .skos import read_skos
from .tables import from_rows

__all__ = ["FORMATS", "HoldsData", "read_hierarchy"]

Source: TypeAlias = PathLike | pd.DataFrame

SYNTAXES = ("json", "yaml", "obo", "arff", "skos")
TABLES = ("text", "xlsx", "DataFrame", "json", "yaml")
FORMATS = ("table", "paths", "codes", "outline", "flat", *FAMILIES, *SYNTAXES)
SYNTAXES_OF = {  # for each option that not all take
    "namespace": ("obo", "json"),
    "language": ("skos",),
    "sheet": ("xlsx",),
    "encoding": ("text", *SYNTAXES),
    **dict.fromkeys(["id_column", "parent_column", "name_column", "level_columns", "parent_separator"], TABLES),
}
TABLE_FORMATS = ("table", "paths", "codes", "flat", "edges")
BY_EXTENSION = {
    ".json": "json",
    ".xlsx": "xlsx",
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
OTHER_SIGNATURES = {
    "XML that is not SKOS": r"\A\s*<[?!]?[A-Za-z][\w-]*(:\w+)?(\s|>)",
    "a Newick tree": r"\A(#NEXUS|\s*\((\s*\(|[^()\n]*,[^()\n]*[(:]|.*\)[^()]*;\s*\Z))",
    "a Graphviz or Mermaid graph": r"\A\s*((strict )?(di)?graph\b.*\{|(graph|flowchart) (TD|TB|LR|RL|BT)\b)",
    "a Markdown table": r"(?m)^\|[ :]*-{3}",
}


def read_hierarchy(
    path: PathLike | pd.DataFrame,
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
    """Read a hierarchy from a file, which may be gzipped, or from a DataFrame.

    Args:
        path: The file; or a DataFrame, which is read like a table with a header.
        format: table, paths, codes, flat, edges, child_first, children, outline, json, yaml, obo, arff or skos,
            if the file does not show which it is. Without a header, edges, child_first and children must be named.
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
        level_columns: One column for each level, from the top down, in place of parent_column. A sole one holds paths.
        parent_separator: What stands between several parents in a cell.

    Returns:
        The hierarchy, with whatever names, synonyms and descriptions the file gives.

    >>> _ = Path("shop.txt").write_text("Home\\n  Knives\\nTea")
    >>> read_hierarchy("shop.txt").edges
    (('Home', 'Knives'),)
    >>> read_hierarchy(pd.DataFrame({"aisle": ["Home"], "shelf": ["Knives"]}), level_columns=["aisle", "shelf"]).names
    ('Home', 'Home > Knives')
    """
    if format not in (None, *FORMATS):
        raise InputError(f"the hierarchy's format must be one of {', '.join(FORMATS)}; found {format!r}")
    source = path.to_pandas() if hasattr(type(path), "to_pandas") else path  # type: ignore[union-attr, operator]
    path = "the DataFrame" if isinstance(source, pd.DataFrame) else source
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"a hierarchy is read from a file or a DataFrame; found {type(path).__name__}")

    levels = [level_columns] if isinstance(level_columns, str | int) else level_columns or ()
    columns = (id_column, parent_column, name_column, levels, parent_separator)
    document = Document(path, format, encoding, sheet, path_names, separator, *columns)

    try:
        hierarchy = _read(source, document, namespace, language)
        if path_names and not all(child.startswith(join_path([parent, ""])) for parent, child in hierarchy.edges):
            raise InputError("path_names applies only to outlines and to nested JSON and YAML")
        if hierarchy.obsolete:
            log.info("In the hierarchy, %s records are retired.", f"{len(hierarchy.obsolete):,}")
        return hierarchy if subtree is None else _below(hierarchy, subtree)
    except InputError as error:
        error.args = (str(error) if str(path) in str(error) else f"{path}: {error}",)
        raise error from None


def _read(source: Source, document: Document, namespace: str | None, language: str | None) -> Hierarchy:
    syntax = _syntax_of(source, document.format, document.encoding)
    given = vars(document) | {"namespace": namespace, "language": language}
    for option, syntaxes in SYNTAXES_OF.items():
        if given[option] not in (None, (), "utf-8-sig") and syntax not in syntaxes:
            raise InputError(f"it is read as {syntax}, and {option} applies only to {', '.join(syntaxes)}")

    if isinstance(source, pd.DataFrame):
        rows = rows_of_frame(source)
        with showing(lambda: rows):
            return check_hierarchy(from_rows(rows, document), document.format)
    if syntax == "obo":
        return read_obo(source, namespace, document.encoding)
    if syntax == "skos":
        return read_skos(source, language, document.encoding)
    if syntax == "arff":
        return read_arff_hierarchy(source, document.encoding)
    return read_nested(document, syntax, namespace) if syntax in SYNTAXES else read_lines(document)


def _syntax_of(source: Source, format: str | None, encoding: str) -> str:
    """A file is plain text if the user has named a format of lines or cells, and its extension says nothing else."""
    if isinstance(source, pd.DataFrame):
        if format not in (None, *TABLE_FORMATS):
            raise InputError(f"it takes only the formats {some(TABLE_FORMATS)}")
        return "DataFrame"
    if not Path(source).is_file():
        raise InputError(f"{source} {'is not a file' if Path(source).exists() else 'does not exist'}")

    if extension(source) not in (*BY_EXTENSION, ".csv", ".tsv", ".txt") and not is_text(source, encoding):
        raise InputError("it is not text; read it with pandas, and give read_hierarchy the DataFrame")
    if format or extension(source) in BY_EXTENSION:
        return format if format in SYNTAXES else BY_EXTENSION.get(extension(source), "text")

    opening = opening_text(source, encoding)
    if shown := ("fastText" if FASTTEXT_PREFIX in opening else format_shown(opening)):
        raise HoldsData(f"it holds {shown} data, and no hierarchy")
    if syntax := next((name for name, signature in SIGNATURES.items() if re.search(signature, opening)), None):
        return syntax
    for what, signature in OTHER_SIGNATURES.items():
        if re.search(signature, opening):
            raise InputError(f"it is {what}, which is not read; {CONVERT}")
    return "text"


def _below(hierarchy: Hierarchy, top: str) -> Hierarchy:
    kept = {hierarchy.names[hierarchy.index(top)]}
    edges = []
    for parent, child in hierarchy.edges:  # they come level by level
        if parent in kept:
            kept.add(child)
            edges.append((parent, child))

    return hierarchy.replace(names=[name for name in hierarchy.names if name in kept], edges=edges)
