"""The one thread that runs the model."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator

from edgespec.errors import EdgespecError, SchemaError
from edgespec.model import Model
from edgespec.server.logs import describe_failure
from edgespec.server.refusals import ApiError
from edgespec.server.scheduler import Job, Scheduler

logger = logging.getLogger(__name__)


class Worker:
    def __init__(
        self,
        load: Callable[[], Model],
        *,
        on_ready: Callable[[Model], None],
        on_fatal: Callable[[BaseException], None],
    ) -> None:
        """The callbacks run on the worker's thread."""
        self._load, self._on_ready, self._on_fatal = load, on_ready, on_fatal
        self.scheduler = Scheduler()
        self._progress_at = time.monotonic()
        #: By thread.
        self._preparing_since: dict[int, float] = {}
        self.model: Model | None = None

    @property
    def waiting(self) -> int:
        return self.scheduler.waiting

    @property
    def is_busy(self) -> bool:
        return self.scheduler.running is not None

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

    def _work(self) -> None:
        try:
            self.model = model = self._load()
            self._on_ready(model)
            while True:
                self.scheduler.wait()
                self.note_progress()
                while job := self.scheduler.pick():
                    if not self._step(model, job):
                        self.scheduler.finish(job)
                    self.note_progress()
                # A lack of memory is left for the request that needs the drafter.
                with contextlib.suppress(EdgespecError, MemoryError):
                    model.prepare_for_new_caller()
        except BaseException as error:
            self._on_fatal(error)

    def _step(self, model: Model, job: Job) -> bool:
        """Whether the job goes on."""
        try:
            is_last = job.is_abandoned
            if (event := next(job.steps)) is not None:
                job.tell(event)
            if not is_last:
                return True
            job.steps.close()
        except StopIteration:
            pass
        except SchemaError as error:
            job.tell(ApiError.of(error))
        except Exception as error:
            logger.error("A request failed. %s", describe_failure(error))
            message = str(error) if isinstance(error, EdgespecError) else "See the server's log."
            job.tell(ApiError(500, "model_failed", message))
            # After a CUDA error that spoils the context, this fails too, and ends the process.
            model.check()
        return False
