"""No input takes a kernel out of bounds, and the emulator notices any missing barrier."""

import contextlib
import re

import numpy as np
import pytest

from edgespec.backends.base import ATTENTION_SPLIT
from edgespec.backends.cuda import compiler, tuning
from edgespec.errors import BackendError
from edgespec.sampling import Sampling
from edgespec.selftest.random_model import ExpertShape
from tests.support import experts
from tests.support.graphs import RandomModel, all_logits, random_tokens, random_tree, relative_error

pytestmark = pytest.mark.kernels

SYNCHRONISATIONS = [
    (name, number)
    for name, source in compiler.kernel_sources().items()
    for number, line in enumerate(source.decode().splitlines(), 1)
    if re.search(r"\b(sync_block|sync_warp|await_\w+(<.*>)?)\(\);", line.partition("//")[0])
]


@pytest.mark.parametrize("bits", [4, 32])
def test_random_bytes_as_a_step_stay_within_bounds(cuda, emulator, bits, tmp_path):
    backend = cuda(experts.with_attention(tmp_path, bits), context=200)
    device, random = backend._device, np.random.default_rng(0)
    words = backend._step_bytes.view(np.int32)
    edges = [-(2**31), -1, 0, 1, 63, 64, 65, 127, 128, 255, 319, 320, 383, 384, 512, 2**31 - 1]
    with device.current():
        for rows, graph in backend._graphs.items():
            for turn in range(16 if rows <= 64 else 3):
                words[:] = random.integers(-(2**31), 2**31, words.size)
                # Wild lengths are all clamped alike, so most turns take them from the edges.
                if turn % 8:
                    words[:6] = random.choice(edges, 6)
                    words[2] = turn % 2
                device.replay(graph)
                device.wait()
                assert 0 <= backend._results[:, :8].min() <= backend._results[:, :8].max() < 83


def test_the_search_finds_the_synchronisations():
    assert len(SYNCHRONISATIONS) >= 33


@pytest.fixture
def probe(cuda, emulator, tmp_path, monkeypatch):
    """Steps that reach every barrier. Returns whether they all gave the right logits."""
    monkeypatch.setattr(tuning, "count_splits", lambda layout, _: min(2, layout.chunks))
    monkeypatch.setattr(tuning, "WINDOW_RECORDS", 16)
    model = RandomModel(tmp_path, 8, hidden=1100).add_attention(3, 1)
    model.add_experts(ExpertShape(2, 8, top_k=2)).finish()
    backend, random = cuda(model), np.random.default_rng(0)
    context = random_tokens(random, ATTENTION_SPLIT + 2)
    backend.append(context)

    def run():
        for rows in (9, 17):
            tree = random_tree(random, rows)
            if not relative_error(all_logits(backend, tree), model.reference(context, tree)) < 3e-3:
                return False
        backend.choose(0, Sampling(1.0, top_k=9, repetition_penalty=2), 0, np.int32([1, 70]))
        backend.append(context[:65])
        return True

    return run


def test_the_probe_passes_on_the_kernels_as_they_are(probe):
    assert probe()


@pytest.mark.parametrize(("file", "line"), SYNCHRONISATIONS)
def test_removing_a_barrier_or_a_wait_is_noticed(probe, emulator, file, line):
    emulator.delete_line(file, line)
    is_right = False
    with contextlib.suppress(BackendError):
        is_right = probe()
    assert emulator.take_fault() or not is_right
