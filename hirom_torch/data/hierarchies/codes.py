"""Codes whose hierarchy is in their prefixes: NAICS, ISCO, HS, ATC, EC, MeSH."""

import itertools
import re
import string
from collections import Counter
from collections.abc import Sequence

from ...errors import InputError, some

MOSTLY = 0.8
BY_CHANCE = 0.1  # so many of a list's longer ids may start with another
_CODE = re.compile(r"\S*\d\S*|[a-z]+://\S+")
_RANGE = re.compile(r"\d\d-\d\d|\d{3}-\d{3}|[A-Z]\d\d-[A-Z]\d\d|[A-Z]\d{3}-[A-Z]\d{3}")
_PART = re.compile(r"(.*\D)([1-9]\d{1,8})")
_LAST_PART = re.compile(r"(.*\d)[-._/][1-9]\d*")
_FILLING = re.compile(r"((\.-)+|\.+)?[*†+!]?$")  # as in 1.2.-.-, and ICD's marks, as in D63.-*
_PLACEHOLDERS = re.compile(r"(?<=\d)-?[Xx]{2,}$|(?<=\d[A-Z])x{2,}$")  # as in 05-XX and 05Axx


def are_codes(cells: Sequence[str]) -> bool:
    coded = set(filter(_CODE.fullmatch, cells))
    above_codes = {re.sub(r"\.?\d.*", "", code) for code in coded}  # as `A.` is above `A.1`
    above_codes |= set(string.ascii_uppercase if coded else "")  # as the sections of ISIC are
    return sum(cell in coded or cell.rstrip(".") in above_codes for cell in cells) >= MOSTLY * len(cells) > 0


def parents_by_prefix(codes: Sequence[str], is_asked_for: bool = False) -> dict[str, str]:
    """Each code's parent. Empty for ids that do not nest, and a refusal for codes that nest only in part."""
    stems, known = _stems(codes)
    parents = prefix_parents(codes)
    _refuse_lost_zeros(parents, set(codes))
    if not is_asked_for and _are_serial_numbers(list(stems), parents):
        return {}

    measure = (lambda stem: len(re.findall(r"\d+|\D", stem))) if _counts_in_parts(known) else len
    lengths = {code: measure(stems[code]) for code in stems if _CODE.fullmatch(code) and not _RANGE.fullmatch(code)}
    shortest = min(lengths.values(), default=0)
    longer = {code for code, length in lengths.items() if length > shortest}
    if not parents or (not is_asked_for and len(parents) <= min(len(longer) / 2, max(1, BY_CHANCE * len(longer)))):
        _refuse_padded(list(stems))
        return {}

    # A longer code that has children may be a top, and a word may be a section, if the user says that these are codes.
    is_parent = set(parents.values())
    tops = [code for code in stems if code not in parents]
    lone = [
        code
        for code in tops
        if code not in is_parent and (code in longer or not (is_asked_for or _CODE.fullmatch(code)))
    ]
    misfits = _of_other_widths(list(stems)) or lone or [code for code in tops if code in longer and not is_asked_for]
    if misfits:
        child, parent = next(iter(parents.items()))
        raise InputError(
            f"the codes nest only in part: {child!r} starts with {parent!r}, but {some(misfits, most=3)} would have no "
            "place. Correct those, or add a column parent. If the codes mean nothing, set format to flat"
        )
    return parents


def prefix_parents(codes: Sequence[str]) -> dict[str, str]:
    """Each code's longest prefix that is a code too, or else the narrowest range that holds it."""
    stems, known = _stems(codes)
    counts_in_parts = _counts_in_parts(known)
    ranges = _ranges(codes)

    parents = {}
    for code, stem in stems.items():
        ends = (
            end for end in range(len(stem) - 1, 0, -1) if not (counts_in_parts and stem[end - 1 : end + 1].isdigit())
        )
        prefixes = (known[stem[:end]] for end in ends if code not in ranges and stem[:end] in known)
        first, last = ranges.get(code, (stem, stem))
        around = (own for own, (low, high) in ranges.items() if low <= first and last[: len(high)] <= high)
        if parent := next((own for own in itertools.chain(prefixes, around) if own != code), None):
            parents[code] = parent
    return parents


def _stems(codes: Sequence[str]) -> tuple[dict[str, str], dict[str, str]]:
    """Each code without what only fills it up, and the code that each stem stands for, unless it is a range."""
    stems = {code: _FILLING.sub("", code[:200]) for code in codes}
    stems |= {code: _PLACEHOLDERS.sub("", code) for code in _with_placeholders(codes)}
    ranges = _ranges(codes)
    return stems, {stem: code for code, stem in stems.items() if code not in ranges}


