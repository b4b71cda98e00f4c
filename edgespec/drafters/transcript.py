"""An answer as the target computed it, from which any drafter can learn afterwards."""

from dataclasses import dataclass

from edgespec.drafters.base import Drafter
from edgespec.sampling import Sampling
from edgespec.tree import MAX_TREE_ROWS, Predictions, Tree

# Few enough that a drafter has indexed nearly all the text before each row.
_ROWS_AT_A_TIME = MAX_TREE_ROWS // 4
_GREEDY = Sampling()


@dataclass(frozen=True)
class Transcript:
    tokens: list[int]
    prompt_tokens: int
    #: After each token.
    predictions: Predictions

    def teach(
        self, drafter: Drafter, sampling: Sampling = _GREEDY, rows: int = _ROWS_AT_A_TIME
    ) -> None:
        tokens, known = self.tokens, self.prompt_tokens
        drafter.sampling = sampling
        drafter.begin(tokens[:known])
        drafter.observe_prompt(0, tokens[:known], self.predictions.rows(0, known))
        drafter.extend(tokens[known : known + 1])
        for start in range(known, len(tokens) - 1, rows):
            stop = min(start + rows, len(tokens) - 1)
            drafter.observe(Tree.chain(tokens[start:stop]), self.predictions.rows(start, stop))
            drafter.extend(tokens[start + 1 : stop + 1])
