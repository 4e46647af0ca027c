"""Images, read from disk a batch at a time."""

import hashlib
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import Tensor

from .._util.devices import to_device
from .._util.fetching import IMAGE_ENCODER
from .._util.files import extension
from .._util.progress import progress
from .._util.workers import in_workers, workers_for
from ..backbones.image import load_image_encoder, preparation_for
from ..data import copies, images
from ..data.cells import MISSING, cell_text, find_column, require_column
from ..data.frames import Chunk
from ..data.options import ReadOptions, as_list
from ..data.provenance import Digest
from ..data.rows import Rows, Schema, first_row, object_array
from ..errors import InputError
from .augmenting import transformed
from .base import BackboneChoice, Example, Fitted, InputKind, Preprocessor
from .kept_pixels import kept_pixels

THUMBNAIL = 12
ROWS_A_JOB = 32
COPY_DISTANCE = 0.25  # between patterns of length 1
CPU_SIZE = 192  # the default backbone is slow on a CPU at its usual size, and this takes half the time


class ImageBytes:
    """Pixels of shape (images, height, width, 3), at a quarter of their size as floats, until they are on a device.

    Lightning and PyTorch's loader know its two methods. `scales` holds the channels' means and deviations.
    """

    def __init__(self, pixels: Tensor, scales: Tensor) -> None:
        self.pixels = pixels
        self.scales = scales

    def pin_memory(self) -> "ImageBytes":
        return ImageBytes(self.pixels.pin_memory(), self.scales.pin_memory())

    def to(self, device: torch.device) -> Tensor:
        """What an encoder takes."""
        pixels, (mean, std) = to_device((self.pixels, self.scales), device)
        return (pixels / 255).sub_(mean).div_(std).permute(0, 3, 1, 2)


