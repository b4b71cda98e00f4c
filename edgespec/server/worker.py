"""The one thread that runs the model, and the queue in front of it."""

import asyncio
import collections
import contextlib
import logging
import threading
import time
from collections.abc import Callable, Generator, Iterator

from edgespec.decoding.results import Chunk, Result
from edgespec.errors import EdgespecError, SchemaError
from edgespec.model import Model
from edgespec.server.logs import describe_failure
from edgespec.server.refusals import ApiError

logger = logging.getLogger(__name__)


class Job:
    """One answer, between the event loop and the worker."""

    chunks: Generator[Chunk, None, None]

    def __init__(self, worker: "Worker", *, streams: bool) -> None:
        self.streams = streams
        #: Unbounded, so that a slow reader holds up nobody. An answer fits the context anyway.
        self.events: asyncio.Queue[Chunk | ApiError] = asyncio.Queue()
        self.is_abandoned = False
        self._worker, self._loop = worker, asyncio.get_running_loop()

    def is_set(self) -> bool:
        """The model asks this between any two steps, which is what shows progress."""
        self._worker.note_progress()
        return self.is_abandoned

    def tell(self, event: Chunk | ApiError) -> None:
        """From any thread."""
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self.events.put_nowait, event)


class Worker:
    def __init__(
        self,
        load: Callable[[], Model],
        *,
        on_ready: Callable[[Model], None],
        on_result: Callable[[Result], None],
        on_fatal: Callable[[BaseException], None],
    ) -> None:
        """The callbacks run on the worker's thread."""
        self._load, self._on_ready, self._on_result = load, on_ready, on_result
        self._on_fatal = on_fatal
        self._waiting: collections.deque[Job] = collections.deque()
        self._changed = threading.Condition()
        self._running: Job | None = None
        self._progress_at = time.monotonic()
        #: By thread.
        self._preparing_since: dict[int, float] = {}
        self._closed: ApiError | None = None
        self.model: Model | None = None

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @property
    def is_busy(self) -> bool:
        return self._running is not None

    @property
    def stalled_s(self) -> float:
        """How long the present step, or the preparing of a request, has taken. 0 when idle."""
        starts = [self._progress_at if self.is_busy else None, *self._preparing_since.values()]
        return max((time.monotonic() - start for start in starts if start), default=0.0)

    @contextlib.contextmanager
    def preparing(self) -> Iterator[None]:
        self._preparing_since[threading.get_ident()] = time.monotonic()
        try:
            yield
        finally:
            del self._preparing_since[threading.get_ident()]

    def start(self) -> None:
        # A daemon, so that a hung step cannot keep the process from ending.
        threading.Thread(target=self._work, name="model", daemon=True).start()

    def note_progress(self) -> None:
        self._progress_at = time.monotonic()

    def submit(self, job: Job) -> None:
        with self._changed:
            if self._closed:
                job.tell(self._closed)
            else:
                self._waiting.append(job)
                self._changed.notify()

    def abandon(self, job: Job) -> None:
        with self._changed:
            job.is_abandoned = True
            if job in self._waiting:
                self._waiting.remove(job)

    def close(self, error: ApiError) -> None:
        """Fails every job, now and from now on."""
        with self._changed:
            self._closed = error
            for job in filter(None, [self._running, *self._waiting]):
                job.tell(error)
                self.abandon(job)

    def _work(self) -> None:
        try:
            self.model = model = self._load()
            self._on_ready(model)
            while True:
                self._run(model, self._next_job())
                self._running = None
                if not self._waiting:
                    # A lack of memory is left for the request that needs the drafter.
                    with contextlib.suppress(EdgespecError, MemoryError):
                        model.prepare_for_new_caller()
        except BaseException as error:
            self._on_fatal(error)

    def _next_job(self) -> Job:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting)
            self.note_progress()
            self._running = self._waiting.popleft()
            return self._running

    def _run(self, model: Model, job: Job) -> None:
        try:
            for chunk in job.chunks:
                if chunk.result:
                    self._on_result(chunk.result)
                if job.streams or chunk.result:
                    job.tell(chunk)
        except SchemaError as error:
            job.tell(ApiError.of(error))
        except Exception as error:
            logger.error("A request failed. %s", describe_failure(error))
            message = str(error) if isinstance(error, EdgespecError) else "See the server's log."
            job.tell(ApiError(500, "model_failed", message))
            # After a CUDA error that spoils the context, this fails too, and ends the process.
            model.check()
