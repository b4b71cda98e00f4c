"""One generation: its tokens and text as they grow, and when it ends."""

from collections.abc import Collection, Sequence

import numpy as np

from edgespec.decoding.logits_processor import LogitsProcessor, TokenLogprob
from edgespec.decoding.options import GenerationOptions
from edgespec.decoding.results import Chunk, Result
from edgespec.grammar.constraint import Constraint
from edgespec.images.prompt import Tile
from edgespec.sampling import Rule
from edgespec.text.detokenizer import Detokenizer
from edgespec.text.output_parser import OutputParser
from edgespec.text.structure import TextRule
from edgespec.text.tokenizer import Tokenizer


class Generation:
    def __init__(
        self,
        prompt: Sequence[int],
        options: GenerationOptions,
        tokenizer: Tokenizer,
        end_ids: Collection[int],
        context: int,
        raw: bool,
        parser: OutputParser | None = None,
        constraint: Constraint | None = None,
    ) -> None:
        self.history = list(prompt)
        self.prompt_tokens = len(prompt)
        #: Where the prompt has images.
        self.tiles: Sequence[Tile] = ()
        self.sampling, self.cactus_delta = options.sampling, options.cactus_delta
        self.parser, self.constraint = parser or OutputParser(stop=options.stop), constraint
        self.logits_processor = LogitsProcessor(options, constraint)
        self.top_logprobs = options.logprobs
        self.logprobs: list[TokenLogprob] = []
        self.finish_reason: str | None = None
        #: Tokens chosen so far, an end-of-text token included.
        self.chosen = 0
        self.reasoning_tokens = 0
        #: Of the chat, by truncation.
        self.dropped_messages = 0
        #: The distinct ids of the history, if there is a repetition penalty.
        self.penalised = np.array(sorted(set(prompt)) if self._penalises else [], np.int32)
        self._options = options
        self._limit = min(context, len(prompt) + (options.max_tokens or context))
        self._end_ids = end_ids
        self._tokenizer = tokenizer
        # A space at the start counts for a rule, as it does in the middle of a text.
        keeps_space = raw or options.continue_final_message or isinstance(options.schema, TextRule)
        continuing = prompt if keeps_space else ()
        self._detokenizer = Detokenizer(tokenizer, continuing, shown=self.parser.markers)
        self._sent_content = self._sent_reasoning = self._sent_tokens = self._sent_logprobs = 0
        self._content_before_last = 0

    @property
    def room(self) -> int:
        return self._limit - len(self.history)

    def message_ends(self) -> list[int]:
        """The lengths at which a message of the prompt has just ended."""
        prompt = self.history[: self.prompt_tokens]
        return [at + 1 for at, token in enumerate(prompt) if token in self._end_ids]

    @property
    def keys(self) -> list[int]:
        """The history as the caches compare it, in which different images have different rows."""
        keys = list(self.history)
        for tile in self.tiles:
            keys[tile.start : tile.end] = tile.keys
        return keys

    @property
    def text_history(self) -> list[int]:
        """Without the rows of images."""
        tokens = list(self.history)
        for tile in reversed(self.tiles):
            del tokens[tile.start : tile.end]
        return tokens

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
            self.logits_processor.uses,
            self.constraint.masks_along if self.constraint else None,
            reads_logits=self.top_logprobs is not None,
        )

    def add(self, token: int, logprob: TokenLogprob | None = None) -> None:
        self.chosen += 1
        self._content_before_last = len(self.parser.content)
        if token in self._end_ids:
            self.finish("stop")
            return
        self.history.append(token)
        self.logprobs += [logprob] if logprob else []
        if self._penalises and token not in self.penalised:
            self.penalised = np.append(self.penalised, np.int32(token))
        self.logits_processor.add(token)
        stops = self._read(token)
        if self.parser.is_before_answer:
            self.reasoning_tokens = len(self.history) - self.prompt_tokens
        if self._options.split_reasoning and self.parser.is_before_answer:
            del self.logprobs[self._sent_logprobs :]
        if stops or (self.constraint and self.constraint.is_complete):
            self.finish("stop")
        elif self.room == 0:
            self.finish("length")

    def _read(self, token: int) -> bool:
        """Whether it completes a stop string."""
        parser, tokenizer = self.parser, self._tokenizer
        parser.add(self._detokenizer.add(token))
        if not self._options.stop:
            return False
        spelling = tokenizer.spelling(token) if tokenizer.is_silent(token) else None
        is_stop_token = spelling is not None and parser.stops_at_token(spelling)
        return parser.stopped or is_stop_token or parser.would_stop(self._detokenizer.unsettled)

    def finish(self, reason: str) -> None:
        self.parser.add(self._detokenizer.finish())
        self.parser.finish()
        self.finish_reason = "tool_calls" if reason == "stop" and self.parser.tool_calls else reason

    def take_chunk(self, result: Result | None = None) -> Chunk:
        """All that was added since the last call, which is one step."""
        parser = self.parser
        waits = self._options.split_reasoning and parser.is_undecided
        logprobs = [] if waits else self.logprobs[self._sent_logprobs :]
        self._sent_logprobs += len(logprobs)
        chunk = Chunk(
            text=parser.content[self._sent_content :],
            token_ids=self.history[self.prompt_tokens + self._sent_tokens :],
            result=result,
            reasoning=parser.reasoning[self._sent_reasoning :],
            drafted_characters=max(0, self._content_before_last - self._sent_content),
            logprobs=None if self.top_logprobs is None else logprobs,
        )
        self._sent_content, self._sent_reasoning = len(parser.content), len(parser.reasoning)
        self._sent_tokens += len(chunk.token_ids)
        return chunk
