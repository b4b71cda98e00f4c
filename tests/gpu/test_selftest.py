"""`edgespec selftest`, on every backend."""

import dataclasses
import json
import re
import types

import numpy as np
import pytest

from edgespec.backends.cache import builds_folder
from edgespec.backends.cpu.backend import CpuBackend
from edgespec.backends.cuda import driver, packing, tuning_file
from edgespec.backends.cuda.build import CudaBuilder
from edgespec.backends.cuda.tuning import Tuning
from edgespec.backends.select import choose_builder
from edgespec.bundle.ops import Linear
from edgespec.bundle.reader import Bundle
from edgespec.cli.app import run_command
from edgespec.errors import BackendError
from edgespec.selftest import report, timing
from edgespec.selftest.shapes import SHAPES
from edgespec.storage.paths import cache_home
from edgespec_export import export_bundle
from tests.support import checkpoints, commands, engines
from tests.support.marks import exhaustive_only

pytestmark = [pytest.mark.kernels, pytest.mark.usefixtures("fresh_home")]

OPERATORS = {"Embed", "Head", "Linear", "TreeAttention", "SparseExperts", "Whole", "Speculation"}
OPERATORS |= {"Norm", "Input", "Assistant"}


@pytest.fixture(autouse=True)
def _briefly(monkeypatch):
    for name, value in [("_BUDGET_S", 0), ("_LEAST_ROUNDS", 1)]:
        monkeypatch.setattr(timing, name, value)


def only_checks(monkeypatch, is_wanted):
    every = report.all_checks
    monkeypatch.setattr(report, "all_checks", lambda *given: filter(is_wanted, every(*given)))


def is_in_the_sample(check):
    """Attention has no weights, and is checked with floats."""
    return check.weights == ("fp16" if "TreeAttention" in check.operator else "int4")


def shorten_the_timing(monkeypatch, rows):
    monkeypatch.setattr(timing, "ROWS", rows)
    monkeypatch.setattr(timing, "CONTEXT", 8)
    monkeypatch.setattr(timing, "MAX_CHUNK_ROWS", max(*rows, 16))


def selftest(backend, path):
    return run_command(["selftest", "--backend", backend, "--shape=tiny", f"-o{path}"])


@pytest.mark.parametrize("backend", ["cpu", "onnxruntime", "cuda", exhaustive_only("tensorrt")])
def test_it_passes_and_writes_its_report(
    backend, exhaustive, request, tmp_path, capsys, monkeypatch
):
    operators = OPERATORS
    if backend == "tensorrt":
        request.getfixturevalue("interpreted_engines")
        # Each check builds an engine, and the kernels are the cuda backend's.
        only_checks(monkeypatch, lambda check: check.weights == "fp16" or "Spec" in check.operator)
    elif backend == "cuda":
        request.getfixturevalue("cuda")
    if backend == "cuda" and not exhaustive:
        # Speculation takes longer than all the rest, and the assistant has no int4.
        operators = OPERATORS - {"Speculation", "Assistant"}
        only_checks(monkeypatch, is_in_the_sample)
        shorten_the_timing(monkeypatch, rows=(1, 64))
    assert not selftest(backend, tmp_path / "report.json")
    text = (tmp_path / "report.json").read_text()
    written = json.loads(text)
    assert (written["format_version"], written["passed"]) == (1, True)
    assert written["backend"].startswith(backend)
    assert {check["operator"].split()[0] for check in written["checks"]} == operators
    steps = written["timing"]["steps"]
    assert (steps[0]["rows"], steps[0]["cost"], steps[-1]["rows"]) == (1, 1, 64)
    assert (written["timing"]["bandwidth_bytes_per_s"] is None) == (backend == "onnxruntime")
    assert written["timing"]["tuned"] is False
    printed = capsys.readouterr().out
    assert re.search(r"Prefill: \d+ tokens/s, or \d+ with the head on every row", printed)
    assert ("not tuned; run `edgespec tune`" in printed) == (backend in ("cuda", "tensorrt"))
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
    only_checks(monkeypatch, lambda check: check.weights == "int8" and "Linear" in check.operator)
    named = r"1 of 4 checks failed, first Linear with SwiGLU \(int8, 512 x 128\): it differs"
    with pytest.raises(BackendError, match=named):
        selftest("cuda", tmp_path / "report.json")
    written = json.loads((tmp_path / "report.json").read_text())
    assert (written["passed"], written["timing"]) == (False, None)


@pytest.fixture
def only_the_least_timing(monkeypatch):
    only_checks(monkeypatch, lambda _: False)
    shorten_the_timing(monkeypatch, rows=(1,))


