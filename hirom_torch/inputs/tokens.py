"""Texts as the tokens of a Hugging Face encoder."""

import json
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from .._util.batches import batched
from .._util.fetching import SENTENCE_ENCODER, fetched, within_reach
from ..backbones import TextEncoder, hub
from ..backbones.text import Pretrained, is_sentence_model, load_sentence_model
from ..data.cells import as_texts
from ..errors import InputError, require
from .base import BackboneChoice, Example, Fitted, Preprocessor
from .hashing import text_signatures

CHARACTERS_PER_TOKEN = 100  # at most; longer texts are cut before the tokenizer sees them
USUAL_TOKENS = 256  # for a tokenizer that states no length
MOST_USUAL_TOKENS = 512
CPU_TOKENS = 128  # of the default encoder beside n-grams, which read the rest; it was trained on so many
MOST_UNKNOWN = 0.3  # the share of the characters that a tokenizer may be unable to read
PROBE = "MKTAYIAKQRQISFVKSHFSRQLEERLGLIEVQ"


@dataclass(eq=False, repr=False)
class TokenPreprocessor(Preprocessor):
    """A Hugging Face tokenizer, held as its JSON. Each batch is padded to its own longest text.

    With `by_column`, each text column has its own share of `max_tokens`. Before format 3 the first could take all.
    """

    batch_size: ClassVar[int] = 32

    tokenizer_json: str
    pad_id: int
    max_tokens: int
    prefix: str = ""
    of_sequences: bool = False
    by_column: bool = False

    def accept(self, raw: Any) -> np.ndarray:
        return as_texts(raw)

    def batch(self, prepared: np.ndarray, training: bool = False) -> tuple[Tensor, Tensor]:
        texts = map(self._shared_out, prepared) if self.by_column else prepared
        encodings = self.tokenizer.encode_batch_fast([self.prefix + self._readable(text) for text in texts])

        # A text with no token still needs one to attend to.
        ids = np.array([encoding.ids or [self.pad_id] for encoding in encodings], np.int64)
        mask = np.array([encoding.attention_mask or [1] for encoding in encodings], np.int64)
        mask[..., :1] = 1
        return torch.from_numpy(ids), torch.from_numpy(mask)

    def count_cut(self, inputs: np.ndarray) -> int:
        long_texts = (self.prefix + self._readable(text) for text in inputs if len(text) > self.max_tokens // 4)
        encodings = (encoding for texts in batched(long_texts, 256) for encoding in self.tokenizer.encode_batch(texts))
        return sum(bool(encoding.overflowing) for encoding in encodings)

    def can_read(self, texts: np.ndarray) -> bool:
        """Not if its tokenizer lacks their script, so that most words are one unknown token."""
        model = json.loads(self.tokenizer_json)["model"]
        unknown = self.tokenizer.token_to_id(model["unk_token"]) if model.get("unk_token") else model.get("unk_id")
        sample = [self._readable(text) for text in texts[:: len(texts) // 200 + 1]]

        encodings = zip(sample, self.tokenizer.encode_batch(sample))
        pieces = [(token, text[slice(*span)]) for text, own in encodings for token, span in zip(own.ids, own.offsets)]
        unread = sum(len(piece) for token, piece in pieces if token == unknown and not piece.isascii())
        return unread <= MOST_UNKNOWN * sum(len(piece) for _, piece in pieces)

    def signatures(self, inputs: np.ndarray) -> np.ndarray:
        return text_signatures(inputs, self.of_sequences)

    def lengths(self, inputs: np.ndarray) -> np.ndarray:
        return np.array([len(text) for text in inputs])

    def example(self) -> Example:
        mask = torch.ones(3, 5, dtype=torch.int64).tril(2)
        axes = ["rows", "tokens"]
        return {"input_ids": (torch.ones_like(mask), axes), "attention_mask": (mask, axes)}

    def _readable(self, text: str) -> str:
        return text[: CHARACTERS_PER_TOKEN * self.max_tokens].encode(errors="replace").decode()

    def _shared_out(self, text: str) -> str:
        """The shortest column first, each gets an equal share of the tokens that are left."""
        columns = [self._readable(column) for column in getattr(text, "columns", ()) if column]
        if len(columns) < 2 or len(text) < self.max_tokens // 4:
            return text

        offsets = [self.tokenizer.encode(column, add_special_tokens=False).offsets for column in columns]
        left = self.max_tokens - len(self.tokenizer.encode(self.prefix)) - len(columns) + 1
        for done, index in enumerate(sorted(range(len(columns)), key=lambda index: len(offsets[index]))):
            share = max(1, left // (len(columns) - done))
            if len(offsets[index]) > share:
                columns[index] = columns[index][: offsets[index][share - 1][1]]
            left -= min(share, len(offsets[index]))

        return "\n".join(columns)

    @cached_property
    def tokenizer(self) -> Any:
        tokenizer = require("tokenizers", "text").Tokenizer.from_str(self.tokenizer_json)
        tokenizer.enable_padding(pad_id=self.pad_id)
        tokenizer.enable_truncation(self.max_tokens)
        return tokenizer


def load_transformer(name: str, choice: BackboneChoice, windows: int = 1) -> Fitted:
    """An encoder and its tokenizer, by name on the Hugging Face hub or from a folder.

    With several `windows`, a long input is read in up to that many pieces of `max_tokens`.
    """
    require("transformers", "text")  # before the hub is asked anything
    with hub.setting_up(repr(name)):
        source = fetched(name)
        if choice.recipe.pretrained and is_sentence_model(source):
            encoder, tokenizer, own_length, prefix = load_sentence_model(
                source, choice.recipe.pooling, choice.recipe.freeze is not False, choice.recipe.backbone_options
            )
        else:
            encoder, tokenizer, own_length, prefix = _load_plain(source, choice)

        if name == SENTENCE_ENCODER != choice.recipe.backbone and choice.device.type == "cpu":
            own_length = CPU_TOKENS

        architecture = encoder.config["architecture"]
        positions = architecture.get("text_config", architecture).get("max_position_embeddings")
        longest = _longest(tokenizer, positions, choice.recipe.max_tokens or own_length)
        encoder.config["window"] = longest if windows > 1 else None

        prefix = (prefix or _unstated_prefix(name)) if choice.recipe.prefix is None else choice.recipe.prefix
        return Fitted(token_preprocessor(tokenizer, name, windows * longest, prefix, windows > 1), encoder)


def for_own_module(choice: BackboneChoice) -> Fitted:
    """It gets token ids and their mask, from the tokenizer that is named or that a Hugging Face model comes with."""
    name = choice.recipe.tokenizer or getattr(choice.backbone, "name_or_path", None)
    if not name:
        raise InputError(
            "a backbone of your own reads a text as (token ids, attention mask): name a Hugging Face tokenizer "
            "with --model.tokenizer"
        )

    with hub.setting_up(repr(name)):
        library = require("transformers", "text")
        tokenizer = library.AutoTokenizer.from_pretrained(within_reach(name), trust_remote_code=False)

    return Fitted(tokens_for(choice.backbone, tokenizer, choice.recipe.max_tokens, choice.recipe.prefix or ""))


def tokens_for(module: Any, tokenizer: Any, max_tokens: int | None = None, prefix: str = "") -> TokenPreprocessor:
    positions = getattr(getattr(getattr(module, "network", module), "config", None), "max_position_embeddings", None)
    return token_preprocessor(tokenizer, tokenizer.name_or_path, _longest(tokenizer, positions, max_tokens), prefix)


def _longest(tokenizer: Any, positions: int | None, wanted: int | None) -> int:
    """Some models keep two positions for themselves, so all are used only where the tokenizer says so."""
    stated = tokenizer.model_max_length if tokenizer.model_max_length < 10**6 else 0
    possible = max(positions - 2, min(stated, positions)) if positions and positions > 2 else stated or 10**9
    return min(wanted or min(stated, MOST_USUAL_TOKENS) or USUAL_TOKENS, possible)


def token_preprocessor(
    tokenizer: Any, name: str, max_tokens: int, prefix: str = "", of_sequences: bool = False
) -> TokenPreprocessor:
    if len(set(tokenizer.get_vocab()) - set(tokenizer.all_special_tokens)) < 2:
        raise InputError(f"{name!r} has no tokenizer files, so every word would be unknown; save them beside it")

    prefix += " " * prefix.endswith(":")  # a shell or YAML drops that space
    pad_id = tokenizer.pad_token_id or 0
    return TokenPreprocessor(_as_json(tokenizer, name), pad_id, max_tokens, prefix, of_sequences, by_column=True)


def _load_plain(name: str, choice: BackboneChoice) -> Pretrained:
    architecture, network = hub.load_network(name, choice.recipe.pretrained, choice.recipe.backbone_options)
    tokenizer = require("transformers", "text").AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    return Pretrained(TextEncoder(architecture, network, choice.recipe.pooling or "mean"), tokenizer)


def _as_json(tokenizer: Any, name: str) -> str:
    """Protein models have a tokenizer in Python alone, with one token a letter."""
    if hasattr(tokenizer, "backend_tokenizer"):
        return tokenizer.backend_tokenizer.to_str()

    tokenizers = require("tokenizers", "text")
    by_letter = tokenizers.Tokenizer(tokenizers.models.WordLevel(tokenizer.get_vocab(), tokenizer.unk_token))
    by_letter.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex("."), "isolated")

    ends = [(tokenizer.convert_ids_to_tokens(number), number) for number in tokenizer("")["input_ids"]]
    template = [*(token for token, _ in ends[:-1]), "$A", *(token for token, _ in ends[-1:])]
    by_letter.post_processor = tokenizers.processors.TemplateProcessing(template, special_tokens=ends)

    if by_letter.encode(PROBE).ids != tokenizer(PROBE)["input_ids"]:
        raise InputError(f"{name!r} has no tokenizer.json, so a model folder could not hold its tokenizer")
    return by_letter.to_str()


def _unstated_prefix(name: str) -> str:
    """E5 models were trained with one, and their files do not say so."""
    return "query: " if re.search(r"\be5-(small|base|large)", name) and "instruct" not in name else ""
