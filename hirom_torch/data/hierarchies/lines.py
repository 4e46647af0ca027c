"""Hierarchies written a line at a time. Paths, nesting codes and indentation state their structure. A parent with its
children does not, so it needs its format named."""

import re
from collections.abc import Sequence

from ..._util import limits
from ...errors import InputError
from ...hierarchy import Hierarchy, join_path, split_path
from .checks import check_hierarchy
from .codes import are_codes, parents_by_prefix, prefix_parents
from .document import COMMENT, FAMILIES, Document, Line, Unsettled
from .headers import DIRECTED_PAIRS, pick
from .records import Entry, Nested, count_repeats, from_entries, from_nesting, from_paths
from .rows import first_rows, header_of, numbered_rows, rows_below, showing
from .tables import from_rows

_CODE = r"\d+(?:\. ?(?:\d+|-))+|[^\s,;|]*\d[^\s,;|]*|[A-Z]{1,3}\.?|[a-z]+://[^\s,;|]+"
_CODE_FIRST = re.compile(rf'({_CODE})(?:\s+[-:–]\s+|\s*[\t,;|]\s*|\s+)"?(.+?)"?')
_CODE_LAST = re.compile(rf'"?(.+?)"?\s*[\t,;|]\s*({_CODE})')
_BETWEEN_CELLS = [re.compile(mark) for mark in (r",(?! )|, \d+$", ";", r"\|", "\t", "->")]
_BULLET = re.compile(r"([-*+•–—]+|\d{1,3}[.)])\s+")
_INDENT = re.compile(rf"(#+ )|[\s,;│├└─|`]*({_BULLET.pattern})?")
LINE_FORMATS = (
    ". If a line is a parent and a child, set format to edges; a child and a parent, to child_first; "
    "a parent and all its children, to children; one label, to flat"
)

Texts = Sequence[tuple[int, str]]


def read_lines(document: Document) -> Hierarchy:
    if not document.head and len(list(document.lines())) < 2:
        raise InputError("it is empty")
    document.check_size()

    header = header_of(document) if document.head else None
    has_only_sides = pick([first for first, _ in DIRECTED_PAIRS], header[1]) if header else document.format in FAMILIES
    with showing(lambda: first_rows(document)):
        return check_hierarchy(_read(document, header), document.format, has_direction=not has_only_sides)


def _read(document: Document, header: Line | None) -> Hierarchy:
    columns = document.named_columns
    if columns and all(isinstance(column, int) for column in columns):
        return from_rows(numbered_rows(document), document)
    if header and (columns or sum(map(bool, header[1])) > 1):
        return from_rows(rows_below(header, document), document)
    if columns or document.format == "table":
        raise Unsettled(f"no header has the columns {columns}" if columns else "it has no header that is known")

    start = header[0] if header else 0
    if document.format in FAMILIES:
        return _families([line for line in document.cells if line[0] > start], document.format)

    texts = [text for text in document.texts if text[0] > start]
    if broken := next((number for number, text in texts if "\n" in text), None):
        raise InputError(f"line {broken}: a quotation mark joins it with the next lines; close it, or double it")

    found = _paths(texts, document) or _codes(texts, document) or _outline(document, start) or _flat(texts, document)
    _refuse_title(texts, found, document)
    return found


def _paths(texts: Texts, document: Document) -> Hierarchy | None:
    separator = document.separator
    without_arrows = (text for _, text in texts if "->" not in text.replace(separator * 2, ""))
    nested = [text for text in without_arrows if len(split_path(text, separator)) > 1]
    if document.format != "paths" and (document.format or len(nested) * 20 <= len(texts) or not nested):
        return None

    # A title may stand above lines that all have ids.
    matches = [_CODE_FIRST.fullmatch(text) for _, text in texts]
    numbered = matches[bool(matches) and not matches[0] and separator not in texts[0][1] :]
    pairs = [(match[1], match[2]) for match in numbered if match and not match[2].startswith(separator)]
    has_ids = len(pairs) == len(numbered) > 1 and len(dict(pairs)) == len(set(pairs))

    paths = [path for _, path in pairs] if has_ids else [text for _, text in texts]
    nested = [path for path in paths if separator in path]
    marks = [mark for mark in _BETWEEN_CELLS if len(nested) > 1 and not mark.search(separator) and not document.format]
    if any("\t" in path.strip() for path in paths) or any(all(map(mark.search, nested)) for mark in marks):
        raise Unsettled(f"lines such as {paths[-1][:80]!r} have several columns, and no header that is known")

    split = [split_path(path, separator) for path in paths]
    return from_paths(split, {code: join_path(parts) for (code, _), parts in zip(pairs, split)} if has_ids else None)


