"""Texts as the tokens of a Hugging Face encoder."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from .._util.progress import log
from ..backbones import TextEncoder, hub
from ..data.cells import as_texts
from ..errors import InputError, require
from .base import BackboneChoice, Example, Fitted, Preprocessor
from .hashing import text_signatures

CHARACTERS_PER_TOKEN = 100  # at most; longer texts are cut before the tokenizer sees them
PROBE = "MKTAYIAKQRQISFVKSHFSRQLEERLGLIEVQ"


@dataclass(eq=False, repr=False)
class TokenPreprocessor(Preprocessor):
    """A Hugging Face tokenizer, held as its JSON. Each batch is padded to its own longest text."""

    batch_size: ClassVar[int] = 32

    tokenizer_json: str
    pad_id: int
    max_tokens: int
    prefix: str = ""
    of_sequences: bool = False

    def accept(self, raw: Any) -> np.ndarray:
        return as_texts(raw)

    def batch(self, prepared: np.ndarray, training: bool = False) -> tuple[Tensor, Tensor]:
        most = CHARACTERS_PER_TOKEN * self.max_tokens
        texts = [(self.prefix + text[:most]).encode(errors="replace").decode() for text in prepared]
        encodings = self.tokenizer.encode_batch(texts)

        # A text with no token still needs one to attend to.
        ids = torch.tensor([encoding.ids or [self.pad_id] for encoding in encodings], dtype=torch.int64)
        mask = torch.tensor([encoding.attention_mask or [1] for encoding in encodings], dtype=torch.int64)
        mask[..., :1] = 1
        return ids, mask

    def signatures(self, inputs: np.ndarray, salt: int) -> np.ndarray:
        return text_signatures(inputs, salt, self.of_sequences)

    def lengths(self, inputs: np.ndarray) -> np.ndarray:
        return np.array([len(text) for text in inputs])

    def example(self) -> Example:
        mask = torch.ones(3, 5, dtype=torch.int64).tril(2)
        axes = ["rows", "tokens"]
        return {"input_ids": (torch.ones_like(mask), axes), "attention_mask": (mask, axes)}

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
    with hub.setting_up(repr(name)):
        architecture, network = hub.load_network(name, choice.pretrained)
        tokenizer = require("transformers", "text").AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        if len(set(tokenizer.get_vocab()) - set(tokenizer.all_special_tokens)) < 2:
            raise InputError(f"{name!r} has no tokenizer files, so every word would be unknown; save them beside it")

        positions = architecture.get("text_config", architecture).get("max_position_embeddings") or -1
        longest = min(choice.max_tokens, tokenizer.model_max_length, positions - 2 if positions > 2 else 10**9)

        prefix = _own_prefix(name) if choice.prefix is None else choice.prefix
        prefix += " " * prefix.endswith(":")  # a shell or YAML drops that space
        preprocessor = TokenPreprocessor(
            _as_json(tokenizer, name), tokenizer.pad_token_id or 0, windows * longest, prefix, windows > 1
        )
        encoder = TextEncoder(
            architecture, network, choice.pooling or _own_pooling(name), longest if windows > 1 else None
        )

    return Fitted(preprocessor, encoder)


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


def _own_pooling(name: str) -> str:
    """As sentence-transformers saves it."""
    config = hub.read_json(name, "1_Pooling/config.json")
    modes = [config.get("pooling_mode"), *(key.removeprefix("pooling_mode_") for key in config if config[key] is True)]
    return next((pooling for mode in modes for pooling in hub.POOLINGS if str(mode).startswith(pooling)), "mean")


def _own_prefix(name: str) -> str:
    config = hub.read_json(name, "config_sentence_transformers.json")
    prefix = config.get("prompts", {}).get(config.get("default_prompt_name"), "")
    if not prefix and re.search(r"\be5-", name):
        log.info("E5 models were trained with a prefix: consider --model.prefix query:")
    return prefix
