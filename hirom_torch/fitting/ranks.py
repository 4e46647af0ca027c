"""Several processes make one fit. The first does all its work, and the others join it only for training.

They talk through a store and not a process group, so that nobody waits in a collective, which would time out.
"""

import itertools
import os
import pickle
import socket
import time
from collections.abc import Callable
from contextvars import ContextVar
from subprocess import Popen
from typing import Any, TypeVar

import cloudpickle
import torch.distributed as dist

from .._util.processes import Launch, is_first_process, launch
from ..errors import InputError

FIRST = "HIROM_FIRST_PROCESS"  # for those that Lightning starts: its port, and the number of the fit that it is at
PIECE_BYTES = 1 << 22  # a store takes no longer value
GRACE_SECONDS = 120  # for the others to arrive, and to fetch the model

Result = TypeVar("Result")

_fits = itertools.count()
_stores: list[dist.Store] = []  # at most one, for as long as the process lives
_leading: ContextVar["_Channel | None"] = ContextVar("leading", default=None)


def done_once(work: Callable[[], Result], join: Callable[[Any], None], describe: Callable[[], str | None]) -> Result:
    """The first process does the `work`, and all return its result. The others `join` each job that it `offer`s.

    A process works by itself if it would `describe` the work otherwise than the first, or not at all.
    """
    channel = _Channel(next(_fits), describe)
    started = launch()
    have_started = "LOCAL_WORLD_SIZE" in os.environ or "SLURM_STEP_ID" in os.environ  # sbatch alone starts one
    if not _stores and started and started.processes > 1 and have_started:
        _stores.append(_store_of_launch(started))
    if is_first_process():
        return _lead(channel, work, (started.processes if started else int(os.environ.get("WORLD_SIZE", 1))) - 1)

    port, since = map(int, os.environ.get(FIRST, "0 0").split())
    if not _stores and port and channel.fit >= since:
        _stores.append(dist.TCPStore("127.0.0.1", port))
    return _follow(channel, work, join) if _stores else work()


def offer(job: Any) -> None:
    """To the other processes, before a Trainer that needs them. If there are none yet, that Trainer starts them."""
    if channel := _leading.get():
        if not _stores:
            server = socket.create_server(("127.0.0.1", 0))
            port = server.getsockname()[1]
            _stores.append(dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=server.detach()))
            os.environ[FIRST] = f"{port} {channel.fit}"
            channel.send(channel.describe())
        channel.send(("job", job))


def wait_for_others(started: list[Popen]) -> None:
    """Until those have come to this fit, however long it takes, or one of them has ended."""
    while (channel := _leading.get()) and channel.count("came") < len(started):
        if any(process.poll() is not None for process in started):
            raise InputError("another process has ended before it came to this fit; all must make the same calls")
        time.sleep(0.05)


def _lead(channel: "_Channel", work: Callable[[], Result], others: int) -> Result:
    if _stores:
        channel.send(channel.describe())
        channel.wait_for("came", others)

    token = _leading.set(channel)
    try:
        result = work()
    except BaseException as error:
        if _stores:
            channel.send(("failure", str(error) or type(error).__name__))
        raise
    finally:
        _leading.reset(token)
        if os.environ.get(FIRST, "").endswith(f" {channel.fit}") and not channel.count("came"):
            del os.environ[FIRST], _stores[:]  # the Trainer has started nobody

    if _stores:
        if (came := channel.count("came")) > channel.count("left"):
            channel.send(("result", result))
            channel.wait_for("left", came)  # the store may end with this process
        channel.forget()
    return result


def _follow(channel: "_Channel", work: Callable[[], Result], join: Callable[[Any], None]) -> Result:
    channel.count("came", 1)
    description = channel.receive()
    is_shared = description is not None and description == channel.describe()

    while is_shared and (message := channel.receive())[0] == "job":
        join(message[1])
    channel.count("left", 1)

    if not is_shared:
        return work()
    if message[0] == "failure":
        raise InputError(f"the first process has stopped: {message[1]}")
    return message[1]


def _store_of_launch(started: Launch) -> dist.Store:
    """The one at which the process group will meet too."""
    from ..training.running import meeting_point  # Lightning is slow to import

    store, *_ = next(dist.rendezvous(meeting_point(started), started.rank, world_size=1))
    return dist.PrefixStore(f"hirom {os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)


class _Channel:
    """The first process's messages during one fit, which each of the others reads in order."""

    def __init__(self, fit: int, describe: Callable[[], str | None]) -> None:
        self.fit = fit
        self.describe = describe
        self._keys = (f"{fit} {number}" for number in itertools.count())
        self._sent: list[str] = []

    def send(self, message: Any) -> None:
        data = cloudpickle.dumps(message)
        for piece in [*(data[start : start + PIECE_BYTES] for start in range(0, len(data), PIECE_BYTES)), b""]:
            self._sent.append(next(self._keys))
            _stores[0].set(self._sent[-1], piece)  # type: ignore[arg-type]

    def receive(self) -> Any:
        try:
            return pickle.loads(b"".join(iter(self._next_piece, b"")))
        except dist.DistNetworkError:
            raise InputError("the first process has stopped") from None

    def count(self, event: str, more: int = 0) -> int:
        return _stores[0].add(f"{self.fit} {event}", more)

    def wait_for(self, event: str, processes: int) -> None:
        deadline = time.monotonic() + GRACE_SECONDS
        while self.count(event) < processes and time.monotonic() < deadline:
            time.sleep(0.05)

    def forget(self) -> None:
        """Frees the store's memory. A process that comes after this finds no description, and works by itself."""
        for key in self._sent[2:]:
            _stores[0].delete_key(key)
        _stores[0].set(self._sent[0], pickle.dumps(None))  # type: ignore[arg-type]

    def _next_piece(self) -> bytes:
        key = next(self._keys)
        while not _stores[0].check([key]):  # its own `wait` has a time limit, and is deaf to signals
            time.sleep(0.05)
        return _stores[0].get(key)