def _with_placeholders(codes: Sequence[str]) -> list[str]:
    """In ATC, A10XX is a code of its own, below A10X and A10."""
    found = list(filter(_PLACEHOLDERS.search, codes))
    return found if 2 * len({_PLACEHOLDERS.sub("", code) for code in found}.intersection(codes)) < len(found) else []


def _of_other_widths(codes: Sequence[str]) -> list[str]:
    """Placeholders give all codes one width, so another shows damage: a spreadsheet turns 12E05 into 1200000."""
    widths = set(map(len, _with_placeholders(codes)))
    others = [code for code in codes if len(code) not in widths]
    return others if len(widths) == 1 and 2 * len(others) < len(codes) else []


def _are_serial_numbers(codes: Sequence[str], parents: dict[str, str]) -> bool:
    """They fill their range, or nest as rarely as numbers so dense do by chance; or numbers of one length have
    prefixes of several. They may share a word, as in c7."""
    word = re.sub(r"\d.*", "", codes[0])
    digits = [code.removeprefix(word) for code in codes]
    if not all(own.isdecimal() and len(own) < 19 and (own == "0" or own[0] != "0") for own in digits):
        return False

    steps = Counter((len(code), len(parents.get(code, ""))) for code in codes)
    usual = {length: count for (length, _), count in reversed(steps.most_common())}
    density = len(codes) / max(1, max(map(int, digits)) - min(map(int, digits)))
    is_by_chance = 0 < len(parents) <= min(0.5, 3 * density) * len(codes)
    return density >= 0.5 or is_by_chance or sum(usual.values()) < MOSTLY * len(codes)


def _ranges(codes: Sequence[str]) -> dict[str, tuple[str, str]]:
    """The ends of each, inner ranges first. If numbers such as 31-33 overlap or run backwards, none is a range."""
    spans = sorted((low, high) for code in filter(_RANGE.fullmatch, set(codes)) for low, high in [code.split("-")])
    bounds = [end for span in spans if span[0].isdecimal() for end in span]
    if bounds != sorted(set(bounds)) or any(re.search("(?i)xx$", code) for code in codes):
        spans = [span for span in spans if not span[0].isdecimal()]
    spans.reverse()
    return {"-".join(span): span for span in sorted(spans, key=lambda span: span[1])}


def _counts_in_parts(known: dict[str, str]) -> bool:
    """Whether 1.10 is the tenth below 1, as in a numbered outline, and not the first below 1.1."""
    before_marks = {found[1] for code in known if (found := _LAST_PART.fullmatch(code))}
    goes_on_both_ways = any(code[-2:].isdecimal() and code[:-1] in before_marks for code in known)  # IAB1-1, IAB10
    if goes_on_both_ways or any(code.count(".") > 1 for code in known):
        return True

    long_parts = list(filter(None, map(_PART.fullmatch, known)))
    return bool(long_parts) and all(f"{part[1]}{int(part[2]) - 1}" in known for part in long_parts)


def _refuse_padded(codes: Sequence[str]) -> None:
    """UNSPSC fills up two digits a level with zeros, and CPV and Dewey one. The codes alone do not say which."""
    stems = {re.sub(r"-\d$|-", "", code).rstrip("0") for code in codes}
    has_stem_above = [any(stem[:end] in stems for end in range(1, min(len(stem), 20))) for stem in stems]
    is_padded = len(set(map(len, codes))) == 1 and all(code[:1].isdecimal() for code in codes)

    if is_padded and any("00" in code[1:] for code in codes) and sum(has_stem_above) >= len(codes) / 2:
        raise InputError(
            f"the codes ({some(codes, most=3)}) seem to show their levels by trailing zeros; "
            "for those levels, add a column parent or cut off the zeros. For a plain list, set format to flat"
        )


def _refuse_lost_zeros(parents: dict[str, str], codes: set[str]) -> None:
    """Codes of two digits a level, as in HS, nest wrongly once a spreadsheet has turned 0101 into 101."""
    padded = {code.zfill(len(code) + len(code) % 2) for code in codes if code.isdecimal() and code[0] != "0"}
    steps = {len(code) - len(parent) for code, parent in parents.items()}
    if steps >= {1, 2} and len(padded) >= MOSTLY * len(codes) and all(own[:-2] in padded for own in padded if own[2:]):
        odd = sorted(code for code in codes if len(code) % 2 and code.isdecimal())
        raise InputError(f"codes such as {some(odd, most=3)} seem to have lost a leading zero; restore it")
