"""Requests in progress. Each has a thread, so that none waits for another before the service."""

import threading
from collections.abc import Callable

from edgespec_ros.camera import Camera
from edgespec_ros.client import Answer, Call, Json, Service
from edgespec_ros.parameters import Parameters
from edgespec_ros.requests import Request

_CUT_OFF = (
    "The answer was cut off before its JSON was whole; raise max_tokens, or bound the schema."
)


class Calls:
    def __init__(self, service: Service, camera: Camera, parameters: Parameters) -> None:
        self.camera, self.parameters, self._service = camera, parameters, service
        self._running: dict[Call, threading.Thread] = {}

    def start(
        self,
        request: Request,
        with_image: bool,
        on_text: Callable[[str], None],
        on_answer: Callable[[Answer], None],
    ) -> Call:
        """The callbacks run on the call's thread, and `on_answer` exactly once."""
        call, parameters = Call(self._service), self.parameters

        def make_body() -> Json:
            image = self.camera.data_url(parameters.image_max_age_s) if with_image else None
            return request.body(parameters, image)

        def run() -> None:
            answer = Answer(
                finish_reason="error", error="The node failed; report its log as a bug."
            )
            try:
                answer = call.run(make_body, on_text, parameters.timeout_s)
                if request.schema and answer.finish_reason == "length":
                    answer.error = _CUT_OFF
            finally:
                on_answer(answer)
                del self._running[call]

        self._running[call] = thread = threading.Thread(target=run, daemon=True)
        thread.start()
        return call

    def stop_all(self, error: str) -> None:
        for call, thread in self._running.copy().items():
            call.stop(error)
            thread.join()