@dataclass(eq=False, repr=False)
class ImagePreprocessor(Preprocessor):
    """Resizes the whole image to a square: a crop could cut off the thing that a label is about.

    A row's several images are encoded one by one, and their features averaged.
    """

    batch_size: ClassVar[int] = 16
    reads_files: ClassVar[bool] = True

    size: int
    mean: list[float]
    std: list[float]
    augment: bool = True
    deep_range: list[float] | None = None  # as in `load_image`
    takes_any_number: bool = False  # of images a row, also in an exported graph
    bgr: bool = False  # whether the encoder takes blue first; `mean` and `std` are in its order
    transform: Callable | None = field(default=None, metadata={"is_saved": False})  # in place of our augmentation
    sends_bytes: bool = field(default=False, metadata={"is_saved": False})  # as `ImageBytes`

    def augment_by(self, augment: bool | Callable) -> None:
        """A transform is tried at once, so that a fault in it is named before the long work."""
        self.augment, self.transform = bool(augment), augment if callable(augment) else None
        if self.transform:
            with torch.random.fork_rng(devices=[]):
                transformed(Image.linear_gradient("L").convert("RGB").resize((2 * self.size,) * 2), self.transform)

    def accept(self, raw: Any) -> np.ndarray:
        is_one_array = isinstance(raw, np.ndarray) and (raw.ndim == 2 or raw.shape[2:] in [(3,), (4,)])
        is_one = is_one_array or isinstance(raw, str | bytes | os.PathLike | Image.Image)
        return object_array([_item_of([cell]) for cell in ([raw] if is_one else raw)])

    def batch(self, prepared: np.ndarray, training: bool = False) -> Any:
        """The pixels; and where rows have other than one image, each image's share in each row."""
        counts = torch.tensor([len(images.images_in(item)) for item in prepared])
        sources = images.all_images(prepared)

        pixels = self._pixels(sources, training and self.augment)
        ordered = torch.from_numpy(pixels).flip(-1) if self.bgr else torch.from_numpy(pixels)
        as_bytes = ImageBytes(ordered, torch.tensor([self.mean, self.std], dtype=torch.float32))
        sent = as_bytes if self.sends_bytes else as_bytes.to(torch.device("cpu"))
        if (counts == 1).all() and not self.takes_any_number:
            return sent

        shares = torch.zeros(len(prepared), len(pixels))
        shares[torch.repeat_interleave(counts), torch.arange(len(sources))] = 1
        return sent, shares / counts.clamp(min=1)[:, None]

    def content_of(self, row: Any) -> bytes:
        return b"".join(map(_content_of, images.images_in(row)))

    def signatures(self, inputs: np.ndarray) -> np.ndarray:
        """From a small copy of the first, with its brightness and contrast evened out, and from its mean colour."""
        small = np.zeros((len(inputs), THUMBNAIL, THUMBNAIL, 3))
        parts = [slice(start, start + ROWS_A_JOB) for start in range(0, len(inputs), ROWS_A_JOB)]
        workers = workers_for(len(inputs), is_cpu_busy=False)
        found = in_workers(lambda rows: self._first_look(inputs[rows]), parts, workers)
        for rows, (thumbnails, pixels) in zip(progress("Reading images", parts), found, strict=True):
            small[rows] = thumbnails
            for key, own in zip(map(self._key, images.all_images(inputs[rows])), pixels.numpy()):
                if key and (kept := kept_pixels()):
                    kept.add(key, own)

        colours = small.mean((1, 2), keepdims=True)
        patterns = (small - colours).reshape(len(small), -1)
        patterns /= np.linalg.norm(patterns, axis=1, keepdims=True) + 1
        return copies.of_points(np.hstack([patterns, colours[:, 0, 0] / 512]), COPY_DISTANCE)

    def _first_look(self, inputs: np.ndarray) -> tuple[np.ndarray, Tensor]:
        """Each row's thumbnail, and all the images. As a tensor, those leave a worker without a copy."""
        pixels = self._pixels(images.all_images(inputs))
        counts = np.array([len(images.images_in(item)) for item in inputs])

        small = np.zeros((len(inputs), THUMBNAIL, THUMBNAIL, 3), np.uint8)
        for row in np.flatnonzero(counts):
            first = Image.fromarray(pixels[counts[:row].sum()])
            small[row] = np.asarray(first.resize((THUMBNAIL, THUMBNAIL), Image.Resampling.BOX))
        return small, torch.from_numpy(pixels)

    def _pixels(self, sources: list[Any], is_augmented: bool = False) -> np.ndarray:
        pixels = np.zeros((max(1, len(sources)), self.size, self.size, 3), np.uint8)
        kept = None if is_augmented else kept_pixels()
        for source, own in zip(sources, pixels):
            if kept and kept.read_into(self._key(source), own):
                continue

            image = images.load_image(source, self.size, self.deep_range)
            if is_augmented:
                image = transformed(image, self.transform) if self.transform else self._augmentation(image)
            own[:] = np.asarray(image.resize((self.size, self.size), Image.Resampling.BICUBIC))
        return pixels

    def _key(self, source: Any) -> Any:
        """Among the kept pixels. None for an image that needs no decoding."""
        source = hashlib.sha256(source).hexdigest() if isinstance(source, bytes) else source
        return (source, self.size, str(self.deep_range)) if isinstance(source, str) else None

    def example(self) -> Example:
        if not self.takes_any_number:
            return {"pixels": (torch.zeros(3, 3, self.size, self.size), ["rows"])}
        return {
            "pixels": (torch.zeros(4, 3, self.size, self.size), ["images"]),
            "image_shares": (torch.eye(3, 4), ["rows", "images"]),
        }

    @cached_property
    def _augmentation(self) -> Any:
        """It never mirrors, which would destroy a label such as an arrow's direction or a letter."""
        from torchvision.transforms import v2

        crop = v2.RandomResizedCrop(self.size, scale=(0.6, 1.0), ratio=(0.6, 1 / 0.6))
        return v2.Compose([crop, v2.ColorJitter(brightness=0.2, contrast=0.2)])


