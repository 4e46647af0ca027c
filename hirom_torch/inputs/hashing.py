"""From texts to their hashed n-grams, in compiled code.

The hashes are those of scikit-learn's HashingVectorizer (MurmurHash3 of UTF-8), with which released models were made.
"""

import sys
import unicodedata
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from .._util.jit import inlined, kernel
from ..data import copies

BUCKETS = 1 << 22  # for words, and as many again for characters
CHARACTERS_READ = 20_000  # of each text, by models before format 3
RUNS = (2, 5)  # the shortest and the longest run of characters
SIGNED_CHARACTERS = 4_000
SIGNED_AT_ONCE = 2_000
UNSPACED = ((0x0E00, 0x0EFF), (0x1000, 0x109F), (0x1780, 0x17FF), (0x2E80, 0xD7AF))  # Thai to Khmer; CJK

_UNSEEN, _SPACE, _WORD, _SYMBOL = range(4)
_BLANK = ord(" ")

_classes = np.zeros(sys.maxunicode + 1, np.uint8)  # filled in as characters are met


def hash_ngrams(
    texts: Sequence[str], runs: Sequence[int] = RUNS, reads_all: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """The bucket of every word, word pair and run of characters, and where each text's buckets start."""
    cleaned = [unicodedata.normalize("NFKC", text if reads_all else text[:CHARACTERS_READ]).lower() for text in texts]
    codes = np.frombuffer("".join(cleaned).encode(errors="replace").decode().encode("utf-32-le"), np.uint32)
    ends = np.fromiter(accumulate(map(len, cleaned)), np.int64)

    classes = _classes.take(codes)
    if not classes.all():
        new_codes = np.unique(codes[classes == _UNSEEN])
        _classes[new_codes] = _classes_of(new_codes.tolist())
        classes = _classes.take(codes)

    return _hash_texts(codes, classes, ends, *runs, reads_all)


def text_signatures(texts: np.ndarray, is_sequence: bool = False) -> np.ndarray:
    """From their words, word pairs and runs of characters. A sequence has so few letters that it needs long runs."""
    runs = (10, 10) if is_sequence else (4, 4)
    parts = [copies.NO_SIGNATURES]
    for start in range(0, len(texts), SIGNED_AT_ONCE):
        openings = [text[:SIGNED_CHARACTERS] for text in texts[start : start + SIGNED_AT_ONCE]]
        parts.append(copies.of_sets(*hash_ngrams(openings, runs)))
    return np.concatenate(parts)


def _classes_of(codes: Sequence[int]) -> np.ndarray:
    characters = map(chr, codes)
    return np.array(
        [_SPACE if c.isspace() else _WORD if c.isalnum() or c == "_" else _SYMBOL for c in characters], np.uint8
    )


@kernel
def _hash_texts(
    codes: np.ndarray, classes: np.ndarray, ends: np.ndarray, shortest_run: int, longest_run: int, has_singles: bool
) -> tuple[np.ndarray, np.ndarray]:
    # A character ends at most a token, a pair and a run of each length, and with its word's last blank, another.
    buckets = np.empty(2 * (3 + longest_run - shortest_run) * len(codes), np.int32)
    starts = np.zeros(len(ends) + 1, np.int64)
    longest = np.diff(np.concatenate((np.zeros(1, np.int64), ends))).max() if len(ends) else 0
    utf8 = np.empty(5 * longest + 8, np.uint8)
    offsets = np.empty(longest + 4, np.int64)

    size = 0
    for text in range(len(ends)):
        own = slice(ends[text - 1] if text else 0, ends[text])
        size = _add_words(codes[own], classes[own], utf8, buckets, size)
        size = _add_runs(codes[own], classes[own], utf8, offsets, buckets, size, shortest_run, longest_run)
        if has_singles:
            size = _add_singles(codes[own], utf8, buckets, size)
        starts[text + 1] = size

    return buckets[:size], starts


@kernel
def _add_words(codes: np.ndarray, classes: np.ndarray, utf8: np.ndarray, buckets: np.ndarray, size: int) -> int:
    """A token is a run of letters and digits, or one symbol. Each is written after the last and a blank."""
    previous = -1
    start = end = 0
    for place in range(len(codes)):
        if classes[place] == _SPACE:
            continue
        end = _append_utf8(utf8, end, codes[place])
        if classes[place] == _WORD and place + 1 < len(codes) and classes[place + 1] == _WORD:
            continue

        buckets[size] = _bucket(utf8, start, end)
        size += 1
        if previous >= 0:
            buckets[size] = _bucket(utf8, previous, end)
            size += 1

        utf8[end] = _BLANK
        previous = start
        start = end = end + 1

    return size


@kernel
def _add_runs(
    codes: np.ndarray,
    classes: np.ndarray,
    utf8: np.ndarray,
    offsets: np.ndarray,
    buckets: np.ndarray,
    size: int,
    shortest_run: int,
    longest_run: int,
) -> int:
    """Runs of characters within each word, which has a blank on either side."""
    utf8[0] = _BLANK
    offsets[0] = 0
    offsets[1] = 1
    length = 1
    for place in range(len(codes)):
        if classes[place] == _SPACE:
            continue
        offsets[length + 1] = _append_utf8(utf8, offsets[length], codes[place])
        length += 1
        if place + 1 < len(codes) and classes[place + 1] != _SPACE:
            continue

        offsets[length + 1] = _append_utf8(utf8, offsets[length], _BLANK)
        length += 1
        for run in range(shortest_run, min(longest_run, length) + 1):
            for first in range(length - run + 1):
                buckets[size] = BUCKETS + _bucket(utf8, offsets[first], offsets[first + run])
                size += 1
        length = 1

    return size


@kernel
def _add_singles(codes: np.ndarray, utf8: np.ndarray, buckets: np.ndarray, size: int) -> int:
    """In a script without spaces, one character can be a word."""
    for code in codes:
        for low, high in UNSPACED:
            if low <= code <= high:
                buckets[size] = _bucket(utf8, 0, _append_utf8(utf8, 0, code))
                size += 1

    return size


@inlined
def _append_utf8(utf8: np.ndarray, end: int, code: int) -> int:
    if code < 0x80:
        utf8[end] = code
        return end + 1

    further = 1 if code < 0x800 else 2 if code < 0x10000 else 3
    utf8[end] = ((0xFF80 >> further) & 0xFF) | (code >> (6 * further))
    for byte in range(1, further + 1):
        utf8[end + byte] = 0x80 | ((code >> (6 * (further - byte))) & 0x3F)
    return end + further + 1


@inlined
def _bucket(utf8: np.ndarray, start: int, end: int) -> int:
    """MurmurHash3 (Appleby) in 32 bits with seed 0, read as a signed number and without its sign."""
    state = 0
    whole = end - (end - start) % 4
    for place in range(start, whole, 4):
        state = _rotate(state ^ _scrambled(utf8, place, place + 4), 13)
        state = (state * 5 + 0xE6546B64) & 0xFFFFFFFF

    state ^= _scrambled(utf8, whole, end) ^ (end - start)
    state = ((state ^ (state >> 16)) * 0x85EBCA6B) & 0xFFFFFFFF
    state = ((state ^ (state >> 13)) * 0xC2B2AE35) & 0xFFFFFFFF
    state ^= state >> 16
    return min(state, (1 << 32) - state) & (BUCKETS - 1)


@inlined
def _scrambled(utf8: np.ndarray, start: int, end: int) -> int:
    block = np.int64(0)
    for place in range(start, end):
        block |= np.int64(utf8[np.uint64(place)]) << (8 * (place - start))
    return (_rotate((int(block) * 0xCC9E2D51) & 0xFFFFFFFF, 15) * 0x1B873593) & 0xFFFFFFFF


@inlined
def _rotate(bits: int, by: int) -> int:
    return ((bits << by) | (bits >> (32 - by))) & 0xFFFFFFFF
