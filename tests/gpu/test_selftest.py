"""`edgespec selftest`, on every backend."""

import json

import numpy as np
import pytest

from edgespec.backends.cuda import packing
from edgespec.cli.app import run_command
from edgespec.errors import BackendError
from edgespec.files import cache_home
from edgespec.selftest import report, timing
from tests.support import commands
from tests.support.marks import exhaustive_only

pytestmark = [pytest.mark.kernels, pytest.mark.usefixtures("fresh_home")]

OPERATORS = {"Embed", "Head", "Linear", "TreeAttention", "SparseExperts", "Whole", "Speculation"}


@pytest.fixture(autouse=True)
def _briefly(monkeypatch):
    for name, value in [("_WARM_UP_S", 0), ("_BUDGET_S", 0), ("_LEAST_ROUNDS", 1)]:
        monkeypatch.setattr(timing, name, value)


def only_checks(monkeypatch, is_wanted):
    every = report.all_checks
    monkeypatch.setattr(report, "all_checks", lambda *given: filter(is_wanted, every(*given)))


def selftest(backend, path):
    return run_command(["selftest", "--backend", backend, "--shape", "tiny", "-o", str(path)])


@pytest.mark.parametrize("backend", ["cpu", "onnxruntime", "cuda", exhaustive_only("tensorrt")])
def test_it_passes_and_writes_its_report(backend, request, tmp_path, capsys, monkeypatch):
    if backend == "tensorrt":
        request.getfixturevalue("interpreted_engines")
        # Each check builds an engine, and the kernels are the cuda backend's.
        only_checks(monkeypatch, lambda check: check.weights == "fp16" or "Spec" in check.operator)
    elif backend == "cuda":
        request.getfixturevalue("cuda")
    assert not selftest(backend, tmp_path / "report.json")
    text = (tmp_path / "report.json").read_text()
    written = json.loads(text)
    assert (written["format_version"], written["passed"]) == (1, True)
    assert written["backend"].startswith(backend)
    assert {check["operator"].split()[0] for check in written["checks"]} == OPERATORS
    steps = written["timing"]["steps"]
    assert (steps[0]["rows"], steps[0]["cost"], steps[-1]["rows"]) == (1, 1, 64)
    assert (written["timing"]["bandwidth_bytes_per_s"] is None) == (backend == "onnxruntime")
    assert "Prefill: " in capsys.readouterr().out
    assert str(tmp_path) not in text
    assert list(cache_home().iterdir()) == []


@pytest.mark.usefixtures("cuda")
def test_a_failure_names_the_operator_and_the_shape(tmp_path, monkeypatch):
    records = packing._records

    def spoil_gates(matrix, weights, layout):
        return (
            np.roll(piece, int(layout.swiglu), axis=0) for piece in records(matrix, weights, layout)
        )

    monkeypatch.setattr(packing, "_records", spoil_gates)
    only_checks(monkeypatch, lambda check: check.weights == "int4")
    named = r"2 of 9 checks failed, first Linear with SwiGLU \(int4, 512 x 128\): it differs"
    with pytest.raises(BackendError, match=named):
        selftest("cuda", tmp_path / "report.json")
    written = json.loads((tmp_path / "report.json").read_text())
    assert (written["passed"], written["timing"]) == (False, None)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--shape", "huge"], "choose from qwen3-8b"),
        (["--weights", "int3"], "no weight format"),
        (["-o", "/no/such/folder/report.json"], "choose another --output"),
    ],
)
def test_wrong_flags(flags, words):
    commands.assert_one_sentence(commands.edgespec("selftest", *flags), words)
