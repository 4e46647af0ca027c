"""What a hierarchy says in words about its labels."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from .core import Hierarchy
from .lookup import join_path, split_path

# Three letters that touch no digit, or two of a script that is written without spaces.
_WORD = re.compile(r"(?<![^\W_])[^\W\d_]{3,}(?![^\W_])|[\u2e80-\ud7af]{2}")


def label_names(hierarchy: Hierarchy) -> list[list[str]]:
    """Each label's own name, without the path above it, and its synonyms."""
    return [[_own_name(hierarchy, label), *synonyms] for label, synonyms in enumerate(hierarchy.synonyms)]


def _own_name(hierarchy: Hierarchy, label: int) -> str:
    title = hierarchy.titles[label]
    return (split_path(title) or [title])[-1] if title == hierarchy.names[label] else title


def has_meaningful_names(hierarchy: Hierarchy) -> bool:
    """Whether most labels are described by words, and not only by codes."""
    texts = zip(label_names(hierarchy), hierarchy.descriptions)
    described = sum(any(map(_WORD.search, [*names, description])) for names, description in texts)
    return 2 * described > len(hierarchy)


def whole_path(hierarchy: Hierarchy, label: int) -> str:
    """For people: the display names from the top down to the label."""
    parts: list[str] = []
    while label >= 0:
        parts.append(_own_name(hierarchy, label))
        label = int(hierarchy.structure.main_parent[label])

    return join_path(parts[::-1] if len(parts) < 12 else [*parts[:-6:-1], "...", *parts[4::-1]])


def distinct_titles(hierarchy: Hierarchy) -> list[str]:
    """Each label's display name, or its whole path where another label has the same one."""
    return _told_apart(hierarchy.titles, hierarchy)


def short_titles(hierarchy: Hierarchy) -> list[str]:
    """Each label's own name without the path above it, unless another label has the same one."""
    return _told_apart([names[0] for names in label_names(hierarchy)], hierarchy)


def _told_apart(names: Sequence[str], hierarchy: Hierarchy) -> list[str]:
    counts = Counter(names)
    return [whole_path(hierarchy, label) if counts[name] > 1 else name for label, name in enumerate(names)]


def labels_by_level(hierarchy: Hierarchy) -> list[int]:
    return np.diff(hierarchy.structure.level_start).tolist()


def example_paths(hierarchy: Hierarchy) -> list[str]:
    """To the first leaf and to the last, which is among the deepest."""
    first_leaf = int(hierarchy.leaves.int().argmax())
    return [whole_path(hierarchy, label) for label in dict.fromkeys([len(hierarchy) - 1, first_leaf])]
