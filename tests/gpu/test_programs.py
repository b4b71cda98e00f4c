"""Taps, and draft heads' programs beside a target, on every backend."""

import dataclasses
import shutil

import numpy as np
import pytest

from edgespec.bundle.graph import Taps
from edgespec.bundle.ops import Linear, TreeAttention
from edgespec.bundle.reference import run_graph
from edgespec.errors import BackendError
from edgespec.selftest.compare import compare
from edgespec.selftest.compare_programs import compare_borrower, compare_program, compare_taps
from edgespec.selftest.random_model import ExpertShape
from edgespec.selftest.random_program import RandomProgram, like_eagle, like_kangaroo
from edgespec.tree import STATE_ROWS, StateRows, Tree
from tests.support.graphs import (
    VOCAB_SIZE,
    RandomModel,
    all_logits,
    random_tokens,
    random_tree,
    relative_error,
)
from tests.support.marks import exhaustive_only, on_backends
from tests.support.programs import HIDDEN, TAPS, random_states, target_model

pytestmark = pytest.mark.kernels

FLOAT32_ERROR = 2e-5
EVERY_BACKEND = on_backends("cpu", "onnxruntime", "cuda", "tensorrt")


def tolerance(builder, bits):
    """The CPU rounds activations to int8 for integer weights, and a GPU to fp16."""
    if bits == 32:
        return FLOAT32_ERROR
    return 0.06 if builder.name == "cpu" and bits <= 8 else 3e-3


@pytest.fixture
def model(tmp_path):
    return target_model(tmp_path, 32)


@on_backends()
@pytest.mark.parametrize("width", [45, 2100])
@pytest.mark.parametrize("has_gain", [False, True])
def test_norm(opened, width, has_gain, tmp_path):
    model = RandomModel(tmp_path, 32, hidden=width).add_norm(has_gain=has_gain, scale=-1.5)
    model.add_norm(residual="x0").finish()
    assert compare(opened(model), model, (1, 9, 70)).worst < FLOAT32_ERROR


@EVERY_BACKEND
@pytest.mark.parametrize("bits", [32, *map(exhaustive_only, [4, 8, 16])])
def test_taps_and_a_head_that_reads_and_writes_states(builder, opened, bits, tmp_path):
    model = target_model(tmp_path, bits)
    target, head = opened(model, TAPS), like_eagle(tmp_path / "head", model, TAPS)
    assert not target.read_states(0, STATE_ROWS).any()
    assert compare_taps(target, model, TAPS) < tolerance(builder, bits)
    assert compare_program(opened(head, TAPS, target), head) < tolerance(builder, bits)


@on_backends()
def test_taps_change_no_bit_of_the_logits(opened, tmp_path):
    model, tree = target_model(tmp_path, 8), random_tree(np.random.default_rng(0), 9)
    tapped = opened(model, TAPS)
    tapped.verify(tree, states=StateRows(destination=0))
    logits = np.stack([tapped.logits(row) for row in range(len(tree))])
    assert logits.tobytes() == all_logits(opened(model), tree).tobytes()


@on_backends()
def test_a_long_chunk_overwrites_the_states_that_it_reads(opened, model, tmp_path):
    """Its first rows write what its last ones read."""
    target, rows = opened(model, TAPS), 300
    head = RandomProgram(tmp_path / "head", model).add_input(HIDDEN, HIDDEN).add_tap(HIDDEN, 2)
    program, states = opened(head.finish(), TAPS, target), random_states()
    target.write_states(0, states)
    program.prefill([0] * rows, rows, states=StateRows(range(rows)[::-1], 0))
    states[:rows, HIDDEN : 2 * HIDDEN] = 2 * states[:rows][::-1, HIDDEN : 2 * HIDDEN]
    np.testing.assert_array_equal(target.read_states(0, STATE_ROWS), states)


