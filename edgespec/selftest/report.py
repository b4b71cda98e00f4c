"""Runs the self-test, and gathers what a bug report needs. It holds no path and no user's name."""

import contextlib
import dataclasses
import importlib.metadata
import math
import platform
import tempfile
from collections.abc import Callable, Iterator
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from edgespec.backends.builder import Builder, with_fallback
from edgespec.device.host import device_name
from edgespec.errors import BackendError, EdgespecError, TooLittleMemoryError
from edgespec.selftest import timing
from edgespec.selftest.checks import Check, Outcome, all_checks
from edgespec.selftest.shapes import SHAPES
from edgespec.storage.cache_lock import using_cache
from edgespec.storage.paths import cache_home

FORMAT_VERSION = 1


def working_builder(builder: Builder) -> Builder:
    """Its fallback if it cannot open even a tiny model, as `run` would then take."""

    def attempt(one: Builder) -> Builder:
        if one.fallback:
            with _scratch_folder() as folder:
                SHAPES["tiny"].model(folder, 8).open(one, 1).close()
        return one

    return with_fallback(builder, attempt)


def run_selftest(
    builder: Builder, shape: str, weights: str, on_check: Callable[[dict[str, Any]], None]
) -> dict[str, Any]:
    """docs/commands.md lists the keys. `weights` is the format that is timed."""
    checks = []
    for check in all_checks(builder, SHAPES[shape]):
        checks.append(_run(check))
        on_check(checks[-1])
    measured = None
    problem: str | None = "it was skipped, since a check failed"
    if all(check["passed"] for check in checks):
        try:
            with _scratch_folder() as folder:
                measured = dataclasses.asdict(
                    timing.measure(builder, SHAPES[shape], weights, folder)
                )
            problem = None
        except EdgespecError as error:
            problem = str(error)
    return {
        "format": "edgespec-selftest",
        "format_version": FORMAT_VERSION,
        "edgespec": importlib.metadata.version("edgespec"),
        "time": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "device": device_name(),
        "platform": platform.platform(),
        "python": platform.python_version(),
        "backend": builder.target,
        "threads": builder.threads,
        "build_key": builder.key,
        "shape": shape,
        "weights": weights,
        "passed": all(check["passed"] for check in checks),
        "checks": checks,
        "timing": measured,
        "timing_problem": problem,
    }


def _run(check: Check) -> dict[str, Any]:
    try:
        with _scratch_folder() as folder:
            outcome = check.run(folder)
    except BackendError as error:
        outcome = Outcome(str(error).partition(";")[0])
    except TooLittleMemoryError as error:
        cause = str(error).partition(";")[0]
        raise TooLittleMemoryError(f"{cause}; choose a smaller --shape.") from error
    finite = outcome.error is not None and math.isfinite(outcome.error)
    return {
        "operator": check.operator,
        "weights": check.weights,
        "shape": check.shape,
        "passed": outcome.problem is None,
        "problem": outcome.problem,
        "error": outcome.error if finite else None,
        "limit": outcome.limit,
    }


@contextlib.contextmanager
def _scratch_folder() -> Iterator[Path]:
    """In the cache, since /tmp may be in the memory that the GPU needs."""
    cache_home().mkdir(parents=True, exist_ok=True)
    with (
        using_cache(cache_home()),
        tempfile.TemporaryDirectory(prefix=".selftest-", dir=cache_home()) as folder,
    ):
        yield Path(folder)
