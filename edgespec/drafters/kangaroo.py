import math

from edgespec.drafters.guesser import HeadDrafter
from edgespec.tree import Tree

_MOST_TOKENS = 6
_SURE_ENOUGH = math.log(0.6)


class Kangaroo(HeadDrafter):
    """A chain that ends with its first doubtful token (Liu et al., 2024)."""

    name = "kangaroo"
    head_methods = ("kangaroo",)
    sizing = "whole"

    def _grow(self, budget: int, levels: int) -> Tree:
        chain = self.history[-1:]
        for depth in range(min(levels, _MOST_TOKENS)):
            token, score = self._guess([depth - 1], chain[-1:], [depth])[0][0]
            chain.append(token)
            if score < _SURE_ENOUGH:
                break
        return Tree.chain(chain)
