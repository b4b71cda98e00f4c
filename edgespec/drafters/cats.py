"""CATS: a shallow adapter drafts a chain, and a deeper one corrects it before the target does."""

from edgespec.drafters.growing import GrowingTree
from edgespec.drafters.guesser import HeadDrafter
from edgespec.tree import TOP_K, Tree

_STEPS = 5
_MOST_ROWS = 40
_CORRECTION_BONUS = 2.0


class Cats(HeadDrafter):
    name = "cats"
    head_methods = ("cats",)
    sizing = "whole"
    #: The drafter's candidates that count at each place.
    breadth = 1

    def _grow(self, budget: int, levels: int) -> Tree:
        chain, scores = self.history[-1:], [0.0]
        # Each has a score, the row of the chain that it leaves, and its tokens from there.
        branches: list[tuple[float, int, list[int]]] = []
        for row in range(steps := min(levels, _STEPS)):
            (token, score), *others = self._guess([row - 1], chain[-1:], [row])[0][: self.breadth]
            branches += [(scores[row] + each, row, [other]) for other, each in others]
            chain.append(token)
            scores.append(scores[row] + score)

        opinions = self._ranked(self._head.second_opinion(chain[:-1]), range(steps))
        corrections = {
            r: best for r, ((best, _), *_) in enumerate(opinions) if best != chain[r + 1]
        }
        branches += [(scores[r] + _CORRECTION_BONUS, r, [t]) for r, t in corrections.items()]
        if rows := [row for row in corrections if row + 1 < levels]:
            continued = self._guess(rows, [corrections[r] for r in rows], [r + 1 for r in rows])
            for row, guesses in zip(rows, continued, strict=True):
                base = scores[row] + _CORRECTION_BONUS
                branches += [
                    (base + s, row, [corrections[row], t]) for t, s in guesses[: self.breadth]
                ]

        growing = GrowingTree(chain[0], min(budget, _MOST_ROWS))
        growing.add_chain(chain[1:])
        for _, row, tokens in sorted(branches, key=lambda branch: -branch[0]):
            growing.add_chain(chain[1 : row + 1] + tokens)
        return growing.tree


class CatsTree(Cats):
    name = "cats-tree"
    breadth = TOP_K
