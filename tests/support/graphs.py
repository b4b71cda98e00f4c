"""Random graphs, built straight from the operators, and random trees."""

import io

import numpy as np

from edgespec.backends.cpu.backend import CpuBackend
from edgespec.backends.cpu.packing import CpuPacker
from edgespec.backends.plan import make_plan
from edgespec.bundle import reference
from edgespec.bundle.operators import Embed, Graph, Head, Linear, TreeAttention, check_graph
from edgespec.bundle.tensors import Matrix, WeightFile, WeightWriter, pack_nibbles
from edgespec.tree import Tree

VOCAB_SIZE = 83


class RandomModel:
    """No size is a multiple of a panel, a block or a group."""

    def __init__(self, folder, bits, group_size=32, hidden=45):
        self.bits, self.group_size, self.hidden = bits, group_size, hidden
        self.random = np.random.default_rng(bits + group_size)
        self.writer = WeightWriter(folder / "weights.bin")
        self.weights = WeightFile(self.writer.path)
        self.operators = [Embed("x0", self.matrix(VOCAB_SIZE, hidden, spread=1))]

    def tensor(self, array):
        return self.writer.write(f"at{self.writer.path.stat().st_size}", array)

    def vector(self, length, mean=1.0):
        return self.tensor(self.random.normal(mean, 0.3, length).astype(np.float32))

    def matrix(self, outputs, inputs, spread=None):
        spread = spread or inputs**-0.5
        groups = -(-inputs // self.group_size)
        shape = (outputs, groups * self.group_size)
        present = np.arange(shape[1]) < inputs
        sizes = self.random.uniform(0.5, 1.5, (outputs, groups)) * spread
        if self.bits == 8:
            values = (self.random.integers(-128, 128, shape) * present).astype(np.int8)
            arrays = [values, (sizes / 74).astype(np.float16)]
        elif self.bits == 4:
            nibbles = (self.random.integers(0, 16, shape) * present).astype(np.uint8)
            offsets = -sizes * self.random.uniform(1.4, 1.8, sizes.shape)
            arrays = [
                pack_nibbles(nibbles),
                *(a.astype(np.float16) for a in (sizes / 4.6, offsets)),
            ]
        else:
            arrays = [(self.random.normal(0, spread, shape) * present).astype(f"float{self.bits}")]
        return Matrix(self.bits, self.group_size, inputs, *map(self.tensor, arrays))

    def _add(self, kind, *arguments, **options):
        source, output = self.operators[-1].output, f"x{len(self.operators)}"
        self.operators.append(kind(source, output, *arguments, **options))

    def _expand(self, outputs, spread=None, **options):
        matrix, norm = self.matrix(outputs, self.hidden, spread), self.vector(self.hidden)
        self._add(Linear, matrix, norm, 1e-5, bias=self.vector(outputs, 0), **options)

    def add_mlp(self, inner=147):
        stream = self.operators[-1].output
        self._expand(2 * inner, swiglu=True)
        self._add(Linear, self.matrix(self.hidden, inner), residual=stream)
        return self

    def add_attention(self, heads=6, kv_heads=2, head_dim=20, qk_norm=False, spread=None):
        stream = self.operators[-1].output
        self._expand((heads + 2 * kv_heads) * head_dim, spread)
        frequencies = self.tensor(np.geomspace(1, 1e-3, head_dim // 2).astype(np.float32))
        norms = [self.vector(head_dim) if qk_norm else None for _ in "qk"]
        self._add(
            TreeAttention, heads, kv_heads, head_dim, head_dim**-0.5, frequencies, *norms, 1e-5
        )
        self._add(Linear, self.matrix(self.hidden, heads * head_dim), residual=stream)
        return self

    def finish(self, head=None):
        head = head or self.matrix(VOCAB_SIZE, self.hidden)
        last = Head(self.operators[-1].output, head, self.vector(self.hidden), 1e-5)
        self.graph = Graph((*self.operators, last), 32 if self.bits == 32 else 16)
        check_graph(self.graph)
        return self

    def packed(self):
        file = io.BytesIO()
        plan = make_plan(self.graph, CpuPacker(self.weights, file))
        return plan.records, np.frombuffer(file.getvalue(), np.uint8)

    def backend(self, isa, threads=1, context=700):
        bits = self.graph.cache_bits
        return CpuBackend(
            *self.packed(), cache_bits=bits, isa=isa, threads=threads, context=context
        )

    def reference(self, context, tree, multiply=reference.product):
        """The logits of the tree's rows."""
        parents = [*range(-1, len(context) - 1), *(len(context) + p for p in tree.parents)]
        logits = reference.run_graph(
            self.graph, self.weights, [*context, *tree.tokens], parents, multiply
        )
        return logits[len(context) :]


def random_tokens(random, count, vocab_size=VOCAB_SIZE):
    return random.integers(vocab_size, size=count).tolist()


def random_tree(random, rows, vocab_size=VOCAB_SIZE):
    """From bushy to nearly a chain."""
    reach = int(random.choice([2, 4, 64]))
    parents = [-1, *(int(random.integers(max(0, row - reach), row)) for row in range(1, rows))]
    return Tree(random_tokens(random, rows, vocab_size), parents)


def all_logits(backend, tree):
    backend.verify(tree)
    return np.stack([backend.logits(row) for row in range(len(tree))])


def relative_error(actual, expected):
    """Of the worst row."""
    return (np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)).max()
