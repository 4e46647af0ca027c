"""Image files, and folders whose nesting gives the labels."""

import io
import os
import re
import sys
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
ROLES = {
    "train": "train(ing|val)?|trn",
    "val": "val(id(ation)?)?|dev",
    "test": "test(ing)?|tst|hold ?out|unseen",
    "eval": "eval(uation)?",
    "fold": "fold|split",
}
_SURE_SPLIT = re.compile(r"(?i)(train(ing)?|val(id(ation)?)?|dev|test(ing)?)\d*")
THUMBNAIL_SIZE = 128
NEARLY_WHITE = 230
BITS, PHOTOMETRIC, PLANES = 258, 262, 284  # TIFF's tags
_DEEP_COLOUR = re.compile(r"RGB[AX]?;16[BLN]")
USUAL_SPANS = (1, 255, 1_023, 4_095, 16_383, 65_535)
UNSUPPORTED = {".heic", ".heif"}  # listed all the same, so that they are reported and not passed over


def read_image_folder(path: PathLike, options: ReadOptions, schema: Schema | None, labelled: bool) -> Iterator[Rows]:
    """Also takes a single image."""
    require_kind(schema, path, "image")
    schema = schema or Schema("image", {}, options)
    if labelled and Path(path).is_dir() and not (options.literal_labels or options.labels):
        _refuse_splits(Path(path))

    top = Path(path) if Path(path).is_dir() else Path(path).parent
    found = _walk(top, set(), labelled and not options.skip_unreadable) if Path(path).is_dir() else [Path(path)]
    for files in batched(found, CHUNK_ROWS):
        within = [file.relative_to(top) for file in files]
        labels: list[Any] = [[join_path(file.parent.parts)] if file.parent.parts else None for file in within]
        locations = list(map(str, files))
        yield Rows(schema, object_array(locations), labels, list(map(path_as_id, within)), locations)


def splits_of(folder: Any) -> dict[str, Path]:
    """The folders for `train`, `val` and `test`, if it holds just those, perhaps within a sole folder."""
    if not isinstance(folder, str | os.PathLike) or not Path(folder).is_dir():
        return {}

    inside = _folders_in(Path(folder))
    if len(inside) == 1 and len(_named_like_splits(deeper := _folders_in(inside[0]))) > 1:
        inside = deeper

    roles = {_role_of(entry): _unpacked(entry) for entry in _named_like_splits(inside)}
    if "eval" in roles:  # it takes the role that is free
        roles.setdefault("val" if "test" in roles else "test", roles.pop("eval"))
    are_all = len(roles) == len(inside) and "fold" not in roles
    return roles if are_all and "train" in roles and _folders_in(roles["train"]) else {}


def _unpacked(split: Path) -> Path:
    """An archive often unpacks to train/train."""
    inside = _folders_in(split)
    is_doubled = len(inside) == 1 and _role_of(inside[0]) == _role_of(split) and _folders_in(inside[0])
    return inside[0] if is_doubled else split


def _named_like_splits(folders: Sequence[Path]) -> list[Path]:
    """A name such as seg_train, freight_train or evaluation counts only beside another that has the same children."""
    named = {own: {child.name.casefold() for child in _folders_in(_unpacked(own))} for own in filter(_role_of, folders)}
    return [
        entry
        for entry, children in named.items()
        if _SURE_SPLIT.fullmatch(entry.name) or any(children & named[other] for other in named if other != entry)
    ]


