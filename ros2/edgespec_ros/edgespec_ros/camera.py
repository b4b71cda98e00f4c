"""The newest frame of a camera's topic."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from edgespec_ros.errors import NodeError


@dataclass
class _Frame:
    serialised: bytes
    arrived_s: float
    url: str = ""


class Camera:
    """Most frames are never asked about, so they stay as they arrive. No topic means no camera."""

    def __init__(self, topic: str, type_name: str, to_url: Callable[[bytes], str]) -> None:
        self._topic, self._type_name, self._to_url = topic, type_name, to_url
        self._newest: _Frame | None = None

    @property
    def is_on(self) -> bool:
        return bool(self._topic)

    def keep(self, serialised: bytes) -> None:
        self._newest = _Frame(serialised, time.monotonic())

    def data_url(self, max_age_s: float) -> str:
        if not self.is_on:
            raise NodeError("The node has no camera; set image_topic or compressed_image_topic.")
        if (frame := self._newest) is None:
            raise NodeError(
                f"No {self._type_name} has come on {self._topic}; start the camera, or check "
                "the topic's name and type."
            )
        # By our own clock, since a camera's stamps may come from another, or from a recording.
        if (age_s := time.monotonic() - frame.arrived_s) > max_age_s:
            raise NodeError(
                f"The newest frame on {self._topic} is {age_s:.1f} s old; check the camera, or "
                "raise image_max_age_s."
            )
        frame.url = frame.url or self._to_url(frame.serialised)
        return frame.url
