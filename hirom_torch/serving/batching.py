"""One thread answers requests, in short turns: small ones share a batch, and large ones are cut up."""

import json
import threading
import time
from collections import deque
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from ..errors import InputError
from ..inference.answers import Answerer
from .requests import BadField, Reader, Request

TURN_SECONDS = 0.2
MOST_LABELS = 500_000  # in one reply
KEPT_OPTIONS = 32


@dataclass(eq=False)
class Job:
    """`answers` holds the JSON of the rows that are done. A job whose `reply` is cancelled is dropped."""

    request: Request
    work_left: int
    reply: Future[str] = field(default_factory=Future)
    answers: list[str] = field(default_factory=list)
    labels: int = 0


class Part(NamedTuple):
    job: Job
    row: int


@dataclass
class Lane:
    """What the requests with the same options share. `allowance` is the work that fills a turn."""

    answerer: Answerer
    allowance: float = 0.0

    def learn(self, work: int, seconds: float) -> None:
        fits = min(work * TURN_SECONDS / max(seconds, 1e-6), 4 * work)
        self.allowance = fits if seconds > TURN_SECONDS else max(self.allowance, fits)


class Batcher:
    """Turns go by rotation, and every other one to the job with the least work left, so that none starves."""

    def __init__(self, reader: Reader) -> None:
        self.reader = reader
        self.jobs: deque[Job] = deque()
        self._lock = threading.Lock()
        self._worker = ThreadPoolExecutor(1)
        self._lane = lru_cache(KEPT_OPTIONS)(lambda options: Lane(Answerer(reader.model, **json.loads(options))))

    def submit(self, request: Request) -> Future[str]:
        job = Job(request, sum(request.work))
        with self._lock:
            self.jobs.append(job)
        self._worker.submit(self._answer_all)
        return job.reply

    def _answer_all(self) -> None:
        is_for_smallest = True
        while jobs := self._waiting(is_for_smallest):
            try:
                self._take_turn(jobs)
            except Exception as error:  # it must reach the client, and not end the thread
                _fail(jobs[0], error)
            is_for_smallest = not is_for_smallest

    def _waiting(self, is_for_smallest: bool) -> list[Job]:
        """The one whose turn it is comes first."""
        with self._lock:
            self.jobs = deque(job for job in self.jobs if not job.reply.done())
            if is_for_smallest:
                return sorted(self.jobs, key=lambda job: job.work_left)

            jobs = list(self.jobs)
            self.jobs.rotate(-1)
            return jobs

    def _take_turn(self, jobs: list[Job]) -> None:
        first = jobs[0]
        lane = self._lane(first.request.options)
        if not first.request.rows:
            _finish(first)
            return

        parts, work = _gather([job for job in jobs if job.request.options == first.request.options], lane.allowance)
        started = time.perf_counter()
        try:
            self._answer(lane, parts)
        except Exception:
            self._answer_one_by_one(lane, parts, until=started + 2 * TURN_SECONDS)
        else:
            lane.learn(work, time.perf_counter() - started)

    def _answer(self, lane: Lane, parts: list[Part]) -> None:
        records = lane.answerer(self.reader.inputs([job.request.rows[row] for job, row in parts]))
        for (job, row), record in zip(parts, records):
            job.answers.append(json.dumps({"id": job.request.ids[row], **record}))
            job.work_left -= job.request.work[row]
            job.labels += len(record["labels"])

            if job.labels > MOST_LABELS:
                _fail(job, BadField(("rows",), f"the reply would hold over {MOST_LABELS:,} labels; send fewer rows"))
            elif len(job.answers) == len(job.request.rows):
                _finish(job)

    def _answer_one_by_one(self, lane: Lane, parts: list[Part], until: float) -> None:
        """To find the bad row, which must spoil only its own request."""
        for part in parts:
            try:
                if not part.job.reply.done():
                    self._answer(lane, [part])
            except InputError as error:
                _fail(part.job, BadField(("rows", part.row), str(error)))
            except Exception as error:
                _fail(part.job, error)
            if time.perf_counter() > until:
                return


def _gather(jobs: list[Job], allowance: float) -> tuple[list[Part], int]:
    """The next rows of the first job, at least one, and those of the others that can be finished in the same turn."""
    parts: list[Part] = []
    work = 0
    for job in jobs:
        if parts and work + job.work_left > allowance:
            continue

        for row in range(len(job.answers), len(job.request.rows)):
            if parts and work + job.request.work[row] > allowance:
                break
            parts.append(Part(job, row))
            work += job.request.work[row]

    return parts, work


def _finish(job: Job) -> None:
    with suppress(InvalidStateError):  # its client has left
        job.reply.set_result(f'{{"rows": [{", ".join(job.answers)}]}}')


def _fail(job: Job, error: Exception) -> None:
    with suppress(InvalidStateError):
        job.reply.set_exception(error)
