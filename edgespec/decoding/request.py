"""One request: drives the decoder and keeps the time."""

import contextlib
import statistics
import time
from collections.abc import Callable
from ctypes import c_int32

from edgespec.decoding.caller import Caller
from edgespec.decoding.generation import Generation
from edgespec.decoding.grammar_drafter import GrammarDrafter
from edgespec.decoding.lessons import RecordingDrafter
from edgespec.decoding.loop import Decoder
from edgespec.decoding.results import Result
from edgespec.decoding.speculators import Speculator, Speculators
from edgespec.device.monitor import Watch
from edgespec.device.pacing import Pacer
from edgespec.native.binding import PreemptedError

_PAUSE_PIECE_S = 0.05


class Request:
    def __init__(
        self,
        decoder: Decoder,
        generation: Generation,
        caller: Caller,
        cancelled: Callable[[], bool],
        pacer: Pacer,
        speculators: Speculators,
        drafter_name: str,
        chunk_rows: int | None = None,
        preempting: c_int32 | None = None,
    ) -> None:
        self._speculators, self._drafter_name = speculators, drafter_name
        self._speculator: Speculator | None = None
        self._chunk_rows = chunk_rows
        # Under Cactus, a draft that is made twice could change the text.
        self._preempting = None if generation.cactus_delta else preempting
        self._was_preempted = False
        self.generation, self._caller = generation, caller
        self._decoder = decoder
        self._cancelled, self._pacer = cancelled, pacer
        self._cached_tokens = 0
        self._steps = 0
        self._expert_shares: list[float] = []
        self._first_token_s: float | None = None
        # Only our own time counts, not what a slow reader takes between chunks.
        self._prefill_s = self._decode_s = 0.0
        self._working_since = self._unpaced_s = 0.0

    def advance(self) -> None:
        """One step, or one chunk of the prefill."""
        decoder, generation = self._decoder, self.generation
        start, chosen = time.perf_counter(), generation.chosen
        self._working_since = start - self._unpaced_s
        if self._must_stop():
            generation.finish("cancelled")
            return
        # A drafter whose draft was not verified begins again.
        if decoder.current is not generation or self._was_preempted:
            self._take_decoder()
        self._was_preempted, flag = False, self._preempting
        try:
            with contextlib.nullcontext() if flag is None else decoder.backend.preemptible(flag):
                self._compute()
        except PreemptedError:
            decoder.current, self._was_preempted = generation, True
        end = time.perf_counter()
        self._unpaced_s = end - self._working_since
        if chosen:
            self._decode_s += end - start
        else:
            self._prefill_s += end - start
            self._first_token_s = self._prefill_s if generation.chosen else None

    def _compute(self) -> None:
        decoder, generation = self._decoder, self.generation
        if decoder.rows_to_prefill(generation):
            decoder.prefill(generation, self._chunk_rows)
        else:
            decoder.step(generation)
            self._steps += 1
            if decoder.backend.experts:
                self._expert_shares.append(decoder.backend.experts_read() / decoder.backend.experts)

    def _take_decoder(self) -> None:
        """Also after another request took the cache. Rows are exact, so the answer is too."""
        decoder, is_first = self._decoder, self._speculator is None
        self._speculators.turn_to(self._caller.name)
        # Only now, so that making a drafter counts as this answer's time.
        self._speculator = self._speculator or self._choose_speculator()
        decoder.drafter, decoder.sizer = self._speculator
        reused = decoder.start(self.generation, self._caller)
        self._cached_tokens = reused if is_first else self._cached_tokens

    def _choose_speculator(self) -> Speculator:
        generation, speculators = self.generation, self._speculators
        # Under Cactus the draft steers the text, so one visitor's words must not reach another's.
        is_alone = generation.cactus_delta or self._caller.is_passing
        drafter, sizer = (
            speculators.for_one_answer() if is_alone else speculators.of(self._caller.name)
        )
        is_recorded = speculators.lessons and drafter.learns and not is_alone
        if generation.constraint and drafter.most_rows > 1:
            drafter = GrammarDrafter(drafter, generation.constraint)
        return RecordingDrafter(drafter) if is_recorded else drafter, sizer

    def end(self) -> None:
        """Also for a stream that was left, whose keys and values then need not be kept."""
        generation, lessons, caller = self.generation, self._speculators.lessons, self._caller.name
        generation.finish_reason = generation.finish_reason or "cancelled"
        drafter = self._speculator and self._speculator[0]
        if lessons and caller is not None and isinstance(drafter, RecordingDrafter):
            prompt_tokens = generation.prompt_tokens - drafter.image_rows
            transcript = drafter.transcript(generation.text_history, prompt_tokens)
            if transcript and generation.finish_reason != "error":
                lessons.add(caller, transcript)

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
            dropped_messages=generation.dropped_messages,
            **vars(conditions),
        )
