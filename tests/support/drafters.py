"""Drafters that know the answer, or part of it."""

import numpy as np

from edgespec.drafters.base import Drafter
from edgespec.tree import TOP_K, Predictions, Tree
from tests.support.graphs import random_tree


class ScriptedDrafter(Drafter):
    """Proposes `script` as a chain, by position in the answer, whatever was accepted so far."""

    name = "scripted"

    def __init__(self, script):
        self.script = script

    def begin(self, history):
        self.root, self.position = history[-1], 0

    def extend(self, tokens):
        self.root, self.position = tokens[-1], self.position + len(tokens)

    def draft(self, budget):
        return Tree.chain([self.root, *self.script[self.position :][: budget - 1]])


class RandomTreeDrafter(ScriptedDrafter):
    """Trees of random size, shape and tokens. `script` lies along a random path of each."""

    name = "random-trees"

    def __init__(self, script, vocab_size):
        super().__init__(script)
        self.vocab_size = vocab_size
        self.random = np.random.default_rng(0)

    def draft(self, budget):
        tree = random_tree(self.random, int(self.random.integers(1, budget + 1)), self.vocab_size)
        path = tree.path_to(int(self.random.integers(len(tree))))
        for row, token in zip(path, [self.root, *self.script[self.position :]], strict=False):
            tree.tokens[row] = token
        return tree


def paths(tree):
    """The tokens below the root, for every other row."""
    return {tuple(tree.tokens[r] for r in tree.path_to(row)[1:]) for row in range(1, len(tree))}


def predicting(best_ids):
    """Each row ranks its id first, and then the seven after it."""
    ids = np.add.outer(np.int32(best_ids), np.arange(TOP_K, dtype=np.int32))
    shares = np.float32([0.8, 0.1, 0.04, 0.02, 0.01, 0.005, 0.002, 0.001])
    return Predictions(ids, np.tile(shares, (len(ids), 1)))
