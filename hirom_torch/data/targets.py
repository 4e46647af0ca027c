"""From rows' labels as written to closed sparse targets."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import scipy.sparse

from ..errors import InputError, InputWarning, at, some
from ..hierarchy import PATH_SEPARATOR, Hierarchy, join_path, split_path
from ..hierarchy.lookup import fold
from ..hierarchy.spellings import value_key, whole_number
from ..hierarchy.structure import sparse_rows
from .cells import is_gap
from .options import as_list
from .rows import Rows
from .sanity import check_data_labels, check_depth, check_not_levels, check_not_printed

MISSING_VALUES = "missing values (literal_labels would keep them)"
ELSEWHERE = "belonging to another namespace"
UNKNOWN = "unknown"
FEW_SLIPS = 4  # rows in another letter case
SLIP_SHARE = 0.2
SURE_GAPS = ("nan", "NaN", "null", "NULL")  # as programs print them
FEW_GAPS = 2
FEW_GAPS_SHARE = 0.02


class Targets(NamedTuple):
    closed: scipy.sparse.csr_array
    unknown: Counter[str]  # how often each label that the hierarchy lacks was met


def hierarchy_of(rows: Rows) -> Hierarchy:
    """The hierarchy that the file declares, or else the tree of the rows' paths."""
    if rows.hierarchy:
        return rows.hierarchy

    lists = [labels for _, labels in _labelled(rows)]
    counts = Counter(label for labels in lists for label in labels)
    check_depth(map(split_path, counts))

    # A folder's name is one label, whatever it holds.
    options = rows.schema.options
    if not options.literal_labels and (rows.schema.columns or rows.schema.kind != "image"):
        check_not_printed(counts)

        if options.literal_labels is None:
            _refuse_doubtful_gaps(counts, len(rows))

        counts = _renamed(counts, _without_missing)

        # Where all numbers are whole, 10.0 is how a program printed 10.
        if not any("." in whole_number(part) for own in counts for part in split_path(own) if part[0].isdecimal()):
            counts = _renamed(counts, partial(_each_part, whole_number))

        check_data_labels(counts)
        has_own_columns = options.label_columns or len(as_list(options.label_column)) > 1
        if not (has_own_columns or any(PATH_SEPARATOR in label for label in counts)):
            check_not_levels(lists)
    return _tree_of(counts, options.literal_labels)


def _each_part(change: Callable[[str], str], label: str) -> str:
    parts = split_path(label)
    return label if (changed := list(map(change, parts))) == parts else join_path(changed)


def _renamed(counts: Counter[str], rename: Callable[[str], str]) -> Counter[str]:
    merged: Counter[str] = Counter()
    for label, count in counts.items():
        merged[rename(label)] += count
    del merged[""]
    return merged


def _refuse_doubtful_gaps(counts: Counter[str], rows: int) -> None:
    """`Na` and `Nan` are also names. So are `NA` and `None`, but as gaps those stand below several labels."""
    ends = {label: label.rpartition(PATH_SEPARATOR)[2].strip() for label in counts}
    doubtful = {label: end for label, end in ends.items() if end.isalpha() and is_gap(end) and end not in SURE_GAPS}
    places = Counter(doubtful.values())

    for label, end in doubtful.items():
        if counts[label] > max(FEW_GAPS, FEW_GAPS_SHARE * rows) and (places[end] == 1 or end not in ("NA", "None")):
            raise InputError(
                f"{counts[label]:,} rows have {label!r}, which could end in a name or in a missing value; "
                "set literal_labels to true if it is a name, and to false if it is missing"
            )


def _tree_of(counts: Counter[str], is_literal: bool | None) -> Hierarchy:
    """Spellings that differ only in case or spacing are one label, unless labels are literal."""
    if not counts:
        raise InputError("no row has a label")
    if is_literal:
        return Hierarchy.from_paths(sorted(map(split_path, counts)))

    # 01 and 1 may be two codes. Where every name has such a twin, two programs wrote the labels.
    parts = {part for label in counts for part in split_path(label)}
    are_twins = 2 * len(set(map(value_key, parts))) <= len(parts)
    folded = {
        label: [fold(prefix) for prefix in _prefixes(_each_part(value_key, label) if are_twins else label)]
        for label in counts
    }
    spellings: dict[str, dict[str, int]] = {}
    for label, count in sorted(counts.items()):
        for prefix, part in zip(folded[label], split_path(label)):
            own = spellings.setdefault(prefix, {})
            own[part] = own.get(part, 0) + count

    for found in spellings.values() if is_literal is None else ():
        common = [part for part, count in found.items() if count > max(FEW_SLIPS, SLIP_SHARE * sum(found.values()))]
        if len({" ".join(part.split()) for part in common}) > 1:
            raise InputError(
                f"{common[0]!r} and {common[1]!r} differ only in letter case or notation, and both are common; "
                "set literal_labels to true if they are two labels, and to false if they are one"
            )

    if mixed := [" / ".join(found) for found in spellings.values() if len(found) > 1]:
        warnings.warn(f"spellings taken for one label each: {some(mixed)}", InputWarning, stacklevel=2)

    usual = {prefix: max(found, key=found.__getitem__) for prefix, found in spellings.items()}
    return Hierarchy.from_paths(sorted([usual[prefix] for prefix in prefixes] for prefixes in folded.values()))


