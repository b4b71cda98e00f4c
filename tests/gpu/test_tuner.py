"""`edgespec tune`. The emulator's times mean nothing, so a scripted clock stands in for them."""

import contextlib
import dataclasses
import json
import shutil
from pathlib import Path

import pytest

import edgespec
from edgespec.backends.cache import builds_folder, open_backend
from edgespec.backends.check import CHECK_CONTEXT
from edgespec.backends.cuda import compiler, driver, tuning_file
from edgespec.backends.cuda.backend import GpuBackend
from edgespec.backends.cuda.build import CudaBuilder
from edgespec.backends.cuda.memory import MemoryPlan
from edgespec.backends.cuda.packing import plan_of
from edgespec.backends.cuda.tuning import StepTuning, Tuning
from edgespec.backends.select import choose_builder
from edgespec.bundle.reader import Bundle
from edgespec.decoding import row_costs
from edgespec.errors import BackendError
from edgespec.tree import MAX_CHUNK_ROWS, Tree
from edgespec.tuner import candidates, run
from edgespec.tuner.run import TunerBuilder, tuning_path
from edgespec.tuner.search import Search
from tests.support import boards, experts, tuning
from tests.support.commands import assert_one_sentence, in_process
from tests.support.graphs import RandomModel, all_logits

pytestmark = [pytest.mark.kernels, pytest.mark.usefixtures("emulator", "fresh_home")]

TEXT = list(range(3, 80, 7))
FORMAT_1 = Path(__file__).parents[1] / "data/tuning-v1.json"


def dense_model(folder, bits=8):
    """Wide enough for its products to be split."""
    return RandomModel(folder, bits, 64 if bits == 4 else 32).add_attention().add_mlp(1300).finish()


def opened(model, context=CHECK_CONTEXT, splits=False):
    return contextlib.closing(model.open(TunerBuilder(splits=splits), context))


def winner(model, cost, *wanted):
    with opened(model, context=600) as backend:
        default = backend.tuning
        search = Search(backend, TEXT, tuning.scripted_clock(backend, cost))
        return default, search.run(tuning.contests_of(*wanted), 0, lambda *_: None)


def assert_equal_bits(backend, contests):
    search, default, expected, tried = Search(backend, TEXT), backend.tuning, {}, 0
    for contest in contests:
        rows = contest.rows
        expected[rows] = expected.get(rows) or search.bits(default, rows)
        for entrant in filter(default.__ne__, contest.entrants(default)):
            assert search.bits(entrant, rows) == expected[rows], (contest, entrant)
            tried += 1
    assert tried >= len(contests)


@pytest.mark.parametrize(
    ("make", "wanted"),
    [
        (dense_model, [("warp_tiles", 8), ("attention_blocks", 16), ("hands_over", 512)]),
        (dense_model, [("overlaps", 1), ("prefetch_share", 1), ("graph", 24), ("spin_s", 1)]),
        (lambda folder: experts.with_attention(folder, 8), [("hands_over", 8), ("graph", 24)]),
    ],
    ids=["dense", "dense, between kernels", "experts"],
)
def test_some_candidates_give_the_same_bits(make, wanted, tmp_path):
    with opened(make(tmp_path), context=400) as backend:
        assert_equal_bits(backend, tuning.contests_of(*wanted))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("make", "bits"),
    # Other formats round activations to fp16, which can hide a change in a last bit.
    [(dense_model, 4), (dense_model, 8), (dense_model, 32), (experts.with_attention, 8)],
)
def test_every_candidate_gives_the_same_bits(make, bits, emulator, tmp_path):
    emulator["shared_bytes"] = 164 << 10  # an Orin's, where more stages fit
    with opened(make(tmp_path, bits), context=600) as backend:
        assert_equal_bits(backend, list(candidates.contests(4, splits=False)))


