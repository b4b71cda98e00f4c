"""The self-test's random graphs and trees, with small and awkward sizes."""

import io

import numpy as np

from edgespec.backends.cpu.backend import CpuBackend
from edgespec.backends.cpu.packing import CpuPacker
from edgespec.backends.plan import make_plan
from edgespec.bundle.tensors import Matrix
from edgespec.selftest import random_model
from edgespec.selftest.random_model import all_logits, relative_error

__all__ = ["all_logits", "relative_error"]

VOCAB_SIZE = 83
FORMATS = [(4, 32), (4, 64), (4, 128), (8, 32), (8, 64), (8, 128), (16, 64), (32, 32)]


class RandomModel(random_model.RandomModel):
    """No size is a multiple of a panel, a block or a group."""

    def __init__(self, folder, bits, group_size=32, hidden=45, vocab_size=VOCAB_SIZE):
        super().__init__(folder, bits, group_size, hidden, vocab_size)

    def add_mlp(self, inner=147):
        return super().add_mlp(inner)

    def add_attention(self, heads=6, kv_heads=2, head_dim=20, qk_norm=False, spread=None):
        return super().add_attention(heads, kv_heads, head_dim, qk_norm, spread)

    def packed(self, isa="portable"):
        file = io.BytesIO()
        plan = make_plan(self.graph, CpuPacker(self.weights, file, isa))
        return plan.records, np.frombuffer(file.getvalue(), np.uint8)

    def backend(self, isa, threads=1, context=700, **options):
        bits = self.graph.cache_bits
        return CpuBackend(
            *self.packed(isa), cache_bits=bits, isa=isa, threads=threads, context=context, **options
        )


def random_tokens(random, count, vocab_size=VOCAB_SIZE):
    return random.integers(vocab_size, size=count).tolist()


def random_tree(random, rows, vocab_size=VOCAB_SIZE):
    return random_model.random_tree(random, rows, vocab_size)


def head_of_near_twins(model, outlier=1):
    """The low nibbles decide among them. Every 50th token has `outlier` times the others' scale."""
    shared = model.random.integers(-100, 100, 256)
    values = shared + model.random.integers(-12, 13, (model.vocab_size, 256))
    scales = np.full((model.vocab_size, 8), 2e-3)
    values[::50], scales[::50] = np.round(values[::50] / outlier), scales[::50] * outlier
    return Matrix(8, 32, 256, model.tensor(np.int8(values)), model.tensor(np.float16(scales)))