def _codes(texts: Texts, document: Document) -> Hierarchy | None:
    """A code on each line, before or after its name. Codes that do not nest are the ids of a flat list."""
    if document.format not in (None, "codes", "flat") or not texts:
        return None

    lines = [text.strip() for _, text in texts]
    code_first = [(m[1].replace(" ", ""), m[2]) if (m := _CODE_FIRST.fullmatch(line)) else None for line in lines]
    code_last = [(m[2], m[1]) if (m := _CODE_LAST.fullmatch(line)) else None for line in lines]
    alone = [(line, "") if re.fullmatch(_CODE, line) else None for line in lines]

    for way in (alone, code_first, code_last):
        codes, names = zip(*filter(None, way)) if any(way) else ((), ())
        further = {cell for name in names for cell in name.split("\t")[1:]}  # where Annif has its notation
        has_columns = further and not (further.isdisjoint(codes) and all("://" in code for code in codes))
        may_be_edges = not set(codes).isdisjoint(names) or (are_codes(names) and len(set(names)) < len(names))
        is_doubtful = may_be_edges or len(set(codes)) < 0.9 * len(codes)
        if not are_codes(codes) or has_columns or (is_doubtful and document.format != "codes"):
            continue

        if None in way:
            _refuse_uncoded(texts[way.index(None)], codes, document)
            continue

        parents = {} if document.format == "flat" else parents_by_prefix(codes, document.format == "codes")
        is_numbered_list = all(re.fullmatch(r"\d+[.)]", code) for code in codes)
        if not (parents or (way is code_first and not is_numbered_list)):
            continue

        wide = sum(len(cells) > 2 and cells[0] in codes for _, cells in document.head)
        if document.delimiter != "\t" and wide > (len(document.head) / 2 if parents else 0):
            return None  # a table without a header

        seconds = [name.partition(" ")[0] for name in names]
        if not (parents or document.format) and are_codes(seconds) and 2 * len(prefix_parents(seconds)) > len(seconds):
            raise Unsettled(f"codes such as {seconds[-1]!r} nest, and stand after others; put them first")

        named = zip(texts, codes, (name.partition("\t")[0] for name in names))
        entries = [Entry(f"line {number}", code, name, [parents.get(code, "")]) for (number, _), code, name in named]
        return from_entries(entries, all_declared=False)

    if document.format == "codes":
        raise Unsettled("its lines are not each a code and a name")
    return None


def _refuse_uncoded(line: tuple[int, str], codes: Sequence[str], document: Document) -> None:
    """Where some lines make a tree of codes, any other reading would be wrong."""
    nested = prefix_parents(codes)
    if len(nested) >= max(2, len(codes) / 2) and 10 * len(codes) > len(document.texts) and document.format != "flat":
        raise InputError(
            f"line {line[0]}: {line[1][:40]!r} has no code, as other lines do; "
            "delete such lines, or start them with '# '. If the labels have no hierarchy, set format to flat"
        )


def _outline(document: Document, start: int) -> Hierarchy | None:
    """Indented by spaces, tabs, dashes or Markdown's headings."""
    lines = [line for number, line in document.lines() if number > start]
    items = _indented(lines)
    has_bullets = all(_BULLET.match(line.strip()) for line in lines if line[0] != "#")
    is_list = has_bullets or len({indent for indent, _ in items}) > 1
    if not items or not (document.format == "outline" or (is_list and not document.format)):
        return None

    marks = {"\t", *(mark for line in lines if (mark := line[0]) in ",;|")}
    if crowded := next((name for _, name in items if name[0] != '"' and marks.intersection(name)), None):
        raise Unsettled(f"lines such as {crowded[:80]!r} have several columns, and no header that is known")

    found = []
    above: list[tuple[int, str]] = []
    for indent, name in items:
        while above and above[-1][0] >= indent:
            above.pop()
        above.append((indent, name.strip('"')))
        limits.check("the depth of an outline", len(above), limits.PATH_DEPTH)
        found.append(Nested(tuple(name for _, name in above)))

    return from_nesting(found, document.path_names)


