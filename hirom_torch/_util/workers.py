"""Worker processes that read images ahead of the code that needs them."""

import multiprocessing
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from ..errors import InputError
from .processes import launch

CAN_FORK = sys.platform == "linux"  # a spawned worker would run the user's script again
MOST_WORKERS = 8
ROWS_A_WORKER = 128  # fewer do not repay starting it

_asked_for: ContextVar[int | None] = ContextVar("workers", default=None)


@contextmanager
def using_workers(count: int | None) -> Iterator[None]:
    """The user's own number holds meanwhile, if there is one."""
    token = _asked_for.set(count)
    try:
        yield
    finally:
        _asked_for.reset(token)


def workers_for(rows: int, is_cpu_busy: bool, processes: int = 1) -> int:
    """For one of a machine's `processes`. A network that runs on the CPU needs all its cores itself."""
    if not CAN_FORK or multiprocessing.current_process().daemon:  # which may have no children
        return 0
    if (asked_for := _asked_for.get()) is not None:
        return asked_for
    if is_cpu_busy:
        return 0

    started = launch()
    has_own_cores = "SLURM_CPUS_PER_TASK" in os.environ and started is not None
    sharing = 1 if has_own_cores else started.per_node if started else processes
    return min(MOST_WORKERS, max(1, len(os.sched_getaffinity(0)) // sharing), rows // ROWS_A_WORKER)


def make_loader(
    rows: Dataset, batch_size: int | None, sampler: Any, workers: int, device_type: str, is_reused: bool = True
) -> DataLoader:
    """With a generator of its own, starting a loader leaves the random numbers of dropout alone."""
    return DataLoader(
        rows,
        batch_size,
        sampler=sampler,
        collate_fn=_as_is,
        num_workers=workers,
        persistent_workers=is_reused and workers > 0,
        multiprocessing_context="fork" if workers and CAN_FORK else None,
        pin_memory=device_type == "cuda",
        generator=torch.Generator(),
    )


def in_workers(
    work: Callable[[Any], Any], jobs: Iterable[Any], workers: int, device_type: str = "cpu"
) -> Iterator[Any]:
    """Like `map`. A job is drawn only shortly before its result is needed."""
    if not workers:
        yield from map(work, jobs)
        return

    once = iter(jobs)  # a loader asks its sampler twice for an iterator
    for result in make_loader(_Results(work), None, once, workers, device_type, is_reused=False):
        if isinstance(result, InputError):
            raise result
        yield result


@dataclass
class _Results(Dataset):
    work: Callable[[Any], Any]

    def __getitem__(self, job: Any) -> Any:
        try:
            return self.work(job)
        except InputError as error:  # the loader would put a traceback into its message
            return error


def _as_is(batch: Any) -> Any:
    return batch
