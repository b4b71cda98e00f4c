"""Random models with the weights that other quantisers write, and export's own never does."""

import contextlib
import itertools
from types import SimpleNamespace

import numpy as np

from edgespec.backends.check import CHECK_CONTEXT, check_build
from edgespec.bundle.known_answer import record_known_answer
from edgespec.bundle.ops.forward import product
from edgespec.bundle.reference import run_graph
from edgespec.bundle.tensors import Matrix
from edgespec.selftest.random_model import ExpertShape
from tests.support.graphs import FORMATS, RandomModel

INTEGER_FORMATS = [(bits, group_size) for bits, group_size in FORMATS if bits <= 8]
# Both are wider than a group of 128, and fill none.
EXPERTS = {"top-k": ExpertShape(4, 150, top_k=2), "deco": ExpertShape(5, 150)}
HIDDEN = 300


class ImportedModel(RandomModel):
    """Its matrices take the `formats` in turn.

    Half of the scales are negative, and a tenth are 0. Some int4 groups are all offset, some
    outputs are all zeros, and some int8 groups are all -128.
    """

    def __init__(self, folder, formats, hidden=HIDDEN, **sizes):
        self._formats = itertools.cycle(formats)
        super().__init__(folder, min(formats)[0], hidden=hidden, **sizes)

    def matrix(self, outputs, inputs, spread=None, bits=None, group_size=None):
        plain = super().matrix(outputs, inputs, spread, *next(self._formats))
        if plain.bits > 8:
            return plain
        values, scales, *offsets = map(self.weights.read, plain.tensors)
        signs = self.random.choice(np.float16([-1, 1]), scales.shape)
        signs[9::10] = 0
        if plain.bits == 8:
            is_least = (self.random.random(scales.shape) < 0.05).repeat(plain.group_size, axis=1)
            values[:, :inputs][is_least[:, :inputs]] = -128
        scales = np.where(self.random.random(scales.shape) < 0.1, 0, scales)
        per_group = [self.tensor(some * signs) for some in (scales, *offsets)]
        return Matrix(plain.bits, plain.group_size, inputs, self.tensor(values), *per_group)


def every_matrix(folder, formats, routing):
    """The experts come first, so that no rounding can change their choice."""
    model = ImportedModel(folder, formats).add_shared_direction()
    return model.add_experts(EXPERTS[routing], share=0.4).add_mlp().finish()


def mixed(folder, seed):
    """Each matrix has another format than the one before it."""
    formats = np.random.default_rng(seed).permutation(FORMATS).tolist()
    model = ImportedModel(folder, formats).add_shared_direction()
    model.add_experts(list(EXPERTS.values())[seed % 2], share=0.4)
    return model.add_attention().add_mlp().finish()


def assert_passes_the_check_of_a_build(model, builder):
    """With a manifest that says int4, although only some of its matrices are."""
    tokens = list(range(24))
    logits = run_graph(model.graph, model.weights, tokens)
    known = record_known_answer(model.graph, model.weights, tokens, logits)
    with contextlib.closing(model.open(builder, CHECK_CONTEXT)) as backend:
        check_build(backend, builder, SimpleNamespace(weights="int4", known_answer=known))


def with_int8_activations(x, matrix, weights):
    """The product with activations rounded as docs/quantisation.md says, in float64."""
    if matrix.bits > 8:
        return product(x, matrix, weights)
    size = matrix.group_size if matrix.bits == 4 else 32
    blocks = np.pad(x, [(0, 0), (0, -x.shape[1] % size)]).reshape(len(x), -1, size)
    bounds = np.abs(blocks).max(-1, keepdims=True)
    if matrix.bits == 8:
        fours = blocks.reshape(*blocks.shape[:2], 2, 8, 2)
        sides = [np.maximum(sign * fours, 0).sum((2, 4)) for sign in (1, -1)]
        bounds = np.maximum(*sides).max(-1, keepdims=True) * 127 / 126
    rounded = np.round(blocks * (127 / np.maximum(bounds, 1e-30, dtype=np.float64))) * bounds / 127
    rounded = rounded.reshape(len(x), -1)[:, : x.shape[1]]
    return rounded @ weights.dequantise(matrix).astype(np.float64).T
