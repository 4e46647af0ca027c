"""Hierarchies written a line at a time. Each layout is read only if the file shows the evidence that it needs."""

import itertools
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..._util import limits
from ...errors import InputError
from ...hierarchy import Hierarchy, join_path, split_path
from ..cells import bare_uri
from ..sanity import check_depth, check_flat_labels, check_one_column
from .codes import CODED_LINE, are_codes, parents_by_prefix
from .document import COMMENT, Document, Lines
from .header_line import read_table, read_table_without_header
from .records import Entry, Meaning, from_entries, from_nesting

FIRST_LOOK = 1_000
_NUMBERED = re.compile(r"(\S*\d\S*) - (.+)|(\d+)\s*[\t,;|]\s*\"?(.+?)\"?|(\S+)\s+: (.+)|(\S*\d\S*)\t(.+)")
_BULLET = re.compile(r"[-*+•–—]+|\d{1,3}[.)]")
_INDENT = re.compile(rf"(#+ )|[\s,;│├└─|`]*(({_BULLET.pattern})\s+)?")


class Layout(NamedTuple):
    """`read` gives None without the evidence that it `needs`, unless the user named the layout."""

    needs: str
    read: Callable[[Document], Hierarchy | None]


def read_lines(document: Document) -> Hierarchy:
    format = document.format
    _check_size(document.start(FIRST_LOOK))
    if not document.texts and len(document.lines) < 2:
        raise InputError("it is empty")

    # A header says more than any guess, so it also counts when another layout is named.
    for name in ["table", format] if format else LAYOUTS:
        if (hierarchy := LAYOUTS[name].read(document)) is not None:
            return hierarchy

    needs = "; ".join(f"{name} needs {layout.needs}" for name, layout in LAYOUTS.items() if format in (None, name))
    raise InputError(f"nothing shows how to read it ({needs}). Give it a header, or set its format")


def _check_size(start: Document) -> None:
    """Count the labels of a long file before anything is built."""
    if next(itertools.islice(start.stream_lines(), limits.LABELS, None), None) is None:
        return

    delimiter = _delimiter(start)
    if (
        delimiter in (None, "->")
        or _has_paths(start)
        or any(len(cells) > 2 for _, cells in start.cells(delimiter or ""))
    ):
        limits.check_label_count(line.rpartition("->")[2] for line in start.stream_lines())
    else:
        limits.check_label_count(cell for line in start.stream_lines() for cell in line.split(delimiter))


def _delimiter(document: Document) -> str | None:
    texts = document.texts
    if texts and all("->" in text and "\t" not in text for text in texts):
        return "->"
    if any("\t" in text.strip() for text in texts):
        return "\t"
    return next((mark for mark in ";, " if 2 * sum(mark in text for text in texts) > len(texts)), None)


def _split(document: Document) -> Lines:
    delimiter = _delimiter(document) or "\t"
    if delimiter == "->":
        return [(line, split_path(cells[0], "->") or [""]) for line, cells in document.cells("\t")]
    return [(line, list(map(bare_uri, cells))) for line, cells in document.cells(delimiter)]


def _has_paths(document: Document) -> bool:
    """A tab between two names makes an edge, even where the names are paths."""
    texts = document.texts
    has_edges = _delimiter(document) == "->" or any("\t" in text and not _NUMBERED.fullmatch(text) for text in texts)
    return not has_edges and any(len(split_path(text, document.separator)) > 1 for text in texts)


def _paths(document: Document) -> Hierarchy | None:
    if document.format != "paths" and not _has_paths(document):
        return None

    texts = [text.rstrip(",; ") for text in document.texts]  # a spreadsheet's empty columns
    numbered = list(itertools.dropwhile(lambda match: match is None, map(_NUMBERED.fullmatch, texts)))
    titles = texts[: len(texts) - len(numbered)]
    has_ids = len(numbered) > len(titles) and all(numbered) and not any(document.separator in title for title in titles)

    pairs = [tuple(filter(None, match.groups())) for match in numbered if match] if has_ids else []
    if len({code for code, _ in pairs}) < len(set(pairs)):  # what repeats is a parent, and no id
        return None if "\t" in texts[-1] else Hierarchy.from_paths(texts, document.separator)

    texts = [text for _, text in pairs] or texts
    if document.format != "paths" and document.separator not in ",;|":
        check_one_column([text for text in texts if document.separator in text])

    paths = [split_path(text, document.separator) for text in texts]
    check_depth(paths)
    return Hierarchy.from_paths(paths, aliases={code: join_path(parts) for (code, _), parts in zip(pairs, paths)})


