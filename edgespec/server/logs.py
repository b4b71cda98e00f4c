"""Logs for a terminal or the journal. They never hold a caller's text."""

import logging
import os
import sys
import traceback
from pathlib import Path

from edgespec.decoding.results import Result
from edgespec.errors import BackendError, ResourceError

_PRIORITIES = {logging.INFO: 6, logging.WARNING: 4}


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
    for name, level in (
        ("edgespec", logging.INFO),
        ("uvicorn", logging.ERROR),
        ("asyncio", logging.ERROR),
    ):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(level)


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
