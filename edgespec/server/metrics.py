"""Prometheus metrics. A sensor that cannot be read has no series."""

from collections.abc import Iterator

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from edgespec.decoding.results import Result
from edgespec.device.monitor import Monitor
from edgespec.server.worker import Worker

_TOTALS = {
    "prompt_tokens": "Tokens of prompts, cached or not",
    "cached_tokens": "Tokens of prompts that were not computed again",
    "new_tokens": "Tokens of answers",
    "steps": "Passes through the model, after the prefills",
}


class Metrics(Collector):
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._registry = registry = prometheus.CollectorRegistry()

        def counter(name: str, text: str, *labels: str) -> prometheus.Counter:
            return prometheus.Counter(name, text, labels, "edgespec", registry=registry)

        self._responses = counter("responses", "HTTP responses", "status")
        self._answers = counter("answers", "Answers that have ended", "finish_reason")
        self._totals = {name: counter(name, text) for name, text in _TOTALS.items()}
        self._joules = counter("energy_joules", "Taken during answers", "scope")
        self._decode_seconds = counter("decode_seconds", "Time of the steps")
        self._first_token = prometheus.Histogram(
            "edgespec_time_to_first_token_seconds",
            "Without the queue",
            registry=registry,
            # A long prompt takes a small board minutes.
            buckets=(*prometheus.Histogram.DEFAULT_BUCKETS[:-1], 20, 40, 80, 160, 320, 640),
        )
        self._last: Result | None = None
        self._last_measured: Result | None = None
        prometheus.ProcessCollector(registry=registry)
        registry.register(self)

    def count_response(self, status: int) -> None:
        self._responses.labels(status).inc()

    def count_result(self, result: Result) -> None:
        self._answers.labels(result.finish_reason).inc()
        for name, total in self._totals.items():
            total.inc(getattr(result, name))
        if result.ttft_s is not None:
            self._first_token.observe(result.ttft_s)
        if result.decode_tokens_per_s:
            self._last = result
            self._decode_seconds.inc(
                result.mean_accepted * result.steps / result.decode_tokens_per_s
            )
        if result.joules_per_token is not None:
            chosen = 1 + result.mean_accepted * result.steps
            self._joules.labels(result.power_scope).inc(result.joules_per_token * chosen)
        if result.energy_reliable:
            self._last_measured = result

    def text(self) -> bytes:
        return prometheus.generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        worker, last, measured = self._worker, self._last, self._last_measured
        yield from _gauge("ready", "Whether the model is loaded", worker.model is not None)
        yield from _gauge("busy", "Whether an answer is being computed", worker.is_busy)
        yield from _gauge("waiting_requests", "In the queue", worker.waiting)
        speed = last.decode_tokens_per_s if last else None
        energy = measured.joules_per_token if measured else None
        yield from _gauge("decode_tokens_per_second", "Of the last answer", speed)
        yield from _gauge("joules_per_token", "Of the last answer of a second or more", energy)
        if model := worker.model:
            labels = {"model": model.name, "backend": model.backend, "drafter": model.drafter}
            if board := model.monitor.board:
                facts = vars(board) | {"power_mode": model.monitor.power_mode()}
                labels |= {key: facts[key] or "" for key in ("module", "jetpack", "power_mode")}
            info = GaugeMetricFamily("edgespec_info", "What runs, and where", labels=list(labels))
            info.add_metric(list(labels.values()), 1)
            yield info
            yield from _sensors(model.monitor)


def _sensors(monitor: Monitor) -> Iterator[Metric]:
    now = monitor.read()
    total = {} if now.watts is None else {now.power_scope or "": now.watts}
    for name, text, label, values in (
        ("power_watts", "The total", "scope", total),
        ("rail_watts", "Some rails lie inside others", "rail", now.rail_watts),
        ("temperature_celsius", "Of zones that are awake", "zone", now.celsius),
    ):
        if values:
            family = GaugeMetricFamily(f"edgespec_{name}", text, labels=[label])
            for key, value in values.items():
                family.add_metric([key], value)
            yield family
    yield from _gauge("gpu_hertz", "The GPU's clock", now.gpu_hz)
    yield from _gauge("cpu_hertz", "The first core's clock", now.cpu_hz)
    yield from _gauge("gpu_load_ratio", "The GPU's busy share", now.gpu_load)
    yield from _gauge("throttled", "Whether heat or power holds the clocks down", now.throttled)
    if now.overcurrent_events is not None:
        yield CounterMetricFamily(
            "edgespec_overcurrent_events", "Since boot", now.overcurrent_events
        )


def _gauge(name: str, text: str, value: float | None) -> Iterator[Metric]:
    if value is not None:
        yield GaugeMetricFamily(f"edgespec_{name}", text, float(value))
