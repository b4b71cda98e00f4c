"""What the routes know of the server: whether it takes work, and how well it is."""

import dataclasses
import logging
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from edgespec.decoding.results import Result
from edgespec.model import Model
from edgespec.server.logs import describe_result
from edgespec.server.metrics import Metrics
from edgespec.server.places import Places
from edgespec.server.refusals import ApiError
from edgespec.server.settings import Settings
from edgespec.server.startup import backend_problem
from edgespec.server.worker import Worker

logger = logging.getLogger(__name__)

_PREPARERS = 4

STOPPING = ApiError(503, "stopping", "The server is stopping; try again when it is back.")


class State:
    """Belongs to the event loop."""

    def __init__(self, settings: Settings, worker: Worker, stall_limit_s: float) -> None:
        self.settings, self.worker = settings, worker
        self.metrics = Metrics(worker)
        self.is_stopping = False
        self.places = Places(settings.max_queue)
        # Prompts and schemas are compiled beside the running answer. A slow one holds up nobody.
        self.preparers = ThreadPoolExecutor(_PREPARERS, "preparer")
        self.urgent_preparers = ThreadPoolExecutor(_PREPARERS, "urgent-preparer")
        self._stall_limit_s = stall_limit_s

    @property
    def model(self) -> Model:
        """For a request that has been admitted."""
        assert self.worker.model is not None
        return self.worker.model

    def ready_model(self) -> Model:
        if self.is_stopping:
            raise ApiError(STOPPING.status, STOPPING.code, str(STOPPING))
        if self.worker.model is None:
            raise ApiError(503, "loading", "The model is loading; try again shortly.")
        return self.worker.model

    def count_result(self, result: Result) -> None:
        """From the model's thread."""
        self.metrics.count_result(result)
        logger.info("%s", describe_result(result))

    def health(self) -> tuple[dict[str, Any], bool]:
        """The report, and whether a request can expect an answer."""
        model, worker = self.worker.model, self.worker
        if model is None:
            return {"status": "loading", "backend": None, "problems": []}, False
        reading, is_stuck = model.monitor.read(), worker.stalled_s > self._stall_limit_s
        signs = {
            "The server is stopping.": self.is_stopping,
            f"A step has taken {worker.stalled_s:.0f} s.": is_stuck,
            "Runs are not recorded; the log says why.": model.recorder.is_failing,
            "Heat or power is holding the clocks down.": reading.throttled,
            "Decoding is paced, to stay below max_celsius.": model.pacer.duty < 1,
        }
        problems = [text for text, applies in signs.items() if applies]
        problems += filter(None, [backend_problem(self.settings.backend, model)])
        board = model.monitor.board
        report = {
            "status": "degraded" if problems else "ready",
            "backend": model.backend,
            "problems": problems,
            "model": model.name,
            "drafter": model.drafter,
            "context": model.context,
            "takes_images": model.takes_images,
            "busy": worker.is_busy,
            "waiting": worker.waiting,
            "board": board and vars(board) | {"power_mode": model.monitor.power_mode()},
            "sensors": dataclasses.asdict(reading),
        }
        return report, not (self.is_stopping or is_stuck)
