"""A frozen encoder's features on disk, keyed by the encoder and by each row's content."""

import hashlib
import json
import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import diskcache
import numpy as np
import torch

from .._util.progress import log
from ..data.datasets import cache_folder
from .base import Preprocessor

MOST_BYTES = 2 << 30  # past which the oldest features go
KEPT_SECONDS = 30 * 24 * 3_600


class FeatureCache:
    """Only its owner can read it, and the processes of one machine can share it. A fit never fails for want of it.

    `HIROM_FEATURES` names another folder, or is `off`.
    """

    def __init__(self, encoder: Any, preprocessor: Preprocessor, precision: str) -> None:
        self.store: Any = None
        folder = os.environ.get("HIROM_FEATURES") or cache_folder() / "features"
        if folder == "off" or not hasattr(encoder, "config"):
            return

        self.encoder_key = _encoder_key(encoder, preprocessor, precision)
        self.path = Path(folder) / "vectors"
        with self._giving_up():
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.path.chmod(0o700)
            self.store = diskcache.Cache(self.path, size_limit=MOST_BYTES, sqlite_secure_delete=True)
            if self.store.get("kept_seconds") != KEPT_SECONDS:  # then its entries might never expire
                self.store.clear()
                self.store.set("kept_seconds", KEPT_SECONDS)
            self.store.expire()

    def read(self, keys: Sequence[bytes]) -> dict[bytes, np.ndarray]:
        found = {}
        if self.store is not None:
            with self._giving_up():
                found = {key: self.store.get(self.encoder_key + key) for key in keys}
        return {key: np.frombuffer(vector, np.float32) for key, vector in found.items() if vector}

    def write(self, vectors: dict[bytes, np.ndarray]) -> None:
        if self.store is not None:
            with self._giving_up(), self.store.transact():
                for key, vector in vectors.items():
                    self.store.set(self.encoder_key + key, vector.tobytes(), expire=KEPT_SECONDS)

    def close(self) -> None:
        if self.store is not None:
            self.store.close()
        self.store = None

    @contextmanager
    def _giving_up(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error, diskcache.Timeout) as error:
            log.info("Features are not kept for the next fit: %s: %s", self.path, error)
            self.close()


def _encoder_key(encoder: Any, preprocessor: Preprocessor, precision: str) -> bytes:
    settings = json.dumps([encoder.config, asdict(preprocessor), precision], sort_keys=True, default=repr)
    digest = hashlib.sha256(settings.encode())
    for tensor in encoder.state_dict().values():
        digest.update(tensor.cpu().flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.digest()[:16]
