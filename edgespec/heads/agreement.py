"""How often a draft head's first guess is the target's best token."""

from collections.abc import Iterable, Sequence

from edgespec.backends.base import Backend
from edgespec.heads.base import DraftHead


def first_guess_agreement(
    target: Backend, head: DraftHead, texts: Iterable[tuple[Sequence[int], int]]
) -> float:
    """Each text comes with the length of its prompt, which is not scored. Empties the caches."""
    agreed = scored = 0
    for tokens, prompt_tokens in texts:
        target.rewind(0)
        head.restart(0)
        end, start = min(len(tokens), target.context) - 1, 0
        while start < end:
            count = min(max(min(prompt_tokens, end) - start, 1), target.prefill_rows)
            is_scored = start >= prompt_tokens and head.levels(start + 1)
            guess = head.guess([-1], [tokens[start]]).ids[0, 0] if is_scored else None
            best = target.prefill(tokens[start : start + count], count - 1, None, head.place(count))
            target.keep(range(count))
            head.commit(range(count), tokens[start + 1 : start + count + 1])
            agreed, scored = agreed + (guess == best.ids[0, 0]), scored + bool(is_scored)
            start += count
    target.rewind(0)
    head.restart(0)
    return int(agreed) / max(scored, 1)
