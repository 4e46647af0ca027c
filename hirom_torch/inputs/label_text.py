"""What the hierarchy says about its labels, in the forms that rows are compared with."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import scipy.sparse
import torch
from torch import Tensor, nn

from ..backbones import ImageEncoder, hub
from ..data.cells import as_texts
from ..data.rows import object_array
from ..errors import require
from ..hierarchy import Hierarchy
from ..hierarchy.label_text import label_names
from . import CombinedPreprocessor, NgramPreprocessor, WordPreprocessor
from .base import Preprocessor
from .encoding import encode_once
from .ngrams import unit_rows

DESCRIPTION_CHARACTERS = 300  # the start says what a label is; the rest is often what it is not
PRIOR_TEXTS = 10  # so that the mean of a few names does not take their meaning with it
CAPTION_SCALE = 7.0  # SigLIP and CLIP weigh a cosine by about 100, where the names' prior has 14

_ASIDE = re.compile(r"\([^()]*\)|\[[^][]*\]")

Texts = list[list[str]]
"""For each label, any number of texts."""


def texts_of(hierarchy: Hierarchy, as_captions: bool = False) -> tuple[Texts, Texts]:
    """The labels' names with their synonyms, and their descriptions. A caption also names the parent."""
    descriptions = [[text[:DESCRIPTION_CHARACTERS]] if text else [] for text in hierarchy.descriptions]
    names = label_names(hierarchy)
    if as_captions:
        parents = [names[parent][:1] if parent >= 0 else [] for parent in hierarchy.structure.main_parent]
        names = [[", a type of ".join([name, *parent]) for name in own] for own, parent in zip(names, parents)]
    return names, descriptions


@dataclass(eq=False, repr=False)
class LabelText:
    """Each form is computed when it is first needed.

    Args:
        texts: From `texts_of`. Empty where the rows are no texts or images, or the labels are only codes.
        source: The name that an image encoder's pretrained weights come from, and so its text side.
    """

    texts: tuple[Texts, ...]
    parts: CombinedPreprocessor
    encoder: Any
    device: torch.device
    source: str | None = None

    @property
    def has_ngrams(self) -> bool:
        return bool(self.texts) and isinstance(self.parts.bags, NgramPreprocessor)

    @property
    def has_embeddings(self) -> bool:
        if isinstance(self.encoder, ImageEncoder):
            return bool(self.texts and self.source) and self.encoder.has_text_side
        return bool(self.texts) and self.encoder is not None

    @cached_property
    def ngrams(self) -> list[scipy.sparse.csr_array]:
        """Of the names and of the descriptions, each of shape (labels, features)."""
        return [_mean_direction(texts, self._as_ngrams) for texts in self.texts]

    @cached_property
    def embeddings(self) -> list[np.ndarray]:
        """Of the names and of the descriptions, each of shape (labels, width)."""
        found = [_mean_direction(texts, self._embedded).toarray() for texts in self.texts]
        return list(map(_spread, found)) if isinstance(self.encoder, ImageEncoder) else found

    @cached_property
    def as_rows(self) -> tuple[np.ndarray, scipy.sparse.csr_array]:
        """The label and the n-grams of every single text."""
        owned = [(label, text) for texts in self.texts for label, own in enumerate(texts) for text in own]
        return np.array([label for label, _ in owned]), self._as_ngrams([text for _, text in owned])

    @cached_property
    def name_words(self) -> tuple[np.ndarray, scipy.sparse.csr_array]:
        """The label and the words of every name. A name with words in brackets also counts without them."""
        words = self.parts.words
        assert isinstance(words, WordPreprocessor)
        names = [
            (label, words.numbers(form))
            for label, own in enumerate(self.texts[0])
            for form in dict.fromkeys(form for name in own for form in (name, _ASIDE.sub(" ", name)))
        ]

        numbers = np.array([word for _, own in names for word in own], int)
        arrays = (np.ones(len(numbers), np.float32), numbers, np.cumsum([0, *(len(own) for _, own in names)]))
        shape = (len(names), len(words.vocabulary))
        return np.array([label for label, _ in names]), scipy.sparse.csr_array(arrays, shape)

    @cached_property
    def _text_encoder(self) -> tuple[Any, Any]:
        if not isinstance(self.encoder, ImageEncoder):
            return self.encoder, self.parts.encoded

        text_side = TextSide(str(self.source))
        return text_side, text_side.prompts

    def _as_ngrams(self, texts: list[str]) -> scipy.sparse.csr_array:
        assert isinstance(self.parts.bags, NgramPreprocessor)
        return self.parts.bags.of_labels(texts)

    def _embedded(self, texts: list[str]) -> scipy.sparse.csr_array:
        """A text encoder's are less their mean, which says only that they are all short labels."""
        embeddings = encode_once(*self._text_encoder, object_array(texts), self.device)
        if isinstance(self.encoder, ImageEncoder):
            return unit_rows(embeddings)
        return unit_rows(embeddings - embeddings.sum(0) / (len(texts) + PRIOR_TEXTS))


def _spread(captions: np.ndarray) -> np.ndarray:
    """Taking away their mean changes no ranking, as long as their lengths are then left alone."""
    has_text = captions.any(1, keepdims=True)
    return has_text * (captions - captions.sum(0) / max(1, int(has_text.sum()))) * CAPTION_SCALE


def _mean_direction(texts: Texts, vectorise: Callable[[list[str]], Any]) -> scipy.sparse.csr_array:
    """Of each label's texts, since rows use its synonyms as well as its main name."""
    starts = np.cumsum([0, *map(len, texts)])
    owners = scipy.sparse.csr_array(
        (np.ones(starts[-1], np.float32), np.arange(starts[-1]), starts), (len(texts), starts[-1])
    )
    return unit_rows(owners @ vectorise([text for own in texts for text in own]))


class TextSide(nn.Module):
    """A fit loads it to embed the names, and the model keeps only those."""

    def __init__(self, name: str) -> None:
        super().__init__()
        with hub.setting_up(repr(name)):
            architecture, network = hub.load_network(name, pretrained=True)

        self.network: Any = network
        delattr(network, "vision_model")
        self.config = {"architecture": hub.safe_architecture(architecture)}
        self.prompts = Prompts(name, architecture["text_config"]["max_position_embeddings"])

        with torch.no_grad():
            self.out_features = self.eval()(self.prompts(["a"])).shape[1]

    def forward(self, ids: Tensor) -> Tensor:
        return nn.functional.normalize(self.network.get_text_features(input_ids=ids).pooler_output, dim=1)


@dataclass(eq=False, repr=False)
class Prompts(Preprocessor):
    """Padded to the full `length`, as these models were trained."""

    batch_size: ClassVar[int] = 32

    name: str
    length: int

    def accept(self, raw: Any) -> np.ndarray:
        return as_texts(raw)

    def batch(self, prepared: np.ndarray, training: bool = False) -> Tensor:
        captions = [f"a photo of {text.lower().replace('_', ' ').rstrip('.')}." for text in prepared]
        options = {"padding": "max_length", "max_length": self.length, "truncation": True, "return_tensors": "pt"}
        return self._tokenizer(captions, **options)["input_ids"]

    @cached_property
    def _tokenizer(self) -> Any:
        with hub.setting_up(repr(self.name)):
            return require("transformers", "text").AutoTokenizer.from_pretrained(self.name, trust_remote_code=False)
