"""Hierarchy files. One that does not state its structure is refused, and the user says what its columns hold."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from ..._util.files import PathLike, extension, opening_text
from ..._util.progress import log
from ...errors import InputError, some
from ...hierarchy import PATH_SEPARATOR, Hierarchy
from ..arff import read_arff_hierarchy
from ..line_formats import LIBSVM_LINE
from .checks import check_hierarchy
from .document import FAMILIES, Document, HoldsData, Reading, Unsettled
from .headers import DIRECTED_PAIRS, pick
from .lines import read_lines
from .nested import read_nested, records_in
from .obo import read_obo
from .rows import Row, header_of, rows_of_frame, unsettled_rows, with_examples
from .skos import read_skos
from .tables import from_rows

__all__ = ["FORMATS", "HoldsData", "read_hierarchy"]

SYNTAXES = ("json", "yaml", "obo", "arff", "skos")
FORMATS = ("table", "paths", "codes", "outline", "flat", *FAMILIES, *SYNTAXES)
TABLE_FORMATS = ("table", "paths", "codes", "flat", "edges")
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
    "LIBSVM rows": LIBSVM_LINE,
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
    path = path.to_pandas() if hasattr(type(path), "to_pandas") else path  # type: ignore[union-attr, operator]
    frame, path = (path, "the DataFrame") if isinstance(path, pd.DataFrame) else (None, path)
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"a hierarchy is read from a file or a DataFrame; found {type(path).__name__}")
    if frame is None and not Path(path).is_file():
        raise InputError(f"{path} {'is not a file' if Path(path).exists() else 'does not exist'}")
    if frame is not None and (sheet or language or path_names or format not in (None, *TABLE_FORMATS)):
        raise InputError(f"a DataFrame takes no sheet, language or path_names, and the formats {some(TABLE_FORMATS)}")

    levels = [level_columns] if isinstance(level_columns, str | int) else level_columns or ()
    columns = (id_column, parent_column, name_column, levels, parent_separator)
    document = Document(path, encoding, sheet, format, path_names, separator, *columns)
    try:
        is_named = format is not None or frame is not None
        syntax = format if format in SYNTAXES else _syntax_of(path, encoding, is_named)
        if namespace and syntax not in ("obo", "json"):
            raise InputError("it is not an OBO file, and only those have namespaces")

        own_rows = None if frame is None else rows_of_frame(frame)
        try:
            hierarchy, repeated = _read(document, syntax, namespace, language, own_rows)
        except Unsettled as error:
            rows = own_rows or (records_in(document, syntax) if syntax else unsettled_rows(document))
            raise InputError(with_examples(str(error), rows)) from None

        if repeated or hierarchy.obsolete:
            counts = f"{len(hierarchy):,} labels; {repeated:,} more records repeat one, and {len(hierarchy.obsolete):,}"
            log.info("%s has %s are retired.", Path(path).name, counts)
        return hierarchy if subtree is None else _below(hierarchy, subtree)
    except InputError as error:
        error.args = (str(error) if str(path) in str(error) else f"{path}: {error}",)
        raise error from None


def _read(
    document: Document, syntax: str | None, namespace: str | None, language: str | None, rows: list[Row] | None
) -> Reading:
    if rows is not None:
        reading = from_rows(rows, document)
        check_hierarchy(reading.hierarchy, document, has_direction=True)
        return reading
    if syntax == "obo":
        return Reading(read_obo(document.path, namespace, document.encoding))
    if syntax == "skos":
        return Reading(read_skos(document.path, language, document.encoding))
    if syntax == "arff":
        return Reading(read_arff_hierarchy(document.path, document.encoding))

    reading = read_nested(document, syntax, namespace) if syntax else read_lines(document)
    header = [] if syntax or not document.head else (header_of(document) or (0, []))[1]
    has_only_sides = pick([first for first, _ in DIRECTED_PAIRS], header) if header else document.format in FAMILIES
    check_hierarchy(reading.hierarchy, document, not has_only_sides)
    return reading


def _syntax_of(path: PathLike, encoding: str, is_named: bool) -> str | None:
    """None for a file of lines or cells, which it is if the user has named such a format."""
    if extension(path) in (*BY_EXTENSION, ".xlsx"):
        return BY_EXTENSION.get(extension(path))

    if extension(path) == ".parquet":
        raise InputError("read it with pandas, and give read_hierarchy the DataFrame")

    opening = "" if is_named else opening_text(path, encoding)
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
