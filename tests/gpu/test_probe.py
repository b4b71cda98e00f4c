"""The probe's stages, rehearsed on the emulator. No speed is asserted."""

import importlib.metadata
import json
import os
import re
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from benchmarks.gpu_probe import (
    correctness,
    equal_bits,
    families,
    instructions,
    rival,
    tools,
    wheels,
)
from benchmarks.gpu_probe.lab import Lab
from benchmarks.gpu_probe.session import Session
from benchmarks.gpu_probe.sizes import REHEARSAL
from benchmarks.gpu_probe.stages import STAGES, Settings
from benchmarks.gpu_probe.table import table
from benchmarks.gpu_probe.torch_operators import Int4Product
from edgespec.backends.cuda import packing
from edgespec.backends.cuda.backend import GpuBackend
from edgespec.backends.cuda.memory import KERNELS_OF_EVERY_MODEL
from edgespec.selftest.checks import all_checks
from edgespec.selftest.shapes import SHAPES, TINY_FAMILIES
from tests.support import kernel_variants
from tests.support.targets import REPOSITORY

pytestmark = pytest.mark.kernels

# The deadlines must not matter, however busy the machine is.
PATIENT = ("--rehearse", "--seconds", "10000")


@pytest.fixture
def session(emulator, exhaustive, tmp_path):
    settings = Settings(str(tmp_path / "work"), wheels=None, is_rehearsal=True)
    lab = Lab(settings)
    lab.work.mkdir()
    # Other processes would really compile them. They do so for one, which shows its registers.
    if not exhaustive:
        every = {*kernel_variants.launches(lab.gpu), *KERNELS_OF_EVERY_MODEL, "try_instructions"}
        lab.cubins(every - {"read_memory"})
    return Session(settings, tmp_path / "stage.json", time.monotonic() + 10_000)


def problems(session):
    return {c["name"]: c["problem"] for c in session.results["checks"] if c["problem"]}