def _indented(lines: Sequence[str]) -> list[tuple[int, str]]:
    headings = sum(bool(re.match(r"#+ ", line)) for line in lines)
    uses_headings = headings > 1 and all(re.match(r"#+ |\s*[-*] ", line) for line in lines)

    items = []
    for line in lines:
        start = _INDENT.match(line)
        assert start is not None
        name = line[start.end() :].rstrip(",;:\t ")
        if name and (uses_headings or not COMMENT.match(line)):
            # An item's number counts as one dash, so that 10 is not below 9.
            width = len(re.sub(r"\d+[.)]", "-", start[0]).expandtabs(4))
            items.append((len(start[1]) - 100 if start[1] else width, name))

    return items


def _flat(texts: Texts, document: Document) -> Hierarchy:
    names = [text for _, text in texts]
    has_cells = any(2 * sum(map(bool, map(mark.search, names))) > len(names) for mark in _BETWEEN_CELLS)
    if any("\t" in name for name in names) or (document.format != "flat" and (has_cells or _may_be_edges(names))):
        is_table = len(widths := {len(cells) for _, cells in document.head}) == 1 and min(widths) > 2
        raise Unsettled(f"no header says what its columns hold{'' if is_table else LINE_FORMATS}")
    count_repeats(len(names) - len(set(names)))
    return Hierarchy(names)


def _may_be_edges(names: Sequence[str]) -> bool:
    """Two words, or two parts around a comma, of which the first comes again as a name's would not."""
    for mark in (",", None):
        pairs = [parts for name in names if len(parts := [part.strip() for part in name.split(mark)]) > 1]
        firsts = {pair[0] for pair in pairs}
        are_most = 5 * sum(len(pair) == 2 or bool(mark) for pair in pairs) > 4 * len(names)
        has_chain = are_most and any(pair[1] in firsts for pair in pairs)
        are_phrases = all(pair[0][:1].isupper() and pair[1].islower() for pair in pairs)
        are_all_pairs = len(pairs) == len(names) and all(len(pair) == 2 or mark for pair in pairs)
        if has_chain or (are_all_pairs and len(firsts) < len(pairs) and not are_phrases):
            return True
    return False


def _refuse_title(texts: Texts, hierarchy: Hierarchy, document: Document) -> None:
    """A first line that only a blank line parts from the others, and that has nothing below it."""
    numbers = [number for number, _ in texts]
    is_apart = len(texts) > 3 and numbers[1] > numbers[0] + 1 and numbers[-1] - numbers[1] == len(texts) - 2
    if is_apart and not document.format and texts[0][1] in hierarchy.names and not hierarchy.children(texts[0][1]):
        raise InputError(f"line {numbers[0]}: {texts[0][1]!r} could be a title or a label; start a title with '# '")


def _families(lines: Sequence[Line], format: str) -> Hierarchy:
    """Each line is a parent and then its children, of which an edge list has one."""
    if not lines:
        raise InputError("it is empty")

    number, first = lines[0]
    others = {cell for _, cells in lines[1:] for cell in cells}
    if len(first) == 1 and first[0] not in others and lines[1:] and all(len(cells) > 1 for _, cells in lines[1:]):
        raise InputError(f"line {number}: {first[0]!r} could be a title or a label; start a title with '# '")

    edges: list[tuple[str | None, str]] = []
    for number, cells in lines:
        if format != "children" and len(cells) > 2:
            raise Unsettled(f"line {number}: expected a parent and a child; found {len(cells)} cells")

        parent, *children = cells[::-1] if format == "child_first" else cells
        own = [(parent if parent not in ("", child) else None, child) for child in children if child]
        edges += own or [(None, parent)]

    count_repeats(len(edges) - len(set(edges)))
    return Hierarchy.from_edges(edges)
