"""Image files, and folders whose nesting gives the labels."""

import io
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from .._util import limits
from .._util.batches import batched
from .._util.files import PathLike
from ..errors import InputError, InputWarning, at, some
from ..hierarchy import join_path
from .options import ReadOptions
from .rows import CHUNK_ROWS, IMAGES, Rows, Schema, object_array, require_kind

# Pillow opens more, but hands some of it (EPS) to outside programs.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")
EXTENSIONS = {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm", ".avif"}
SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
THUMBNAIL_SIZE = 128
NEARLY_WHITE = 230
USUAL_SPANS = (1, 255, 1_023, 4_095, 16_383, 65_535)
UNSUPPORTED = {".heic", ".heif"}  # listed all the same, so that they are reported and not passed over


def read_image_folder(path: PathLike, options: ReadOptions, schema: Schema | None, labelled: bool) -> Iterator[Rows]:
    """Also takes a single image."""
    require_kind(schema, path, "image")
    schema = schema or Schema("image", {}, options)
    if labelled and splits_of(path):
        raise InputError(f"{path} holds the splits {some(splits_of(path))}, which are no labels; name one of them")

    top = Path(path) if Path(path).is_dir() else Path(path).parent
    for files in batched(
        _walk(top, set(), labelled and not options.skip_unreadable) if Path(path).is_dir() else [Path(path)], CHUNK_ROWS
    ):
        within = [file.relative_to(top) for file in files]
        labels: list[Any] = [[join_path(file.parent.parts)] if file.parent.parts else None for file in within]
        locations = list(map(str, files))
        yield Rows(schema, object_array(locations), labels, list(map(path_as_id, within)), locations)


def splits_of(folder: Any) -> dict[str, Path]:
    """The folders within it by their roles, if they are `train`, `val` and `test`."""
    if not isinstance(folder, str | os.PathLike) or not Path(folder).is_dir():
        return {}

    inside = [entry for entry in sorted(Path(folder).iterdir()) if entry.is_dir() and not _is_hidden(entry.name)]
    roles = {SPLIT_NAMES.get(entry.name.lower(), ""): entry for entry in inside}
    has_classes = all(any(map(Path.is_dir, entry.iterdir())) for role, entry in roles.items() if role == "train")
    return roles if "train" in roles and "" not in roles and has_classes else {}


def path_as_id(path: PathLike) -> str:
    return os.fsencode(Path(path).as_posix()).decode(errors="replace")


def images_in(item: Any) -> tuple[Any, ...]:
    """A row holds one image, or a tuple of any number."""
    return item if isinstance(item, tuple) else (item,)


def readable_rows(items: Any, locations: list[str], skip: bool) -> list[int]:
    """Open each header, so that a bad file is named before the long work. With `skip`, decode and drop."""
    good = []
    bad = []
    for row, (item, location) in enumerate(zip(items, locations)):
        try:
            for file in images_in(item):
                with _opened(file) as image:
                    if skip:
                        image.load()
            good.append(row)
        except InputError as error:
            if not skip:
                raise InputError(str(error) if location == item else f"{location}: {error}") from None
            bad.append(item if isinstance(item, str) else location)

    if bad:
        warnings.warn(f"skipped {len(bad):,} unreadable images: {some(bad)}", InputWarning, stacklevel=2)
    return good


def deep_range_of(sources: Iterable[Any]) -> list[float] | None:
    """Files of more than 8 bits do not say their range. This is the least of the usual ones that holds them all."""
    ends: list[float] = []
    for source in sources:
        with _opened(source) if isinstance(source, str | os.PathLike | bytes) else nullcontext(source) as image:
            if _is_deep(image) or (_has_deep_colour(image) and image is not source):
                pixels = np.nan_to_num(np.asarray(image) if _is_deep(image) else _deep_pixels(source, image)[..., :3])
                ends += [float(pixels.min()), float(pixels.max())]

    if not ends:
        return None
    low = min(0.0, *ends)
    return [low, next((low + span for span in USUAL_SPANS if max(ends) <= low + span), max(ends))]


def load_image(source: Any, size: int, deep_range: Sequence[float] | None = None) -> Image.Image:
    """A path, a file's bytes, a PIL image or a (height, width[, channels]) array as upright RGB.

    `deep_range` has the values of black and white in images of more than 8 bits. Default: those of their type.
    """
    if isinstance(source, str | os.PathLike | bytes):
        with _opened(source) as image:
            if _has_deep_colour(image):
                return _on_background(Image.fromarray(_in_8_bits(_deep_pixels(source, image), deep_range, 65_535)))
            image.draft(None, (2 * size, 2 * size))  # a JPEG decodes much faster at a fraction of its size
            return _as_rgb(image, deep_range)
    if isinstance(source, Image.Image):
        return _as_rgb(source, deep_range)

    pixels = np.asarray(source)
    if pixels.dtype != np.uint8 or pixels.ndim < 2 or pixels.shape[2:] not in [(), (3,), (4,)]:
        raise InputError(
            "an image must be a path, a PIL image or a uint8 array of (height, width, channels); "
            f"found {pixels.dtype} of shape {pixels.shape}"
        )
    return _as_rgb(Image.fromarray(pixels), None)


def thumbnails(inputs: Any) -> list[bytes]:
    """Of some rows' images, as JPEG files' bytes."""
    items = inputs[IMAGES] if hasattr(inputs, "columns") else inputs
    found = []
    for source in (source for item in items for source in images_in(item)):
        image = load_image(source, THUMBNAIL_SIZE, deep_range_of([source]))
        image.thumbnail((2 * THUMBNAIL_SIZE, THUMBNAIL_SIZE))
        image.save(file := io.BytesIO(), "JPEG")
        found.append(file.getvalue())
    return found


def _is_deep(image: Any) -> bool:
    return isinstance(image, Image.Image) and image.mode.startswith(("I", "F"))


def _has_deep_colour(image: Any) -> bool:
    tiles = getattr(image, "tile", None)
    return getattr(image, "format", None) == "PNG" and bool(tiles) and tiles[0].args in ("RGB;16B", "RGBA;16B")  # type: ignore[index]


def _deep_pixels(source: Any, image: Any) -> np.ndarray:
    """Pillow keeps only the high byte of a colour, so a second reading in the other byte order gets the low one."""
    with _opened(source) as again:
        again.tile = [tile._replace(args=tile.args.replace("16B", "16L")) for tile in again.tile]  # type: ignore[attr-defined]
        return 256 * np.asarray(image, np.float32) + np.asarray(again)


def _in_8_bits(pixels: np.ndarray, deep_range: Sequence[float] | None, usual_white: float) -> np.ndarray:
    black, white = deep_range or (0, usual_white)
    return ((np.nan_to_num(pixels) - black) * 255 / (white - black)).clip(0, 255).astype(np.uint8)


def _as_rgb(image: Image.Image, deep_range: Sequence[float] | None) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if _is_deep(image):  # converting these directly would clip them
        usual_white = 1 if image.mode == "F" else 65_535
        image = Image.fromarray(_in_8_bits(np.asarray(image, np.float32), deep_range, usual_white))
    return _on_background(image)


def _on_background(image: Image.Image) -> Image.Image:
    """On white, unless nothing would then show."""
    if not image.has_transparency_data:
        return image.convert("RGB")

    image = image.convert("RGBA")
    on_white = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    if np.asarray(on_white).min() < NEARLY_WHITE or not image.getchannel("A").getbbox():
        return on_white
    return Image.alpha_composite(Image.new("RGBA", image.size, "black"), image).convert("RGB")


@contextmanager
def _opened(path: PathLike | bytes) -> Iterator[Image.Image]:
    Image.init()
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(
                io.BytesIO(path) if isinstance(path, bytes) else path,
                formats=[name for name in FORMATS if name in Image.OPEN],
            )
        with image, at("its size"):
            limits.check("the number of pixels", image.width * image.height, limits.IMAGE_PIXELS)
            yield image
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        cause = "not an image of a known format" if isinstance(error, Image.UnidentifiedImageError) else error
        name = f"of {len(path):,} bytes" if isinstance(path, bytes) else path
        raise InputError(f"cannot read the image {name} ({cause}); skip_unreadable leaves such files out") from None


def _walk(folder: Path, above: set[Path], is_strict: bool) -> Iterator[Path]:
    if folder.resolve() in above:  # a link back up
        return

    entries = [folder / name for name in sorted(os.listdir(folder)) if not _is_hidden(name)]
    found = 0
    for entry in entries:
        if entry.is_dir():
            found += 1
            yield from _walk(entry, above | {folder.resolve()}, is_strict)
        elif entry.suffix.lower() in EXTENSIONS | UNSUPPORTED or _is_image_by_content(entry):
            found += 1
            yield entry

    if above and entries and not found:
        problem = f"{folder} has no image of a known format, only {some(entry.name for entry in entries)}"
        if is_strict:
            raise InputError(f"{problem}; convert them, or set skip_unreadable to leave that label out")
        warnings.warn(f"{problem}, and is left out", InputWarning, stacklevel=2)


def _is_image_by_content(file: Path) -> bool:
    """Downloads often have no extension, or a part of their address for one."""
    try:
        with _opened(file):
            return True
    except InputError:
        return False


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"
