"""The words of the labels' names that occur in a text, a sentence at a time."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data.cells import as_texts
from .base import Example, Preprocessor

STEM = 6  # letters; cutting there joins most forms of a word, in any language that is written in letters
COMMON_SHARE = 0.1  # a word in more of the names says little, and would touch them all
FEWEST_COMMON = 200
MOST_SENTENCES = 100  # a longer text is read in as many passages

_WORD = re.compile(r"[\u0e00-\u0eff\u2e80-\ud7af]|[^\W_\u0e00-\u0eff\u2e80-\ud7af]+")
_SENTENCE_END = re.compile(r"[.!?;]\s+|[\n。]")


def stems(text: str) -> set[str]:
    words = _WORD.findall(unicodedata.normalize("NFKC", text).lower())
    return {(word.removesuffix("s") if len(word) > 3 else word)[:STEM] for word in words}


@dataclass(eq=False, repr=False)
class WordPreprocessor(Preprocessor):
    """Gives bags of word numbers: for each text first the whole, and then each sentence that has any of the words.

    The tensors are the numbers, where each bag starts, and twice the bag's row, plus one for a sentence.
    """

    vocabulary: list[str]

    @classmethod
    def fit(cls, names: Sequence[str]) -> "WordPreprocessor":
        counts = Counter(stem for name in names for stem in stems(name))
        most = max(FEWEST_COMMON, COMMON_SHARE * len(names))
        return cls(sorted(stem for stem, count in counts.items() if count <= most))

    def accept(self, raw: Any) -> np.ndarray:
        return as_texts(raw)

    def numbers(self, text: str) -> list[int]:
        number_of = self._number_of
        return sorted(number_of[stem] for stem in stems(text) if stem in number_of)

    def batch(self, prepared: np.ndarray, training: bool = False) -> tuple[Tensor, Tensor, Tensor]:
        bags: list[list[int]] = []
        indices: list[int] = []
        for row, text in enumerate(prepared):
            sentences = list(filter(None, map(self.numbers, _passages(text))))
            bags += [sorted({word for sentence in sentences for word in sentence}), *sentences]
            indices += [2 * row, *[2 * row + 1] * len(sentences)]

        words = np.array([word for bag in bags for word in bag], np.int64)
        starts = np.cumsum([0, *map(len, bags)])[:-1]
        return torch.from_numpy(words), torch.from_numpy(starts), torch.tensor(indices, dtype=torch.int64)

    def example(self) -> Example:
        return {
            "words": (torch.zeros(9, dtype=torch.int64), ["words"]),
            "word_starts": (torch.tensor([0, 2, 4, 6, 8]), ["passages"]),
            "word_places": (torch.tensor([0, 1, 2, 3, 4]), ["passages"]),
        }

    @cached_property
    def _number_of(self) -> dict[str, int]:
        return {stem: number for number, stem in enumerate(self.vocabulary)}


def _passages(text: str) -> list[str]:
    sentences = _SENTENCE_END.split(text)
    size = -(-len(sentences) // MOST_SENTENCES)
    return [" ".join(sentences[start : start + size]) for start in range(0, len(sentences), size)]
