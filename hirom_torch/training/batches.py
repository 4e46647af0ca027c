"""Batches of rows in memory or on disk, in an order that depends only on the seed and the epoch."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from .._util.workers import make_loader
from ..batch import Batch, labelled_batch, sparse_target
from ..data.rows import Rows
from ..data.stream import Stream

BATCHES_SORTED_TOGETHER = 20


@dataclass
class Split(Dataset):
    """Rows to train or score on.

    Attributes:
        rows: Which rows of `prepared` and `target` belong to the split.
        weights: With `unknown`, as in `labelled_batch`.
        folds: For each row of `prepared`, the ensemble member that must not learn from it.
        lengths: If given, training batches hold rows of like length, which saves padding.
        seed: For training. A pick then also says its epoch, which a worker that outlives one cannot know.
    """

    prepared: Any
    to_batch: Callable[[Any, bool], Any]
    target: scipy.sparse.csr_array
    rows: np.ndarray
    weights: np.ndarray | None = None
    unknown: scipy.sparse.csr_array | None = None
    folds: np.ndarray | None = None
    lengths: np.ndarray | None = None
    seed: int | None = None
    has_dense_target: bool = False

    def __len__(self) -> int:
        return len(self.rows)

    def __getitems__(self, picks: list[int]) -> Batch:
        rows = self.rows[np.array(picks) % len(self)]
        if self.seed is None:
            inputs = self.to_batch(self.prepared[rows], False)
        else:
            # Seeded by the batch, so that augmentation is the same after a resume and in any worker.
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(mix(self.seed, *divmod(picks[0], len(self))))
                inputs = self.to_batch(self.prepared[rows], True)

        batch = labelled_batch(inputs, rows, self.target, self.weights, self.unknown)
        target = torch.from_numpy(batch.target.toarray()) if self.has_dense_target else sparse_target(batch.target)
        return batch._replace(target=target, fold=None if self.folds is None else torch.from_numpy(self.folds[rows]))

    def loader(
        self,
        batch_size: int,
        workers: int = 0,
        rank: int = 0,
        processes: int = 1,
        shuffle: tuple[int, int] | None = None,
        device: torch.device | None = None,
    ) -> DataLoader:
        """`shuffle` is (seed, first epoch), for training."""
        sampler: DistributedSampler = DistributedSampler(self, processes, rank, shuffle=False)
        device_type = device.type if device else "cpu"
        split = replace(self, has_dense_target=device_type != "cpu" or workers > 0)
        if shuffle:
            seed, first_epoch = shuffle
            sampler = Shuffler(self, processes, rank, seed, batch_size)
            sampler.set_epoch(first_epoch)
            split = replace(split, seed=sampler.seed)

        return make_loader(split, batch_size, sampler, workers, device_type)


class Shuffler(DistributedSampler):
    def __init__(self, split: Split, processes: int, rank: int, seed: int, batch_size: int) -> None:
        super().__init__(split, processes, rank, seed=mix(seed))
        self.batch_size = batch_size
        self.rows = len(split)
        self.lengths = None if split.lengths is None else split.lengths[split.rows]

    def __iter__(self) -> Iterator[int]:
        return iter((self._order() + self.epoch * self.rows).tolist())

    def _order(self) -> np.ndarray:
        order = np.fromiter(super().__iter__(), int)
        if self.lengths is None:
            return order

        in_whole_batches = len(order) - len(order) % self.batch_size
        pools = np.arange(in_whole_batches) // (BATCHES_SORTED_TOGETHER * self.batch_size)
        by_length = np.lexsort((self.lengths[order[:in_whole_batches]], pools))

        batches = order[by_length].reshape(-1, self.batch_size)
        order[:in_whole_batches] = np.random.default_rng([self.seed, self.epoch]).permutation(batches).ravel()
        return order


def mix(*numbers: int) -> int:
    """One seed from several numbers."""
    return int(np.random.SeedSequence(numbers).generate_state(1)[0])


@dataclass
class StreamedRows(Dataset):
    """An item is a whole batch, and its index is the epoch and the numbers of its rows."""

    stream: Stream
    prepare: Callable[[Rows], Split]
    seed: int

    def __getitem__(self, index: tuple[int, np.ndarray]) -> Batch:
        epoch, numbers = index
        split = self.prepare(self.stream.take(numbers))
        seeded = replace(split, seed=mix(self.seed, epoch, int(numbers[0])), has_dense_target=True)
        return seeded.__getitems__(list(range(len(numbers))))


class SharedBatches(DistributedSampler):
    """All processes take as many batches, of which some are a row shorter, so that no row has to be repeated."""

    def __init__(self, stream: Stream, batch_size: int, rank: int, processes: int, seed: int, epoch: int) -> None:
        super().__init__(range(stream.count), processes, rank, seed=seed)  # type: ignore[arg-type]
        self.stream = stream
        self.batches = max(1, min(math.ceil(stream.count / (batch_size * processes)), stream.count // processes))
        self.epoch = epoch

    def __len__(self) -> int:
        return self.batches

    def __iter__(self) -> Iterator[Any]:
        order = np.random.default_rng([self.seed, self.epoch]).permutation(self.stream.numbers)
        own = order[self.rank :: self.num_replicas]
        for batch in range(self.batches):
            yield self.epoch, own[batch :: self.batches]
