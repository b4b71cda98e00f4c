"""The life of the server's process: load, report ready, serve, drain."""

import asyncio
import contextlib
import functools
import gc
import logging
import signal
import socket
import time
from collections.abc import Iterator
from typing import Any

import uvicorn

from edgespec.errors import BackendError, EdgespecError
from edgespec.model import Model
from edgespec.server.app import make_app
from edgespec.server.connections import ACCEPTED_AT_ONCE, KEEP_ALIVE_S, Connection, connection_limit
from edgespec.server.learning import KeptLearning
from edgespec.server.listening import listening
from edgespec.server.logs import configure_logs, describe_failure
from edgespec.server.settings import Settings
from edgespec.server.startup import backend_problem, load_checked
from edgespec.server.state import STOPPING, State
from edgespec.server.systemd import Notifier
from edgespec.server.warm_prompts import read_warm_prompts, warm
from edgespec.server.worker import Worker
from edgespec.storage.paths import user_path

logger = logging.getLogger(__name__)

_STALL_LIMIT_S = 60.0
_LAST_BYTES_S = 2


class _HttpServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """They are ours, since a drain comes before uvicorn's shutdown."""
        yield

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        # asyncio has one number for what it accepts at a time, and for what may wait in the kernel.
        for listener in sockets or ():
            listener.listen(socket.SOMAXCONN)


def serve(settings: Settings) -> None:
    """Returns after a signal. Raises EdgespecError if the model cannot go on."""
    configure_logs()
    with listening(settings) as (listener, address):
        asyncio.run(_Server(settings, address).run(listener))


class _Server:
    def __init__(self, settings: Settings, address: str) -> None:
        self._settings, self._address, self._notifier = settings, address, Notifier()
        self._worker = Worker(self._load, on_ready=self._announce, on_fatal=self._fail)
        self._learning = KeptLearning()
        stall_limit_s = self._notifier.watchdog_s / 2 or _STALL_LIMIT_S
        self._state = State(settings, self._worker, stall_limit_s)
        self._failure: BaseException | None = None
        self._stop_asked, self._drain_until = asyncio.Event(), 0.0

    async def run(self, listener: socket.socket) -> None:
        self._loop = asyncio.get_running_loop()
        for number in (signal.SIGTERM, signal.SIGINT):
            self._loop.add_signal_handler(number, self._stop, self._settings.drain_s)
        limit = connection_limit(self._settings.max_queue)
        protocol: Any = functools.partial(Connection, limit=limit)
        config = uvicorn.Config(
            make_app(self._state),
            http=protocol,
            backlog=ACCEPTED_AT_ONCE,
            timeout_keep_alive=KEEP_ALIVE_S,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            timeout_graceful_shutdown=_LAST_BYTES_S,
        )
        http = _HttpServer(config)
        serving = asyncio.ensure_future(http.serve([listener]))
        serving.add_done_callback(lambda _: self._stop(0))
        chores = asyncio.gather(
            self._notifier.extend_start(self._worker),
            self._notifier.feed_watchdog(self._worker),
            self._learning.keep_saving(),
        )
        logger.info("Listening on %s, and loading the model.", self._address)
        self._notifier.send("STATUS=Loading the model")
        self._worker.start()

        await self._stop_asked.wait()
        await self._drain()
        http.should_exit = True
        await serving
        chores.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await chores
        self._learning.save()
        if failure := self._failure:
            if not isinstance(failure, EdgespecError | MemoryError | OSError):
                failure = BackendError(
                    f"The model failed; report a bug: {describe_failure(failure)}"
                )
            self._notifier.send(f"STATUS={failure}")
            raise failure

    def _load(self) -> Model:
        settings = self._settings
        path = user_path(settings.warm_prompts) if settings.warm_prompts else None
        # First, so that a mistake in it does not wait for a build.
        prompts = read_warm_prompts(path) if path else []
        model = load_checked(str(settings.bundle), settings.load_options())
        if path:
            self._notifier.send("STATUS=Computing the warm prompts")
            logger.info("The warm prompts have %d tokens.", warm(model, path, prompts))
        if settings.keep_learning:
            self._learning.restore(model)
        # A full collection would otherwise walk all that was imported, while a request waits.
        gc.collect()
        gc.freeze()
        return model

    async def _drain(self) -> None:
        self._notifier.send("STOPPING=1", "STATUS=Finishing the last answers")
        self._notifier.extend_timeout(self._settings.drain_s + 10)
        while self._state.places.taken and time.monotonic() < self._drain_until:
            await asyncio.sleep(0.02)
        self._worker.scheduler.close(STOPPING)

    def _stop(self, drain_s: float) -> None:
        """A second signal ends the drain."""
        self._drain_until = 0 if self._state.is_stopping else time.monotonic() + drain_s
        self._state.is_stopping = True
        self._stop_asked.set()

    def _announce(self, model: Model) -> None:
        if problem := backend_problem(self._settings.backend, model):
            logger.warning("%s", problem)
        logger.info("Ready on %s: %s.", self._address, model)
        self._notifier.send("READY=1", f"STATUS=Serving {model}")

    def _fail(self, error: BaseException) -> None:
        self._failure = error
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._stop, 0)
