"""Signs that labels were misread, looked for once, whichever reader gave them."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from .._util import limits
from ..errors import InputError
from ..hierarchy import split_path

BETWEEN_LABELS = (",", ";", "#", "|", "@", "+", "\n", "\t", "/", " ")
BETWEEN_LEVELS = ("->", "=>", "::", "--", "→", "»", "›", "＞", "&gt;", "\\", ";", "/", "__", ":", " - ", ".")
ONLY_NEAR_PATHS = (".", ":", " - ", "__", ";", "--")  # too common within names for one label to show them
SURELY_LEVELS = ("->", "=>")  # which hold the usual separator, and would be cut there
FEWEST_COMBINATIONS = 10
BETWEEN_PATHS = (",", ";", "\n")
_INDICATOR = re.compile(r"(?i)-?[01](\.0*)?|0\.\d+|true|false")
_SCORED = re.compile(r".+[>:=(]\s*0\.\d+\)?")

# What a program prints in place of a label.
_PRINTED = {
    "a printed list": re.compile(r"""\w+\(\[?['"]|(['"])[^'"]*\1,\s*['"]|<[^<>]+><"""),
    "a path within quotation marks": re.compile(r"""b?(['"])[^'"]*>[^'"]*\1$"""),
    "a spreadsheet's error": re.compile(r"#(REF!|VALUE!|NAME\?|DIV/0!|NUM!|NULL!|SPILL!)$"),
}

# A few such labels may be real. Where most are like this, the advice probably applies.
_DOUBTFUL = {
    "if it is a span's start, end and label, keep only the label": re.compile(r"\d+ > \d+ > [^\W\d][^>]*"),
    "if each digit is a label, give each a column and name those in label_columns": re.compile("[01]{3,}"),
    "if it is several, set label_separator to '#'": re.compile(r"#\w[^#]*(#\w[^#]*)+"),
}


def check_depth(paths: Iterable[Sequence[str]]) -> None:
    """Each label on a path is named by all that is above it, so the work grows faster than the depth."""
    limits.check("the depth of a path", max(map(len, paths), default=0), limits.PATH_DEPTH)


def path_separator_in(labels: Collection[str], is_wary: bool = False) -> tuple[str, str] | None:
    """A mark at which the labels fall into a tree, and a label that has it. With `is_wary`, most must have it."""
    known = set(labels)
    for mark in SURELY_LEVELS if any(" > " in label for label in known) else BETWEEN_LEVELS:
        above = {label: label.rpartition(mark)[0].strip() for label in known if mark in label and "://" not in label}
        below_known = sorted(label for label, parent in above.items() if parent in known or mark in SURELY_LEVELS)
        are_most = 2 * len(above) >= len(known)

        shares_parents = are_most and (mark != ".") < len(set(above.values())) < len(above)
        has_parents = 2 * len(below_known) >= max(len(above), 4 if mark in ONLY_NEAR_PATHS else 1)
        if (shares_parents or (has_parents and (are_most or not is_wary))) and not _are_several(above, mark):
            return mark, min(below_known or above)
    return None


def _are_several(labels: Iterable[str], mark: str) -> bool:
    """Whether a part that follows the mark also comes first, as no level of a path does."""
    parts = [split_path(label, mark) or [""] for label in labels]
    firsts = {own[0] for own in parts}
    return mark == ";" and any(part in firsts for own in parts for part in own[1:])


def _label_separator_in(labels: Collection[str]) -> tuple[str, str] | None:
    """A mark at which labels fall into others that also stand alone, or into a few that many labels share."""
    known = set(labels)
    for mark in BETWEEN_LABELS:
        holders = [label for label in known if mark in label]
        joined = sorted(label for label in holders if known.issuperset(map(str.strip, label.split(mark))))
        is_common = 2 * len(joined) >= len(holders) if mark != " " else 3 * len(joined) >= max(2 * len(holders), 9)
        if joined and is_common:
            return mark, joined[0]

        parts = Counter(part.strip() for label in holders if ">" not in label for part in label.split(mark))
        are_shared = len(parts) > 2 and parts.total() >= max(2 * len(parts), len(known))
        # In classes such as `Kids Shoes` each word keeps its place, and tags do not.
        lists = [label.split(mark) for label in holders if ">" not in label and mark != "/"]
        moving = {own[0] for own in lists} & {part.strip() for own in lists for part in own[1:]}
        are_combinations = len(lists) >= max(FEWEST_COMBINATIONS, len(parts)) and len(moving) > 1
        if are_shared and (mark == "," or are_combinations or _are_several(holders, mark)):
            return mark, min(holders)
    return None


def check_data_labels(counts: Counter[str]) -> None:
    """For labels that make their own hierarchy."""
    if found := _label_separator_in(counts):
        advice = f"set label_separator to {found[0]!r}, or literal_labels to true if it is one"
        raise InputError(f"the label {found[1]!r} seems to be several; {advice}")
    if found := path_separator_in(counts):
        advice = f"set path_separator to {found[0]!r}, or literal_labels to true if it is one name"
        raise InputError(f"the label {found[1]!r} seems to be a path; {advice}")

    _check_several_paths(counts)
    if listed := [label for label in counts if label[:1] == "[" and label[-1:] == "]" and label[1:-1] in counts]:
        raise InputError(
            f"the label {listed[0]!r} seems to be a list; quote what is in it, or set literal_labels to true"
        )

    for advice, pattern in _DOUBTFUL.items():
        matching = list(filter(pattern.fullmatch, counts))
        if len(matching) > max(1, len(counts) / 2):
            raise InputError(f"{matching[0][:80]!r} may be no single label; {advice}; or set literal_labels to true")


def _check_several_paths(labels: Collection[str]) -> None:
    """Such as `Home > Knives, Gifts > Kitchen`, where other labels start with `Gifts`."""
    tops = {top for label in labels for top in split_path(label)[:1]}
    for mark in BETWEEN_PATHS:
        second_paths = {}
        for label in labels:
            _, *lower = split_path(label) or [""]
            if starts := [level.rpartition(mark)[2].strip() for level in lower if mark in level]:
                second_paths[label] = not tops.isdisjoint(starts)

        joined = sorted(label for label, has_second in second_paths.items() if has_second)
        if len(joined) >= max(2, len(second_paths) / 2):
            raise InputError(
                f"the label {joined[0]!r} seems to be several paths; "
                f"set label_separator to {mark!r}, or literal_labels to true if it is one"
            )


def check_not_printed(labels: Collection[str]) -> None:
    remedy = "write only the labels' names, with | between them, or set literal_labels to true"
    for what, pattern in _PRINTED.items():
        if found := next(filter(pattern.match, labels), None):
            raise InputError(f"the label {found[:80]!r} seems to be {what}; {remedy}")

    scored = list(filter(_SCORED.fullmatch, labels))
    if len(scored) > max(2, len(labels) / 2):
        raise InputError(f"the label {scored[0][:80]!r} seems to end in a score; {remedy}")


def check_not_indicators(rows: Sequence[Sequence[str]], source: object) -> None:
    """A 0, a 1 or a probability for each label would be read as labels such as `0`, which any model gets right."""
    cells = [re.split("[ ,;]+", " ".join(labels)) for labels in rows[:1_000]]
    lengths = set(map(len, cells))
    if len(lengths) == 1 and lengths != {1} and all(_INDICATOR.fullmatch(cell) for row in cells for cell in row):
        raise InputError(
            f"{source}: the labels are lists of 0 and 1, or of scores, which do not say what each place means. "
            "Give the labels' names, as hierarchy.names_of does, or one 0/1 column for each label "
            "and name those in label_columns"
        )


def check_not_levels(rows: Sequence[Sequence[str]]) -> None:
    """Lists in which each label keeps to its place are probably paths, as HiClass takes them."""
    sample = rows[:10_000]
    tops = {labels[0] for labels in sample if labels}
    lower = {label for labels in sample for label in labels[1:]}

    are_long = 2 * sum(len(labels) > 1 for labels in sample) > len(sample)
    if are_long and len(tops) > 1 and len(tops & lower) <= len(tops) / 5:
        example = next(labels for labels in sample if len(labels) > 1)
        raise InputError(
            f"{list(example)} could be the levels of one path, since labels keep to their places; "
            "set lists_are_paths to true if it is, or literal_labels to true if they are several labels"
        )
