"""Draft heads without a network, whose guesses are a function of the text."""

import zlib

import numpy as np

from edgespec.drafters.guesser import Guesser
from edgespec.tree import MAX_TREE_ROWS, TOP_K, Predictions


def random_guesses(path, vocab_size=50, sharpness=0.4):
    """Ids and probabilities that depend on the path alone."""
    random = np.random.default_rng(zlib.crc32(bytes(str(list(path)), "ascii")))
    probabilities = -np.sort(-random.dirichlet([sharpness] * (TOP_K + 4)))[:TOP_K]
    return random.permutation(vocab_size)[:TOP_K], probabilities


class FunctionGuesser(Guesser):
    """`function` gets the tokens from the root on. It also checks that it is asked by the rules."""

    method = "function"

    def __init__(self, function=random_guesses, most_levels=8, verifier=None):
        self.function, self.most_levels, self.verifier = function, most_levels, verifier
        self.calls = []

    def levels(self, history_length):
        self.history_length = history_length
        return self.most_levels

    def guess(self, parents, tokens):
        if parents[0] < 0:
            assert len(parents) == 1
            self._paths = []
        paths = [
            (*(self._paths[p] if p >= 0 else ()), t) for p, t in zip(parents, tokens, strict=True)
        ]
        self._paths += paths
        assert len(set(self._paths)) == len(self._paths) <= MAX_TREE_ROWS
        assert max(map(len, paths)) <= self.most_levels
        self.calls.append(paths)
        return _predictions(map(self.function, paths))

    def second_opinion(self, chain):
        return _predictions(self.verifier(tuple(chain[: n + 1])) for n in range(len(chain)))


def _predictions(rows):
    ids, probabilities = zip(*rows, strict=True)
    return Predictions(np.array(ids, np.int32), np.array(probabilities, np.float32))
