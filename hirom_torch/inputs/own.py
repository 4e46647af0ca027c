"""Inputs that the user prepares: by a function of their own, or as tensors that the backbone takes as they are."""

import io
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import scipy.sparse
import torch
from torch import Tensor

from .._util.checks import as_tensor
from .._util.devices import map_tensors
from ..data import copies
from ..data.cells import cell_text
from ..data.features import infer_types
from ..data.images import load_image
from ..data.rows import Schema, object_array
from ..errors import InputError
from .base import Example, Preprocessor
from .image import is_image

WHOLE_IMAGE = 1 << 20  # a size at which none is shrunk while it is decoded


@dataclass(frozen=True)
class Prepared:
    """A tensor or several, which can be cut into batches like other inputs."""

    x: Any

    @classmethod
    def of(cls, raw: Any, dtype: torch.dtype) -> "Prepared":
        if isinstance(raw, Prepared):
            return raw
        if not is_prepared(raw):
            raw = _as_numbers(raw)
        return cls(map_tensors(lambda part: part.to(dtype) if part.is_floating_point() else part, raw))

    @property
    def shape(self) -> torch.Size:
        x = self.x
        return (x if isinstance(x, Tensor) else next(iter(x.values() if isinstance(x, Mapping) else x))).shape

    def __getitem__(self, rows: Any) -> "Prepared":
        return Prepared(map_tensors(lambda part: part[rows], self.x))


def is_prepared(raw: Any) -> bool:
    """As a tokenizer gives them, or a batch of pixels."""
    if isinstance(raw, Tensor):
        return raw.ndim == 4 and raw.is_floating_point()

    parts = list(raw.values()) if isinstance(raw, Mapping) else raw if type(raw) is tuple else ()
    return bool(parts) and all(isinstance(part, Tensor) and part.ndim > 1 for part in parts)


def _as_numbers(raw: Any) -> Tensor:
    raw = raw.to_numpy().tolist() if isinstance(raw, pd.DataFrame) else raw
    try:
        x = as_tensor(raw.toarray() if scipy.sparse.issparse(raw) else raw, "the input")
    except InputError:
        raise InputError(
            "this model takes tensors of numbers. For texts or images, give it a function that prepares them: "
            "as prepare=..., or as its backbone's method prepare"
        ) from None
    x = x if isinstance(raw, Tensor | np.ndarray) else x.float()
    return x[None] if x.ndim == 1 else x


@dataclass(eq=False, repr=False)
class FunctionPreprocessor(Preprocessor):
    """A model folder holds no code, so whoever opens it hands the function over again.

    It gets a list of texts, of dictionaries, or of images: Pillow's, or with `takes_paths` what Pillow can open.
    """

    batch_size: ClassVar[int] = 64

    function: Callable[[list[Any]], Any] | None = field(default=None, metadata={"is_saved": False})
    takes_images: bool = False
    takes_paths: bool = False

    def learn_from(self, raw: Any) -> Schema | None:
        """What files and requests must hold to be like these inputs."""
        inputs = self.accept(raw)
        first = next(iter(inputs), None)
        if isinstance(first, dict):
            types = infer_types(pd.DataFrame(list(inputs)))
            return Schema("table", types) if types.keys() == first.keys() else None

        if is_image(first):
            self.takes_images = True
            self.takes_paths = isinstance(first, str | os.PathLike)
            return Schema("image")
        return Schema("text", {"text": "text"}) if isinstance(first, str) else None

    def accept(self, raw: Any) -> Any:
        if isinstance(raw, pd.DataFrame):
            raw = raw.to_dict("records")
        is_one = isinstance(raw, str | dict | os.PathLike) or not hasattr(raw, "__len__")
        return object_array([raw] if is_one else list(raw))

    def batch(self, prepared: Any, training: bool = False) -> Any:
        if self.function is None:
            raise InputError(
                "a function of your own prepares this model's inputs, or a loader did: let --backbone name a function "
                "that returns the model, or call hr.load(folder, prepare=...). After a fit on a DataModule, use test "
                "or predict with its --config, or fit with --model.image_size so that the model reads image files"
            )
        return self.function(list(map(self._as_expected, self.accept(prepared))))

    def signatures(self, inputs: Any) -> Any:
        return copies.of_exact(cell_text(row).encode(errors="replace") for row in self.accept(inputs))

    def example(self) -> Example:
        raise InputError("a function of your own prepares this model's inputs: call hr.export with an example batch")

    def _as_expected(self, item: Any) -> Any:
        if isinstance(item, bytes) and self.takes_paths:
            return io.BytesIO(item)

        is_file = isinstance(item, bytes) or (self.takes_images and isinstance(item, str | os.PathLike))
        return load_image(item, WHOLE_IMAGE) if is_file and not self.takes_paths else item
