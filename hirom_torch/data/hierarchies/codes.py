"""Lists of codes with their names, whose hierarchy is in the codes' prefixes: NAICS, ISCO, HS, ICD, MeSH."""

import re
from collections.abc import Sequence

from ...errors import InputError, some

MOSTLY = 0.8
_CODE = re.compile(r"\S*\d\S*|<?[a-z]+://\S+")
CODED_LINE = re.compile(r"(\d+(?:\. ?(?:\d+|-))+|[^\s,;]*\d[^\s,;]*|[A-Z]{1,3}\.?)\s+(.+)")
_RANGE = re.compile(r"([A-Z]?)(\d{2,3})-\1(\d{2,3})")
_ANY = re.compile(r"(\.-)+$|(?<=\d)-?[Xx]{2,}$|(?<=\d[A-Z])x{2,}$|\.+$")  # as in 1.2.-.-, 05-XX and 05Axx
_PART = re.compile(r"(.+)\.([1-9]\d{1,8})")


def are_codes(cells: Sequence[str]) -> bool:
    coded = set(filter(_CODE.fullmatch, cells))
    above_codes = {re.sub(r"\.?\d.*", "", code) for code in coded}  # as `A.` is above `A.1`
    return sum(cell in coded or cell.rstrip(".") in above_codes for cell in cells) >= MOSTLY * len(cells) > 0


def parents_by_prefix(codes: Sequence[str], is_certain: bool) -> dict[str, str]:
    """Each code's longest prefix that is a code too. Unless `is_certain`, empty where that could be chance."""
    if codes and all(re.fullmatch(r"\d+\.0", code) for code in codes):  # as pandas saves a column that has gaps
        whole = parents_by_prefix([code.removesuffix(".0") for code in codes], is_certain)
        return {f"{code}.0": f"{parent}.0" for code, parent in whole.items()}

    known = _numbers_in_ranges(codes) | {_ANY.sub("", code): code for code in codes if len(code) < 200}
    counts_in_parts = _counts_in_parts(known)

    parents = {}
    for code in codes:
        stem = _ANY.sub("", code[:200])
        ends = [
            end for end in range(len(stem) - 1, 0, -1) if not (counts_in_parts and stem[end - 1 : end + 1].isdigit())
        ]
        parent = next((known[stem[:end]] for end in ends if known.get(stem[:end], code) != code), None)
        if parent:
            parents[code] = parent

    if is_certain:
        return parents
    if not _is_convincing(codes, parents):
        _refuse_padded(codes)
        return {}

    if lone := [code for code in codes if not _CODE.fullmatch(code) and code not in parents.values()]:
        raise InputError(
            f"no code starts with {some(lone)}, so the codes do not say what is below them; "
            "add a column parent, or set format to codes if nothing is"
        )
    return parents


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
    if any(code.count(".") > 1 for code in known):
        return True

    long_parts = list(filter(None, map(_PART.fullmatch, known)))
    return bool(long_parts) and all(f"{part[1]}.{int(part[2]) - 1}" in known for part in long_parts)


def _is_convincing(codes: Sequence[str], parents: dict[str, str]) -> bool:
    """Nearly every longer code has a parent, and the codes do not merely count the lines."""
    lengths = [len(_ANY.sub("", code)) for code in codes if _CODE.fullmatch(code) and not _RANGE.fullmatch(code)]
    longer = len(lengths) - lengths.count(min(lengths, default=0))
    if not parents or len(parents) < MOSTLY * longer:
        return False

    numbers = [int(code) for code in codes if code.isdecimal() and len(code) < 10]
    return len(numbers) < len(codes) or 2 * len(numbers) < max(numbers) - min(numbers)


def _refuse_padded(codes: Sequence[str]) -> None:
    """UNSPSC fills up two digits a level with zeros, and CPV and Dewey one. The codes alone do not say which."""
    stems = {code.partition("-")[0].rstrip("0") for code in codes}
    has_stem_above = [any(stem[:end] in stems for end in range(1, min(len(stem), 20))) for stem in stems]
    is_padded = len(set(map(len, codes))) == 1 and all(code[:1].isdecimal() for code in codes)

    if is_padded and any("00" in code[1:] for code in codes) and sum(has_stem_above) >= len(codes) / 2:
        raise InputError(
            f"the codes ({some(codes, most=3)}) seem to show their levels by trailing zeros; "
            "add a parent column, or cut off the zeros, or set format to flat"
        )
