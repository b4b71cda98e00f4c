"""What a step of Gemma, LFM2 or Qwen3.5 costs, counted on the emulator."""

import numpy as np
import pytest

from edgespec.backends.cuda.recurrent_launches import Side
from edgespec.bundle.graph import Taps
from edgespec.sampling import GREEDY
from edgespec.tree import StateRows, Tree
from tests.support import hybrids, sass
from tests.support.graphs import RandomModel, all_logits, random_tree

pytestmark = pytest.mark.kernels

TREE = Tree([1, 2, 3, 4], [-1, 0, 0, 2])


def test_a_tree_and_its_replay_are_one_graph_that_reads_the_state_once(cuda, emulator, tmp_path):
    backend = cuda(hybrids.delta_net(RandomModel(tmp_path, 8), (1, 2, 128, 128)).finish())
    side, start = Side.of(backend.plan.recurrent[-1]), backend.memory.caches[-1]
    emulator["watched_start"], emulator["watched_end"] = start, start + 2 * side.nbytes
    backend.verify(TREE)
    with emulator.counting() as counts:
        backend.keep([0, 2, 3])
        backend.verify(random_tree(np.random.default_rng(0), 16), GREEDY)
    assert [counts[n] for n in ("graph_launches", "direct_launches", "host_waits")] == [1, 0, 1]
    # Each of the two value heads reads its key.
    assert counts["watched_bytes"] == side.state_bytes + 3 * (side.record_bytes + 4 * 128)


@pytest.mark.parametrize("builder", ["cuda"], indirect=True)
def test_a_chunk_without_logits_ends_with_the_last_cache(opened, emulator, tmp_path):
    """Unless its taps are wanted."""
    model = hybrids.shared_attention(hybrids.attention(RandomModel(tmp_path, 8)), 0)
    backend = opened(model.add_mlp(600).finish(), Taps((2,), model.hidden))
    mma, results = [], set()
    for states in (StateRows(), StateRows(destination=0)):
        backend.rewind(0)
        with emulator.counting() as counts:
            backend.prefill(list(range(65)), 65, states=states)
        backend.keep(range(65))
        mma.append(counts["mma"])
        results.add(all_logits(backend, TREE).tobytes())
    assert mma[0] < mma[1] / 3
    assert len(results) == 1
    assert backend.read_states(0, 65).all()


def test_a_soft_cap_does_not_widen_the_coarse_heads_margin_much(cuda, emulator, tmp_path):
    """The cap brings the best logits closer together, though no likelier to change places."""
    model, loaded = RandomModel(tmp_path, 8, hidden=256, vocab_size=2000), []
    head = model.matrix(2000, 256, spread=1)
    for soft_cap in (0, 30):
        model.random = np.random.default_rng(0)
        backend = cuda(model.finish(head, soft_cap))
        start = emulator["watched_start"] = backend.memory.weights
        emulator["watched_end"] = start + backend.memory.weight_bytes
        with emulator.counting() as counts:
            backend.verify(Tree.chain(list(range(8))), GREEDY)
        loaded.append(counts["watched_bytes"])
    assert loaded[1] < 1.03 * loaded[0]


@pytest.mark.compilation
def test_instructions_per_token_in_delta_nets_loop():
    # A lane has 64 elements of the state, and each takes 3 FMA and a multiplication.
    loop = min(
        (each for each in sass.loops("delta_net") if sass.count(each, "FFMA") >= 192), key=len
    )
    assert len(loop) <= 1.5 * 256
