"""Images, read from disk a batch at a time."""

import os
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..images import load_image
from ..rows import object_array
from .base import Preprocessor


@dataclass(eq=False, repr=False)
class ImagePreprocessor(Preprocessor):
    """Resizes the whole image to a square: a crop could cut off the thing that a label is about."""

    batch_size: ClassVar[int] = 16

    size: int
    mean: list[float]
    std: list[float]
    augment: bool = True

    def accept(self, raw: Any) -> np.ndarray:
        is_one = isinstance(raw, str | os.PathLike | Image.Image) or (
            isinstance(raw, np.ndarray) and (raw.ndim == 2 or raw.shape[2:] in [(3,), (4,)])
        )
        return object_array([raw] if is_one else list(raw))

    def batch(self, prepared: np.ndarray, training: bool = False) -> Tensor:
        pixels = np.empty((len(prepared), self.size, self.size, 3), np.uint8)
        for row, source in enumerate(prepared):
            image = load_image(source, self.size)
            image = self._augmentation(image) if training and self.augment else image
            pixels[row] = np.asarray(image.resize((self.size, self.size), Image.Resampling.BICUBIC))
        return ((torch.from_numpy(pixels) / 255 - torch.tensor(self.mean)) / torch.tensor(self.std)).permute(0, 3, 1, 2)

    @cached_property
    def _augmentation(self) -> Any:
        from torchvision.transforms import v2

        crop = v2.RandomResizedCrop(self.size, scale=(0.6, 1.0), ratio=(0.6, 1 / 0.6))
        return v2.Compose([crop, v2.RandomHorizontalFlip(), v2.ColorJitter(brightness=0.2, contrast=0.2)])