def probe(python, environment, output, *flags):
    command = [*python, "-m", "benchmarks.gpu_probe", "-o", output, *PATIENT, *flags]
    done = subprocess.run(command, env=environment, cwd=REPOSITORY, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr + (output / "probe.log").read_text()
    return json.loads((output / "probe.json").read_text()), done.stdout


def row_of(text, label):
    (line,) = (line for line in text.splitlines() if line.startswith(label))
    return " ".join(line.removeprefix(label).split())


def test_the_whole_probe(session, emulator, tmp_path):
    no_tools = {"PATH": str(tmp_path), "CUDA_HOME": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    flags = "--installed", "--work", session.settings.work
    report, text = probe([sys.executable], emulator.environment() | no_tools, tmp_path, *flags)

    stages = report["stages"]
    assert {name: done["status"] for name, done in stages.items()} == {
        stage.name: "skipped" if stage.name in ("rival", "tools") else "passed" for stage in STAGES
    }
    assert set(stages["tools"]["skipped"]) == {"compute-sanitizer", "ncu"}
    figures = {name: done["figures"] for name, done in stages.items()}
    assert figures["build"]["kernels"]["read_memory"]["registers"] > 0
    assert figures["build"]["kernels"]["linear<4, 64, 8, 1, 4>"]["resident_blocks"] == 2
    assert set(figures["limits"]["sample_us"]) == {"greedy", "top_k_and_top_p", "top_p"}
    for name in ("speed", "as_orin"):
        dense, sparse = figures[name]["models"].values()
        steps = dense["contexts"]["8"]
        assert steps["rows"]["16"]["cost"] == pytest.approx(
            steps["rows"]["16"]["ms"] / steps["rows"]["1"]["ms"]
        )
        assert set(steps["operator_ms"]["64"]) == {"products", "attention", "head"}
        assert sparse["prefill"]["with_head_tokens_per_s"] > 0
    (recurrent,) = figures["families"]["models"].values()
    assert {"convolution", "delta_net"} < set(recurrent["contexts"]["8"]["operator_ms"]["16"])
    assert row_of(text, "Equal bits with Qwen3.5, Gemma and LFM2") == "6 of 6 all met"
    assert 0 < stages["rival"]["checks"][0]["error"] < 0.01
    races = figures["rival"]["models"]["smallest"]
    assert set(races) == {"int4_products", "attention", "fp16_products"}
    assert figures["tuner"]["rows"]["1"]["tuned_ms"] > 0

    assert "This is the emulator" in text
    assert row_of(text, "Kernels match their definitions") == "3 of 3 all met"
    assert row_of(text, "compute-sanitizer is clean") == "- all not run"
    assert row_of(text, "Cost of 16 rows / 1").endswith("<= 1.2")
    assert row_of(text, "Speed of int4 products / PyTorch's, 16 rows") == "- >= 1.2 not run"

    # The same report, as if from a GPU.
    report["is_rehearsal"], figures["rival"]["torch_device"] = False, "cuda"
    figures["build"]["gpu"]["name"] = "H100"
    rows = figures["speed"]["models"]["smallest"]["contexts"]["8"]["rows"]
    rows["16"]["cost"] = rows["64"]["cost"] = races["int4_products"]["16"]["speed_ratio"] = 1.5
    stages["correctness"]["ran_to_end"] = False
    stages["instructions"]["checks"][0]["problem"] = "it differs"
    text = table(report)
    assert text.startswith("H100, sm_90")
    assert "mean nothing" not in text
    assert row_of(text, "Cost of 16 rows / 1") == "1.50 <= 1.2 MISSED"
    assert row_of(text, "Cost of 64 rows / 1") == "1.50 <= 1.7 met"
    assert row_of(text, "Speed of int4 products / PyTorch's, 16 rows") == "1.50 >= 1.2 met"
    assert row_of(text, "Kernels match their definitions") == "3 of 3 all unfinished"
    assert row_of(text, "Tensor cores behave as assumed") == "13 of 14 all FAILED"


@pytest.mark.exhaustive
def test_the_families_stage_on_each_family(session, monkeypatch):
    """A rehearsal has only DeltaNet."""
    sizes = replace(REHEARSAL, families=TINY_FAMILIES)
    monkeypatch.setattr("benchmarks.gpu_probe.lab.REHEARSAL", sizes)
    families.run(session)
    assert (len(session.results["checks"]), problems(session)) == (6 * len(TINY_FAMILIES), {})
    gemma = session.results["figures"]["models"]["Gemma 4"]["contexts"]["8"]["operator_ms"]
    assert set(gemma[1]) == {"products", "attention", "norms_and_gates", "head"}


def flushing_subnormals(launch, device, a, b, c):
    flushed = launch(device, np.where(np.abs(a) < 2.0**-14, 0, a).astype(a.dtype), b, c)
    return launch(device, a, b, c) | {name: flushed[name] for name in ("of_fp16", "of_halves")}


def rounding_by_place(launch, device, a, b, c):
    results = launch(device, a, b, c)
    # The last row and column. Whole numbers are spared, as they would be by another order of sums.
    results["of_fp16"][:, 31, 3] ^= results["of_fp16"][:, 31, 3] >> 1 & 1
    return results


def aligning_to_the_largest_operand(launch, device, a, b, c):
    results = launch(device, a, b, c)
    results["of_tf32"] &= ~np.uint32(np.any(np.abs(b[np.isfinite(b)]) > 1000))
    return results


@pytest.mark.parametrize(
    ("spoil", "failing"),
    [
        (flushing_subnormals, {"mma fp16: subnormals", "fma.f16x2: subnormals"}),
        (
            rounding_by_place,
            {
                "mma fp16: a column's bits ignore its place and neighbours",
                "mma fp16: a row's bits ignore its place and neighbours",
                "mma fp16: zero weights leave the sums alone",
            },
        ),
        (aligning_to_the_largest_operand, {"mma tf32: a zero weight hides any finite value"}),
    ],
)
def test_other_tensor_cores_are_noticed(session, monkeypatch, spoil, failing):
    launch = instructions.launch
    monkeypatch.setattr(instructions, "launch", lambda *given: spoil(launch, *given))
    instructions.run(session)
    assert set(problems(session)) == failing


def test_spoilt_weights_fail_their_definition(session, monkeypatch):
    planes = packing._planes
    monkeypatch.setattr(packing, "_planes", lambda *given: (p[::-1] for p in planes(*given)))
    _, outcome = correctness.run_check(session.settings, 0)
    assert outcome.problem == "it differs from the reference"
    assert outcome.error > outcome.limit


def test_one_bit_that_depends_on_the_rows_is_noticed(session, monkeypatch):
    logits = GpuBackend.logits

    def spoilt(backend, row):
        values = logits(backend, row)
        values.view(np.uint32)[5] ^= row == 64 and backend.tuning.steps[512].overlaps
        return values

    monkeypatch.setattr(GpuBackend, "logits", spoilt)
    equal_bits.check_equal_bits(session, Lab(session.settings))
    assert problems(session) == {
        "Equal bits: chains of 1 to 65, overlap on": "they differ from plain decoding at 65 rows"
    }


def test_a_rival_that_computes_something_else_is_not_timed(session, monkeypatch):
    product = Int4Product.of
    monkeypatch.setattr(Int4Product, "of", lambda self, x: product(self, np.roll(x, 1, axis=1)))
    rival.run(session)
    assert list(problems(session)) == ["PyTorch's int4 product (smallest)"]
    assert "models" not in session.results["figures"]


# The emulator ends a workload that reads out of bounds.
SANITIZER = """
tool=$2; shift 4
case $tool in
  memcheck) "$@" && echo '== ERROR SUMMARY: 0 errors' || echo '== Invalid __global__ read';;
  racecheck) echo '== RACECHECK SUMMARY: 2 hazards displayed (2 errors, 0 warnings)';;
  synccheck) echo '== ERROR SUMMARY: 0 errors';;
esac
"""
NCU = """
echo "$@" | grep -q -e '--clock-control none' || exit 1
echo "$@" | grep -q 'one_step 1$' || { echo '==ERROR== ERR_NVGPUCTRPERM'; exit 1; }
while [ "$2" != -u ]; do shift; done
"$@" || exit 1
echo '"ID","Kernel Name","Grid Size","Metric Name","Metric Unit","Metric Value","Rule Name"'
echo '"0","void linear<4, 64>(A)","(1, 2, 1)","Duration","ns","12,345.5"'
echo '"0","void linear<4, 64>(A)","(1, 2, 1)","","","","SOLBottleneck"'
"""


@pytest.fixture
def install_tool(emulator, tmp_path, monkeypatch):
    """Stand-ins for NVIDIA's tools."""
    monkeypatch.setenv("LD_LIBRARY_PATH", emulator.environment()["LD_LIBRARY_PATH"])
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.chdir(REPOSITORY)

    def install(name, script):
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}")
        (tmp_path / name).chmod(0o755)

    return install


def test_what_the_tools_say_is_reported(session, install_tool):
    install_tool("compute-sanitizer", SANITIZER)
    install_tool("ncu", NCU)
    tools.run(session)
    assert {check["name"]: check["problem"] for check in session.results["checks"]} == {
        "compute-sanitizer finds a planted fault": None,
        "compute-sanitizer memcheck": None,
        "compute-sanitizer racecheck": "it made 2 reports; see the log",
        "compute-sanitizer synccheck": "the workload did not end; see the log",
        "ncu at 1 rows": None,
    }
    launch = {"kernel": "void linear<4, 64>(A)", "grid": "(1, 2, 1)", "Duration (ns)": 12345.5}
    assert session.results["figures"] == {"ncu": {"1": [launch]}}
    assert "ERR_NVGPUCTRPERM" in session.results["skipped"]["ncu"]


@pytest.mark.parametrize(
    ("says", "failed", "skipped"),
    [("Device not supported", 3, {"compute-sanitizer"}), ("ERROR SUMMARY: 0 errors", 7, set())],
)
def test_a_tool_that_watches_nothing_never_passes(session, install_tool, says, failed, skipped):
    install_tool("compute-sanitizer", f"echo {says}")
    install_tool("ncu", "")
    tools.run(session)
    assert all(check["problem"] for check in session.results["checks"])
    assert len(problems(session)) == failed
    assert set(session.results["skipped"]) == skipped


def test_the_wheels_hold_each_of_our_dependencies_that_the_stages_import():
    stages = "as_orin, correctness, families, inventory, limits, speed, tools, tuner"
    script = f"import sys; from benchmarks.gpu_probe import {stages}; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", script], cwd=REPOSITORY, text=True)
    required = [line for line in importlib.metadata.requires("edgespec") if "extra ==" not in line]
    ours = {re.match(r"[\w-]+", line)[0].replace("-", "_") for line in required}
    assert {"numpy"} < ours & set(imported.split()) <= set(wheels.LIBRARIES)


