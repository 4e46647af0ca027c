"""Photos at the encoder's size, kept during a fit so that each is decoded once for all but the training epochs."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import numpy as np

MOST_BYTES = 32 << 30
SHARE_OF_FREE_SPACE = 0.25

_kept: ContextVar["KeptPixels | None"] = ContextVar("kept_pixels", default=None)


class KeptPixels:
    """They wait in a file without a name, which cannot outlive the process. Those that do not fit are decoded again."""

    def __init__(self) -> None:
        self.file: Any = None
        self.room = 0.0
        self.starts: dict[Any, int] = {}

    def add(self, key: Any, pixels: np.ndarray) -> None:
        with suppress(OSError):
            if self.file is None:
                self.file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                self.room = min(MOST_BYTES, SHARE_OF_FREE_SPACE * shutil.disk_usage(tempfile.gettempdir()).free)

            start = self.file.tell()
            if start + pixels.nbytes <= self.room and self.file.write(pixels.data) == pixels.nbytes:
                self.starts[key] = start

    def read_into(self, key: Any, pixels: np.ndarray) -> bool:
        """Whether it had them. Workers share the file, so nothing may move its position."""
        return key in self.starts and bool(os.preadv(self.file.fileno(), [pixels.data], self.starts[key]))

    def close(self) -> None:
        if self.file:
            self.file.close()


@contextmanager
def keeping_pixels() -> Iterator[None]:
    with closing(KeptPixels()) as kept:
        token = _kept.set(kept if hasattr(os, "preadv") else None)
        try:
            yield
        finally:
            _kept.reset(token)


def kept_pixels() -> KeptPixels | None:
    return _kept.get()