def _role_of(folder: Path) -> str:
    name = " ".join(re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", folder.name).lower()))
    return next((role for role, word in ROLES.items() if re.search(rf"\b({word}) ?(set|data|images)?\b", name)), "")


def _refuse_splits(folder: Path, depth: int = 3) -> None:
    inside = _folders_in(folder)
    named = _named_like_splits(inside)
    if splits := named if len(named) > 1 else list(splits_of(folder).values()) if depth == 3 else []:
        raise InputError(
            f"{folder} holds the splits {some(own.relative_to(folder).as_posix() for own in splits)}, which are no "
            "labels. Give a folder that holds the labels of one split; if they are labels, set literal_labels to true"
        )
    for entry in inside if depth else ():
        _refuse_splits(entry, depth - 1)


def _folders_in(folder: Path) -> list[Path]:
    with os.scandir(folder) as entries:
        return sorted(Path(entry) for entry in entries if entry.is_dir() and not _is_hidden(entry.name))


def path_as_id(path: PathLike) -> str:
    return os.fsencode(Path(path).as_posix()).decode(errors="replace")


def images_in(item: Any) -> tuple[Any, ...]:
    """A row holds one image, or a tuple of any number."""
    return item if isinstance(item, tuple) else (item,)


def all_images(items: Iterable[Any]) -> list[Any]:
    return [source for item in items for source in images_in(item)]


def readable_rows(items: Any, locations: list[str], skip: bool) -> list[int]:
    """Open each header, so that a bad file is named before the long work. With `skip`, decode and drop."""
    good = []
    bad = []
    for row, (item, location) in enumerate(zip(items, locations)):
        try:
            for file in images_in(item):
                with _opened(file) as image:
                    _has_deep_colour(image)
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
    for source in all_images(items):
        image = load_image(source, THUMBNAIL_SIZE, deep_range_of([source]))
        image.thumbnail((2 * THUMBNAIL_SIZE, THUMBNAIL_SIZE))
        image.save(file := io.BytesIO(), "JPEG")
        found.append(file.getvalue())
    return found


def _is_deep(image: Any) -> bool:
    return isinstance(image, Image.Image) and image.mode.startswith(("I", "F"))


def _has_deep_colour(image: Any) -> bool:
    """Which Pillow would cut to its high bytes."""
    tiles = getattr(image, "tile", None)
    if not tiles or image.format not in ("PNG", "TIFF") or _is_deep(image):
        return False

    is_readable = bool(_DEEP_COLOUR.fullmatch(_raw_mode(tiles[0]))) and _tag(image, PLANES) != 2
    if not is_readable and max(_tag(image, BITS) or [8]) > 8:
        raise ValueError("a TIFF of 16 bits must be grey, or RGB with its colours interleaved")
    return is_readable


def _tag(image: Image.Image, number: int) -> Any:
    return getattr(image, "tag_v2", {}).get(number)


def _raw_mode(tile: Any) -> str:
    return tile.args if isinstance(tile.args, str) else tile.args[0]


def _deep_pixels(source: Any, image: Any) -> np.ndarray:
    """Pillow keeps only the high byte of a colour, so a second reading in the other byte order gets the low one."""

    def swapped(tile: Any) -> Any:
        mode = _raw_mode(tile).replace("16N", f"16{sys.byteorder[0].upper()}")
        mode = mode[:-1] + ("L" if mode[-1] == "B" else "B")
        return tile._replace(args=mode if isinstance(tile.args, str) else (mode, *tile.args[1:]))

    with _opened(source) as again:
        again.tile = list(map(swapped, again.tile))  # type: ignore[attr-defined]
        return 256 * np.asarray(image, np.float32) + np.asarray(again)


def _in_8_bits(pixels: np.ndarray, deep_range: Sequence[float] | None, usual_white: float) -> np.ndarray:
    black, white = deep_range or (0, usual_white)
    return ((np.nan_to_num(pixels) - black) * 255 / (white - black)).clip(0, 255).astype(np.uint8)


def _as_rgb(image: Image.Image, deep_range: Sequence[float] | None) -> Image.Image:
    is_negative, bits = _tag(image, PHOTOMETRIC) == 0, _tag(image, BITS)
    image = ImageOps.exif_transpose(image)
    if _is_deep(image):  # converting these directly would clip them
        usual_white = 1 if image.mode == "F" else 4_095 if bits == (12,) else 65_535
        pixels = _in_8_bits(np.asarray(image, np.float32), deep_range, usual_white)
        image = Image.fromarray(255 - pixels if is_negative else pixels)  # Pillow turns only those of 8 bits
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
    formats = [name for name in FORMATS if name in Image.OPEN]
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(io.BytesIO(path) if isinstance(path, bytes) else path, formats=formats)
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
