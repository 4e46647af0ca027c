"""Signs, in a finished hierarchy, that its file was misread."""

import re
import unicodedata

import numpy as np

from ...errors import InputError, some
from ...hierarchy import Hierarchy, split_path
from ..sanity import path_separator_in
from .codes import are_codes
from .document import FAMILIES, Unsettled

FIELD_NAMES = {
    *("id", "name", "parent", "parent_id", "children", "subcategories", "edges", "links", "nodes"),
    *("description", "definition", "synonyms", "slug", "url", "count"),
}
FEWEST_ODD = 4  # a small example may look upside down
CONVERT = "convert it to a table with the columns parent and child"
_MARKUP = re.compile(r"""[\[{]\s*["'\[{]|</|<[a-z]+ \w+=|.*(\w:\w+ .* [;.]$|\t.*\t|\x00)|([-=_*~#])\2{3,}$""")


def check_hierarchy(hierarchy: Hierarchy, format: str | None, has_direction: bool = True) -> Hierarchy:
    """A format that the user names overrules most of these. `has_direction` says whether the file shows what is up."""
    child_counts = np.diff(hierarchy.structure.child_start)
    parent_counts = np.diff(hierarchy.structure.parent_start)
    if not has_direction:
        _check_direction(hierarchy, child_counts, parent_counts)
    if not format or (format in FAMILIES and not has_direction):
        _check_alike(hierarchy, child_counts, parent_counts)
    if not format:
        _check_names(hierarchy, child_counts, parent_counts)
        _check_paths(hierarchy, parent_counts)
    return hierarchy


def _check_direction(hierarchy: Hierarchy, child_counts: np.ndarray, parent_counts: np.ndarray) -> None:
    tops = int((parent_counts == 0).sum())
    has_only_children = child_counts.max() == 1 < parent_counts.max()
    if tops >= FEWEST_ODD and (has_only_children or tops >= 2 * (child_counts == 0).sum()):
        parent, child = hierarchy.edges[0]
        raise InputError(
            f"it seems upside down: {parent!r} would be above {child!r}, and {tops:,} labels at the top. "
            f"The format edges has the parent first, and child_first the child; if this is right, {CONVERT}"
        )


def _check_names(hierarchy: Hierarchy, child_counts: np.ndarray, parent_counts: np.ndarray) -> None:
    if markup := list(filter(_MARKUP.match, hierarchy.names[:10_000])):
        raise InputError(f"{markup[0][:80]!r} would be a label, and looks like markup or data; {CONVERT}")

    shared = {hierarchy.names[label] for label in np.flatnonzero((parent_counts > 1) & (child_counts > 0))}
    if fields := shared & FIELD_NAMES:
        raise InputError(f"{some(sorted(fields))} would be labels, and look like the names of fields; {CONVERT}")


def _check_alike(hierarchy: Hierarchy, child_counts: np.ndarray, parent_counts: np.ndarray) -> None:
    """Two spellings of one name split its branch. In different places, they are evidently two labels."""
    parents = hierarchy.structure.main_parent
    first: dict[str, int] = {}
    for label, name in enumerate(hierarchy.names):
        bare = " ".join(unicodedata.normalize("NFKC", name).casefold().split()).rstrip(".")
        other = first.setdefault(bare, label)
        has_children = child_counts[label] or child_counts[other]
        if other != label and has_children and (not parent_counts[other] or parents[other] == parents[label]):
            raise InputError(
                f"{hierarchy.names[other]!r} and {name!r} differ only in letter case, spacing or a period; "
                "spell them alike; if they are two labels, set the format of a file that has a header or paths"
            )


def _check_paths(hierarchy: Hierarchy, parent_counts: np.ndarray) -> None:
    """As where levels stand apart by another mark, or parents are given by their paths and labels by their names."""
    names = hierarchy.names if not hierarchy.has_titles or not are_codes(hierarchy.names) else hierarchy.titles
    first_ids = set(hierarchy.names[:1_000])
    if any(name.rpartition("/")[0] in first_ids for name in first_ids):  # ids as 1/2/3
        names = hierarchy.names
    found = path_separator_in(names, is_wary=hierarchy.has_titles) if hierarchy.depth == 1 else None
    if found:
        raise InputError(
            f"labels such as {found[1]!r} seem to be paths; set separator to {found[0]!r}, or format to flat"
        )

    tops = {hierarchy.titles[label] for label in np.flatnonzero(parent_counts == 0)}
    if cut_off := sorted(top for top in tops if len(parts := split_path(top)) > 1 and parts[0] in tops):
        raise Unsettled(f"{cut_off[0]!r} would be one name at the top; give each label's whole path in a column path")
