"""Images, read from disk a batch at a time."""

import hashlib
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import Tensor

from .._util.files import extension
from .._util.progress import progress
from ..backbones.image import load_image_encoder
from ..data import copies, images
from ..data.cells import cell_text, find_column, require_column
from ..data.frames import Chunk
from ..data.options import ReadOptions
from ..data.provenance import Digest
from ..data.rows import Rows, Schema, first_row, object_array
from ..errors import InputError
from .base import BackboneChoice, Example, Fitted, InputKind, Preprocessor, encoder_name

THUMBNAIL = 12
COPY_DISTANCE = 0.25  # between patterns of length 1
CPU_SIZE = 160  # the default backbone is slow on a CPU at its usual size, and this takes half the time


@dataclass(eq=False, repr=False)
class ImagePreprocessor(Preprocessor):
    """Resizes the whole image to a square: a crop could cut off the thing that a label is about."""

    batch_size: ClassVar[int] = 16
    reads_files: ClassVar[bool] = True

    size: int
    mean: list[float]
    std: list[float]
    augment: bool = True

    def accept(self, raw: Any) -> np.ndarray:
        is_one_array = isinstance(raw, np.ndarray) and (raw.ndim == 2 or raw.shape[2:] in [(3,), (4,)])
        is_one = is_one_array or isinstance(raw, str | bytes | os.PathLike | Image.Image)
        return object_array([raw] if is_one else list(raw))

    def batch(self, prepared: np.ndarray, training: bool = False) -> Tensor:
        pixels = np.empty((len(prepared), self.size, self.size, 3), np.uint8)
        for row, source in enumerate(prepared):
            image = images.load_image(source, self.size)
            if training and self.augment:
                image = self._augmentation(image)
            pixels[row] = np.asarray(image.resize((self.size, self.size), Image.Resampling.BICUBIC))

        normalised = (torch.from_numpy(pixels) / 255 - torch.tensor(self.mean)) / torch.tensor(self.std)
        return normalised.permute(0, 3, 1, 2)

    def signatures(self, inputs: np.ndarray, salt: int) -> np.ndarray:
        """From a small copy, with its brightness and contrast evened out, and from its mean colour."""
        small = np.empty((len(inputs), THUMBNAIL, THUMBNAIL, 3))
        for row, source in enumerate(progress("Comparing images", inputs)):
            image = images.load_image(source, 8 * THUMBNAIL)
            small[row] = np.asarray(image.resize((THUMBNAIL, THUMBNAIL), Image.Resampling.BOX))

        colours = small.mean((1, 2), keepdims=True)
        patterns = (small - colours).reshape(len(small), -1)
        patterns /= np.linalg.norm(patterns, axis=1, keepdims=True) + 1
        return copies.of_points(np.hstack([patterns, colours[:, 0, 0] / 512]), COPY_DISTANCE, salt)

    def example(self) -> Example:
        return {"pixels": (torch.zeros(3, 3, self.size, self.size), ["rows"])}

    @cached_property
    def _augmentation(self) -> Any:
        from torchvision.transforms import v2

        crop = v2.RandomResizedCrop(self.size, scale=(0.6, 1.0), ratio=(0.6, 1 / 0.6))
        return v2.Compose([crop, v2.RandomHorizontalFlip(), v2.ColorJitter(brightness=0.2, contrast=0.2)])


class ImageKind(InputKind):
    default_backbone = "timm/resnet50.a1_in1k"
    comes_in_bursts = True
    preprocessors = {"image": ImagePreprocessor}

    def fit(self, inputs: np.ndarray, schema: Schema, choice: BackboneChoice) -> Fitted:
        name = encoder_name(schema, choice)
        is_slow = name == self.default_backbone and choice.device.type == "cpu"
        encoder = load_image_encoder(name, choice.image_size or (CPU_SIZE if is_slow else None), choice.pretrained)

        size = encoder.config["size"]
        return Fitted(ImagePreprocessor(size, **encoder.normalization, augment=choice.augment), encoder)

    def claim_table(self, frame: pd.DataFrame, options: ReadOptions, source: object) -> Schema | None:
        if options.text_columns and options.image_column:
            raise InputError("give text_columns or image_column, not both")

        has_text = options.text_columns or find_column("text", frame)
        if options.image_column or (find_column("image", frame) and not has_text):
            column = options.image_column or "image"
            return Schema("image", {column: "image"}, options)
        return None

    def from_table(self, chunk: Chunk, schema: Schema, options: ReadOptions, source: Any) -> np.ndarray:
        cells = _image_cells(chunk.frame, options.image_column, schema, source)
        return object_array([_image_in(cell, Path(source).parent) for cell in cells])

    def claim_values(self, values: Any, options: ReadOptions) -> Schema | None:
        return Schema("image", {}, options) if _is_image(first_row(values)) else None

    def select(self, frame: pd.DataFrame, schema: Schema) -> list[Any]:
        return _image_cells(frame, None, schema, "the data")

    def check(self, rows: Rows, options: ReadOptions) -> Rows:
        return images.check_images(rows, options.skip_unreadable)

    def digest(self, inputs: np.ndarray, schema: Schema) -> Digest:
        """Of the images, and not of their paths, which change with the working folder."""
        digest = Digest()
        for image in inputs:
            if isinstance(image, str | os.PathLike):
                with open(image, "rb") as stream:
                    digest.add(hashlib.file_digest(stream, "sha256").digest())
            else:
                digest.add(image if isinstance(image, bytes) else np.asarray(image))
        return digest


def _image_cells(frame: pd.DataFrame, column: str | None, schema: Schema, source: object) -> list[Any]:
    name = column or next(iter(schema.columns), "image")
    return frame[require_column(name, list(frame), source)].tolist()


def _image_in(cell: Any, folder: Path) -> str | bytes:
    """A path, or the bytes that a Hugging Face image column holds."""
    if isinstance(cell, dict):
        cell = cell.get("bytes") or cell.get("path")
    return cell if isinstance(cell, bytes) else str(folder / cell_text(cell).replace("\\", "/"))


def _is_image(item: Any) -> bool:
    if isinstance(item, str | os.PathLike):
        return extension(item) in images.EXTENSIONS and os.path.isfile(item)
    return isinstance(item, Image.Image) or getattr(item, "ndim", 0) > 1
