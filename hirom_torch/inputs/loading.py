"""Batches on their way to a device. Images are read by workers, travel as bytes, and are normalised on arrival."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from .._util.devices import to_device
from .._util.workers import in_workers, workers_for
from .base import Preprocessor
from .combined import CombinedPreprocessor
from .image import ImageBytes, ImagePreprocessor

GPU_BATCHES = 8  # of those that suit a CPU, in one


def sending_bytes(preprocessor: Preprocessor) -> Preprocessor:
    """One whose batches have `ImageBytes` in place of pixels."""
    if isinstance(preprocessor, CombinedPreprocessor) and preprocessor.encoded and preprocessor.reads_files:
        return replace(preprocessor, encoded=sending_bytes(preprocessor.encoded))
    return replace(preprocessor, sends_bytes=True) if isinstance(preprocessor, ImagePreprocessor) else preprocessor


def arrived(x: Any, device: torch.device) -> Any:
    """What the backbone takes, on its device."""
    if isinstance(x, ImageBytes):
        return x.to(device)
    if type(x) in (tuple, list):
        return tuple(arrived(part, device) for part in x)
    return to_device(x, device)


def loaded(
    preprocessor: Preprocessor,
    make: Callable[[Preprocessor, Any], Any],
    jobs: Iterable[Any],
    rows: int,
    device: torch.device,
) -> Iterator[Any]:
    """For each job, the batch that `make` gives with the preprocessor. All the jobs together have so many `rows`."""
    if not preprocessor.reads_files:
        return (make(preprocessor, job) for job in jobs)

    workers = workers_for(rows, is_cpu_busy=device.type == "cpu")
    batches = in_workers(partial(make, sending_bytes(preprocessor)), jobs, workers, device.type)
    return (arrived(batch, device) for batch in batches)
