"""Kernels stay in bounds whatever a Step holds, and the emulator notices any missing barrier."""

import contextlib
import dataclasses
import functools
import re

import numpy as np
import pytest
import torch

from edgespec.backends.base import KV_BLOCK_TOKENS
from edgespec.backends.build_files import BuildFiles
from edgespec.backends.builder import Sharing
from edgespec.backends.cuda import arguments, compiler, tuning
from edgespec.backends.cuda.build import CudaBuilder
from edgespec.backends.encoders.cuda import CudaTarget
from edgespec.bundle.graph import Taps
from edgespec.errors import BackendError
from edgespec.sampling import GREEDY, Rule, Sampling
from edgespec.selftest.random_model import ExpertShape
from edgespec.selftest.random_program import RandomProgram, like_assistant
from edgespec.tree import StateRows, Tree
from edgespec_export.encoders.builder import EncoderBuilder
from tests.support import experts, hybrids
from tests.support.graphs import (
    RandomModel,
    all_logits,
    head_of_near_twins,
    random_tokens,
    random_tree,
)

pytestmark = pytest.mark.kernels

# instructions.cuh is no part of a model.
SYNCHRONISATIONS = [
    (name, number)
    for name, source in compiler.kernel_sources().items()
    for number, line in enumerate(source.decode().splitlines(), 1)
    if re.search(r"\b(sync_block|sync_warp|await_\w+)\(.*\);", line.partition("//")[0])
    and name not in ("hardware.cuh", "instructions.cuh")
]


@pytest.mark.parametrize("bits", [4, 8, pytest.param(32, marks=pytest.mark.exhaustive)])
def test_random_bytes_as_a_step_stay_within_bounds(cuda, emulator, bits, tmp_path):
    replay_random_steps(cuda(experts.with_attention(tmp_path, bits), context=200), seed=bits)


@pytest.mark.parametrize("options", [{"window": 70}, {"window": 130, "bidirectional": True}])
def test_so_they_do_for_a_draft_head(emulator, options, tmp_path):
    with draft_head(tmp_path, options) as program:
        replay_random_steps(program, seed=0)


def test_so_they_do_with_recurrent_states_and_shared_caches(emulator, tmp_path):
    model = hybrids.attention(hybrids.delta_net(RandomModel(tmp_path, 8), (1, 1, 16, 16)), 1, 1)
    model = hybrids.convolution(hybrids.shared_attention(model, 0, heads=1)).finish()
    with contextlib.closing(model.open(CudaBuilder(1), 200)) as target:
        replay_random_steps(target, seed=0)
        builder = CudaBuilder(1).with_sharing(Sharing(target, ((target, 1),)))
        program = like_assistant(tmp_path / "head", model, 2, window=70).open(builder, 200)
        replay_random_steps(program, seed=0)


@contextlib.contextmanager
def draft_head(folder, options):
    model = RandomModel(folder, 8, hidden=300).finish()
    head = RandomProgram(folder / "head", model).add_input(0, 300).add_linear(80, expands=True)
    head.add_tree_attention(2, 1, 20, False, **options).add_linear(300, expands=False)
    head.add_tap(300).add_input(300, 300).add_norm().finish()
    builder = CudaBuilder(1).with_taps(Taps(spare_width=600))
    with contextlib.closing(model.open(builder, 200)) as target:
        yield head.open(builder.with_sharing(Sharing(target)), 200)


def replay_random_steps(backend, seed):
    device, random, step = backend.device, np.random.default_rng(seed), backend._own.step
    words = backend._own.step_bytes.view(np.int32)
    lengths = arguments.Step.kept.offset // 4
    edges = [-(2**31), -1, 0, 1, 63, 64, 65, 127, 128, 255, 319, 320, 383, 384, 512, 2**31 - 1]
    with device.current():
        for shape, graph in backend._graphs.items():
            for turn in range(12 if shape.rows <= 64 else 2):
                words[:] = random.integers(-(2**31), 2**31, words.size)
                # Wild lengths are all clamped alike, so most turns take them from the edges.
                if turn % 8:
                    words[:lengths] = random.choice(edges, lengths)
                    step.is_chain, step.is_coarse = turn % 2, turn % 3
                    step.rule.root, step.rule.is_masked = 0, 0
                    step.rule.is_greedy, step.rule.top_k = turn % 4 == 3, random.choice(edges)
                    step.destination = random.choice([*edges, 767, 768])
                device.replay(graph)
                device.wait()
                ids = backend._own.predictions[:, :8]
                assert 0 <= ids.min() <= ids.max() < 83
                assert 0 <= backend._own.path.length <= 64


