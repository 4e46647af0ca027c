"""A transform of the user's own, between reading an image and preparing it for the model."""

from collections.abc import Callable

import torch
from PIL import Image
from torch import Tensor

from ..errors import InputError

OVERSHOOT = 0.3  # a bicubic resize of floats passes black and white by less


def transformed(image: Image.Image, transform: Callable) -> Image.Image:
    """One from `transforms.v2` gets a tensor of bytes, since some of those pass over a PIL image. Others get that."""
    from torchvision.transforms import v2

    try:
        result = transform(v2.functional.to_image(image) if isinstance(transform, v2.Transform) else image)
    except (TypeError, ValueError, RuntimeError, AttributeError, KeyError) as error:
        raise InputError(f"augment fails on an image of {image.width} by {image.height} pixels: {error}") from error

    if isinstance(result, Image.Image):
        return result.convert("RGB")
    if not (isinstance(result, Tensor) and result.ndim == 3 and len(result) in (1, 3)):
        found = tuple(result.shape) if isinstance(result, Tensor) else type(result).__name__
        raise InputError(f"augment must return a PIL image or a tensor of (channels, height, width); found {found}")

    if result.is_floating_point():
        if _normalizes(transform) or result.min() < -OVERSHOOT or result.max() > 1 + OVERSHOOT:
            raise InputError(
                "augment must return pixels as bytes, or as floats from 0 to 1. Leave Normalize out: the model "
                "normalises them itself, in training as in prediction"
            )
        result = result.clamp(0, 1)
    return v2.functional.to_pil_image(v2.functional.to_dtype(result, torch.uint8, scale=True)).convert("RGB")


def _normalizes(transform: Callable) -> bool:
    return type(transform).__name__ == "Normalize" or any(map(_normalizes, getattr(transform, "transforms", ())))