def python_for_the_wheels():
    beside_ours = Path(sys.base_prefix).parent.glob(f"{wheels.PYTHON_VERSION}*/bin/python")
    for python in (*beside_ours, shutil.which(f"python{wheels.PYTHON_VERSION}")):
        if python and subprocess.run([python, "-V"], capture_output=True).returncode == 0:
            return python
    return pytest.skip(f"needs Python {wheels.PYTHON_VERSION}")


@pytest.mark.exhaustive
def test_it_installs_from_the_wheels_without_a_network(emulator, tmp_path):
    subprocess.run([python_for_the_wheels(), "-m", "venv", tmp_path / "venv"], check=True)
    without_network = ["unshare", "--net", "--map-root-user"]
    if not shutil.which("unshare") or subprocess.run([*without_network, "true"]).returncode:
        pytest.skip("needs `unshare`, and the right to make a network namespace")
    assert wheels.fetch(tmp_path / "wheels") < 60e6

    # All that the machine must have besides a compiler: NVRTC, and CMake.
    packages = Path(np.__file__).parents[1]
    (nvrtc,) = packages.glob("nvidia/*/lib/libnvrtc.so.13")
    environment = {
        "HOME": str(tmp_path),
        "PATH": os.pathsep.join([str(packages / "cmake/data/bin"), "/usr/bin", "/bin"]),
        "LD_LIBRARY_PATH": os.pathsep.join([str(emulator.path.parent), str(nvrtc.parent)]),
    }
    python = [*without_network, tmp_path / "venv/bin/python"]
    report, _ = probe(python, environment, tmp_path / "out", "--wheels", tmp_path / "wheels")

    stages = report["stages"]
    built = stages["build"]["figures"]
    assert built["versions"]["python"].startswith(wheels.PYTHON_VERSION)
    assert sorted(built["wheels"]) == sorted(path.name for path in (tmp_path / "wheels").iterdir())
    assert {name for name in stages if stages[name]["status"] != "passed"} <= {"rival", "tools"}
    assert stages["rival"]["skipped"] == {"PyTorch": "it is not installed"}


def test_the_correctness_stage_can_run_draft_heads(session):
    """A rehearsal stops before that check."""
    lab = Lab(session.settings)
    check = next(c for c in all_checks(lab, SHAPES["tiny"]) if c.operator == "Input and Tap")
    assert check.run(lab.work).problem is None
