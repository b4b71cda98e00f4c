"""The decoding loop. Plain decoding is the same loop with trees of one row."""

import time
from collections.abc import Callable, Sequence

from edgespec.backends.base import Backend
from edgespec.decoding.caller import OWNER, Caller
from edgespec.decoding.generation import Generation
from edgespec.decoding.joint_cache import JointCache
from edgespec.decoding.logits_processor import TokenLogprob
from edgespec.decoding.prefix_cache import PrefixCache
from edgespec.decoding.transcribing import transcribe
from edgespec.decoding.tree_size import TreeSizer
from edgespec.drafters.base import Drafter, check_draft
from edgespec.drafters.transcript import Transcript
from edgespec.heads.base import DraftHead
from edgespec.sampling import Sampling
from edgespec.tree import NO_STATES, StateRows, Tree


class Decoder:
    """Owns a backend's KV cache and a drafter, and serves one answer at a time."""

    def __init__(
        self,
        backend: Backend,
        drafter: Drafter,
        sizer: TreeSizer,
        prefix_bytes: int = 0,
        head: DraftHead | None = None,
    ) -> None:
        """`head` is the one that its drafters use, whose cache follows the backend's."""
        self.backend, self._head = backend, head
        self._caches = JointCache([backend, *(head.caches if head else ())])
        self.prefixes = PrefixCache(self._caches, prefix_bytes)
        self.drafter = drafter
        self.sizer = sizer
        #: The tokens whose keys and values the backend holds. An interrupt may leave it with more.
        self.cached: list[int] = []
        self._holder = OWNER.name
        #: The generation that `step` can continue.
        self.current: Generation | None = None

    def step(self, generation: Generation) -> None:
        """Adds one or more tokens to the current answer."""
        self.current = None
        known = len(generation.history)
        budget, self.drafter.step_seconds = self.sizer.rows_to_draft(), self.sizer.step_seconds
        start = time.perf_counter()
        draft = self.drafter.draft(budget)
        check_draft(draft, generation.history[-1], budget, self.backend.vocab_size)
        draft = draft.cut_to(generation.room)
        tree = self.sizer.rows_to_verify(draft)
        states, drafted = self._states(len(tree)), time.perf_counter()
        predictions = self.backend.verify(tree, generation.rule(), states)
        self.sizer.learn_time(len(tree), time.perf_counter() - drafted, drafted - start)
        path = self._accept(tree, generation)
        chosen = generation.history[known:]
        self._keep(path, [tree.tokens[row] for row in path], chosen)

        if chosen:
            self.drafter.observe(tree, predictions)
            self.drafter.extend(chosen)
            self.sizer.learn(draft, chosen)
        self.current = generation

    def _accept(self, tree: Tree, generation: Generation) -> list[int]:
        """Chooses as plain decoding would, for as long as the tree has a row for the choice."""
        path = [0]
        while True:
            drafted = tree.children(path[-1]) if generation.cactus_delta else ()
            token = self._choose(path[-1], generation, drafted)
            child = tree.child(path[-1], token)
            if child is None or generation.finish_reason:
                return path
            path.append(child)

    def start(
        self, generation: Generation, cancelled: Callable[[], bool], caller: Caller = OWNER
    ) -> int:
        """Computes what the cache lacks of the answer's history, and adds one token.

        Returns the number of tokens that were in the cache already.
        """
        self.current = None
        history = generation.history
        # Cached rows are not observed, so an earlier request would shape the drafts, and the text.
        may_reuse = not (generation.cactus_delta and (self.drafter.observes_prompt or self._head))
        # The last token is always computed, for its logits.
        reused = self._reuse(history[:-1] if may_reuse else [], caller)
        # Under Cactus, a draft that knew the noise would break the bound on the divergence.
        self.drafter.sampling = Sampling() if generation.cactus_delta else generation.sampling
        self.drafter.begin(history)
        self.sizer.begin()

        end = len(history)
        first_predicted = end - self._predicted_rows(end)
        for start in range(reused, end, self.backend.prefill_rows):
            if cancelled():
                return reused
            chunk = history[start : start + self.backend.prefill_rows]
            is_last = start + len(chunk) == end
            first_logit_row = min(max(first_predicted - start, 0), len(chunk))
            rule = generation.rule() if is_last else None
            predictions = self.backend.prefill(
                chunk, first_logit_row, rule, self._states(len(chunk))
            )
            self.drafter.observe_prompt(
                start + first_logit_row, chunk[first_logit_row:], predictions
            )
            if is_last:
                self.drafter.extend([self._choose(len(chunk) - 1, generation)])
            self._keep(range(len(chunk)), chunk, history[start + 1 : start + 1 + len(chunk)])
        if self._head:
            # Now, or the first draft would seem to take long.
            self._head.catch_up(leaving=1)
        self.current = generation
        return reused

    def forget(self) -> None:
        """The next answer reuses nothing of the KV cache."""
        self.cached, self.current = [], None
        self.prefixes.clear()

    def close(self) -> None:
        self.backend.close()
        self.prefixes = PrefixCache(self.backend, 0)

    def transcribe(self, prompt: list[int], answer: list[int]) -> Transcript:
        self.forget()
        self._holder = OWNER.name
        transcript = transcribe(self.backend, prompt + answer, len(prompt))
        # A head has not seen these rows.
        self.cached = [] if self._head else list(transcript.tokens)
        return transcript

    def _reuse(self, wanted: list[int], caller: Caller) -> int:
        head, held, self.cached = self._head, self.cached, []
        if head and held:
            if self.prefixes.bytes or self._holder == caller.name:
                head.catch_up()
            held = held[: head.length]
        reused = self.prefixes.switch(held, self._holder, wanted, caller)
        if head:
            # A head's last row may be paired with another next token, and its state is gone.
            reused = max(reused - 1, 0)
            self._caches.rewind(reused)
            head.restart(reused)
        self._holder, self.cached = caller.name, wanted[:reused]
        return reused

    def _states(self, rows: int) -> StateRows:
        return self._head.place(rows) if self._head else NO_STATES

    def _predicted_rows(self, prompt_rows: int) -> int:
        """Each costs a row of the head."""
        if not self.drafter.observes_prompt:
            return 1
        return self.drafter.enough_prompt_rows or prompt_rows

    def _choose(self, row: int, generation: Generation, drafted: Sequence[int] = ()) -> int:
        backend, wants_logprob = self.backend, generation.top_logprobs is not None
        backend.check_finite(row)
        token = backend.chosen(row)
        if generation.constraint and generation.constraint.forced:
            token = generation.constraint.forced[0]
        elif token is None:
            token = backend.choose(
                row,
                generation.sampling,
                len(generation.history),
                generation.penalised,
                drafted,
                generation.cactus_delta,
                generation.logits_processor.apply(backend.logits(row))
                if generation.logits_processor
                else None,
            )
        count = generation.top_logprobs or 0
        generation.add(
            token, TokenLogprob.of(token, backend.logits(row), count) if wants_logprob else None
        )
        return token

    def _keep(self, path: Sequence[int], tokens: list[int], following: list[int]) -> None:
        self.backend.keep(path)
        if self._head:
            self._head.commit(path, following)
        self.cached += tokens