def _codes(document: Document) -> Hierarchy | None:
    """A code and a name on each line. Where the codes show no hierarchy, the labels are flat."""
    is_named = document.format == "codes"
    if document.format != "flat":
        _refuse_lines_without_code(document)

    for pairs, may_be_flat in _code_columns(document):
        codes = [code for _, code, _ in pairs]
        names = [name for _, _, name in pairs]
        if not are_codes(codes) or (are_codes(names) and not is_named) or set(codes) & set(names):
            continue
        if len(set(codes)) < len(codes) * 0.9 and not is_named:
            continue

        parents = {} if document.format == "flat" else parents_by_prefix(codes, is_named)
        if parents or may_be_flat:
            entries = [Entry(f"line {line}", code, name, [parents.get(code, "")]) for line, code, name in pairs]
            return from_entries(entries, all_declared=False)

    return None


def _refuse_lines_without_code(document: Document) -> None:
    """Where most lines make a tree of codes, any other reading would be wrong."""
    matches = [CODED_LINE.fullmatch(text.strip()) for text in document.texts]
    codes = [match[1].replace(" ", "") for match in matches if match]
    if len(codes) < len(matches) <= 2 * len(codes) and len(set(codes)) == len(codes):
        line, cells = document.cells("\t")[matches.index(None)]
        if parents_by_prefix(codes, is_certain=False):
            raise InputError(
                f"line {line}: {' '.join(cells)[:40]!r} has no code, as most lines do; "
                "delete such lines, or start them with '# '"
            )


def _code_columns(document: Document) -> list[tuple[list[tuple[int, str, str]], bool]]:
    """Each way to cut the lines into a code and a name, and whether that way says enough without prefixes."""
    numbers = [line for line, _ in document.cells("\t")]
    ways = []
    if _delimiter(document) in ("\t", ";", ","):
        lines = _split(document)
        if all(len(cells) == 2 or (len(cells) == 3 and "://" in cells[0]) for _, cells in lines):
            ways.append(([(line, cells[0], cells[1]) for line, cells in lines], True))
            ways.append(([(line, cells[1], cells[0]) for line, cells in lines], False))

    for pattern, may_be_flat in [
        (r"(\S+)\s+[-:–]\s+(.+)", True),
        (CODED_LINE.pattern, False),
        (r"([^\s,;]+) +(.+)", False),
    ]:
        matches = [re.fullmatch(pattern, text.strip()) for text in document.texts]
        if all(matches):
            ways.append(([(line, m[1].replace(" ", ""), m[2]) for line, m in zip(numbers, matches) if m], may_be_flat))

    return ways


def _edges(document: Document) -> Hierarchy | None:
    delimiter = _delimiter(document)
    lines = _split(document)
    if document.format == "child_first":
        return _from_families([(line, cells[::-1]) for line, cells in lines], is_edges=True)
    if document.format == "edges":
        return _from_families(lines, is_edges=True)

    pairs = [cells for _, cells in lines if len(cells) > 1 and cells[0]]
    is_list = delimiter == " " and any(_BULLET.fullmatch(cells[0]) for cells in pairs)
    if delimiter is None or not pairs or is_list or (delimiter == "\t" and _is_children(lines)):
        return None

    parents = [cells[0] for cells in pairs]
    has_chain = not set(parents).isdisjoint(cells[1] for cells in pairs)
    has_siblings = len(set(parents)) < len(parents)
    if delimiter == " " and not (has_chain and all(len(cells) <= 2 for _, cells in lines)):
        is_sentence = all(cells[0][:1].isupper() and cells[1].islower() for cells in pairs)
        if is_sentence or not has_siblings or any(len(cells) != 2 for _, cells in lines):
            return None
        raise InputError(f"{' '.join(pairs[0])!r} could be an edge or one name; set format to edges or to flat")
    if delimiter == "," and not (has_chain or has_siblings) and any(len(cells) == 1 for _, cells in lines):
        return None

    if has_chain or has_siblings:
        _refuse_header(lines)
    elif any(line[:1].isspace() for line in document.lines[1:]):
        return None

    return _from_families(lines, is_edges=True)


def _refuse_header(lines: Lines) -> None:
    (_, first), *others = lines
    if len(others) > 2 and len(first) == 2 and not any(set(first) & set(cells) for _, cells in others):
        raise InputError(
            f"{first[0]!r} and {first[1]!r} stand nowhere else, and could be a header; "
            "if they are a parent and its child, set format to edges"
        )


