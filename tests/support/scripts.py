"""A model that says what a test wants, as far as the grammar lets it."""

import numpy as np

from edgespec.decoding.loop import Decoder

_choose = Decoder._choose


def choosing_from(script):
    """Takes the place of Decoder._choose. `script()` gives the text, or None."""

    def choose(decoder, row, answer, drafted=()):
        text, tokenizer, grammar = script(), answer._stream._tokenizer, answer.constraint
        said = tokenizer.spell(answer.history[answer.prompt_tokens :])
        if text is None or not text.startswith(said) or (grammar and grammar.forced):
            return _choose(decoder, row, answer, drafted)
        allowed = grammar.allowed() if grammar else np.ones(decoder.backend.vocab_size, bool)
        pieces = {int(token): tokenizer.spell([token]) for token in np.flatnonzero(allowed)}
        rest = text[len(said) :]
        fitting = [t for t, piece in pieces.items() if piece and rest.startswith(piece)]
        fitting = fitting or [t for t in answer._end_ids if t in pieces and not rest]
        if not fitting:
            return _choose(decoder, row, answer, drafted)
        token = max(fitting, key=lambda t: len(pieces[t]))
        answer.add(token)
        return token

    return choose
