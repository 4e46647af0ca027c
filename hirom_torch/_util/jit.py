"""How numba kernels are compiled and spread over threads.

Compiling is what a first command waits for. So kernels are plain loops, since each of NumPy's functions and each
assignment to a slice takes up to seconds, and the largest get their arrays from their callers.
"""

import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import numba
from numba.core import event

from .progress import log

_compiled: Any = partial(numba.njit, nogil=True, error_model="numpy", no_cfunc_wrapper=True)


def kernel(function: Callable[..., Any], fastmath: bool = False) -> Any:
    """Compile on first use. Kernels are serial: numba's own threads would kill forked loader workers."""
    with suppress(RuntimeError):  # neither the package's folder nor the user's cache can be written to
        return _compiled(fastmath=fastmath, cache=True)(function)

    with suppress(RuntimeError, OSError):
        numba.config.CACHE_DIR = _private_temporary_folder()
        return _compiled(fastmath=fastmath, cache=True)(function)
    return _compiled(fastmath=fastmath)(function)


def vectorised(function: Callable[..., Any]) -> Any:
    """A kernel whose sums may be reordered, so that the processor can work on many numbers at once."""
    return kernel(function, fastmath=True)


def helper(function: Callable[..., Any]) -> Any:
    """A part of a kernel, which Python cannot call."""
    return _compiled(no_cpython_wrapper=True)(function)


def inlined(function: Callable[..., Any]) -> Any:
    """For small helpers in hot loops, where passing arrays would cost more than the work."""
    return numba.njit(inline="always", error_model="numpy")(function)


def _private_temporary_folder() -> str:
    """Cached kernels are code, so nobody else may have written there."""
    user = os.getuid() if hasattr(os, "getuid") else 0
    folder = Path(tempfile.gettempdir(), f"hirom-kernels-{user}")
    folder.mkdir(mode=0o700, exist_ok=True)

    status = folder.lstat()
    if status.st_uid != user or status.st_mode & 0o077:
        raise PermissionError(f"{folder} is open to others")
    return str(folder)


class _CompileNotice(event.Listener):
    is_given = False

    def on_start(self, started: Any) -> None:
        if not self.is_given and started.data["dispatcher"].py_func.__module__.startswith("hirom_torch."):
            self.is_given = True
            log.info("Compiling kernels for this machine, which takes some seconds once.")

    def on_end(self, ended: Any) -> None:
        pass


event.register("numba:compile", _CompileNotice())


def in_threads(work: Callable[[slice], Any], count: int, threads: int) -> list[Any]:
    """Run `work` on consecutive slices of `range(count)`, one per thread."""
    threads = min(threads, count)
    if threads <= 1:
        return [work(slice(0, count))]

    slices = [slice(count * i // threads, count * (i + 1) // threads) for i in range(threads)]
    others = [_pool(os.getpid()).submit(work, part) for part in slices[1:]]
    return [work(slices[0]), *(future.result() for future in others)]


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One pool per process, since threads do not survive a fork."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="hirom")
