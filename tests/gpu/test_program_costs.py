"""What taps and draft heads' programs cost a GPU, and how they share it."""

import contextlib
import ctypes
import signal
from dataclasses import replace

import numpy as np
import pytest

from edgespec.backends.builder import Sharing
from edgespec.backends.cuda import arguments, build, compiler
from edgespec.backends.cuda.chooser import chooser_scratch_bytes
from edgespec.backends.cuda.device import Device
from edgespec.backends.cuda.memory import PREDICTIONS_AT, kernels_of
from edgespec.backends.cuda.packing import plan_of
from edgespec.backends.cuda.tuning import StepTuning, Tuning
from edgespec.backends.cuda.tuning_file import Tuned
from edgespec.backends.plan import PACKED_FILE
from edgespec.backends.tensorrt.engine_graph import engine_graph
from edgespec.bundle.graph import NO_TAPS, Taps
from edgespec.errors import BackendError, TooLittleMemoryError
from edgespec.selftest.random_program import RandomProgram, like_eagle, like_kangaroo
from edgespec.tree import STATE_ROWS, StateRows, Tree
from tests.support.graphs import RandomModel, all_logits
from tests.support.marks import exhaustive_only
from tests.support.programs import HIDDEN, TAPS, target_model

pytestmark = pytest.mark.kernels

on_cuda = pytest.mark.parametrize("builder", ["cuda"], indirect=True)
on_both = pytest.mark.parametrize("builder", ["cuda", exhaustive_only("tensorrt")], indirect=True)
TREE = Tree([1, 2, 3, 4], [-1, 0, 0, 2])


@pytest.fixture
def model(tmp_path):
    return target_model(tmp_path, 8)


def without_a_head(folder, model):
    program = RandomProgram(folder, model).add_input(0, HIDDEN).add_linear(64, expands=True)
    return program.add_tree_attention(2, 1, 16, False).finish_without_head()


def kernels_of_a_step(backend):
    by_operator = backend.executor.launches(backend.shape(backend.tuning, 8))
    return [launch.kernel for launches in by_operator for launch in launches]


@on_both
def test_a_pass_is_one_graph_and_one_wait_and_brings_no_states(opened, emulator, model, tmp_path):
    target = opened(model, TAPS)
    eagle = opened(like_eagle(tmp_path / "a", model, TAPS), TAPS, target)
    borrower = opened(like_kangaroo(tmp_path / "b", model), TAPS, target, [(target, 1)])
    filler = opened(without_a_head(tmp_path / "c", model), TAPS, target)
    results = PREDICTIONS_AT + 8 * ctypes.sizeof(arguments.Prediction)
    # A lender or a program without a Head only learns, from one word, that its path has moved.
    for backend, downloaded in [
        (target, results),
        (borrower, results + 4),
        (eagle, results),
        (filler, 4),
    ]:
        with emulator.counting() as counts:
            backend.verify(TREE, None, StateRows(range(4), 0), 4 * (backend is filler))
            if backend is not borrower:
                backend.keep([0, 2, 3])
        names = "graph_launches", "direct_launches", "host_waits", "downloaded_bytes"
        assert [counts[name] for name in names] == [1, 0, 1, downloaded]


@on_cuda
def test_taps_add_a_launch_each_and_keep_the_handover(opened, model):
    plain, tapped = kernels_of_a_step(opened(model)), kernels_of_a_step(opened(model, TAPS))
    assert "prepare_rows" not in plain
    assert [kernel for kernel in tapped if kernel != "tap"] == plain
    assert len(tapped) == len(plain) + len(TAPS.layers)


@on_cuda
def test_attention_that_nobody_reads_only_writes_its_cache(opened, model, tmp_path):
    program = opened(without_a_head(tmp_path / "head", model), TAPS, opened(model, TAPS))
    assert [k.partition("<")[0] for k in kernels_of_a_step(program)] == [
        "input",
        "linear",
        "write_kv",
    ]


@on_cuda
def test_a_program_allocates_nothing_that_it_borrows_or_lacks(opened, emulator, tmp_path):
    model = RandomModel(tmp_path, 8, vocab_size=100_000).add_attention(1, 1, 256).add_mlp(8)
    taps, context = Taps((1,), HIDDEN, spare_width=3000), 4000
    target = opened(model.finish(model.table), taps, context=context)

    def allocated_for(head, caches=()):
        before = emulator["allocated_bytes"]
        program = opened(head, taps, target, caches, context)
        size = emulator["allocated_bytes"] - before
        program.close()
        assert emulator["allocated_bytes"] == before
        return size

    logits, cache = 4 * 64 * 100_000, target.memory.capacity * (4 * 256 + 8)
    borrower = like_kangaroo(tmp_path / "a", model)
    assert allocated_for(borrower) - allocated_for(borrower, [(target, 1)]) >= cache
    (packed,) = (tmp_path / "a").glob(f"*/{PACKED_FILE}")
    assert packed.stat().st_size < 100_000 < target.memory.weight_bytes / 100
    lacking = logits, chooser_scratch_bytes(100_000), 4 * STATE_ROWS * taps.width
    assert allocated_for(without_a_head(tmp_path / "b", model)) < min(lacking)
    assert target.verify(TREE).ids.shape == (4, 8)


