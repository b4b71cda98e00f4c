"""A model that says what a test wants, as far as the grammar lets it."""

import numpy as np

from tests.support.wrapping import Wrapper


class ScriptedBackend(Wrapper):
    """`script()` gives the text, or None. An answer is whatever follows the last prefill."""

    def __init__(self, target, script):
        super().__init__(target.backend)
        self._tokenizer, self._end_ids = target.tokenizer, target.manifest.end_ids
        self._script, self._kept, self._tree = script, [], None

    def prefill(self, *arguments, **options):
        self._kept, self._tree = [], None
        return self.inner.prefill(*arguments, **options)

    def verify(self, tree, *arguments, **options):
        self._tree = tree
        return self.inner.verify(tree, *arguments, **options)

    def keep(self, path):
        self._kept += [self._tree.tokens[row] for row in path] if self._tree else []
        self.inner.keep(path)

    def choose(
        self, row, sampling, position, penalised, drafted=(), cactus_delta=0.0, changed_logits=None
    ):
        own = self.inner.choose(
            row, sampling, position, penalised, drafted, cactus_delta, changed_logits
        )
        text, tree, spell = self._script(), self._tree, self._tokenizer.spell
        if text is None:
            return own
        said = spell(self._kept + [tree.tokens[r] for r in tree.path_to(row)] if tree else [])
        if not text.startswith(said):
            return own
        # A grammar gives minus infinity to what it forbids.
        logits = self.logits(row) if changed_logits is None else changed_logits
        pieces = {token: spell([token]) for token in np.flatnonzero(logits > -np.inf).tolist()}
        rest = text[len(said) :]
        fitting = [t for t, piece in pieces.items() if piece and rest.startswith(piece)]
        fitting = fitting or [t for t in self._end_ids if t in pieces and not rest]
        return max(fitting, key=lambda t: len(pieces[t]), default=own)