@pytest.mark.parametrize("make", [dense_model, experts.with_attention])
def test_the_tuner_has_memory_for_every_candidate(make, tmp_path):
    builder, plan = TunerBuilder(splits=True), plan_of(make(tmp_path, 8).graph)
    start, *_ = reserved = builder.tunings_for(plan)
    every = list(candidates.contests(4, splits=True))
    entrants = [e for best in every[0].entrants(start) for c in every for e in c.entrants(best)]
    has, needs = (MemoryPlan.of(plan, builder.gpu, 4096, some) for some in (reserved, entrants))
    assert has.scratch_bytes >= needs.scratch_bytes


@pytest.mark.parametrize(("costs", "kept"), [((0.9, 1, 0.8), 4), ((0.979, 1, 1.1), 1)])
def test_the_fastest_wins(costs, kept, tmp_path):
    by_blocks = dict(zip((1, 2, 4), costs, strict=True))
    default, best = winner(
        RandomModel(tmp_path, 8).add_attention().finish(),
        lambda each: (
            by_blocks[each.steps[1].attention_blocks] * (1 if each.spin_s == 0.003 else 1.1)
        ),
        ("attention_blocks", 1),
        ("spin_s", 1),
    )
    assert best.steps[1].attention_blocks == kept
    assert best.spin_s == 0.003
    assert dataclasses.replace(best.with_step(1, default.steps[1]), spin_s=0) == default


def test_a_gain_under_two_per_cent_is_not_kept(tmp_path):
    default, best = winner(
        RandomModel(tmp_path, 8).finish(), lambda each: 0.981 if each.spin_s else 1, ("spin_s", 1)
    )
    assert best == default


def test_a_win_that_is_not_repeated_is_not_kept(tmp_path):
    with opened(dense_model(tmp_path)) as backend:
        default, luck = backend.tuning, iter([0.5] * 6)
        clock = tuning.scripted_clock(
            backend, lambda each: next(luck, 1) if each.steps[1].overlaps is False else 1
        )
        contests = tuning.contests_of(("overlaps", 1))
        assert Search(backend, TEXT, clock).run(contests, 0, lambda *_: None) == default
    assert next(luck, None) is None


def test_a_winner_with_other_bits_is_refused(tmp_path):
    (splitting,) = tuning.contests_of(("split_multiprocessors", 8))
    with opened(dense_model(tmp_path), splits=True) as backend:
        clock = tuning.scripted_clock(backend, lambda each: each.split_multiprocessors)
        search, default = Search(backend, TEXT, clock), backend.tuning
        with pytest.raises(BackendError, match="changes the logits of 8 rows"):
            search.run([dataclasses.replace(splitting, moves_bits=False)], 0, lambda *_: None)
        backend.retune(default)
        assert search.run([splitting], 0, lambda *_: None).split_multiprocessors == 2


def state(bundle, backend="cuda"):
    """The tuning that a load uses, and the bits that it gives."""
    engine = open_backend(choose_builder(backend, 1), Bundle(bundle), context=CHECK_CONTEXT)
    with contextlib.closing(engine):
        steps = (all_logits(engine, Tree.chain(TEXT[:rows])).tobytes() for rows in (1, 7))
        return engine.is_tuned, engine.tuning, b"".join(steps)


def tune(bundle, *flags):
    done = in_process("tune", bundle, "--backend", "cuda", "--seconds", 0, *flags)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def built(cuda_build, bundle):
    """The state of an untuned build."""
    return state(bundle)


@pytest.fixture
def stored(bundle, built):
    """A tuning, without the search."""
    chosen = dataclasses.replace(built[1], spin_s=0.003, split_multiprocessors=4)
    plan = plan_of(Bundle(bundle).read_graph())
    tuning_file.write(builds_folder(Bundle(bundle).id), driver.find_gpu(), plan, chosen, {})
    assert state(bundle) == (True, chosen, built[2])
    return tuning_path(Bundle(bundle))


