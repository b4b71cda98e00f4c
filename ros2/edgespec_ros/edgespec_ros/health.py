"""How the service is doing, in the terms of a DiagnosticStatus."""

import json
import re
from dataclasses import dataclass, field

from edgespec_ros.client import Service
from edgespec_ros.errors import NodeError

_TIMEOUT_S = 5.0
_SPEED = re.compile(r"^edgespec_decode_tokens_per_second (\S+)$", re.MULTILINE)


@dataclass(frozen=True)
class Health:
    #: OK, WARN or ERROR.
    level: str
    message: str
    values: dict[str, str] = field(default_factory=lambda: {"ready": "false"})


def read_health(service: Service) -> Health:
    try:
        with service.explaining(_TIMEOUT_S):
            return _health(service)
    except NodeError as error:
        return Health("ERROR", str(error))


def _health(service: Service) -> Health:
    status, text = service.get("/health", _TIMEOUT_S)
    # Unlike /health, it needs the key, as every request will.
    metrics_status, metrics = service.get("/metrics", _TIMEOUT_S)
    if metrics_status != 200:
        raise NodeError(json.loads(metrics)["error"]["message"])
    report = json.loads(text)
    if report["status"] == "loading":
        return Health("WARN", "The model is loading.")
    sensors, speed = report["sensors"], _SPEED.search(metrics)
    figures = {
        "tokens_per_second": speed and float(speed[1]),
        "watts": sensors["watts"],
        "celsius": max(sensors["celsius"].values(), default=None),
    }
    values = {"ready": str(status == 200).lower()}
    values |= {name: str(report[name]) for name in ("model", "backend", "waiting")}
    # A sensor that is missing has no value, and is never zero.
    values |= {name: f"{value:.1f}" for name, value in figures.items() if value is not None}
    level = "ERROR" if status != 200 else "WARN" if report["problems"] else "OK"
    return Health(level, " ".join(report["problems"]) or "Ready.", values)
