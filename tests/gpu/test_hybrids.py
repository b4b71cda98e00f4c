"""The CUDA kernels of Gemma, LFM2 and Qwen3.5: against NumPy, and the guarantee with state."""

import contextlib
import dataclasses

import numpy as np
import pytest

from edgespec.backends.base import KV_BLOCK_TOKENS
from edgespec.backends.cuda import tuning
from edgespec.backends.cuda.device import Device
from edgespec.backends.cursor import LoanError
from edgespec.bundle.reference import run_graph
from edgespec.sampling import GREEDY
from edgespec.selftest.compare import compare
from edgespec.selftest.compare_programs import compare_reader
from edgespec.selftest.random_program import like_assistant, like_kangaroo
from edgespec.tree import MAX_CHUNK_ROWS, Tree
from edgespec.tuner.run import TunerBuilder
from edgespec.tuner.search import Search
from tests.support import guarantee, hybrids
from tests.support.graphs import (
    RandomModel,
    all_logits,
    head_of_near_twins,
    random_tokens,
    random_tree,
    relative_error,
)
from tests.support.marks import exhaustive_only

pytestmark = pytest.mark.kernels

TOLERANCES = {4: 3e-3, 16: 3e-3, 32: 2e-5}
on_both = pytest.mark.parametrize("builder", ["cuda", exhaustive_only("tensorrt")], indirect=True)


def only_recurrent(folder):
    """Heads of Qwen3.5's size hand their output over themselves."""
    model = hybrids.delta_net(RandomModel(folder, 8), (1, 1, 128, 128))
    return hybrids.convolution(model, taps=8).finish()


@pytest.mark.parametrize("bits", [32, exhaustive_only(16), exhaustive_only(4)])
@pytest.mark.parametrize("layer", hybrids.LAYERS)
def test_each_layer_matches_its_definition(cuda, layer, bits, exhaustive, tmp_path):
    model = hybrids.one_layer(layer, tmp_path, bits)
    sizes = ((1, 2, 7, 33, 64, 70), 126) if exhaustive else ((1, 9, 65), 3)
    found = compare(cuda(model), model, *sizes)
    assert found.worst < TOLERANCES[bits], found.errors
    assert found.uneven == []


@pytest.mark.parametrize("builder", ["tensorrt"], indirect=True)
def test_the_plugins_give_the_bits_of_cuda(opened, cuda, tmp_path):
    model = hybrids.attention(hybrids.delta_net(RandomModel(tmp_path, 8)), output_gate=True)
    model = hybrids.per_layer_gate(hybrids.shared_attention(model, 0)).finish()
    results = []
    for backend in (opened(model), cuda(model)):
        backend.append(list(range(65)))
        backend.verify(Tree([1, 2, 3], [-1, 0, 0]))
        backend.keep([0, 2])
        results.append(all_logits(backend, Tree([4, 5, 6], [-1, 0, 0])).tobytes())
    assert results[0] == results[1]


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", hybrids.MODELS)
@on_both
def test_random_trees_equal_plain_decoding(opened, name, tmp_path):
    model = hybrids.MODELS[name](tmp_path, 8)
    guarantee.assert_trees_equal_plain_decoding(opened(model), opened(model), seed=0)


def test_side_paths_of_any_length_leave_the_state_of_plain_decoding(cuda, tmp_path):
    """Most are shorter than the taps, and some trees are dropped whole."""
    model, random = only_recurrent(tmp_path), np.random.default_rng(0)
    plain, speculative = cuda(model), cuda(model)
    for rows in (1, 2, 40, 3, 9, 1, 17):
        speculative.verify(random_tree(random, 3))
        tree = random_tree(random, rows)
        logits, path = all_logits(speculative, tree), tree.path_to(int(random.integers(rows)))
        speculative.keep(path)
        expected = guarantee.decode_plainly(plain, [tree.tokens[row] for row in path])
        assert logits[path].tobytes() == expected.tobytes()
    assert snapshot_of(speculative) == snapshot_of(plain)


def snapshot_of(backend):
    saved = np.empty(backend.snapshot_bytes(), np.uint8)
    backend.save_snapshot(saved)
    return saved.tobytes()


