"""An answer as the target computed it, from which any drafter can learn afterwards."""

from dataclasses import dataclass

from edgespec.drafters.base import Drafter
from edgespec.sampling import Sampling
from edgespec.tree import MAX_TREE_ROWS, Predictions, Tree

# Few enough that a drafter has indexed nearly all the text before each row.
_ROWS_AT_A_TIME = MAX_TREE_ROWS // 4


@dataclass(frozen=True)
class Transcript:
    tokens: list[int]
    prompt_tokens: int
    #: After each token.
    predictions: Predictions

    def teach(self, drafter: Drafter) -> None:
        tokens, known = self.tokens, self.prompt_tokens
        drafter.sampling = Sampling()
        drafter.begin(tokens[:known])
        drafter.observe_prompt(0, tokens[:known], self.predictions.rows(0, known))
        drafter.extend(tokens[known : known + 1])
        for start in range(known, len(tokens) - 1, _ROWS_AT_A_TIME):
            stop = min(start + _ROWS_AT_A_TIME, len(tokens) - 1)
            drafter.observe(Tree.chain(tokens[start:stop]), self.predictions.rows(start, stop))
            drafter.extend(tokens[start + 1 : stop + 1])
