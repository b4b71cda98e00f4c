import heapq
import math

from edgespec.drafters.guesser import HeadDrafter
from edgespec.tree import Tree


class DFlash(HeadDrafter):
    """DDTree: the likeliest paths through the slots of one DFlash or DSpark block."""

    name = "dflash"
    head_methods = ("dflash",)
    sizing = "chances"

    def _grow(self, budget: int, levels: int) -> Tree:
        tokens, parents, chances = list[int](), list[int](), list[float]()
        # The surprise, the depth, the parent's row here and in the head's tree, and the token.
        offers, expanded = [(0.0, 0, -1, -1, self.history[-1])], 0
        while offers and len(tokens) < budget:
            surprise, depth, parent, guessed_parent, token = heapq.heappop(offers)
            if depth < levels and len(tokens) + 1 < budget:
                for child, score in self._guess([guessed_parent], [token], [depth])[0]:
                    heapq.heappush(
                        offers, (surprise - score, depth + 1, len(tokens), expanded, child)
                    )
                expanded += 1
            tokens.append(token)
            parents.append(parent)
            chances.append(math.exp(-surprise))
        return Tree(tokens, parents, chances)