def encode_targets(rows: Rows, hierarchy: Hierarchy, strict: bool) -> Targets:
    """An unknown label is an error if `strict`; otherwise it is counted, and its known ancestors are on."""
    columns_of: dict[str, list[int]] = {}
    reason_of: dict[str, str] = {}
    odd: dict[str, Counter[str]] = {reason: Counter() for reason in (MISSING_VALUES, ELSEWHERE, UNKNOWN)}

    numbers = class_numbers(rows, hierarchy)
    columns = []
    for location, labels in _labelled(rows):
        for label in labels:
            if label not in columns_of:
                with at(location):
                    name = numbers.get(label, label)
                    columns_of[label], reason = _columns_of(name, rows.hierarchy, hierarchy, strict)
                reason_of |= {label: reason} if reason else {}
            if label in reason_of:
                odd[reason_of[label]][label] += 1
        columns.append(list({column for label in labels for column in columns_of[label]}))

    for reason, counts in odd.items():
        if counts and reason != UNKNOWN:
            message = f"{counts.total():,} labels or levels are passed over as {reason}: {some(counts, most=3)}"
            warnings.warn(message, InputWarning, stacklevel=2)
    return Targets(hierarchy.close(columns), odd[UNKNOWN])


def class_numbers(rows: Rows, hierarchy: Hierarchy) -> dict[str, str]:
    """The number of each of a file's classes, if the hierarchy has only bare numbers and so knows them by those."""
    are_bare = rows.class_names and not hierarchy.has_titles and all(map(str.isdecimal, hierarchy.names))
    if not are_bare or any(name in hierarchy for name in rows.class_names):
        return {}
    return {name: str(number) for number, name in enumerate(rows.class_names)}


def encode_unknown(rows: Rows, hierarchy: Hierarchy, target: scipy.sparse.csr_array) -> scipy.sparse.csr_array | None:
    """The cells that are not known. Where a label is not, neither are those below it, nor those above it,
    unless something shows them to be on, or a 0 shows them or a label above them to be off."""
    if rows.unknown is None or not any(rows.unknown):
        return None

    def marked(rows: Iterable[Sequence[str] | None]) -> scipy.sparse.csr_array:
        columns = [{column for column in map(column_of, own or ()) if column is not None} for own in rows]
        return sparse_rows(columns, len(hierarchy))

    column_of = cache(hierarchy.find)
    lineages = hierarchy.close([[label] for label in range(len(hierarchy))])
    asked = marked(rows.unknown)
    related = (asked @ lineages + asked @ lineages.T) > target
    off = related.multiply(marked([rows.stated])) > asked
    return scipy.sparse.csr_array(related > off @ lineages.T)


def _columns_of(label: str, declared: Hierarchy | None, hierarchy: Hierarchy, strict: bool) -> tuple[list[int], str]:
    """With the reason, if the label is not simply one of the hierarchy's."""
    check_depth([split_path(label)] if len(label) > 1_000 else [])
    if (column := hierarchy.find(label)) is not None:
        return [column], ""
    if label in hierarchy.elsewhere:
        return [], ELSEWHERE

    known_part = _without_missing(label)
    if known_part != label:
        columns, reason = _columns_of(known_part, declared, hierarchy, strict) if known_part else ([], "")
        return columns, reason or MISSING_VALUES

    if strict:
        hierarchy.index(label)
    return _known_ancestors(label, declared, hierarchy), UNKNOWN


def _without_missing(label: str) -> str:
    """`NA` at the end of a path is a gap. Further up it is a name, such as North America's."""
    if not is_gap(label.rpartition(PATH_SEPARATOR)[2].strip()):
        return label

    parts = split_path(label)
    while parts and is_gap(parts[-1]):
        parts.pop()
    return join_path(parts)


def warn_of_unseen(target: scipy.sparse.csr_array, hierarchy: Hierarchy) -> None:
    unseen = np.flatnonzero(np.bincount(target.indices, minlength=len(hierarchy)) == 0)
    if len(unseen):
        names = some((hierarchy.titles[label] for label in unseen), most=3)
        message = f"{len(unseen):,} of {len(hierarchy):,} labels have no training row: {names}"
        warnings.warn(message, InputWarning, stacklevel=3)


def _labelled(rows: Rows) -> Iterator[tuple[str, list[str]]]:
    for location, labels in zip(rows.locations, rows.labels):
        if labels is None:
            hint = "; put it in the folder of its label" if rows.schema.kind == "image" else ""
            raise InputError(f"{location}: its labels are not given{hint}")
        yield location, labels


def _prefixes(label: str) -> list[str]:
    parts = split_path(label)
    return [join_path(parts[:depth]) for depth in range(1, len(parts) + 1)]


def _known_ancestors(label: str, declared: Hierarchy | None, hierarchy: Hierarchy) -> list[int]:
    known = []
    for above in declared.ancestors(label) if declared and label in declared else _prefixes(label)[:-1]:
        with suppress(InputError):
            column = hierarchy.find(above)
            # `Sport` at the top of a new path is not the known `Hobby > Sport`.
            if column is not None and len(split_path(hierarchy.names[column])) <= len(split_path(above)):
                known.append(column)
    return known
