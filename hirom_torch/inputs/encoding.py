"""Preparing rows once for a frozen encoder, whose features are cached on disk by the encoder and each row's content."""

import hashlib
import json
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import diskcache
import numpy as np
import torch

from .._util.devices import evaluating, to_device
from .._util.progress import log, progress
from ..backbones import TextEncoder, Views
from ..backbones.batching import SORTED_ROWS
from ..backbones.quick import quick_form
from ..data.datasets import cache_folder
from ..data.rows import object_array
from .base import Preprocessor
from .combined import CombinedPreprocessor, Parts
from .loading import GPU_BATCHES, loaded

MOST_BYTES = 2 << 30  # past which the oldest features go
KEPT_SECONDS = 30 * 24 * 3_600


def encode_once(encoder: Any, preprocessor: Preprocessor, inputs: Any, device: torch.device) -> np.ndarray:
    """Its features for each row, of which only those that are not in the cache are computed."""
    contents = object_array([hashlib.sha256(preprocessor.content_of(row)).digest() for row in inputs])
    keys, first_rows, copies = np.unique(contents, return_index=True, return_inverse=True)
    features = np.empty((len(keys), encoder.out_features), np.float32)
    home = next(encoder.parameters()).device

    with evaluating(encoder.to(device)), closing(FeatureCache(encoder, preprocessor, device.type)) as cache:
        new = copies[np.sort(first_rows[~cache.read(keys, features)])]  # in the order of the rows
        for rows, vectors in _computed(encoder, preprocessor, inputs[first_rows[new]], device):
            features[new[rows]] = vectors
            cache.write(dict(zip(keys[new[rows]], vectors)))

    encoder.to(home)
    return features[copies]


def _computed(
    encoder: Any, preprocessor: Preprocessor, inputs: np.ndarray, device: torch.device
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Some rows at a time, and their features."""
    prepared, encode = preprocessor.prepare(inputs), quick_form(encoder) or encoder

    def batch_of(own: Preprocessor, rows: np.ndarray) -> Any:
        return own.batch(prepared[rows])

    def encoded(rows: np.ndarray, batch: Any) -> np.ndarray:
        try:
            return encode(to_device(batch, device)).float().cpu().numpy()
        except torch.OutOfMemoryError:
            if len(rows) == 1:
                raise
        return np.concatenate([encoded(half, batch_of(preprocessor, half)) for half in np.array_split(rows, 2)])

    size = preprocessor.batch_size * (1 if device.type == "cpu" else GPU_BATCHES)
    size = SORTED_ROWS if isinstance(encoder, TextEncoder) else size
    lengths = preprocessor.lengths(inputs)
    order = np.arange(len(inputs)) if lengths is None else np.argsort(lengths, kind="stable")  # less padding
    jobs = [order[start : start + size] for start in range(0, len(order), size)]

    with progress("Computing features", total=len(inputs), unit=" rows") as bar:
        for batch, rows in zip(loaded(preprocessor, batch_of, jobs, len(inputs), device), jobs):
            yield rows, encoded(rows, batch)
            bar.update(len(rows))


def prepare_views(parts: CombinedPreprocessor, encoder: Any, inputs: Any, device: torch.device) -> Parts:
    """The bags, the frozen encoder's features and the table, each indexed by row."""
    raw = parts.split(inputs)
    return Parts(
        parts.bags and parts.bags.prepare(raw.bags),
        parts.encoded and encode_once(encoder, parts.encoded, raw.embedding, device),
        parts.table and parts.table.prepare(raw.table),
        raw.words,
    )


def as_views(parts: CombinedPreprocessor, prepared: Parts, training: bool = False) -> Views:
    bags = parts.bags.batch(prepared.bags, training) if parts.bags else None
    words = parts.words.batch(prepared.words) if parts.words else None
    return dense_views(prepared)._replace(bags=bags, words=words)


def dense_views(prepared: Parts) -> Views:
    embedding, table = (
        None if part is None else torch.from_numpy(part) for part in (prepared.embedding, prepared.table)
    )
    return Views(None, embedding, table)


class FeatureCache:
    """Only its owner can read it, and the processes of one machine can share it. A fit never fails for want of it.

    `HIROM_FEATURES` names another folder, or is `off`.
    """

    def __init__(self, encoder: Any, preprocessor: Preprocessor, device: str) -> None:
        self.store: Any = None
        folder = os.environ.get("HIROM_FEATURES") or cache_folder() / "features"
        if folder == "off" or not hasattr(encoder, "config"):
            return

        self.encoder_key = _encoder_key(encoder, preprocessor, device)
        self.path = Path(folder) / "vectors"
        with self._giving_up():
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.path.chmod(0o700)
            self.store = diskcache.Cache(self.path, size_limit=MOST_BYTES, sqlite_secure_delete=True)
            if self.store.get("kept_seconds") != KEPT_SECONDS:  # then its entries might never expire
                self.store.clear()
                self.store.set("kept_seconds", KEPT_SECONDS)
            self.store.expire()

    def read(self, keys: np.ndarray, features: np.ndarray) -> np.ndarray:
        """Into the rows of `features`, and whether it has each."""
        is_found = np.zeros(len(keys), bool)
        with self._giving_up():
            for row, key in enumerate(() if self.store is None else keys):
                if vector := self.store.get(self.encoder_key + key):
                    features[row], is_found[row] = np.frombuffer(vector, np.float32), True
        return is_found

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


def _encoder_key(encoder: Any, preprocessor: Preprocessor, device: str) -> bytes:
    is_quick = quick_form(encoder) is not None
    settings = json.dumps([encoder.config, asdict(preprocessor), device, is_quick], sort_keys=True, default=repr)
    digest = hashlib.sha256(settings.encode())
    for tensor in encoder.state_dict().values():
        digest.update(tensor.cpu().flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.digest()[:16]
