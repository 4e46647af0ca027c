"""Signs in a finished hierarchy that its file was misread, whichever reader gave it."""

import re
import unicodedata

import numpy as np

from ...errors import InputError, some
from ...hierarchy import Hierarchy, split_path
from .codes import are_codes

FIELD_NAMES = {
    *("id", "name", "parent", "parent_id", "children", "subcategories", "edges", "links", "nodes"),
    *("description", "definition", "synonyms", "slug", "url", "count"),
}
UPSIDE_DOWN_TOPS = 4
ODD_ONLY_CHILDREN = 4  # a small example may have so many, and no siblings among its leaves
CONVERT = "convert it to a table with the columns parent and child, or set its format if the labels are right"
_MARKUP = re.compile(r"""[\[{]\s*["'\[{]|</|<[a-z]+ \w+=|.*(\w:\w+ .* [;.]$|\t.*\t|\x00)|([-=_*~#])\2{3,}$""")


def check_hierarchy(hierarchy: Hierarchy) -> None:
    """For one whose file did not say how to read it, and nor did the user."""
    child_counts = np.diff(hierarchy.structure.child_start)
    parent_counts = np.diff(hierarchy.structure.parent_start)
    _check_names(hierarchy, child_counts, parent_counts)
    _check_direction(hierarchy, child_counts, parent_counts)
    _check_siblings(hierarchy, child_counts, parent_counts)
    _check_alike(hierarchy, child_counts, parent_counts)
    _check_paths_at_top(hierarchy, parent_counts)


def _check_alike(hierarchy: Hierarchy, child_counts: np.ndarray, parent_counts: np.ndarray) -> None:
    """Two spellings of one name split its branch. In different places, they are evidently two labels."""
    first: dict[str, int] = {}
    for label, name in enumerate(hierarchy.names):
        other = first.setdefault(_bare(name), label)
        if other == label or not (child_counts[label] or child_counts[other]):
            continue

        parents = hierarchy.structure.main_parent
        if not parent_counts[other] or parents[other] == parents[label]:
            raise InputError(
                f"{hierarchy.names[other]!r} and {name!r} differ only in letter case, spacing or a period; "
                "spell them alike, or set the file's format if they are two labels"
            )


def _bare(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split()).rstrip(".")


def _check_names(hierarchy: Hierarchy, child_counts: np.ndarray, parent_counts: np.ndarray) -> None:
    if markup := list(filter(_MARKUP.match, hierarchy.names[:10_000])):
        raise InputError(f"{markup[0][:80]!r} would be a label, and looks like markup or data; {CONVERT}")

    shared = {hierarchy.names[label] for label in np.flatnonzero((parent_counts > 1) & (child_counts > 0))}
    if fields := shared & FIELD_NAMES:
        raise InputError(f"{some(sorted(fields))} would be labels, and look like the names of fields; {CONVERT}")


def _check_direction(hierarchy: Hierarchy, child_counts: np.ndarray, parent_counts: np.ndarray) -> None:
    tops = int((parent_counts == 0).sum())
    if tops >= max(UPSIDE_DOWN_TOPS, 2 * (child_counts == 0).sum()) and child_counts.max() == 1:
        parent, child = hierarchy.edges[0]
        raise InputError(
            f"it seems upside down: {parent!r} would be above {child!r}, and no label would have two children. "
            "If children come first, set format to child_first; if it is right, set format to what it is, such as edges"
        )


def _check_siblings(hierarchy: Hierarchy, child_counts: np.ndarray, parent_counts: np.ndarray) -> None:
    """Where an id, a count or a description was taken for a label, no leaf has a sibling."""
    is_leaf = child_counts == 0
    above_leaves = hierarchy.structure.parents[np.repeat(is_leaf, parent_counts)]
    if len(above_leaves) < max(ODD_ONLY_CHILDREN, is_leaf.sum() / 2) or child_counts[above_leaves].max() > 1:
        return

    if are_codes(hierarchy.names):
        return

    parent = hierarchy.names[above_leaves[0]]
    (child,) = hierarchy.children(parent)
    raise InputError(
        f"no leaf has a sibling: {child[:60]!r} is alone below {parent[:60]!r}, and so on. If ids, counts or "
        "descriptions stand beside the labels, make it a table with a header such as id,name,description or id,path; "
        "if it is right, set its format"
    )


def _check_paths_at_top(hierarchy: Hierarchy, parent_counts: np.ndarray) -> None:
    """As where parents are given by their paths, and the labels themselves by their names."""
    tops = {hierarchy.titles[label] for label in np.flatnonzero(parent_counts == 0)}
    if cut_off := sorted(top for top in tops if len(parts := split_path(top)) > 1 and parts[0] in tops):
        raise InputError(
            f"{cut_off[0]!r} would be one name at the top; if it is a path, give each label's whole path in a column "
            "called path, and no column of parents; if it is a name, set the file's format"
        )
