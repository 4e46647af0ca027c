"""From texts to their hashed n-grams, in compiled code.

The hashes are those of scikit-learn's HashingVectorizer (MurmurHash3 of UTF-8), with which released models were made.
"""

import re
import sys
import unicodedata
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from .._util.jit import helper, kernel
from ..data import copies

BUCKETS = 1 << 22  # for words, and as many again for characters
CHARACTERS_READ = 20_000  # of each text, by models before format 3
RUNS = (2, 5)  # the shortest and the longest run of characters
SIGNED_CHARACTERS = 4_000
SIGNED_AT_ONCE = 2_000
UNSPACED = ((0x0E00, 0x0EFF), (0x1000, 0x109F), (0x1780, 0x17FF), (0x2E80, 0xD7AF))  # Thai to Khmer; CJK
_COMPLEMENTS = str.maketrans("ACGTRYKMBVDH", "TGCAYRMKVBHD")

_UNSEEN, _SPACE, _WORD, _SYMBOL = range(4)
_IS_UNSPACED = 4  # added to the class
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

    # A character ends at most a token, a pair and a run of each length, and with its word's last blank, another.
    buckets = np.empty(2 * (3 + runs[1] - runs[0]) * len(codes), np.int32)
    starts = np.zeros(len(ends) + 1, np.int64)
    longest = max(map(len, cleaned), default=0)
    scratch = np.empty(5 * longest + 8, np.uint8), np.empty(longest + 4, np.int64)

    _hash_texts(codes, classes, ends, *runs, reads_all, *scratch, buckets, starts)
    return buckets[: starts[-1]], starts


def hash_sequences(texts: Sequence[str], runs: Sequence[int], alphabet: str) -> tuple[np.ndarray, np.ndarray]:
    """Like `hash_ngrams`, without an alignment's gaps. Nucleotides are the same on either strand, and in RNA."""
    letters = [re.sub("[^A-Z]+", "", text.upper()) for text in texts]
    if alphabet != "nucleotide":
        return hash_ngrams(letters, runs, reads_all=True)

    strands = [text.replace("U", "T") for text in letters]
    buckets, starts = hash_ngrams(strands, runs, reads_all=True)
    others, _ = hash_ngrams([text.translate(_COMPLEMENTS)[::-1] for text in strands], runs, reads_all=True)

    # After the whole word come the runs of each length, between its two blanks. The other strand has them in reverse.
    for text, start in zip(strands, (starts + 1).tolist()):
        for run in range(runs[0], runs[1] + 1) if text else ():
            end = start + max(len(text) + 3 - run, 0)
            others[start:end] = others[start:end][::-1]
            start = end
    return np.minimum(buckets, others), starts


def text_signatures(texts: np.ndarray, is_sequence: bool = False, alphabet: str = "") -> np.ndarray:
    """From their words, word pairs and runs of characters. A sequence has so few letters that it needs long runs."""
    runs = (10, 10) if is_sequence else (4, 4)
    parts = [copies.NO_SIGNATURES]
    for start in range(0, len(texts), SIGNED_AT_ONCE):
        openings = [text[:SIGNED_CHARACTERS] for text in texts[start : start + SIGNED_AT_ONCE]]
        parts.append(
            copies.of_sets(*(hash_sequences(openings, runs, alphabet) if alphabet else hash_ngrams(openings, runs)))
        )
    return np.concatenate(parts)


def _classes_of(codes: Sequence[int]) -> np.ndarray:
    classes = [_SPACE if c.isspace() else _WORD if c.isalnum() or c == "_" else _SYMBOL for c in map(chr, codes)]
    is_unspaced = [any(low <= code <= high for low, high in UNSPACED) for code in codes]
    return np.array(classes) + _IS_UNSPACED * np.array(is_unspaced)


@kernel
def _hash_texts(
    codes: np.ndarray,
    classes: np.ndarray,
    ends: np.ndarray,
    shortest_run: int,
    longest_run: int,
    has_singles: bool,
    utf8: np.ndarray,
    offsets: np.ndarray,
    buckets: np.ndarray,
    starts: np.ndarray,
) -> None:
    """It is one function because each further one that takes the arrays compiles for a second."""
    size = first = np.int64(0)
    for text in range(len(ends)):
        last = ends[text]

        # A token is a run of letters and digits, or one symbol. Each is written after the last and a blank.
        previous = start = end = np.int64(0)
        for index in range(first, last):
            kind = classes[index] % _IS_UNSPACED
            if kind == _SPACE:
                continue
            end = _append_utf8(utf8, end, codes[index])
            if kind == _WORD and index + 1 < last and classes[index + 1] % _IS_UNSPACED == _WORD:
                continue

            buckets[size] = _bucket(utf8, start, end)
            buckets[size + 1] = _bucket(utf8, previous, end)
            size += 1 + (start > 0)
            utf8[end] = _BLANK
            previous = start
            start = end = end + 1

        # Runs of characters within each word, which has a blank on either side.
        utf8[0] = _BLANK
        offsets[0] = 0
        offsets[1] = length = 1
        for index in range(first, last):
            if classes[index] % _IS_UNSPACED == _SPACE:
                continue
            offsets[length + 1] = _append_utf8(utf8, offsets[length], codes[index])
            length += 1
            if index + 1 < last and classes[index + 1] % _IS_UNSPACED != _SPACE:
                continue

            utf8[offsets[length]] = _BLANK
            offsets[length + 1] = offsets[length] + 1
            for run in range(shortest_run, longest_run + 1):
                for opening in range(length - run + 2):
                    buckets[size] = BUCKETS + _bucket(utf8, offsets[opening], offsets[opening + run])
                    size += 1
            length = 1

        # In a script without spaces, one character can be a word.
        for index in range(first, last):
            if has_singles and classes[index] >= _IS_UNSPACED:
                buckets[size] = _bucket(utf8, np.int64(0), _append_utf8(utf8, np.int64(0), codes[index]))
                size += 1

        starts[text + 1] = size
        first = last


@helper
def _append_utf8(utf8: np.ndarray, end: int, code: int) -> int:
    if code < 0x80:
        utf8[end] = code
        return end + 1

    further = 1 if code < 0x800 else 2 if code < 0x10000 else 3
    utf8[end] = ((0xFF80 >> further) & 0xFF) | (code >> (6 * further))
    for byte in range(1, further + 1):
        utf8[end + byte] = 0x80 | ((code >> (6 * (further - byte))) & 0x3F)
    return end + further + 1


@helper
def _bucket(utf8: np.ndarray, start: int, end: int) -> int:
    """MurmurHash3 (Appleby) in 32 bits with seed 0, read as a signed number and without its sign."""
    state = block = filled = np.int64(0)
    for index in range(start, end):
        block |= utf8[np.uint64(index)] << filled
        filled += 8
        if filled == 32:
            state ^= _scrambled(block)
            state = (((state << 13) | (state >> 19)) * 5 + 0xE6546B64) & 0xFFFFFFFF
            block = filled = np.int64(0)

    state ^= _scrambled(block) ^ (end - start)
    state = ((state ^ (state >> 16)) * 0x85EBCA6B) & 0xFFFFFFFF
    state = ((state ^ (state >> 13)) * 0xC2B2AE35) & 0xFFFFFFFF
    state ^= state >> 16
    return (state if state < 1 << 31 else (1 << 32) - state) & (BUCKETS - 1)


@helper
def _scrambled(block: int) -> int:
    bits = (block * 0xCC9E2D51) & 0xFFFFFFFF
    return (((bits << 15) | (bits >> 17)) * 0x1B873593) & 0xFFFFFFFF
