"""Logs for a terminal or the journal. They never hold a caller's text."""

import logging
import os
import sys
import traceback
from dataclasses import dataclass
from pathlib import Path

from edgespec.decoding.results import Result
from edgespec.errors import BackendError, ResourceError

logger = logging.getLogger(__name__)

_PRIORITIES = {logging.INFO: 6, logging.WARNING: 4}
_WINDOW_S, _LINES_PER_WINDOW = 60, 10


@dataclass
class _Window:
    start: float = 0.0
    lines: int = 0


class RateLimit(logging.Filter):
    """For the lines that a caller can cause at will: refusals by code, and the libraries' own."""

    def __init__(self) -> None:
        super().__init__()
        self._windows: dict[str, _Window] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        kind = getattr(record, "code", record.name)
        if kind.startswith("edgespec"):
            return True
        window = self._windows.setdefault(kind, _Window())
        if not 0 <= record.created - window.start < _WINDOW_S:
            if (left_out := window.lines - _LINES_PER_WINDOW) > 0:
                record.msg = f"{record.msg} left_out={left_out}"
            window.start, window.lines = record.created, 0
        window.lines += 1
        return window.lines <= _LINES_PER_WINDOW


class _Formatter(logging.Formatter):
    def __init__(self, for_journal: bool) -> None:
        super().__init__()
        self._for_journal = for_journal

    def format(self, record: logging.LogRecord) -> str:
        line = " ".join(record.getMessage().split())
        if record.exc_info and record.exc_info[1]:
            line += f" {describe_failure(record.exc_info[1])}"
        return f"<{_PRIORITIES.get(record.levelno, 3)}>{line}" if self._for_journal else line


def configure_logs() -> None:
    """The journal adds the time itself, and reads a line's priority from its prefix."""
    status = os.fstat(2)
    handler = logging.StreamHandler(sys.stderr)
    is_journal = os.environ.get("JOURNAL_STREAM") == f"{status.st_dev}:{status.st_ino}"
    handler.setFormatter(_Formatter(is_journal))
    handler.addFilter(RateLimit())
    for name, level in (
        ("edgespec", logging.INFO),
        ("uvicorn", logging.ERROR),
        ("asyncio", logging.ERROR),
    ):
        source = logging.getLogger(name)
        source.handlers, source.propagate = [handler], False
        source.setLevel(level)


def log_refusal(code: str, status: int | None = None) -> None:
    """Without a status, the connection was closed instead."""
    outcome = "dropped" if status is None else f"refused status={status}"
    logger.warning("%s code=%s", outcome, code, extra={"code": code})


def describe_failure(error: BaseException) -> str:
    """Other errors' messages may quote a prompt, so only their place is told."""
    if isinstance(error, BackendError | ResourceError):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)[-4:]
    places = ", ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames)
    return f"{type(error).__name__} at {places}."


def describe_result(result: Result) -> str:
    figures = {
        "finish": result.finish_reason,
        "prompt_tokens": result.prompt_tokens,
        "cached_tokens": result.cached_tokens,
        "new_tokens": result.new_tokens,
        "ttft_s": result.ttft_s,
        "tokens_per_s": result.decode_tokens_per_s,
        "joules_per_token": result.joules_per_token if result.energy_reliable else None,
    }
    shown = {k: round(v, 3) if isinstance(v, float) else v for k, v in figures.items()}
    return "answer " + " ".join(
        f"{key}={value}" for key, value in shown.items() if value is not None
    )
