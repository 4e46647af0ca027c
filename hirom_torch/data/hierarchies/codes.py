"""Codes whose hierarchy is in their prefixes: NAICS, ISCO, HS, ATC, EC, MeSH."""

import re
import string
from collections import Counter
from collections.abc import Sequence

from ...errors import some
from .document import Unsettled

MOSTLY = 0.8
NEARLY_ALL = 0.95
_CODE = re.compile(r"\S*\d\S*|[a-z]+://\S+")
_RANGE = re.compile(r"([A-Z]?)(\d{2,3})-\1(\d{2,3})")
_PART = re.compile(r"(.*\D)([1-9]\d{1,8})")
_LAST_PART = re.compile(r"(.*\d)[-._/][1-9]\d*")
_FILLING = re.compile(r"(\.-)+$|\.+$")  # as in 1.2.-.-
_PLACEHOLDERS = re.compile(r"(?<=\d)-?[Xx]{2,}$|(?<=\d[A-Z])x{2,}$")  # as in 05-XX and 05Axx


def are_codes(cells: Sequence[str]) -> bool:
    coded = set(filter(_CODE.fullmatch, cells))
    above_codes = {re.sub(r"\.?\d.*", "", code) for code in coded}  # as `A.` is above `A.1`
    above_codes |= set(string.ascii_uppercase if coded else "")  # as the sections of ISIC are
    return sum(cell in coded or cell.rstrip(".") in above_codes for cell in cells) >= MOSTLY * len(cells) > 0


def parents_by_prefix(codes: Sequence[str], is_asked_for: bool = False) -> dict[str, str]:
    """Each code's longest prefix that is a code too. Empty for ids that do not nest, and a refusal where in doubt."""
    stems = {code: _FILLING.sub("", code[:200]) for code in codes}
    without_placeholders = {code: _PLACEHOLDERS.sub("", stem) for code, stem in stems.items()}
    are_placeholders = len(set(without_placeholders.values())) == len(set(stems.values()))  # in ATC, A10XX is a code

    stems = without_placeholders if are_placeholders else stems
    known = _numbers_in_ranges(codes) | {stem: code for code, stem in stems.items()}
    counts_in_parts = _counts_in_parts(known)

    parents = {}
    for code, stem in stems.items():
        ends = (
            end for end in range(len(stem) - 1, 0, -1) if not (counts_in_parts and stem[end - 1 : end + 1].isdigit())
        )
        if parent := next((known[stem[:end]] for end in ends if known.get(stem[:end], code) != code), None):
            parents[code] = parent

    return parents if is_asked_for or _do_nest(stems, parents, counts_in_parts) else {}


def _do_nest(stems: dict[str, str], parents: dict[str, str], counts_in_parts: bool) -> bool:
    """Nearly every longer code has a parent, and not by the chance that serial numbers have."""
    plain = [stem for code, stem in stems.items() if _CODE.fullmatch(code) and not _RANGE.fullmatch(code)]
    lengths = [len(re.findall(r"\d+|\D", stem) if counts_in_parts else stem) for stem in plain]
    longer = len(lengths) - lengths.count(min(lengths, default=0))
    if _are_serial_numbers(list(stems), parents):
        return False

    if len(parents) <= longer / 2 or not parents:
        _refuse_padded(list(stems))
        return False

    is_parent = set(parents.values())
    lone = [code for code in stems if not _CODE.fullmatch(code) and code not in is_parent and code not in parents]
    if lone or len(parents) < NEARLY_ALL * longer:
        tops = lone or sorted(stems.keys() - parents.keys(), key=lambda code: (-len(code), code))
        raise Unsettled(
            f"most codes start with another, but {some(tops, most=3)} would stand alone", "add a column parent"
        )
    return True


def _are_serial_numbers(codes: Sequence[str], parents: dict[str, str]) -> bool:
    """They fill their range; or numbers of one length have prefixes of several. They may share a word, as in c7."""
    word = re.sub(r"\d.*", "", codes[0])
    digits = [code.removeprefix(word) for code in codes]
    if not all(own.isdecimal() and len(own) < 19 and (own == "0" or own[0] != "0") for own in digits):
        return False

    steps = Counter((len(code), len(parents.get(code, ""))) for code in codes)
    usual = {length: count for (length, _), count in reversed(steps.most_common())}
    numbers = list(map(int, digits))
    return 2 * len(numbers) >= max(numbers) - min(numbers) or sum(usual.values()) < MOSTLY * len(codes)


def _numbers_in_ranges(codes: Sequence[str]) -> dict[str, str]:
    """31-33 stands for 31, 32 and 33. If such codes overlap or run backwards, as 05-01 does, none is a range."""
    spans = list(filter(None, map(_RANGE.fullmatch, codes)))
    bounds = [
        int(end) for span in sorted(spans, key=lambda span: int(span[2])) if not span[1] for end in span.groups()[1:]
    ]
    if bounds != sorted(set(bounds)) or any(re.search("(?i)xx$", code) for code in codes):
        spans = [span for span in spans if span[1]]

    widest_first = sorted(spans, key=lambda span: int(span[2]) - int(span[3]))
    return {
        f"{span[1]}{number:0{len(span[2])}}": span[0]
        for span in widest_first
        for number in range(int(span[2]), int(span[3]) + 1)
    }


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
    stems = {code.partition("-")[0].rstrip("0") for code in codes}
    has_stem_above = [any(stem[:end] in stems for end in range(1, min(len(stem), 20))) for stem in stems]
    is_padded = len(set(map(len, codes))) == 1 and all(code[:1].isdecimal() for code in codes)

    if is_padded and any("00" in code[1:] for code in codes) and sum(has_stem_above) >= len(codes) / 2:
        raise Unsettled(
            f"the codes ({some(codes, most=3)}) seem to show their levels by trailing zeros; "
            "for those levels, add a column parent or cut off the zeros"
        )