@pytest.mark.usefixtures("interpreted_engines", "unchecked_builds")
def test_later_loads_use_the_tuning_even_without_nvrtc(bundle, built, monkeypatch):
    tuning.script_the_tuner(monkeypatch)
    text = tune(bundle, "--context", CHECK_CONTEXT)
    assert "is tuned for Emulated GPU" in text
    assert [line.split() for line in text.splitlines() if "warp_tiles" in line] == [
        ["8", "1000.000", "810.000", "warp_tiles", "2"]
    ]
    assert "For all: spin_s 0.003" in text
    step = dataclasses.replace(built[1].steps[8], warp_tiles=2)
    expected = True, dataclasses.replace(built[1].with_step(8, step), spin_s=0.003), built[2]
    assert state(bundle, "tensorrt") == expected

    def missing():
        raise BackendError("NVRTC does not load; install it.")

    monkeypatch.setattr(compiler, "nvrtc_version", missing)
    assert state(bundle) == state(bundle, "tensorrt") == expected
    assert_one_sentence(in_process("tune", bundle, "--backend", "cuda"), "NVRTC")
    assert "default launches again" in tune(bundle, "--reset")
    assert state(bundle) == built


@pytest.mark.exhaustive
def test_the_whole_search_on_the_real_clock(bundle, built):
    report = json.loads(tune(bundle, "--json", "--splits", "--context", CHECK_CONTEXT))
    assert {gain["rows"] for gain in report["gains"]} >= {1, 8, 16, 32, 64, MAX_CHUNK_ROWS}
    is_tuned, used, _ = state(bundle)
    assert (is_tuned, json.loads(json.dumps(dataclasses.asdict(used)))) == (True, report["tuned"])


def test_row_costs_are_measured_again(bundle, stored, monkeypatch):
    measured = []
    monkeypatch.setattr(
        row_costs,
        "measure_row_costs",
        lambda engine, _: measured.append(engine) or {1: 1.0, 2: 1.5},
    )
    for _ in range(2):
        edgespec.load(bundle, backend="cuda", context=256).close()
    assert len(measured) == 1
    tuning.script_the_tuner(monkeypatch, ("overlaps", 1))
    monkeypatch.setattr(Search, "gains", lambda *_: [])
    assert json.loads(tune(bundle, "--json", "--context", 256))["row_costs"] == {"1": 1, "2": 1.5}
    edgespec.load(bundle, backend="cuda", context=256).close()
    assert [engine.tuning.spin_s for engine in measured] == [0.003, 0]


def test_a_tuning_that_misses_the_known_answer_is_not_stored(bundle, stored, monkeypatch):
    before, logits = stored.read_bytes(), GpuBackend.logits
    tuning.script_the_tuner(monkeypatch, ("overlaps", 1))
    monkeypatch.setattr(Search, "gains", lambda *_: [])
    monkeypatch.setattr(GpuBackend, "logits", lambda *arguments: -logits(*arguments))
    with pytest.raises(BackendError, match="does not reproduce the reference logits"):
        run.tune_bundle(Bundle(bundle), CHECK_CONTEXT, lambda *_: None)
    assert stored.read_bytes() == before


def with_checksum(content):
    content = {name: value for name, value in content.items() if name != "checksum"}
    return json.dumps(content | {"checksum": tuning_file._checksum(content)}).encode()