def _is_children(lines: Lines) -> bool:
    """In a table of levels, or of edges with a note, parents repeat. In one of ids, only the first column has codes."""
    parents = [cells[0] for _, cells in lines]
    seconds = [cells[1] for _, cells in lines if len(cells) > 1]
    is_table_of_ids = are_codes(parents) and not are_codes(seconds)
    is_ragged = len({len(cells) for _, cells in lines}) > 2 or any(len(cells) > 10 for _, cells in lines)

    repeats = len(parents) - len(set(parents))
    is_wide = any(len(cells) > 2 for _, cells in lines)
    is_table = is_table_of_ids or (not is_ragged and _has_shared_column(lines))
    return is_wide and not is_table and (not repeats or (is_ragged and 10 * repeats < len(parents)))


def _has_shared_column(lines: Lines) -> bool:
    """A column of parents or levels repeats its cells, where few children have two parents."""
    columns = [list(filter(None, column)) for column in itertools.zip_longest(*(cells for _, cells in lines))]
    return any(len(column) > 4 and 3 * len(set(column)) <= 2 * len(column) for column in columns[1:])


def _children(document: Document) -> Hierarchy | None:
    lines = _split(document)
    if document.format == "children" or (_delimiter(document) == "\t" and _is_children(lines)):
        return _from_families(lines, is_edges=False)
    return None


def _from_families(lines: Lines, is_edges: bool) -> Hierarchy:
    """Each line is a parent and then its children, of which an edge list has one."""
    if not lines:
        raise InputError("it is empty")

    line, first = lines[0]
    others = {cell for _, cells in lines[1:] for cell in cells}
    if len(first) == 1 and first[0] not in others and any(len(cells) > 1 for _, cells in lines):
        raise InputError(f"line {line}: {first[0]!r} could be a title or a label; start a title with '# '")

    edges: list[tuple[str | None, str]] = []
    for line, (parent, *children) in lines:
        if is_edges and len(children) > 1:
            raise InputError(
                f"line {line}: expected a parent and a child; found {len(children) + 1} cells. If the file is not an "
                "edge list, give it a header such as id,name,parent or Level 1,Level 2, or set its format"
            )
        edges += [(parent if parent not in ("", child) else None, child) for child in children if child] or [
            (None, parent)
        ]

    return Hierarchy.from_edges(edges)


def _outline(document: Document) -> Hierarchy | None:
    """Indented by spaces, tabs, dashes or Markdown's headings."""
    items = _indented(document.lines)
    indents = {indent for indent, _ in items}
    is_list = len(indents) > 1 or all(line.lstrip()[:2] in ("- ", "* ") for line in document.texts)
    if not items or not (is_list or document.format == "outline"):
        return None

    found = []
    above: list[tuple[int, str]] = []
    for indent, name in items:
        while above and above[-1][0] >= indent:
            above.pop()
        above.append((indent, name))
        limits.check("the depth of an outline", len(above), limits.PATH_DEPTH)
        found.append((tuple(name for _, name in above), "", Meaning()))

    return from_nesting(found, document.path_names)


def _indented(lines: Sequence[str]) -> list[tuple[int, str]]:
    headings = [line for line in lines if re.match(r"#+ ", line)]
    is_markdown = (
        all(line in headings or line.lstrip()[:2] in ("- ", "* ") for line in lines)
        if len(headings) < 10_000
        else False
    )
    uses_headings = len(headings) > 1 and is_markdown

    items = []
    for line in lines:
        start = _INDENT.match(line)
        assert start is not None
        name = line[start.end() :].rstrip(",;:\t ").strip('"')
        if name and (uses_headings or not COMMENT.match(line)):
            items.append((len(start[1]) - 100 if start[1] else _width(start), name))

    return items


def _width(indent: re.Match[str]) -> int:
    """An item's number counts as one dash, so that 10 is not below 9."""
    return len(re.sub(r"\d+[.)]", "-", indent[0]).expandtabs(4))


def _flat(document: Document) -> Hierarchy | None:
    if document.format == "flat":
        return _codes(document) or Hierarchy(document.texts)
    if not document.texts or _delimiter(document) in ("\t", ";") or all("|" in text for text in document.texts):
        return None

    check_flat_labels(document.texts, path_option="separator", literal_option="format to flat")
    return Hierarchy.from_edges((None, bare_uri(text)) for text in document.texts)


# From the strongest evidence to the weakest.
LAYOUTS = {
    "table": Layout("a header that names its columns", read_table),
    "paths": Layout("the separator between levels", _paths),
    "bare_table": Layout("ids, and a column with the id of each row's parent", read_table_without_header),
    "codes": Layout("a code and a name on each line", _codes),
    "edges": Layout("a parent and a child on each line", _edges),
    "children": Layout("a line for each parent, with tabs before its children", _children),
    "outline": Layout("indentation", _outline),
    "flat": Layout("one name a line", _flat),
    "child_first": Layout("to be named", lambda document: _edges(document) if document.format else None),
}
