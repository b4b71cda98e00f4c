"""One request: drives the decoder and keeps the time."""

import statistics
import time
from collections.abc import Callable

from edgespec.decoding.answer import Answer, Result
from edgespec.decoding.loop import Decoder
from edgespec.decoding.tree_size import TreeSizer
from edgespec.drafters.base import Drafter


class Request:
    def __init__(
        self,
        decoder: Decoder,
        answer: Answer,
        cancelled: Callable[[], bool],
        drafter: Drafter,
        sizer: TreeSizer,
    ) -> None:
        self._drafter, self._sizer = drafter, sizer
        self.answer = answer
        self._decoder = decoder
        self._cancelled = cancelled
        self._cached_tokens = 0
        self._steps = 0
        self._expert_shares: list[float] = []
        self._first_token_s: float | None = None
        # Only our own time counts, not what a slow reader takes between chunks.
        self._decode_s = 0.0

    def advance(self) -> None:
        """One step, or the prefill before it."""
        decoder, answer = self._decoder, self.answer
        start, chosen = time.perf_counter(), answer.chosen
        if not self._cancelled():
            if decoder.current is answer:
                decoder.step(answer)
                if decoder.backend.experts:
                    self._expert_shares.append(
                        decoder.backend.experts_read() / decoder.backend.experts
                    )
            else:
                # Also after another request took the cache. Rows are exact, so the answer is too.
                decoder.drafter, decoder.sizer = self._drafter, self._sizer
                reused = decoder.start(answer, self._cancelled)
                self._cached_tokens = self._cached_tokens if chosen else reused
        elapsed = time.perf_counter() - start
        if answer.chosen == chosen:
            answer.finish("cancelled")
        elif chosen == 0:
            self._first_token_s = elapsed
        else:
            self._steps += 1
            self._decode_s += elapsed

    def result(self) -> Result:
        answer = self.answer
        token_ids = answer.history[answer.prompt_tokens :]
        decoded = answer.chosen - 1
        return Result(
            text=answer.text,
            token_ids=token_ids,
            finish_reason=answer.finish_reason or "cancelled",
            prompt_tokens=answer.prompt_tokens,
            cached_tokens=self._cached_tokens,
            new_tokens=len(token_ids),
            steps=self._steps,
            mean_accepted=decoded / self._steps if self._steps else 1.0,
            ttft_s=self._first_token_s,
            decode_tokens_per_s=decoded / self._decode_s if self._steps else None,
            backend=self._decoder.backend.name,
            drafter=self._drafter.name,
            seed=answer.sampling.seed if answer.sampling.temperature else None,
            expert_share=statistics.fmean(self._expert_shares) if self._expert_shares else None,
        )
