"""A value means the same however a program spelled it. Categories, ids and labels get their keys here."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from decimal import Decimal

import numpy as np

TRUTHS = {"true": "1", "false": "0"}
_NUMBER = re.compile(r"[+-]?\d{1,25}(\.\d{0,25}|,\d\d?)?([eE][+-]?\d\d?)?")  # 1,000 could be read in two ways
_MIDNIGHT = re.compile(r"(?<=^\d{4}-\d\d-\d\d)[ t]00:00:00(\.0+)?z?$")
_FLOAT = re.compile(r"-?(0|[1-9]\d*)\.0+|-?\d([.,]\d+)?[eE]\+\d\d?")


def value_key(text: str) -> str:
    """What all spellings of one value share.

    >>> {value_key(text) for text in ("10", "010", "10.0", "1.0E+01")}, value_key("True"), value_key(" Green  TEA")
    ({'10'}, '1', 'green tea')
    """
    plain = spelling_of(text)
    if not _NUMBER.fullmatch(plain):
        return TRUTHS.get(plain) or _MIDNIGHT.sub("", plain)

    number = Decimal(plain.replace(",", "."))
    if 0 < abs(number) < 1e7 and float(np.float32(number)) == float(number):  # 0.1 as float32 prints as 0.100000001...
        number = Decimal(str(np.float32(number)))
    digits = f"{number:zf}"
    return digits.rstrip("0").rstrip(".") if "." in digits else digits


def spelling_of(text: str) -> str:
    """Without differences of case, width or spacing, except that short codes such as Aa and AA differ."""
    plain = " ".join(unicodedata.normalize("NFKC", text).split())
    return plain.casefold() if len(plain) > 2 else plain


def distinct_keys(values: Iterable[str]) -> list[str]:
    """Each value's key. Values that share one, as 010 and 10 do, were told apart, and so keep their spellings."""
    pairs = [(value_key(value), spelling_of(value)) for value in values]
    uses = Counter(key for key, _ in set(pairs))
    return [key if uses[key] == 1 else spelling for key, spelling in pairs]


def whole_number(text: str) -> str:
    """10 for a float that was printed as 10.0 or 1.0E+01. Other texts stay, since 010 and 1.10 may be codes."""
    if text.endswith(".0") and text[:-2].isdecimal():
        return text[:-2]
    return key if _FLOAT.fullmatch(text) and "." not in (key := value_key(text)) else text