@on_backends()
@pytest.mark.parametrize("bits", [8, 32, exhaustive_only(4), exhaustive_only(16)])
def test_a_head_without_a_norm_and_rows_of_zeros(builder, opened, bits, tmp_path):
    model = target_model(tmp_path, bits)
    target, head = opened(model, TAPS), RandomProgram(tmp_path / "head", model)
    head.add_input(0, HIDDEN).add_norm(residual="x0")
    head.add_linear(HIDDEN, expands=False, residual="x1")
    head.operators.append(Linear("x2", "x3", head.matrix(80, HIDDEN), head.vector(HIDDEN), 1e-5))
    head.add_tree_attention(2, 1, 20, True).add_linear(HIDDEN, expands=False, residual="x2")
    # Another vocabulary than the target's, and no Embed to read the tokens.
    table = head.matrix(20, HIDDEN)
    program, states = opened(head.finish(table), TAPS, target), 30 * random_states()
    target.write_states(0, states)
    tree, rows = Tree.chain([10**6] * 4), StateRows([-1, -1, 5, -1])
    predictions = program.verify(tree, states=rows, first_logit_row=1)
    assert (program.vocab_size, predictions.ids.shape) == (20, (3, 8))
    assert not program.logits(1).any()
    np.testing.assert_allclose(predictions.probabilities[0], 1 / 20, rtol=1e-5)

    stream = dataclasses.replace(
        head.graph.operators[-1], weight=head.float_matrix(np.eye(HIDDEN, dtype=np.float32))
    )
    unnormed = dataclasses.replace(head.graph, operators=(*head.graph.operators[:-1], stream))
    x = run_graph(unnormed, head.weights, tree.tokens, states=states, state_rows=rows)[2:]
    logits = np.stack([program.logits(2), program.logits(3)])
    assert relative_error(logits, x @ head.weights.dequantise(table).T) < tolerance(builder, bits)
    assert np.linalg.norm(x[0]) > 10 * HIDDEN**0.5, "a norm would have shrunk it"


@on_backends()
@pytest.mark.parametrize("bits", [32, 8, exhaustive_only(4)])
def test_borrowed_layers_after_a_kept_side_path(builder, opened, bits, tmp_path):
    model = target_model(tmp_path, bits)
    head, following = like_kangaroo(tmp_path / "head", model), Tree.chain([5, 6])
    target, alone = opened(model, TAPS), opened(model)
    program = opened(head, TAPS, target, [(target, 1)])
    assert compare_borrower(program, target, head) < tolerance(builder, bits)
    # The second layer's rows were moved too, and none twice.
    compare_borrower(alone, alone, model)
    assert all_logits(target, following).tobytes() == all_logits(alone, following).tobytes()


@on_backends()
def test_borrowed_experts(opened, tmp_path):
    model = RandomModel(tmp_path, 32).add_attention().add_experts(ExpertShape(4, 24, top_k=2))
    target = opened(model.add_attention().finish(), TAPS)
    head = like_kangaroo(tmp_path / "head", model)
    program = opened(head, TAPS, target, [(target, 1)])
    assert compare_borrower(program, target, head) < FLOAT32_ERROR


def filler_and_reader(folder, model):
    """Two programs with the same adapter. One gets its input from the second tap."""
    reader = RandomProgram(folder / "reader", model, target_layers=1)
    reader.add_attention(4, 2, 16, qk_norm=True).finish()
    filler = RandomProgram(folder / "filler", model).add_input(HIDDEN, HIDDEN)
    filler.add_norm(has_gain=False, scale=1 / TAPS.scale)
    shutil.copy(reader.weights.path, filler.weights.path)
    _, projection, attention, *_ = reader.operators
    assert isinstance(attention, TreeAttention)
    filler.operators += [
        dataclasses.replace(projection, input=filler.newest, output="qkv"),
        dataclasses.replace(attention, input="qkv", output="unread"),
    ]
    return filler.finish_without_head(), reader


@EVERY_BACKEND
def test_a_program_without_a_head_fills_a_cache_for_another(opened, model, tmp_path):
    target, (filling, reading) = opened(model, TAPS), filler_and_reader(tmp_path, model)
    filler = opened(filling, TAPS, target)
    reader = opened(reading, TAPS, target, [(target, 1), (filler, 1)])
    random, earlier, path = np.random.default_rng(0), Tree([1, 2, 3, 4], [-1, 0, 0, 2]), [0, 2, 3]
    context, tree = random_tokens(random, 126), random_tree(random, 9)
    target.prefill(context, 126, states=StateRows(destination=0))
    target.keep(range(126))
    with pytest.raises(ValueError, match=r"^the lent caches differ in length$"):
        reader.verify(tree)
    assert filler.prefill(context, 126, states=StateRows(range(126))).ids.shape == (0, 8)
    filler.keep(range(126))
    target.verify(earlier, states=StateRows(destination=512))
    filler.verify(earlier, states=StateRows(range(512, 516)), first_logit_row=4)
    for backend in (target, filler):
        backend.keep(path)
    expected = reading.reference([*context, 1, 3, 4], tree)
    assert relative_error(all_logits(reader, tree), expected) < FLOAT32_ERROR

    assert filler.vocab_size == 0
    with pytest.raises(ValueError, match=r"^logits are asked of a plan without a Head$"):
        filler.verify(tree)
    block = np.empty(reader.kv_block_bytes(), np.uint8)
    for change in (
        lambda: reader.keep([0]),
        lambda: reader.rewind(0),
        lambda: reader.save_kv_block(0, block),
        lambda: reader.restore_kv_block(1, block),
        lambda: opened(reading, TAPS, target, [(reader, 2)]),
    ):
        with pytest.raises(ValueError, match=r"^the cache is another model's$"):
            change()


