"""What a step costs, counted on the emulator: launches, waits, bytes and `mma`."""

import ctypes

import numpy as np
import pytest

import edgespec
from edgespec.backends.base import KV_BLOCK_TOKENS
from edgespec.backends.cuda import arguments
from edgespec.backends.cuda.backend import GpuBackend
from edgespec.backends.cuda.memory import PREDICTIONS_AT
from edgespec.bundle.tensors import USUAL_GROUP_SIZES
from edgespec.sampling import GREEDY
from edgespec.selftest.random_model import ExpertShape
from edgespec.tree import MAX_CHUNK_ROWS, Tree
from tests.support import checkpoints, experts, schemas
from tests.support.graphs import RandomModel, random_tokens, random_tree
from tests.support.marks import exhaustive_only

pytestmark = pytest.mark.kernels

TREE_ROWS = 8
MMA_PRODUCTS = 16 * 8 * 16


def count_steps(emulator, bundle, **options):
    """The counters of each step after the first token, and the tokens that those steps added."""
    with edgespec.load(bundle, backend="cuda", context=600, tree_size=TREE_ROWS) as model:
        chunks = model.stream("a b a b", seed=1, max_tokens=40, **options)
        steps, chunk = [], next(chunks)
        while chunk.result is None:
            with emulator.counting() as counts:
                chunk = next(chunks)
            steps.append(counts)
    assert len(steps) == chunk.result.steps > 2
    return steps, chunk.result.new_tokens - 1


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"temperature": 0.2, "top_k": 4, "top_p": 0.9, "repetition_penalty": 1.05},
        {"temperature": 0.2, "frequency_penalty": -0.5, "logit_bias": {40: 2}},
    ],
    ids=["greedy", "sampled", "steered"],
)
def test_a_step_is_one_graph_and_one_wait(emulator, bundle, options):
    steps, tokens = count_steps(emulator, bundle, **options)
    assert tokens > len(steps)
    names = "graph_launches", "direct_launches", "host_waits", "spinning_waits"
    assert {tuple(step[name] for name in names) for step in steps} == {(1, 0, 1, 0)}


@pytest.mark.parametrize("temperature", [0, 1])
def test_no_logits_reach_the_host_under_a_grammar(emulator, bundle, temperature):
    steps, _ = count_steps(emulator, bundle, temperature=temperature, schema=schemas.COMMAND)
    # The path comes twice: with the graph, and after the masks have arrived.
    most = 2 * PREDICTIONS_AT + TREE_ROWS * ctypes.sizeof(arguments.Prediction)
    assert {(step["graph_launches"], step["host_waits"]) for step in steps} == {(1, 1)}
    assert len({step["downloaded_bytes"] for step in steps}) <= 2
    assert max(step["downloaded_bytes"] for step in steps) == most


def watch(emulator, start, size):
    emulator["watched_start"], emulator["watched_end"] = start, start + size


def test_a_greedy_step_reads_little_more_than_half_of_the_head(cuda, emulator, tmp_path):
    vocab_size, hidden = 49152, 576
    model = RandomModel(tmp_path, 8, hidden=hidden, vocab_size=vocab_size)
    backend = cuda(model.finish(model.matrix(vocab_size, hidden, spread=4 * hidden**-0.5)))
    head = backend.plan.operators[-1]
    watch(emulator, backend.memory.weights + head.weight.offset, head.weight.bytes)
    with emulator.counting() as counts:
        backend.verify(Tree.chain([1]), GREEDY)
    # A full pass reads chunks of 128 inputs, with a scale for every 32.
    in_full = vocab_size * 640 * (1 + 2 / 32)
    assert 0.5 < counts["watched_bytes"] / in_full <= 0.56


@pytest.mark.parametrize(("rows", "reads"), [(1, 1), (16, 1), (32, 2)])
def test_attention_reads_the_cache_once_for_64_queries(cuda, emulator, rows, reads, tmp_path):
    backend, random = (
        cuda(RandomModel(tmp_path, 8).add_attention(4, 1, 64).finish()),
        np.random.default_rng(0),
    )
    watch(emulator, backend.memory.caches[0], backend.memory.capacity * (2 * 64 * 2 + 8))
    tree, loaded = random_tree(random, rows), []
    for _ in range(2):
        backend.append(random_tokens(random, KV_BLOCK_TOKENS))
        with emulator.counting() as counts:
            backend.verify(tree)
        loaded.append(counts["watched_bytes"])
    assert loaded[1] - loaded[0] == reads * backend.kv_block_bytes()


@pytest.mark.parametrize(
    ("bits", "shape"),
    [
        (8, ExpertShape(32, 128, top_k=8)),
        exhaustive_only(4, ExpertShape(128, 128, top_k=8)),
        (4, ExpertShape(102, 64)),
    ],
    ids=["granite", "qwen3-30b", "deco"],
)
def test_sparse_prefill_computes_little_more_than_the_chosen_experts(
    cuda, emulator, bits, shape, tmp_path, record_property
):
    hidden, tokens = 256, list(range(MAX_CHUNK_ROWS))

    def mma_of(model):
        backend = cuda(model.finish())
        with emulator.counting() as counts:
            backend.prefill(tokens, len(tokens))
        return counts["mma"]

    def start(name):
        (tmp_path / name).mkdir()
        sizes = bits, USUAL_GROUP_SIZES[bits], hidden, len(tokens)
        return RandomModel(tmp_path / name, *sizes).add_shared_direction()

    model = start("with").add_experts(shape)
    layer, router = model.operators[-1], start("without")
    # The router's float product is needed whatever the experts do.
    router.bits = 32
    router.add_linear(layer.router.outputs, expands=False)
    used = mma_of(model) - mma_of(router)
    pairs = int(experts.chosen_by(model, tokens).sum())
    needed = pairs * hidden * shape.width * (3 if shape.top_k else 2) / MMA_PRODUCTS
    record_property("mma_over_needed", used / needed)
    assert needed <= used <= 1.5 * needed


@pytest.mark.parametrize(
    ("drafter", "rows"), [("racer-adaptive", 256), ("racer", None), ("pld", 1)]
)
def test_the_prompt_rows_that_the_head_computes(emulator, bundle, drafter, rows, monkeypatch):
    prefill, predicted = GpuBackend.prefill, []

    def counting(*arguments):
        predicted.append(prefill(*arguments))
        return predicted[-1]

    with edgespec.load(bundle, backend="cuda", drafter=drafter, context=600, tree_size=4) as model:
        monkeypatch.setattr(GpuBackend, "prefill", counting)
        length = model.generate(checkpoints.TEXT[:700], max_tokens=1).prompt_tokens
    assert length > 256
    assert sum(len(some.ids) for some in predicted) == (rows or length)