def products(open_model, folder):
    model = RandomModel(folder, 8, hidden=700).add_mlp(70).add_linear(700, expands=True)
    # An input that is not the previous output has to be converted by a launch of its own.
    model.operators[-1] = dataclasses.replace(model.operators[-1], input="x0", residual="x2")
    backend = open_model(model.finish())
    yield all_logits(backend, Tree.chain([1, 2]))
    yield all_logits(backend, Tree.chain(list(range(9))))
    yield backend.prefill(list(range(65)), 64).probabilities


def attention(open_model, folder):
    backend = open_model(RandomModel(folder, 8).add_attention(3, 1).finish())
    random = np.random.default_rng(0)
    backend.append(random_tokens(random, KV_BLOCK_TOKENS + 2))
    yield all_logits(backend, random_tree(random, 25))


def states(_, folder):
    with draft_head(folder, {}) as program:
        program.write_states(0, np.random.default_rng(0).standard_normal((2, 600), np.float32))
        program.verify(Tree.chain([1, 2]), states=StateRows([1, 0], 0))
        yield program.logits(1)


def recurrent(open_model, folder):
    model = hybrids.delta_net(RandomModel(folder, 8), (1, 1, 16, 128))
    backend = open_model(hybrids.per_layer_gate(hybrids.convolution(model)).finish())
    backend.append([1, 2])
    yield all_logits(backend, Tree([1, 2, 3, 4], [-1, 0, 0, 2]))
    # In a graph of 32 rows, some blocks have none.
    yield backend.prefill(list(range(17)), 16).probabilities


def coarse_head(open_model, folder):
    model = RandomModel(folder, 8, hidden=256, vocab_size=2500)
    # Logits so close that each warp has to compute many tokens again.
    backend = open_model(model.finish(head_of_near_twins(model)))
    yield backend.verify(Tree.chain([1]), GREEDY).probabilities


def sampling(open_model, folder):
    backend = open_model(RandomModel(folder, 8, vocab_size=2500).finish())
    backend.verify(
        Tree.chain([1]), Rule(Sampling(1.0, top_k=9, repetition_penalty=2), 0, np.int32([1, 70]))
    )
    yield np.int32(backend.chosen(0))


def sparse(open_model, folder, top_k):
    model = RandomModel(folder, 8, hidden=150).add_shared_direction()
    backend = open_model(model.add_experts(ExpertShape(40, 8, top_k=top_k)).finish())
    yield all_logits(backend, Tree.chain(list(range(3))))


def encoder(_, folder):
    b, x = EncoderBuilder(folder, "fp16"), np.random.default_rng(0).standard_normal((130, 160))
    y = b.linear(b.input("x", 160), torch.tensor(x[:40] / 9))
    stored = b.finish({"y": b.attention(y, y, y, heads=1)}, [{"x": x[:1]}], len(x))
    target, build = CudaTarget(CudaBuilder(1)), folder / "build"
    build.mkdir()
    target.write(stored, build)
    with contextlib.closing(target.open(stored, BuildFiles.of(build))) as opened:
        yield opened.run({"x": x})["y"]


#: The steps that reach each file's barriers.
SCENES = {
    products: ("activations", "common", "embed", "head", "linear", "prepare", "product"),
    attention: ("attention", "finish_attention", "write_kv"),
    states: ("states", "norm"),
    recurrent: ("convolution", "delta_net", "gate"),
    encoder: ("encoder_attention", "encoder_linear"),
    coarse_head: ("predict",),
    sampling: ("sampler", "survey"),
    functools.partial(sparse, top_k=2): (
        "routing",
        "experts",
        "activate_experts",
        "combine_experts",
    ),
    functools.partial(sparse, top_k=0): ("narrow_experts",),
}
_intact_results = {}


@pytest.mark.parametrize(("file", "line"), SYNCHRONISATIONS)
def test_removing_a_barrier_or_a_wait_is_noticed(cuda, emulator, file, line, tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "count_splits", lambda layout, _: min(2, layout.chunks))
    (scene,) = (scene for scene, files in SCENES.items() if file.removesuffix(".cuh") in files)

    def play(name):
        (tmp_path / name).mkdir()
        return [result.tobytes() for result in scene(cuda, tmp_path / name)]

    if scene not in _intact_results:
        _intact_results[scene] = play("intact")
        emulator["seed"] += 1
        assert play("again") == _intact_results[scene]
    emulator.delete_line(file, line)
    results = None
    with contextlib.suppress(BackendError):
        results = play("broken")
    fault = emulator.take_fault()
    assert fault or results not in (None, _intact_results[scene])


def test_the_search_finds_the_synchronisations():
    assert len(SYNCHRONISATIONS) >= 65