@on_backends()
def test_a_whole_model_beside_the_target_is_as_it_is_alone(opened, model, tmp_path):
    (tmp_path / "small").mkdir()
    small, tree = target_model(tmp_path / "small", 8), Tree.chain([1, 2, 3])
    target = opened(model, TAPS)
    expected = all_logits(opened(small), tree), all_logits(target, tree)
    beside = opened(small, TAPS, target, context=100)
    beside.verify(tree, states=StateRows(destination=0))
    assert not target.read_states(0, 3).any(), "the target's taps are not the program's"
    assert all_logits(beside, tree).tobytes() == expected[0].tobytes()
    beside.close()
    assert all_logits(target, tree).tobytes() == expected[1].tobytes()


@on_backends()
def test_bad_state_rows_are_refused_in_the_same_words(opened, model, tmp_path):
    target = opened(model, TAPS)
    program = opened(like_eagle(tmp_path / "head", model, TAPS), TAPS, target)
    tree, row = Tree.chain([1, 2]), np.ones((1, TAPS.width), np.float32)
    outside = "a row lies outside the hidden states"
    shape = rf"expected a contiguous float32 array of shape \(1, {TAPS.width}\)"
    for words, mistake in [
        ("every row needs one hidden state", lambda: program.verify(tree, states=StateRows([0]))),
        (outside, lambda: program.verify(tree, states=StateRows([0, STATE_ROWS]))),
        (outside, lambda: program.verify(tree, states=StateRows([-2, 0]))),
        (outside, lambda: target.verify(tree, states=StateRows(destination=STATE_ROWS - 1))),
        (outside, lambda: target.prefill([1], 0, states=StateRows(destination=-1))),
        (outside, lambda: program.read_states(STATE_ROWS, 1)),
        (outside, lambda: program.read_states(-1, 1)),
        (outside, lambda: program.read_states(1, -1)),
        (outside, lambda: target.write_states(STATE_ROWS, row)),
        (shape, lambda: target.write_states(0, row[:, 1:])),
        (shape, lambda: target.write_states(0, np.float64(row))),
        ("a token id is outside the vocabulary", lambda: program.prefill([VOCAB_SIZE], 0)),
        ("logits are asked of a missing row", lambda: program.verify(tree, first_logit_row=3)),
    ]:
        with pytest.raises(ValueError, match=f"^{words}$"):
            mistake()
    assert not target.read_states(0, STATE_ROWS).any()
    target.verify(tree, states=StateRows(destination=STATE_ROWS - 2))
    assert program.read_states(STATE_ROWS - 2, 2)[:, : 3 * HIDDEN].all()


@on_backends()
def test_loans_that_do_not_fit_are_refused_in_the_same_words(opened, model, tmp_path):
    target, narrow = opened(model, TAPS), opened(model, Taps((1,), HIDDEN))
    with pytest.raises(ValueError, match=r"^a column lies outside the hidden states$"):
        opened(like_eagle(tmp_path / "a", model, TAPS), TAPS, narrow)
    borrower = like_kangaroo(tmp_path / "b", model)
    for head, count, context in [
        (borrower, 0, 700),
        (borrower, 3, 700),
        (borrower, 1, 600),
        (like_eagle(tmp_path / "c", model, TAPS), 1, 700),
    ]:
        with pytest.raises(ValueError, match=r"^a lent cache does not fit$"):
            opened(head, TAPS, target, [(target, count)], context)


@on_backends()
def test_an_input_after_a_tap_reads_it_or_is_refused_by_name(builder, opened, model, tmp_path):
    target, head = opened(model, TAPS), RandomProgram(tmp_path / "head", model)
    head.add_targets_embed().add_tap(0).add_input(0, HIDDEN).finish()
    if builder.name == "onnxruntime":
        with pytest.raises(BackendError, match="lacks an Input of what a Tap wrote"):
            opened(head, TAPS, target)
        return
    program, rows = opened(head, TAPS, target), StateRows([1, 0], 0)
    program.verify(Tree.chain([1, 2]), states=rows)
    expected = run_graph(head.graph, head.weights, [1, 2], states=random_states(), state_rows=rows)
    assert relative_error(program.logits(1), expected[1]) < FLOAT32_ERROR
