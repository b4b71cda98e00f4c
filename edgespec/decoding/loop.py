"""The decoding loop. Plain decoding is the same loop with trees of one row."""

import time
from collections.abc import Sequence
from dataclasses import replace

from edgespec.backends.base import Backend
from edgespec.decoding.caller import OWNER, Caller
from edgespec.decoding.generation import Generation
from edgespec.decoding.image_feed import ImageFeed
from edgespec.decoding.joint_cache import JointCache
from edgespec.decoding.logits_processor import TokenLogprob
from edgespec.decoding.prefix_cache import PrefixCache
from edgespec.decoding.snapshots import snapshot_places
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
        images: ImageFeed | None = None,
    ) -> None:
        """`head` is the one that its drafters use, whose cache follows the backend's."""
        self.backend, self._head, self.images = backend, head, images
        self._caches = JointCache([backend, *(head.caches if head else ())])
        self.prefixes = PrefixCache(self._caches, prefix_bytes)
        self.drafter = drafter
        self.sizer = sizer
        #: The tokens whose keys and values the backend holds, with `Generation.keys` for images. An
        #: interrupt may leave it with more.
        self.cached: list[int] = []
        self._holder = OWNER.name
        #: The generation that `prefill` or `step` can continue.
        self.current: Generation | None = None
        #: Those that lost the cache before their end, each with the rows that it had.
        self._interrupted: dict[Generation, int] = {}
        #: Of the current prompt, the first row whose prediction the drafter is to see.
        self._first_predicted = 0
        self._is_recurrent = backend.snapshot_bytes() > 0
        #: The lengths at which its prefill has yet to take a snapshot, in order.
        self._snapshots_due: list[int] = []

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
        given = self.images.after(generation.tiles, len(tree)) if self.images else NO_STATES
        states, drafted = self._states(len(tree), given), time.perf_counter()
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

    def start(self, generation: Generation, caller: Caller = OWNER) -> int:
        """Gives the cache to a new or an interrupted answer, and keeps the one that loses it.

        Returns the number of its tokens that are in the cache already.
        """
        history, computed = generation.keys, self._interrupted.get(generation, 0)
        # Cached rows are not observed, so an earlier request would shape the drafts, and the text.
        may_reuse = not (generation.cactus_delta and (self.drafter.observes_prompt or self._head))
        # The last token is always computed, for its logits.
        reused = self._reuse(history[:-1] if may_reuse or computed else [], caller, generation)
        # Under Cactus the drafter is this answer's alone, and must not notice an interruption.
        if not (generation.cactus_delta and (computed or generation.chosen)):
            # There, too, a draft that knew the noise would break the bound on the divergence.
            self.drafter.sampling = Sampling() if generation.cactus_delta else generation.sampling
            self.drafter.image_rows = sum(len(tile.keys) for tile in generation.tiles)
            self.drafter.begin(generation.text_history)
            self.sizer.begin()
        end = len(history)
        predicted = 0 if generation.chosen else self._predicted_rows(end)
        self._first_predicted = max(end - predicted, computed, *(t.end for t in generation.tiles))
        if self._is_recurrent:
            ends = generation.message_ends()
            # After the token that closes it.
            image_end = max((tile.end + 1 for tile in generation.tiles), default=0)
            self._snapshots_due = snapshot_places(reused, ends, self.prefixes.reach, end, image_end)
        self.current = generation
        return reused

    def rows_to_prefill(self, generation: Generation) -> int:
        """Of the current answer. Once it has a token, its newest is the root of the next step."""
        return len(generation.history) - bool(generation.chosen) - len(self.cached)

    def prefill(self, generation: Generation, most_rows: int | None = None) -> None:
        """Computes one chunk of the current answer's history. A prompt's last adds a token."""
        self.current = None
        history, start = generation.history, len(self.cached)
        most_rows = min(most_rows or self.backend.prefill_rows, self.backend.prefill_rows)
        most_rows = min([most_rows, *(due - start for due in self._snapshots_due)])
        end = start + min(most_rows, self.rows_to_prefill(generation))
        chunk, given = self._chunk(generation, start, end)
        end = start + len(chunk)
        is_last = end == len(history)
        first_logit_row = min(max(self._first_predicted - start, 0), len(chunk))
        rule = generation.rule() if is_last else None
        states = self._states(len(chunk), given)
        predictions = self.backend.prefill(chunk, first_logit_row, rule, states)
        if not generation.chosen:
            in_text = max(start + first_logit_row - self.drafter.image_rows, 0)
            self.drafter.observe_prompt(in_text, chunk[first_logit_row:], predictions)
        if is_last:
            self.drafter.extend([self._choose(len(chunk) - 1, generation)])
        self._keep(range(len(chunk)), generation.keys[start:end], history[start + 1 : end + 1])
        if end in self._snapshots_due:
            self._snapshots_due.remove(end)
            self.prefixes.take_snapshot(self.cached, self._holder)
        if self._head and not self.rows_to_prefill(generation):
            # Now, or the first draft would seem to take long.
            self._head.catch_up(leaving=1)
        self.current = generation

    def _chunk(self, generation: Generation, start: int, end: int) -> tuple[list[int], StateRows]:
        """Its tokens, and the hidden states that they read. An image may move its end."""
        if not generation.tiles:
            return generation.history[start:end], NO_STATES
        assert self.images
        end = self.images.chunk_end(generation.tiles, start, end, self._holder)
        return self.images.give(
            generation.tiles, start, generation.history[start:end], self._holder
        )

    def pin(self, tokens: list[int]) -> None:
        """Computes a start of prompts that every caller may reuse, and that is never evicted."""
        for start in range(self._reuse(tokens, OWNER), len(tokens), self.backend.prefill_rows):
            chunk = tokens[start : start + self.backend.prefill_rows]
            self.backend.prefill(chunk, len(chunk), None, self._states(len(chunk)))
            self._keep(range(len(chunk)), chunk, tokens[start + 1 : start + 1 + len(chunk)])
        if self._head:
            self._head.catch_up()
        self.prefixes.pin(tuple(tokens), tokens)

    def forget(self) -> None:
        """The next answer reuses nothing of the KV cache, but for warm prompts."""
        self.cached, self.current = [], None
        self.prefixes.clear()
        if self.images:
            self.images.encoder.clear()

    def close(self) -> None:
        self.backend.close()
        self.prefixes.close()

    def transcribe(self, prompt: list[int], answer: list[int]) -> Transcript:
        self.forget()
        self._holder = OWNER.name
        transcript = transcribe(self.backend, prompt + answer, len(prompt))
        # A head has not seen these rows.
        self.cached = [] if self._head else list(transcript.tokens)
        return transcript

    def _reuse(self, wanted: list[int], caller: Caller, resumed: Generation | None = None) -> int:
        head, held, self.cached = self._head, self.cached, []
        leaving, self.current = self.current, None
        for ended in [each for each in self._interrupted if each.finish_reason]:
            del self._interrupted[ended]
            self.prefixes.release(ended)
        interrupted = leaving if leaving and not leaving.finish_reason else None
        if interrupted:
            self._interrupted[interrupted] = len(held)
        if head and held:
            is_wanted = self.prefixes.bytes or self._holder == caller.name or interrupted
            held = held[: head.length] if is_wanted else []
            if held:
                head.catch_up()
        reused = self.prefixes.switch(
            held, self._holder, wanted, caller, interrupted=interrupted, resumed=resumed
        )
        if resumed:
            self._interrupted.pop(resumed, None)
        if head:
            # A head's last row may be paired with another next token, and its state is gone.
            # A recurrent model cannot step back, so there the head may have one stale key.
            reused = self._caches.rewind(reused if self._is_recurrent else max(reused - 1, 0))
            head.restart(reused)
        self._holder, self.cached = caller.name, wanted[:reused]
        return reused

    def _states(self, rows: int, given: StateRows = NO_STATES) -> StateRows:
        return (
            replace(given, destination=self._head.place(rows).destination) if self._head else given
        )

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
