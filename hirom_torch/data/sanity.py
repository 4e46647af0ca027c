"""Signs that labels were misread, looked for once, whichever reader gave them."""

import re
import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from .._util import limits
from ..errors import InputError, InputWarning
from ..hierarchy import split_path

BETWEEN_LABELS = (",", ";", "#", "|", "@", "+", "\n", "\t", "/", " ")
BETWEEN_LEVELS = ("->", "=>", "::", "→", "»", "›", "＞", "&gt;", "\\", "/", "__", ":", " - ", ".")
ONLY_NEAR_PATHS = (".", ":", " - ", "__")  # too common within names to refuse them for it
SURELY_LEVELS = ("->", "=>")  # which hold the usual separator, and would be cut there
BETWEEN_PATHS = (",", ";", "\n")
_BETWEEN_CELLS = [re.compile(mark) for mark in (r",(?! )|, \d+$", ";", r"\|", "\t")]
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


def check_one_column(paths: Sequence[str]) -> None:
    """Refuse a list of paths in which every line goes on with further cells."""
    if len(paths) > 2 and any(all(map(mark.search, paths)) for mark in _BETWEEN_CELLS):
        raise InputError(
            f"lines such as {paths[-1][:80]!r} seem to have several columns; give them a header that calls "
            "the column of paths path, or set format to paths if the names are right"
        )


def check_flat_labels(labels: Collection[str], path_option: str, literal_option: str, label_option: str = "") -> None:
    """Refuse labels that still hold a separator, where the other labels show that it is one."""
    known = set(labels)
    for mark in BETWEEN_LABELS if label_option else ():
        holders = [label for label in known if mark in label]
        joined = sorted(label for label in holders if known.issuperset(map(str.strip, label.split(mark))))
        is_common = 2 * len(joined) >= len(holders) if mark != " " else 3 * len(joined) >= max(2 * len(holders), 9)
        if joined and is_common:
            raise InputError(
                f"the label {joined[0]!r} seems to be several, since they also stand alone; "
                f"set {label_option} to {mark!r}, or {literal_option} if it is one"
            )

    has_paths = any(" > " in label for label in known)
    for mark in SURELY_LEVELS if has_paths else BETWEEN_LEVELS:
        above = {label: label.rpartition(mark)[0].strip() for label in known if mark in label and "://" not in label}
        below_known = sorted(label for label, parent in above.items() if parent in known or mark in SURELY_LEVELS)
        if below_known and 2 * len(below_known) >= len(above) and mark not in ONLY_NEAR_PATHS:
            raise InputError(
                f"the label {below_known[0]!r} seems to be a path; "
                f"set {path_option} to {mark!r}, or {literal_option} if it is one name"
            )

        shares_parents = len(above) >= 0.5 * len(known) and 1 < len(set(above.values())) < len(above)
        if not (shares_parents or 2 * len(below_known) >= max(len(above), 4)):
            continue

        advice = f"set {path_option} to {mark!r}"
        if mark != "." or not all(re.search(r"\d", label) for label in above):
            raise InputError(f"labels such as {min(above)!r} seem to be paths; {advice}, or {literal_option}")

        message = f"codes such as {min(above)!r} are read as flat labels; to learn from their levels too, {advice}"
        warnings.warn(message, InputWarning, stacklevel=2)
        return


def check_data_labels(counts: Counter[str]) -> None:
    """For labels that make their own hierarchy."""
    check_flat_labels(counts, "path_separator", "literal_labels to true", "label_separator")
    _check_several_paths(counts)
    if listed := [label for label in counts if label[:1] == "[" and label[-1:] == "]" and label[1:-1] in counts]:
        raise InputError(
            f"the label {listed[0]!r} seems to be a list; quote what is in it, or set literal_labels to true"
        )

    for mark in ",;":
        parts = Counter(
            part.strip() for label in counts if mark in label and ">" not in label for part in label.split(mark)
        )
        if len(parts) > 2 and parts.total() >= max(2 * len(parts), len(counts)):
            example = next(label for label in counts if mark in label)
            raise InputError(
                f"the label {example!r} seems to be several; set label_separator to {mark!r}, "
                "or literal_labels to true if it is one"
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


def warn_of_levels(rows: Sequence[Sequence[str]]) -> None:
    """Lists in which each label always follows the same one are probably paths, as HiClass takes them."""
    sample = rows[:10_000]
    steps = {(above, below) for labels in sample for above, below in zip(["", *labels], labels)}
    tops = {below for above, below in steps if not above}
    lower = {below for above, below in steps if above}

    are_long = 2 * sum(len(labels) > 1 for labels in sample) > len(sample)
    if are_long and len(tops) > 1 and len(steps) <= 1.2 * len(tops | lower) and len(tops & lower) <= len(tops) / 5:
        example = next(labels for labels in sample if len(labels) > 1)
        message = f"{list(example)} is read as several labels; if it is one path, set lists_are_paths to true"
        warnings.warn(message, InputWarning, stacklevel=2)