class ImageKind(InputKind):
    default_backbone = IMAGE_ENCODER
    comes_in_bursts = True
    preprocessors = {"image": ImagePreprocessor}

    def fit(self, inputs: np.ndarray, schema: Schema, choice: BackboneChoice) -> Fitted:
        encoder = None
        if isinstance(choice.backbone, str):
            is_slow = choice.backbone == self.default_backbone and choice.device.type == "cpu"
            size = choice.recipe.image_size or (CPU_SIZE if is_slow else None)
            encoder = load_image_encoder(
                choice.backbone, size, choice.recipe.pretrained, choice.recipe.backbone_options
            )
            size, normalization = encoder.config["size"], encoder.normalization
        else:
            size, normalization = preparation_for(choice.backbone)

        has_other_counts = any(isinstance(item, tuple) for item in inputs)
        if has_other_counts and encoder is None:
            raise InputError("a backbone of your own takes one image a row, and some rows have none or several")

        deep_range = images.deep_range_of(images.all_images(inputs))
        preprocessor = ImagePreprocessor(choice.recipe.image_size or size, **normalization)
        preprocessor.augment_by(choice.recipe.augment)
        return Fitted(replace(preprocessor, deep_range=deep_range, takes_any_number=has_other_counts), encoder)

    def reads_images(self, schema: Schema) -> bool:
        return True

    def claim_table(self, frame: pd.DataFrame, options: ReadOptions, source: object) -> Schema | None:
        """Beside a text, a column that was not named counts only if its images are at hand."""
        columns = as_list(options.image_column)
        if not columns and (found := find_column("image", frame)):
            has_text = options.text_columns or find_column("text", frame)
            first = [image for cell in frame[found].head(20) for image in _images_of(cell, Path(str(source)).parent)]
            are_at_hand = bool(first) and all(isinstance(image, bytes) or is_image(image) for image in first)
            columns = ["image"] if not has_text or (are_at_hand and not options.text_columns) else []

        return Schema("image", dict.fromkeys(columns, "image"), options) if columns else None

    def from_table(self, chunk: Chunk, schema: Schema, options: ReadOptions, source: Any) -> np.ndarray:
        names = as_list(options.image_column) or list(schema.columns) or ["image"]
        columns = [chunk.frame[require_column(name, list(chunk.frame), source)].tolist() for name in names]
        return object_array([_item_of(cells, Path(source).parent) for cells in zip(*columns)])

    def claim_values(self, values: Any, options: ReadOptions) -> Schema | None:
        first = first_row(values)
        first = first[0] if isinstance(first, list | tuple) and first else first
        return Schema("image", {}, options) if is_image(first) else None

    def from_values(self, values: Any) -> np.ndarray:
        return object_array([_item_of([cell]) for cell in values])

    def check(self, rows: Rows, options: ReadOptions) -> Rows:
        return rows.take(images.readable_rows(rows.inputs, rows.locations, options.skip_unreadable))

    def lacks_input(self, inputs: np.ndarray, schema: Schema) -> np.ndarray:
        return np.array([not images.images_in(item) for item in inputs], bool)

    def digest(self, inputs: np.ndarray, schema: Schema) -> Digest:
        """Of the images, and not of their paths, which change with the working folder."""
        digest = Digest()
        for image in images.all_images(inputs):
            if isinstance(image, str | os.PathLike):
                digest.add(_content_of(image))
            else:
                digest.add(image if isinstance(image, bytes) else np.asarray(image))
        return digest

    def row_contents(self, inputs: np.ndarray, schema: Schema) -> Iterable[bytes]:
        return (b"".join(map(_content_of, images.images_in(item))) for item in inputs)


def _item_of(cells: Iterable[Any], folder: Path = Path()) -> Any:
    found = tuple(image for cell in cells for image in _images_of(cell, folder))
    return found[0] if len(found) == 1 else found


def _images_of(cell: Any, folder: Path) -> list[Any]:
    """Paths, with | between several; a list; the bytes that a Hugging Face image column holds; or an image."""
    if isinstance(cell, dict):
        cell = cell.get("bytes") or cell.get("path")
    if isinstance(cell, list | tuple) or (isinstance(cell, np.ndarray) and cell.ndim == 1):
        return [image for item in cell for image in _images_of(item, folder)]
    if isinstance(cell, bytes | Image.Image | np.ndarray | Tensor):
        return [cell]

    text = cell_text(cell).replace("\\", "/")
    paths = [text] if "|" not in text or os.path.isfile(folder / text) else map(str.strip, text.split("|"))
    return [str(folder / path) for path in paths if path.lower() not in MISSING]


def _content_of(image: Any) -> bytes:
    if isinstance(image, str | os.PathLike):
        with open(image, "rb") as stream:
            return hashlib.file_digest(stream, "sha256").digest()
    if isinstance(image, bytes):
        return image

    pixels = np.asarray(image)
    palette = image.getpalette() if hasattr(image, "getpalette") else None
    return repr((pixels.shape, pixels.dtype, getattr(image, "mode", ""), palette)).encode() + pixels.tobytes()


def is_image(item: Any) -> bool:
    if isinstance(item, str | os.PathLike):
        return extension(item) in images.EXTENSIONS and os.path.isfile(item)
    return isinstance(item, Image.Image) or getattr(item, "ndim", 0) > 1
