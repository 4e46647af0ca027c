"""From raw inputs to tensors. Whatever is fitted comes from training rows and is saved with the model."""

from .base import Preprocessor
from .image import ImagePreprocessor
from .sparse import SparsePreprocessor
from .table import TablePreprocessor
from .text import NgramPreprocessor, TokenPreprocessor

PREPROCESSORS: dict[str, type[Preprocessor]] = {
    "table": TablePreprocessor,
    "sparse": SparsePreprocessor,
    "ngram": NgramPreprocessor,
    "tokens": TokenPreprocessor,
    "image": ImagePreprocessor,
}