def test_chunks_and_the_longest_path_leave_one_state(cuda, tmp_path):
    backend, states = cuda(only_recurrent(tmp_path)), set()
    tokens = random_tokens(np.random.default_rng(0), 131)
    for backend.prefill_rows in (64, 65, 512):
        assert backend.rewind(0) == 0
        assert not any(snapshot_of(backend))
        backend.append(tokens[:2])
        backend.prefill([7] * 65, 65)
        backend.append(tokens[2:])
        states.add(snapshot_of(backend))
    assert len(states) == 1


def test_the_deepest_walk(cuda, tmp_path):
    model = hybrids.delta_net(RandomModel(tmp_path, 8), (1, 1, 48, 32)).finish()
    hybrids.assert_the_deepest_walk_equals_plain_decoding(cuda(model))


@pytest.mark.parametrize("name", hybrids.MODELS)
@pytest.mark.parametrize("poison", [np.nan, exhaustive_only(np.inf)])
def test_a_row_that_is_not_finite_spoils_only_its_descendants(cuda, name, poison, tmp_path):
    backend = cuda(guarantee.poison_token_7(hybrids.MODELS[name](tmp_path, 8), poison))
    guarantee.assert_token_7_spoils_only_its_descendants(backend)
    hybrids.assert_a_spoilt_row_leaves_no_trace(backend)


@pytest.mark.parametrize("name", hybrids.RECURRENT)
@on_both
def test_snapshots(opened, name, tmp_path):
    backend = opened(hybrids.MODELS[name](tmp_path, 8))
    hybrids.assert_snapshots_come_back_exactly(backend)
    with pytest.raises(ValueError, match="a snapshot's size"):
        backend.save_snapshot(np.empty(backend.snapshot_bytes() - 1, np.uint8))


@pytest.mark.parametrize("has_started", [False, True])
def test_an_interrupted_step_loses_no_state(cuda, has_started, tmp_path, monkeypatch):
    backend, replay = cuda(only_recurrent(tmp_path)), Device.replay
    expected = guarantee.decode_plainly(backend, [1, 3, 4])[-1:]
    backend.rewind(0)
    backend.verify(Tree([1, 2, 3], [-1, 0, 0]))
    backend.keep([0, 2])

    def interrupted(device, graph):
        if has_started:
            replay(device, graph)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Device, "replay", interrupted)
        with pytest.raises(KeyboardInterrupt):
            backend.verify(Tree.chain([9, 9]))
    assert all_logits(backend, Tree.chain([4])).tobytes() == expected.tobytes()


def test_caches_of_different_sizes_are_kept_and_saved_without_gaps(cuda, tmp_path):
    model = hybrids.attention(RandomModel(tmp_path, 32), 2, 2, 20)
    backend = cuda(hybrids.attention(model, 1, 1, 512).finish())
    slot_bytes = 2 * (2 * 32 * 4 + 8) + (2 * 512 * 4 + 8)
    saved = np.empty(KV_BLOCK_TOKENS * slot_bytes, np.uint8)
    expected = guarantee.decode_plainly(backend, [1, 3, 4])[-1:]
    backend.rewind(0)
    backend.verify(Tree([1, 2, 3], [-1, 0, 0]))
    backend.keep([0, 2])
    backend.save_kv_block(0, saved)
    backend.rewind(0)
    backend.append([5, 6])
    backend.restore_kv_block(2, saved)
    assert all_logits(backend, Tree.chain([4])).tobytes() == expected.tobytes()


@on_both
@pytest.mark.parametrize(
    ("bits", "head_dim", "window"), [(32, 20, 0), (16, 64, 2), exhaustive_only(16, 64, 120)]
)
def test_a_program_reads_only_kept_positions(opened, bits, head_dim, window, tmp_path):
    """Its pass moves the target's kept path in the KV cache, and must leave the replay waiting."""
    model = hybrids.convolution(hybrids.attention(RandomModel(tmp_path, bits)))
    model = hybrids.attention(model, 2, 1, head_dim).finish()
    target, head = opened(model), like_assistant(tmp_path / "head", model, 5, window)
    program = opened(head, target=target, caches=[(target, 2)])
    assert compare_reader(program, target, head, model) < TOLERANCES[bits]

    target.rewind(0)
    expected = guarantee.decode_plainly(target, [1, 3, 4])[-1:]
    target.rewind(0)
    target.verify(Tree([1, 2, 3], [-1, 0, 0]))
    target.keep([0, 2])
    program.verify(Tree.chain([1]))
    assert all_logits(target, Tree.chain([4])).tobytes() == expected.tobytes()


