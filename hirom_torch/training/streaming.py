"""Batches of rows that wait on disk. Each row comes once an epoch, in exactly one process."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch.utils.data import Dataset, DistributedSampler

from ..batch import Batch
from ..data.rows import Rows
from ..data.stream import Stream
from .batches import Split, mix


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
