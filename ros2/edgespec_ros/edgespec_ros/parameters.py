"""The node's parameters. config/edgespec.yaml describes them."""

import dataclasses
import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgespec_ros.errors import NodeError

#: These cannot change while the node runs.
FIXED = ("address", "api_key_file", "image_topic", "compressed_image_topic", "diagnostics_period_s")

_KINDS = {str: "text", int: "a whole number", float: "a number"}
_DAY_S = 86400
_RANGES = {
    "max_tokens": (0, 2**31),
    "temperature": (-1, 2),
    "timeout_s": (0.1, _DAY_S),
    "question_priority": (-(2**31), 2**31 - 1),
    "forget_after_s": (0, math.inf),
    "image_max_age_s": (0.01, math.inf),
    "diagnostics_period_s": (0.05, _DAY_S),
}
_CHOICES = {"image_detail": ("auto", "low", "high")}


@dataclass(frozen=True)
class Parameters:
    address: str = "http://127.0.0.1:8000"
    api_key_file: str = ""
    system_prompt: str = ""
    max_tokens: int = 0
    temperature: float = -1.0
    reasoning_effort: str = "none"
    timeout_s: float = 600.0
    question_priority: int = 0
    forget_after_s: float = 120.0
    image_topic: str = ""
    compressed_image_topic: str = ""
    image_detail: str = "auto"
    image_max_age_s: float = 2.0
    diagnostics_period_s: float = 1.0

    def changed(self, values: Mapping[str, Any]) -> "Parameters":
        """Other names are the node's own, such as use_sim_time."""
        own = {name: _checked(name, value) for name, value in values.items() if name in vars(self)}
        result = dataclasses.replace(self, **own)
        if result.image_topic and result.compressed_image_topic:
            raise NodeError("image_topic and compressed_image_topic are both set; keep one.")
        return result

    def api_key(self) -> str:
        """Not a parameter, since every node on the network can read those."""
        if not self.api_key_file:
            key = os.environ.get("EDGESPEC_API_KEY", "")
        else:
            try:
                data = Path(self.api_key_file).expanduser().read_bytes()
            except OSError as error:
                raise NodeError(f"api_key_file cannot be read ({error}); correct it.") from error
            key = data.decode(json.detect_encoding(data), "replace").strip()
        if not (key.isascii() and key.isprintable()):
            raise NodeError("The API key is not one line of ASCII; save it alone.")
        return key


def _checked(name: str, value: Any) -> Any:
    kind = type(getattr(Parameters, name))
    # YAML makes an integer of `temperature: 0`.
    value = float(value) if kind is float and type(value) is int else value
    if type(value) is not kind:
        raise NodeError(f"{name} is {value!r}; give {_KINDS[kind]}.")
    if name in _RANGES and not _RANGES[name][0] <= value <= _RANGES[name][1]:
        low, high = _RANGES[name]
        wanted = f"{low} or more" if high == math.inf else f"from {low} to {high}"
        raise NodeError(f"{name} is {value!r}; give {wanted}.")
    if value not in _CHOICES.get(name, [value]):
        raise NodeError(f"{name} is {value!r}; give one of {', '.join(_CHOICES[name])}.")
    return value
