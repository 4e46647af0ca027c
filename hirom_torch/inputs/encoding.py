"""Preparing rows once for a frozen encoder, whose features are cached on disk by the encoder and each row's content."""

import hashlib
import json
import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict
from itertools import tee
from pathlib import Path
from typing import Any, NamedTuple

import diskcache
import numpy as np
import torch

from .._util.devices import evaluating, to_device
from .._util.progress import log, progress
from ..backbones import TextEncoder, Views
from ..backbones.batching import SORTED_ROWS
from ..backbones.quick import quick_form
from ..data.datasets import cache_folder
from .base import Preprocessor
from .combined import CombinedPreprocessor, Parts
from .loading import GPU_BATCHES, loaded

MOST_BYTES = 2 << 30  # past which the oldest features go
KEPT_SECONDS = 30 * 24 * 3_600


class Lookup(NamedTuple):
    """A batch's rows and their keys, the cache's vectors for those, and a row for each key that it lacks."""

    rows: np.ndarray
    keys: list[bytes]
    vectors: dict[bytes, np.ndarray]
    new: dict[bytes, int]


def encode_once(encoder: Any, preprocessor: Preprocessor, inputs: Any, device: torch.device) -> np.ndarray:
    """Its features for each row, of which only those that are not in the cache are computed."""
    prepared = preprocessor.prepare(inputs)
    features = np.empty((len(inputs), encoder.out_features), np.float32)
    if not len(inputs):
        return features
    home = next(encoder.parameters()).device

    with (
        evaluating(encoder.to(device)),
        closing(FeatureCache(encoder, preprocessor, device.type)) as cache,
        progress("Computing features", total=len(inputs), unit=" rows") as bar,
    ):
        encode = quick_form(encoder) or encoder

        def look_up(rows: np.ndarray) -> Lookup:
            keys = [hashlib.sha256(preprocessor.content_of(inputs[row])).digest() for row in rows]
            vectors = cache.read(keys)
            return Lookup(rows, keys, vectors, {key: row for key, row in zip(keys, rows) if key not in vectors})

        def batch_of(own: Preprocessor, rows: list[int]) -> Any:
            return own.batch(prepared[rows]) if rows else None

        def encoded(rows: list[int], batch: Any) -> np.ndarray:
            try:
                return encode(to_device(batch, device)).float().cpu().numpy()
            except torch.OutOfMemoryError:
                if len(rows) == 1:
                    raise
            halves = rows[: len(rows) // 2], rows[len(rows) // 2 :]
            return np.concatenate([encoded(half, batch_of(preprocessor, half)) for half in halves])

        size = preprocessor.batch_size * (1 if device.type == "cpu" else GPU_BATCHES)
        size = SORTED_ROWS if isinstance(encoder, TextEncoder) else size
        lengths = preprocessor.lengths(inputs)
        order = np.arange(len(inputs)) if lengths is None else np.argsort(lengths, kind="stable")  # less padding
        lookups, ahead = tee(map(look_up, np.split(order, range(size, len(order), size))))
        batches = loaded(preprocessor, batch_of, (list(own.new.values()) for own in ahead), len(inputs), device)
        for batch, (rows, keys, vectors, new) in zip(batches, lookups):
            if new:
                computed = dict(zip(new, encoded(list(new.values()), batch)))
                cache.write(computed)
                vectors |= computed

            features[rows] = [vectors[key] for key in keys]
            bar.update(len(rows))

    encoder.to(home)
    return features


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


def _encoder_key(encoder: Any, preprocessor: Preprocessor, device: str) -> bytes:
    is_quick = quick_form(encoder) is not None
    settings = json.dumps([encoder.config, asdict(preprocessor), device, is_quick], sort_keys=True, default=repr)
    digest = hashlib.sha256(settings.encode())
    for tensor in encoder.state_dict().values():
        digest.update(tensor.cpu().flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.digest()[:16]