@pytest.mark.parametrize("builder", ["cuda"], indirect=True)
@pytest.mark.parametrize("past", [KV_BLOCK_TOKENS - 1, 2 * KV_BLOCK_TOKENS])
def test_its_window_ends_with_the_kept_positions(opened, past, tmp_path):
    """At the ends of a KV block, where the loop without masks takes over."""
    model = hybrids.attention(RandomModel(tmp_path, 32), 1, 1, 32).finish()
    target, context, caches = opened(model), random_tokens(np.random.default_rng(0), past), []
    head, tree = like_assistant(tmp_path / "head", model, 2, KV_BLOCK_TOKENS), Tree.chain([1, 2])
    program = opened(head, target=target, caches=[(target, 1)])
    target.append(context)
    target.verify(tree)
    run_graph(model.graph, model.weights, context, caches=caches)
    expected = run_graph(head.graph, head.weights, tree.tokens, tree.parents, caches=caches)
    assert relative_error(all_logits(program, tree), expected) < TOLERANCES[32]


@pytest.mark.parametrize("builder", ["cuda"], indirect=True)
def test_loans_that_do_not_fit(opened, tmp_path):
    model = hybrids.attention(hybrids.convolution(RandomModel(tmp_path, 8))).finish()
    target, head = opened(model), like_assistant(tmp_path / "a", model, 2, 0)
    with pytest.raises(LoanError, match="a lent cache does not fit"):
        opened(head, target=target, caches=[(target, 0)])
    with pytest.raises(LoanError, match="a lent cache does not fit"):
        opened(like_kangaroo(tmp_path / "b", model), target=target, caches=[(target, 1)])


@pytest.mark.parametrize("soft_cap", [0.3, 30])
def test_the_coarse_head_chooses_as_the_full_one_under_a_soft_cap(cuda, soft_cap, tmp_path):
    """The lower cap rounds some rows' best logits to one number."""
    model = RandomModel(tmp_path, 8, hidden=256, vocab_size=600)
    backend = cuda(model.finish(head_of_near_twins(model), soft_cap))
    tree = Tree.chain(list(range(16)))
    logits = all_logits(backend, tree)
    assert backend.verify(tree, GREEDY).ids[:, 0].tolist() == logits.argmax(axis=1).tolist()


def test_a_soft_cap_does_not_hide_a_logit_that_overflows(cuda, tmp_path):
    model = RandomModel(tmp_path, 32)
    rows = np.ones((model.vocab_size, model.hidden), np.float32)
    rows[5] = 3e38 * np.sign(model.weights.dequantise(model.table)[1])
    backend = cuda(model.finish(model.float_matrix(rows), soft_cap=30))
    assert np.isnan(backend.verify(Tree.chain([1])).probabilities[0, 0])


def test_the_tuner_goes_back_on_a_recurrent_model(cuda, tmp_path):
    model = hybrids.convolution(RandomModel(tmp_path, 8)).finish()
    with contextlib.closing(model.open(TunerBuilder(splits=False), 300)) as backend:
        search, default = Search(backend, [1, 2, 3]), backend.tuning
        before = search.bits(default, 8)
        assert search.bits(default, MAX_CHUNK_ROWS) == search.bits(default, MAX_CHUNK_ROWS)
        assert search.bits(default, 8) == before


def test_without_the_handover_no_bit_moves(cuda, tmp_path, monkeypatch):
    model = hybrids.per_layer_gate(hybrids.delta_net(RandomModel(tmp_path, 8), (1, 2, 16, 128)))
    model = hybrids.convolution(hybrids.delta_net(model), width=300).finish()
    tree, default = random_tree(np.random.default_rng(0), 11), tuning.StepTuning.default
    expected = all_logits(cuda(model), tree)
    monkeypatch.setattr(
        tuning.StepTuning, "default", lambda n: dataclasses.replace(default(n), hands_over=False)
    )
    assert all_logits(cuda(model), tree).tobytes() == expected.tobytes()
