"""An answer as it grows, and when it ends."""

from collections.abc import Collection, Sequence

import numpy as np

from edgespec.decoding.options import AnswerOptions
from edgespec.decoding.results import Chunk, Result
from edgespec.decoding.steering import Steering, TokenLogprob
from edgespec.grammar.constraint import Constraint
from edgespec.sampling import Rule
from edgespec.text.reply import Reply
from edgespec.text.stream import TextStream
from edgespec.text.tokenizer import Tokenizer


class Answer:
    def __init__(
        self,
        prompt: Sequence[int],
        options: AnswerOptions,
        tokenizer: Tokenizer,
        end_ids: Collection[int],
        context: int,
        raw: bool,
        reply: Reply | None = None,
        constraint: Constraint | None = None,
    ) -> None:
        self.history = list(prompt)
        self.prompt_tokens = len(prompt)
        self.sampling, self.cactus_delta = options.sampling, options.cactus_delta
        self.reply, self.constraint = reply or Reply(), constraint
        self.steering = Steering(options, constraint)
        self.top_logprobs = options.logprobs
        self.logprobs: list[TokenLogprob] = []
        self.finish_reason: str | None = None
        #: Tokens chosen so far, an end-of-text token included.
        self.chosen = 0
        #: The distinct ids of the history, if there is a repetition penalty.
        self.penalised = np.unique(np.array(prompt if self._penalises else [], np.int32))
        self._options = options
        self._limit = min(context, len(prompt) + (options.max_tokens or context))
        self._end_ids = end_ids
        self._stream = TextStream(
            tokenizer, options.stop, continuing=prompt if raw else (), shown=self.reply.markers
        )
        self._sent_content = self._sent_reasoning = self._sent_tokens = 0
        self._content_before_last = 0

    @property
    def room(self) -> int:
        return self._limit - len(self.history)

    @property
    def _penalises(self) -> bool:
        return self.sampling.repetition_penalty != 1

    def rule(self) -> Rule | None:
        """For the next step. Cactus also depends on the draft, and is left to the host."""
        if self.cactus_delta:
            return None
        options = self._options
        return Rule(
            self.sampling,
            len(self.history),
            self.penalised,
            options.logit_bias,
            options.presence_penalty,
            options.frequency_penalty,
            self.steering.uses,
            self.constraint.masks_along if self.constraint else None,
            reads_logits=self.top_logprobs is not None,
        )

    def add(self, token: int, logprob: TokenLogprob | None = None) -> None:
        self.chosen += 1
        self._content_before_last = len(self.reply.content)
        if token in self._end_ids:
            self.finish("stop")
            return
        self.history.append(token)
        self.logprobs += [logprob] if logprob else []
        if self._penalises and token not in self.penalised:
            self.penalised = np.append(self.penalised, np.int32(token))
        self.steering.add(token)
        self.reply.add(self._stream.add(token))
        if self.reply.is_calling:
            self._stream.ignore_stop_strings()
        if self._stream.stopped or (self.constraint and self.constraint.is_complete):
            self.finish("stop")
        elif self.room == 0:
            self.finish("length")

    def finish(self, reason: str) -> None:
        self.reply.add(self._stream.finish())
        self.reply.finish()
        self.finish_reason = "tool_calls" if reason == "stop" and self.reply.tool_calls else reason

    def take_chunk(self, result: Result | None = None) -> Chunk:
        """All that was added since the last call, which is one step."""
        reply = self.reply
        chunk = Chunk(
            text=reply.content[self._sent_content :],
            token_ids=self.history[self.prompt_tokens + self._sent_tokens :],
            result=result,
            reasoning=reply.reasoning[self._sent_reasoning :],
            drafted_characters=max(0, self._content_before_last - self._sent_content),
            logprobs=None if self.top_logprobs is None else self.logprobs[self._sent_tokens :],
        )
        self._sent_content, self._sent_reasoning = len(reply.content), len(reply.reasoning)
        self._sent_tokens += len(chunk.token_ids)
        return chunk