@on_cuda
def test_the_memory_check_asks_for_what_is_allocated(
    builder, emulator, model, tmp_path, monkeypatch
):
    for name in ("_WORKING_BYTES", "_PROGRAM_WORKING_BYTES"):
        monkeypatch.setattr(build, name, 100_000)
    taps, plenty = Taps((1,), HIDDEN, spare_width=2000), emulator["memory_bytes"]

    def open_in_just_enough(chosen, what):
        before, emulator["memory_bytes"] = emulator["allocated_bytes"], plenty
        with contextlib.closing(what.open(chosen, 8000)):
            needed = emulator["allocated_bytes"] - before
        emulator["memory_bytes"] = before + needed - 100_000
        with pytest.raises(TooLittleMemoryError, match="of GPU memory, but only"):
            what.open(chosen, 8000)
        emulator["memory_bytes"] = before + needed + 200_000
        return contextlib.closing(what.open(chosen, 8000))

    tapped = builder.with_taps(taps)
    with open_in_just_enough(tapped, model) as target:
        beside = tapped.with_sharing(Sharing(target, ((target, 1),)))
        with open_in_just_enough(beside, like_kangaroo(tmp_path / "head", model)) as program:
            assert program.verify(TREE).ids.shape == (4, 8)


@on_cuda
def test_a_head_needs_no_kernel_of_its_targets_tuning(builder, model, tmp_path):
    gpu, default = builder.gpu, Tuning.default(builder.gpu, has_experts=False)
    tuning = replace(default.with_step(8, StepTuning(stages=2, warp_tiles=2)), spin_s=0.001)
    kernels = kernels_of(plan_of(model.graph), gpu, [tuning])
    cubins = compiler.compile_kernels(kernels, gpu.architecture)
    tuned = builder.with_tuning(Tuned(tuning, 1, cubins, "label")).with_taps(TAPS)
    head = RandomProgram(tmp_path / "head", model).add_input(0, HIDDEN)
    head.bits = 16
    head.add_mlp(20)
    with contextlib.closing(model.open(tuned, 100)) as target:
        program = head.finish().open(tuned.with_sharing(Sharing(target)), 100)
        assert (target.tuning, program.tuning) == (tuning, replace(default, spin_s=0.001))
        assert program.verify(TREE).ids.shape == (4, 8)


@on_cuda
def test_closing_a_lender_closes_its_borrowers(opened, emulator, model, tmp_path):
    before, target = emulator["allocated_bytes"], opened(model, TAPS)
    lender = opened(like_eagle(tmp_path / "a", model, TAPS), TAPS, target)
    borrower = opened(without_a_head(tmp_path / "b", model), TAPS, target)
    user = opened(like_eagle(tmp_path / "c", model, TAPS), TAPS, target, [(lender, 1)])
    for closed, follows in [(lender, user), (target, borrower)]:
        follows.prefill([1], 1)
        closed.close()
        with pytest.raises(BackendError, match="This model is closed"):
            follows.prefill([1], 1)
    assert emulator["allocated_bytes"] == before


@on_cuda
@pytest.mark.parametrize("has_run", [False, True])
@pytest.mark.parametrize("call", ["replay", "wait"])
def test_a_lenders_path_is_moved_once_whenever_an_interrupt_comes(
    opened, model, call, has_run, tmp_path, monkeypatch
):
    target, plain, real = opened(model), opened(model), getattr(Device, call)
    borrower = opened(like_kangaroo(tmp_path / "head", model), NO_TAPS, target, [(target, 1)])
    target.verify(TREE)
    target.keep([0, 2, 3])

    def interrupted(*arguments):
        if has_run:
            real(*arguments)
        signal.raise_signal(signal.SIGINT)

    with monkeypatch.context() as patch:
        patch.setattr(Device, call, interrupted)
        with pytest.raises(KeyboardInterrupt):
            borrower.verify(Tree.chain([9]))
    plain.append([1, 3, 4])
    following = Tree.chain([5])
    np.testing.assert_array_equal(all_logits(target, following), all_logits(plain, following))


def test_an_engine_has_only_one_order(model, tmp_path):
    target = plan_of(model.graph).with_taps(TAPS)
    heads = like_eagle(tmp_path / "a", model, TAPS), without_a_head(tmp_path / "b", model)
    for plan in (target, *(plan_of(head.graph, target) for head in heads)):
        graph = engine_graph(plan).graph
        assert len(graph.node) == len(plan.operators)
        assert all(a.output[0] in b.input for a, b in zip(graph.node, graph.node[1:], strict=False))
        assert graph.node[-1].output == [value.name for value in graph.output]
