"""From a valid request to its response: preparing its work, and queueing it."""

import asyncio
import time
from collections.abc import Callable
from typing import Any, TypeVar

from starlette.responses import Response

from edgespec.errors import OptionError, PromptError
from edgespec.server.job_response import Bodies, JobResponse, too_late
from edgespec.server.refusals import ApiError
from edgespec.server.routes.protocol import QueuedRequest
from edgespec.server.scheduler import Job, Steps
from edgespec.server.state import State

T = TypeVar("T")


async def queued(
    state: State, request: QueuedRequest, prepare: Callable[[Job], tuple[Steps, Bodies[Any]]]
) -> Response:
    """`prepare` runs beside the model's thread, and the steps that it returns run on it."""
    deadline = time.monotonic() + _timeout_s(state, request)
    job = Job(request.priority, state.worker.note_progress)
    job.steps, bodies = await prepared(state, request, lambda: prepare(job))
    return JobResponse(state.worker.scheduler, job, bodies, deadline - time.monotonic())


async def prepared(state: State, request: QueuedRequest, prepare: Callable[[], T]) -> T:
    """For work that needs no backend. Bad input becomes a refusal."""

    def watched() -> T:
        with state.worker.preparing():
            return prepare()

    pool = state.urgent_preparers if request.priority < 0 else state.preparers
    try:
        pending = asyncio.wrap_future(pool.submit(watched))
        return await asyncio.wait_for(pending, _timeout_s(state, request))
    except asyncio.TimeoutError as error:
        raise too_late() from error
    except (OptionError, PromptError) as error:
        raise ApiError.of(error) from error


def _timeout_s(state: State, request: QueuedRequest) -> float:
    return min(state.settings.timeout_s, request.timeout_s or state.settings.timeout_s)
