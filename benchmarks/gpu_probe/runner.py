"""Runs each stage as a process with a deadline, and rewrites the report after each."""

import contextlib
import dataclasses
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from datetime import datetime, timezone
from pathlib import Path
from typing import IO, Any

from benchmarks.gpu_probe import REPOSITORY
from benchmarks.gpu_probe.session import write_json
from benchmarks.gpu_probe.stages import STAGES_SHARE, Settings, Stage

REPORT, LOG = "probe.json", "probe.log"
FORMAT_VERSION = 1
# A process that is stuck in the driver may not die at all.
_DYING_S = 1.5


def run(
    stages: Sequence[Stage], settings: Settings, output: Path, seconds: float
) -> dict[str, Any]:
    end = time.monotonic() + STAGES_SHARE * seconds
    output.mkdir(parents=True, exist_ok=True)
    settings.site.mkdir(parents=True, exist_ok=True)
    report: dict[str, Any] = {
        "format": "edgespec-gpu-probe",
        "format_version": FORMAT_VERSION,
        "time": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "is_rehearsal": settings.is_rehearsal,
        "passed": False,
        "stages": {},
    }
    write_json(output / REPORT, report)
    (output / LOG).write_bytes(b"")
    with (output / LOG).open("a+b", buffering=0) as log:
        for index, stage in enumerate(stages):
            share = min(stage.allowance / sum(later.seconds for later in stages[index:]), 1)
            deadline = end - (1 - share) * (end - time.monotonic())
            report["stages"][stage.name] = done = _run_stage(stage, settings, deadline, log)
            statuses = {each["status"] for each in report["stages"].values()}
            report["passed"] = stage is stages[-1] and not statuses & {"failed", "timed out"}
            write_json(output / REPORT, report)
            print(f"{stage.name}: {done['status']} after {done['seconds']:.0f} s", flush=True)
    return report


def _run_stage(stage: Stage, settings: Settings, deadline: float, log: IO[bytes]) -> dict[str, Any]:
    start, path = time.monotonic(), Path(settings.work, f"{stage.name}.json")
    path.unlink(missing_ok=True)
    log.write(f"==== {stage.name}\n".encode())
    log_start = log.tell()
    arguments = stage.module, str(path), str(deadline), json.dumps(dataclasses.asdict(settings))
    code = _run_until(deadline, arguments, settings, log)

    results: dict[str, Any] = {"checks": [], "skipped": {}, "figures": {}}
    results |= json.loads(path.read_text()) if path.exists() else {}
    log.seek(log_start)
    status, reason = _verdict(code, results, log.read().decode(errors="replace"))
    outcome = {"status": status, "reason": reason, "ran_to_end": code == 0}
    return {**outcome, "seconds": time.monotonic() - start, **results}


def _run_until(
    deadline: float, arguments: Sequence[str], settings: Settings, log: IO[bytes]
) -> int | None:
    """The exit status, or None if it had to be killed."""
    paths = [str(settings.site)] if settings.wheels else []
    paths += filter(None, [os.environ.get("PYTHONPATH")])
    process = subprocess.Popen(
        [sys.executable, "-u", "-m", f"{__package__}.session", *arguments],
        cwd=REPOSITORY,
        # Several processes compute references at once, and idle threads would spin.
        env={"OMP_NUM_THREADS": "1", **os.environ, "PYTHONPATH": os.pathsep.join(paths)},
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        start_new_session=True,
    )
    try:
        return process.wait(max(deadline - time.monotonic(), 0))
    except subprocess.TimeoutExpired:
        return None
    finally:
        # What it started must not load the GPU during the next stage either.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_DYING_S)


def _verdict(code: int | None, results: dict[str, Any], output: str) -> tuple[str, str | None]:
    if failed := [check for check in results["checks"] if check["problem"]]:
        return "failed", f"{failed[0]['name']}: {failed[0]['problem']}"
    if code is None:
        return "timed out", "it was killed at its deadline"
    if code < 0:
        return "failed", f"it died of signal {-code}"
    if code:
        return "failed", output.strip().rpartition("\n")[2] or f"it ended with status {code}"
    if skipped := results["skipped"]:
        return "skipped", "; ".join(f"{name}: {why}" for name, why in skipped.items())
    return "passed", None
