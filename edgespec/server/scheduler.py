"""The queue in front of the model: whose step comes next."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable, Generator
from ctypes import c_int32
from typing import Any

from edgespec.server.refusals import ApiError

#: Each item is a short piece of work on the model's thread: an event for the caller, or None.
Steps = Generator[Any, None, None]

#: The oldest job gets a turn of TURN_S whenever more urgent ones have kept it out for PATIENCE_S.
PATIENCE_S, TURN_S = 5.0, 1.0


class Job:
    """One request's work, between the event loop and the worker."""

    steps: Steps

    def __init__(self, priority: int, on_progress: Callable[[], None]) -> None:
        self.priority = priority
        #: Unbounded, so that a slow reader holds up nobody. An answer fits the context anyway.
        self.events: asyncio.Queue[Any] = asyncio.Queue()
        self.has_begun = self.is_abandoned = False
        #: Set to break off its present step, but never two in a row, so that it gets on.
        self.preempting, self.is_preemptible = c_int32(), False
        self._on_progress, self._loop = on_progress, asyncio.get_running_loop()

    def is_set(self) -> bool:
        """Whether to stop. The model also asks this while it pauses, which shows progress."""
        self._on_progress()
        return self.is_abandoned

    def tell(self, event: object) -> None:
        """From any thread. An ApiError ends the response."""
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self.events.put_nowait, event)


class Scheduler:
    """Picks by priority before each step, and by arrival among equals. Any thread may use it."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._changed = clock, threading.Condition()
        #: Oldest first.
        self._jobs: list[Job] = []
        #: Since when the oldest has been overtaken, and the least urgent priority that did so.
        self._overtaken: tuple[float, int] | None = None
        #: The job that lends its place to the oldest, and until when.
        self._loan: tuple[Job | None, float] = (None, 0.0)
        self._closed: ApiError | None = None
        self.running: Job | None = None

    @property
    def waiting(self) -> int:
        with self._changed:
            return sum(job is not self.running and not job.is_abandoned for job in self._jobs)

    def submit(self, job: Job) -> None:
        with self._changed:
            if self._closed:
                job.tell(self._closed)
            else:
                is_first = all(job.priority < other.priority for other in self._jobs)
                if is_first and self.running and self.running.is_preemptible:
                    self.running.preempting.value = 1
                self._jobs.append(job)
                self._changed.notify()

    def abandon(self, job: Job) -> None:
        """One that has begun is picked once more, to end on the model's thread."""
        with self._changed:
            job.is_abandoned = True
            if not job.has_begun and job in self._jobs:
                self._jobs.remove(job)

    def close(self, error: ApiError) -> None:
        """Fails every job, now and from now on."""
        with self._changed:
            self._closed = error
            for job in list(self._jobs):
                job.tell(error)
                self.abandon(job)

    def wait(self) -> None:
        """Until there is a job."""
        with self._changed:
            self._changed.wait_for(lambda: self._jobs)

    def pick(self) -> Job | None:
        with self._changed:
            self.running = job = self._next(self._clock()) if self._jobs else None
            if job:
                job.has_begun, job.is_preemptible = True, not job.preempting.value
                job.preempting.value = 0
            if job is None or job is self._jobs[0]:
                self._overtaken = None
            return job

    def finish(self, job: Job) -> None:
        with self._changed:
            self._jobs.remove(job)
            self.running = None

    def _next(self, now: float) -> Job:
        if abandoned := next((job for job in self._jobs if job.is_abandoned), None):
            return abandoned
        oldest, first = self._jobs[0], min(self._jobs, key=lambda job: job.priority)
        since, mildest = self._overtaken or (now, first.priority)
        self._overtaken = since, max(mildest, first.priority)
        # A short alarm should not pay for the time that a less urgent job took.
        if now - since >= PATIENCE_S * (2 if first.priority < mildest else 1):
            self._loan = first, now + TURN_S
        # The turn is taken from one job only, so a yet more urgent one does not wait for it.
        lender, until = self._loan
        return oldest if lender is first and now < until else first
