"""One request: drives the decoder and keeps the time."""

import functools
import statistics
import time
from collections.abc import Callable

from edgespec.decoding.caller import Caller
from edgespec.decoding.generation import Generation
from edgespec.decoding.grammar_drafter import GrammarDrafter
from edgespec.decoding.loop import Decoder
from edgespec.decoding.results import Result
from edgespec.decoding.tree_size import TreeSizer
from edgespec.device.monitor import Watch
from edgespec.device.pacing import Pacer
from edgespec.drafters.base import Drafter

_PAUSE_PIECE_S = 0.05


class Request:
    def __init__(
        self,
        decoder: Decoder,
        generation: Generation,
        caller: Caller,
        cancelled: Callable[[], bool],
        pacer: Pacer,
        speculate: Callable[[], tuple[Drafter, TreeSizer]],
        drafter_name: str,
    ) -> None:
        self._speculate, self._drafter_name = speculate, drafter_name
        self.generation, self._caller = generation, caller
        self._decoder = decoder
        self._cancelled, self._pacer = cancelled, pacer
        self._cached_tokens = 0
        self._steps = 0
        self._expert_shares: list[float] = []
        self._first_token_s: float | None = None
        # Only our own time counts, not what a slow reader takes between chunks.
        self._decode_s = 0.0
        self._working_since = self._unpaced_s = 0.0

    def advance(self) -> None:
        """One step, or the prefill before it."""
        decoder, generation = self._decoder, self.generation
        start, chosen = time.perf_counter(), generation.chosen
        self._working_since = start - self._unpaced_s
        if not self._must_stop():
            if decoder.current is generation:
                decoder.step(generation)
                if decoder.backend.experts:
                    self._expert_shares.append(
                        decoder.backend.experts_read() / decoder.backend.experts
                    )
            else:
                # Also after another request took the cache. Rows are exact, so the answer is too.
                decoder.drafter, decoder.sizer = self._speculation
                reused = decoder.start(generation, self._must_stop, self._caller)
                self._cached_tokens = self._cached_tokens if chosen else reused
        end = time.perf_counter()
        self._unpaced_s = end - self._working_since
        if generation.chosen == chosen:
            generation.finish("cancelled")
        elif chosen == 0:
            self._first_token_s = end - start
        else:
            self._steps += 1
            self._decode_s += end - start

    @functools.cached_property
    def _speculation(self) -> tuple[Drafter, TreeSizer]:
        """At the first step, so that making a drafter counts as this answer's time."""
        (drafter, sizer), grammar = self._speculate(), self.generation.constraint
        if grammar and drafter.most_rows > 1:
            drafter = GrammarDrafter(drafter, grammar)
        return drafter, sizer

    def _must_stop(self) -> bool:
        """Before each step and each chunk of the prefill. A hot machine pauses here."""
        now = time.perf_counter()
        resume = now + self._pacer.pause_after(now - self._working_since)
        while not (is_cancelled := self._cancelled()) and now < resume:
            time.sleep(min(resume - now, _PAUSE_PIECE_S))
            now = time.perf_counter()
        self._working_since = now
        return is_cancelled

    def result(self, watch: Watch) -> Result:
        generation = self.generation
        token_ids = generation.history[generation.prompt_tokens :]
        decoded = generation.chosen - 1
        conditions = watch.conditions(
            (self._first_token_s or 0) + self._decode_s, generation.chosen
        )
        return Result(
            text=generation.parser.content,
            token_ids=token_ids,
            finish_reason=generation.finish_reason or "cancelled",
            prompt_tokens=generation.prompt_tokens,
            cached_tokens=self._cached_tokens,
            new_tokens=len(token_ids),
            steps=self._steps,
            mean_accepted=decoded / self._steps if self._steps else 1.0,
            ttft_s=self._first_token_s,
            decode_tokens_per_s=decoded / self._decode_s if self._steps else None,
            backend=self._decoder.backend.name,
            drafter=self._drafter_name,
            seed=generation.sampling.seed if generation.sampling.temperature else None,
            expert_share=statistics.fmean(self._expert_shares) if self._expert_shares else None,
            reasoning=generation.parser.reasoning,
            tool_calls=generation.parser.tool_calls,
            logprobs=None if generation.top_logprobs is None else generation.logprobs,
            **vars(conditions),
        )