def test_a_damaged_file_means_the_defaults(bundle, built, stored, caplog):
    data = stored.read_bytes()
    content = json.loads(data)
    for damaged in [
        b"",
        data[: len(data) // 2],
        bytes(range(256)),
        b"[1, 2]",
        b"[" * 100_000,
        data.replace(b'"stages": 4', b'"stages": 3'),
        with_checksum(content | {"key": 7}),
        with_checksum(content | {"kernels": {"linear": 1}}),
        with_checksum(content | {"tuning": content["tuning"] | {"spin_s": "long"}}),
        with_checksum(content | {"tuning": content["tuning"] | {"steps": [1]}}),
    ]:
        stored.write_bytes(damaged)
        caplog.clear()
        assert tuning_file.read(stored.parent, driver.find_gpu()) is None
        assert "The tuning is damaged, so the defaults are used; run `edgespec" in caplog.text
    assert state(bundle) == built


def test_a_stale_file_means_the_defaults(bundle, built, stored, caplog):
    content = json.loads(stored.read_bytes())
    changes = {"from another release": {"format_version": 2}}
    for name in ("GPU", "CUDA driver", "NVRTC", "kernel source", "code"):
        changes[f"stale (its {name} changed)"] = {"key": content["key"] | {name: "another"}}
    for words, change in changes.items():
        stored.write_bytes(with_checksum(content | change))
        assert tuning_file.read(stored.parent, driver.find_gpu()) is None
        assert f"The tuning is {words}, so the defaults are used" in caplog.text
    assert state(bundle) == built


@pytest.mark.usefixtures("unchecked_builds")
def test_a_splitting_enters_the_key_and_outlasts_a_power_mode(
    bundle, built, tmp_path, monkeypatch, caplog
):
    board = boards.make_tree(tmp_path / "board", "agx-orin")
    monkeypatch.setenv("EDGESPEC_SYSROOT", str(board))
    tuning.script_the_tuner(monkeypatch, ("split_multiprocessors", 8), ("spin_s", 1))
    monkeypatch.setattr(Search, "gains", lambda *_: [])
    # This model is too narrow to be split at all, so every splitting would do the same work.
    monkeypatch.setattr(Search, "_work_of", lambda _, each, rows: repr(each))
    flags = "--backend", "cuda", "--seconds", 0, "--context", CHECK_CONTEXT
    done = in_process("tune", bundle, "--splits", *flags)
    assert "stale (its splitting changed); rebuilding" in done.stderr
    assert "split_multiprocessors 16" in done.stdout

    monkeypatch.setattr(CudaBuilder, "write", lambda *_: pytest.fail("built again"))
    boards.write(board, {"var/lib/nvpmodel/status": "pmode:0001"})
    assert state(bundle)[:2] == (False, dataclasses.replace(built[1], split_multiprocessors=16))
    assert "stale (its power mode changed)" in caplog.text
    assert in_process("tune", bundle, *flags).returncode == 0
    is_tuned, again, _ = state(bundle)
    assert (is_tuned, again.split_multiprocessors, again.spin_s) == (True, 16, 0.003)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--backend", "cpu"], "The cpu backend has nothing to tune"),
        (["--backend", "onnxruntime"], "The onnxruntime backend has nothing to tune"),
        (["--backend", "cuda", "--context", "100"], "raise --context"),
        (["--backend", "cuda", "--seconds", "nan"], "--seconds"),
    ],
)
def test_mistakes(bundle, flags, words):
    assert_one_sentence(in_process("tune", bundle, *flags), words)
    assert not builds_folder().exists()


def test_format_1(tmp_path, monkeypatch, caplog):
    """The file is never regenerated."""
    shutil.copy(FORMAT_1, tmp_path / "tuning.json")
    assert tuning_file.read(tmp_path, driver.find_gpu()) is None
    assert "is stale" in caplog.text
    monkeypatch.setattr(tuning_file, "_key", lambda _: json.loads(FORMAT_1.read_text())["key"])
    tuned = tuning_file.read(tmp_path, driver.find_gpu())
    steps = {rows: StepTuning.default(rows) for rows in (1, 8, 16, 32, 64, 512)}
    steps[24] = StepTuning(3, 1, False, 0.5, 4, False)
    assert tuned.tuning == Tuning(steps, 128, 0.003, 8)
    assert tuned.cubins == {"prepare_rows": compiler.Cubin("symbol", b"image")}