@pytest.mark.usefixtures("emulator", "interpreted_engines", "machine_with_gpu")
@pytest.mark.usefixtures("only_the_least_timing")
def test_auto_tests_cuda_if_tensorrt_fails(tmp_path, monkeypatch, caplog):
    engines.replace_builder(monkeypatch, tmp_path, "echo 'failure: no tactic'; exit 1")
    assert not selftest("auto", tmp_path / "report.json")
    assert json.loads((tmp_path / "report.json").read_text())["backend"] == "cuda-sm_90"
    assert re.search(r"Using the cuda backend\. .*\(no tactic\)", caplog.text)


def store_a_tuning(folder, tied):
    """For an export with the sizes of `tiny`, whose vocabulary is cut as Qwen3's is."""
    tiny = SHAPES["tiny"]
    model = checkpoints.random_model(
        "qwen3",
        hidden_size=tiny.hidden,
        intermediate_size=tiny.inner,
        num_attention_heads=tiny.heads,
        head_dim=tiny.head_dim,
        vocab_size=tiny.vocab_size,
        tie_word_embeddings=tied,
    )
    export_bundle(str(checkpoints.save(folder / "model", model)), folder / "bundle", "int4")
    bundle, gpu = Bundle(folder / "bundle"), driver.find_gpu()
    chosen = dataclasses.replace(Tuning.default(gpu, has_experts=False), spin_s=0.003)
    builds_folder(bundle.id).mkdir(parents=True)
    plan = packing.plan_of(bundle.read_graph())
    tuning_file.write(builds_folder(bundle.id), gpu, plan, chosen, {})


@pytest.mark.usefixtures("only_the_least_timing")
def test_it_uses_the_tuning_of_a_bundle_of_its_sizes(emulator, tmp_path, capsys):
    store_a_tuning(tmp_path, tied=True)
    with emulator.counting() as counted:
        assert not selftest("cuda", tmp_path / "report.json")
    assert json.loads((tmp_path / "report.json").read_text())["timing"]["tuned"]
    assert "These figures are tuned" in capsys.readouterr().out
    assert counted["polls"] > 0


@pytest.mark.usefixtures("emulator")
def test_an_untied_model_has_the_same_sizes_but_another_format_has_not(tmp_path):
    store_a_tuning(tmp_path, tied=False)
    for bits, is_found in [(4, True), (8, False)]:
        (tmp_path / str(bits)).mkdir()
        graph = SHAPES["tiny"].model(tmp_path / str(bits), bits).graph
        assert bool(CudaBuilder(1).tuned_for(graph, builds_folder()).tuned) == is_found


def test_the_timed_weights_are_four_times_l2(emulator, tmp_path, monkeypatch):
    emulator["l2_bytes"], graphs = 300_000, []

    def note_graph(self, graph, *_):
        graphs.append(graph)
        raise BackendError("That is all.")

    monkeypatch.setattr(CudaBuilder, "require_memory", note_graph)
    with pytest.raises(BackendError, match="That is all"):
        timing.measure(
            CudaBuilder(1), dataclasses.replace(SHAPES["tiny"], layers=30), "int8", tmp_path
        )
    products = [op for op in graphs[0].operators if isinstance(op, Linear)]
    distinct = {tensor for op in products for tensor in op.weight.tensors}
    assert len(products) == 4 * 30
    assert 4 * 300_000 <= sum(tensor.nbytes for tensor in distinct) < 5 * 300_000


def test_prefill_is_timed_with_and_without_the_head(tmp_path, monkeypatch):
    prefill, now = CpuBackend.prefill, [0]

    def on_the_clock(self, tokens, first_logit_row):
        """A second for each row, and three more for its head."""
        now[0] += len(tokens) + 3 * (len(tokens) - first_logit_row)
        return prefill(self, tokens, first_logit_row)

    monkeypatch.setattr(CpuBackend, "prefill", on_the_clock)
    monkeypatch.setattr(timing, "time", types.SimpleNamespace(perf_counter=lambda: now[0]))
    monkeypatch.setattr(timing, "_MOST_ROUNDS", 1)
    found = timing.measure(choose_builder("cpu", 1), SHAPES["tiny"], "int8", tmp_path)
    assert (found.prefill_tokens_per_s, found.drafter_prefill_tokens_per_s) == (1, 0.25)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--shape", "huge"], "choose from qwen3-8b"),
        (["--weights", "int3"], "no weight format"),
        (["-o", "/no/such/folder/report.json"], "choose another --output"),
    ],
)
def test_wrong_flags(command, flags, words):
    commands.assert_one_sentence(command("selftest", *flags), words)
