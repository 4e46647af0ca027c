"""A frozen encoder's features on disk, keyed by the encoder and by each row's content."""

import hashlib
import json
import os
import sqlite3
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .._util.progress import log
from ..data.datasets import cache_folder
from .base import Preprocessor


class FeatureCache:
    """One SQLite file an encoder, which several processes can share. A fit never fails for want of it.

    `HIROM_FEATURES` names another folder, or is `off`.
    """

    def __init__(self, encoder: Any, preprocessor: Preprocessor, device: torch.device) -> None:
        self.reads_files = preprocessor.reads_files
        self.database: sqlite3.Connection | None = None

        folder = os.environ.get("HIROM_FEATURES") or cache_folder() / "features"
        if folder == "off" or not hasattr(encoder, "config"):
            return

        self.path = Path(folder) / f"{_encoder_key(encoder, preprocessor, device)}.sqlite"
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.database = sqlite3.connect(self.path, timeout=60)
            self.database.execute("CREATE TABLE IF NOT EXISTS features (key BLOB PRIMARY KEY, vector BLOB)")
        except (OSError, sqlite3.Error) as error:
            self._give_up(error)

    def key(self, row: Any) -> bytes:
        if self.reads_files and isinstance(row, str | os.PathLike):
            row = Path(row).read_bytes()
        elif isinstance(row, str):
            row = row.encode(errors="surrogatepass")
        elif not isinstance(row, bytes):
            pixels = np.asarray(row)
            palette = row.getpalette() if hasattr(row, "getpalette") else None
            row = repr((pixels.shape, pixels.dtype, getattr(row, "mode", ""), palette)).encode() + pixels.tobytes()
        return hashlib.sha256(row).digest()

    def read(self, keys: Sequence[bytes]) -> dict[bytes, np.ndarray]:
        query = f"SELECT key, vector FROM features WHERE key IN ({','.join('?' * len(keys))})"
        try:
            found = self.database.execute(query, keys).fetchall() if self.database else []
        except sqlite3.Error as error:
            self._give_up(error)
            found = []
        return {key: np.frombuffer(vector, np.float32) for key, vector in found}

    def write(self, vectors: dict[bytes, np.ndarray]) -> None:
        if self.database is None:
            return

        try:
            with self.database:
                entries = [(key, vector.tobytes()) for key, vector in vectors.items()]
                self.database.executemany("INSERT OR REPLACE INTO features VALUES (?, ?)", entries)
        except sqlite3.Error as error:
            self._give_up(error)

    def close(self) -> None:
        if self.database:
            self.database.close()
        self.database = None

    def _give_up(self, error: Exception) -> None:
        log.info("Features are not kept for the next fit: %s: %s", self.path, error)
        self.close()


def _encoder_key(encoder: Any, preprocessor: Preprocessor, device: torch.device) -> str:
    """The device counts, since CUDA computes in mixed precision."""
    settings = json.dumps([encoder.config, asdict(preprocessor), device.type], sort_keys=True, default=repr)
    digest = hashlib.sha256(settings.encode())
    for tensor in encoder.state_dict().values():
        digest.update(tensor.cpu().flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:32]
