"""Stage 9: compute-sanitizer on a tiny model, and ncu on one layer of the main one."""

import contextlib
import csv
import dataclasses
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.gpu_probe import workloads
from benchmarks.gpu_probe.lab import Lab
from benchmarks.gpu_probe.session import Session
from edgespec.backends.cuda.layout import divide_up
from edgespec.backends.cuda.packing import plan_of
from edgespec.bundle.ops import Linear, TreeAttention

SANITIZER = "compute-sanitizer"
# initcheck could find nothing, since every allocation is zeroed.
SANITIZER_TOOLS = ("memcheck", "racecheck", "synccheck")
_SECTIONS = ("SpeedOfLight", "Occupancy", "SchedulerStats", "WarpStateStats")
_PROFILED_ROWS = (1, 16, 64)
_REFUSALS = re.compile(
    r"Device not supported|before first instrumented API call|debugging features are disabled"
    r"|Failed to initialize the profiler|ERR_NVGPUCTRPERM"
)
_SUMMARY = re.compile(r"(?:ERROR|RACECHECK) SUMMARY: (\d+)")
_ENDING_S, _LEAST_PROFILE_S = 2, 10
_LOGGED_CHARACTERS = 20_000


def run(session: Session) -> None:
    # CUDA's own folder is often not on the path.
    toolkit = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    path = os.pathsep.join([*os.get_exec_path(), f"{toolkit}/bin"])
    for name, use in {SANITIZER: _sanitize, "ncu": _profile}.items():
        if program := shutil.which(name, path=path):
            use(session, program)
        else:
            session.skip(name, "it is not installed")


def _watch(session: Session, tool: Sequence[str], workload: Sequence[str], seconds: float) -> str:
    """All that both print, until they end or the time is up."""
    settings = json.dumps(dataclasses.asdict(session.settings))
    command = [*tool, sys.executable, "-u", "-m", workloads.__name__, settings, *workload]
    # A pipe would stay open if the workload outlived its tool.
    with tempfile.TemporaryFile() as file:
        with contextlib.suppress(subprocess.TimeoutExpired):
            subprocess.run(command, stdout=file, stderr=file, timeout=max(seconds, 0))
        file.seek(0)
        output = file.read().decode(errors="replace")
    print(" ".join(["$", *tool, *workload]), output[:_LOGGED_CHARACTERS], sep="\n")
    return output


def _sanitize(session: Session, program: str) -> None:
    # Its kernels are compiled once, and outside the tool.
    lab = Lab(session.settings)
    with tempfile.TemporaryDirectory(dir=lab.work) as folder:
        lab.write(workloads.tiny_model(lab, Path(folder)).graph, Path(folder))

    def watch(tool: str, workload: str) -> str:
        # The bindings probe for calls that the driver lacks. Our own calls are all checked.
        flags = ["--tool", tool, "--report-api-errors", "no"]
        return _watch(session, [program, *flags], [workload], 0.7 * session.seconds_left)

    with ThreadPoolExecutor(1 + len(SANITIZER_TOOLS)) as pool:
        control = pool.submit(watch, "memcheck", "planted_fault")
        runs = {tool: pool.submit(watch, tool, "every_kernel") for tool in SANITIZER_TOOLS}
        if refusal := _REFUSALS.search(control.result()):
            return session.skip(SANITIZER, f"it cannot watch this GPU ({refusal[0]})")
        is_seen = "Invalid __global__ read" in control.result()
        session.check(f"{SANITIZER} finds a planted fault", None if is_seen else "it did not")
        for tool, running in runs.items():
            session.check(f"{SANITIZER} {tool}", sanitizer_problem(running.result()))
    return None


def sanitizer_problem(output: str) -> str | None:
    counts = [int(count) for count in _SUMMARY.findall(output)]
    if any(counts):
        return f"it made {max(counts)} reports; see the log"
    return None if counts and workloads.DONE in output else "the workload did not end; see the log"


def _profile(session: Session, program: str) -> None:
    lab = Lab(session.settings)
    sizes = lab.sizes
    plan = plan_of(lab.model(sizes.main).graph)
    per_step = sum(op.kind in (Linear, TreeAttention) for op in plan.operators)
    chunks = divide_up(sizes.contexts[-1], lab.tunings_for(plan)[0].prefill_rows)
    tool = [
        *(program, "--clock-control", "none", "--csv", "--print-units", "base"),
        *("--kernel-name", "regex:linear|attend", "--launch-skip", str(chunks * per_step)),
        *("--launch-count", str(per_step // sizes.shapes[sizes.main].layers)),
        *(word for section in _SECTIONS for word in ("--section", section)),
    ]
    for rows in _PROFILED_ROWS:
        if session.seconds_left < _LEAST_PROFILE_S:
            return session.skip(f"ncu from {rows} rows on", "no time was left")
        output = _watch(session, tool, ["one_step", str(rows)], session.seconds_left - _ENDING_S)
        if refusal := _REFUSALS.search(output):
            return session.skip("ncu", f"it cannot watch this GPU ({refusal[0]})")
        launches = read_profile(output)
        session.figure("ncu", rows, value=launches)
        session.check(f"ncu at {rows} rows", None if launches else "it profiled nothing")
    return None


def read_profile(output: str) -> list[dict[str, object]]:
    """Each launch's metrics, from ncu's CSV among the other output."""
    launches: dict[str, dict[str, object]] = {}
    for row in csv.DictReader(line for line in output.splitlines() if line.startswith('"')):
        facts = {"kernel": row["Kernel Name"], "grid": row.get("Grid Size")}
        launch = launches.setdefault(row["ID"], {**facts})
        # Rows of advice have no value.
        if re.fullmatch(r"[\d,]+(\.\d+)?", value := row["Metric Value"] or ""):
            unit = f" ({row['Metric Unit']})" if row["Metric Unit"] else ""
            launch[row["Metric Name"] + unit] = float(value.replace(",", ""))
    return list(launches.values())
