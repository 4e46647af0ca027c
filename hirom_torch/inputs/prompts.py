"""Labels' names as the text side of SigLIP or CLIP sees them, in the space that it shares with images."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from ..backbones import hub
from ..data.cells import as_texts
from ..errors import require
from .base import Preprocessor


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
