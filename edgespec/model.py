"""A loaded model: what `edgespec.load` returns."""

from __future__ import annotations

import threading
from collections.abc import Callable, Generator
from datetime import datetime, timezone
from typing import TYPE_CHECKING

from edgespec.bundle.manifest import Manifest
from edgespec.decoding.answer import Answer, Chunk, Result
from edgespec.decoding.loop import Decoder
from edgespec.decoding.options import AnswerKeywords, resolve_options
from edgespec.decoding.request import Request
from edgespec.decoding.tree_size import TreeSizer
from edgespec.device.host import device_name
from edgespec.device.records import RunRecord, append_record
from edgespec.drafters.base import Drafter
from edgespec.drafters.transcript import Transcript
from edgespec.errors import OptionError, PromptError
from edgespec.text.prompt import Prompt, PromptEncoder
from edgespec.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Model:
    """Answers one prompt at a time. Threads may share it: each gets the answer it would alone."""

    def __init__(
        self,
        manifest: Manifest,
        tokenizer: Tokenizer,
        encoder: PromptEncoder,
        decoder: Decoder,
        *,
        make_private: Callable[[], tuple[Drafter, TreeSizer]],
        on_close: Callable[[], None] = lambda: None,
        record: bool,
    ) -> None:
        self._manifest = manifest
        self._tokenizer = tokenizer
        self._encoder = encoder
        self._decoder = decoder
        self._shared, self._make_private = (decoder.drafter, decoder.sizer), make_private
        self._on_close = on_close
        self._record = record
        self._device = decoder.backend.gpu_name or device_name()
        self._lock = threading.RLock()

    @property
    def backend(self) -> str:
        return self._decoder.backend.name

    @property
    def drafter(self) -> str:
        return self._shared[0].name

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its answer can have together."""
        return self._decoder.backend.context

    def __str__(self) -> str:
        backend, manifest = self._decoder.backend, self._manifest
        return (
            f"{manifest.source.model} ({manifest.weights}) on {backend.name} "
            f"({backend.hardware}), drafter {self.drafter}"
        )

    def generate(
        self,
        prompt: Prompt,
        *,
        system: str | None = None,
        raw: bool = False,
        cancel: threading.Event | None = None,
        **options: Unpack[AnswerKeywords],
    ) -> Result:
        """The whole answer. The arguments are those of `stream`."""
        with self._lock:
            *_, last = self.stream(prompt, system=system, raw=raw, cancel=cancel, **options)
        assert last.result is not None
        return last.result

    def stream(
        self,
        prompt: Prompt,
        *,
        system: str | None = None,
        raw: bool = False,
        cancel: threading.Event | None = None,
        **options: Unpack[AnswerKeywords],
    ) -> Generator[Chunk, None, None]:
        """The answer, a step at a time. Bad input is refused at once, before the first chunk.

        A string is one user message, unless `raw` is true. Setting `cancel`, or leaving the loop,
        ends the answer within one step.
        """
        resolved = resolve_options(options, self._manifest.sampling)
        ids = self._encoder.encode(prompt, system=system, raw=raw)
        self._check_prompt(ids)
        if cancel is not None and not hasattr(cancel, "is_set"):
            raise OptionError(f"cancel is {cancel!r}; give a threading.Event.")
        answer = Answer(ids, resolved, self._tokenizer, self._manifest.end_ids, self.context, raw)
        # Under Cactus the draft steers the text, so one visitor's words must not reach another's.
        with self._lock:
            speculation = self._make_private() if resolved.cactus_delta else self._shared
        cancelled = (cancel or threading.Event()).is_set
        return self._chunks(Request(self._decoder, answer, cancelled, *speculation))

    def forget_cache(self) -> None:
        """The next answer computes its whole prompt."""
        with self._lock:
            self._decoder.forget()

    def learn(self, prompt: list[int], answer: list[int]) -> Transcript:
        """Teaches the drafter an answer, as token ids, with one pass of the model over it."""
        with self._lock:
            transcript = self._decoder.transcribe(prompt, answer)
            transcript.teach(self._shared[0])
            return transcript

    def close(self) -> None:
        """Frees the weights and the threads now, without waiting for the garbage collector."""
        with self._lock:
            self._decoder.backend.close()
            self._on_close()

    def __enter__(self) -> Model:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check_prompt(self, ids: list[int]) -> None:
        sizes = self._manifest.sizes
        if not ids:
            raise PromptError("The prompt has no tokens; give text that the model can read.")
        if len(ids) >= self.context:
            remedy = (
                "shorten it or raise --context" if len(ids) < sizes.max_context else "shorten it"
            )
            raise PromptError(
                f"The prompt has {len(ids)} tokens, which leaves no room for an answer in a "
                f"context of {self.context}; {remedy}."
            )
        if max(ids) >= sizes.vocab_size:
            raise PromptError(
                f"The prompt has token {max(ids)}, which the tokenizer knows but the model does "
                "not; leave it out, or export the model with its own tokenizer."
            )

    def _chunks(self, request: Request) -> Generator[Chunk, None, None]:
        answer = request.answer
        try:
            while True:
                # Never held across a yield, so that an abandoned stream blocks nobody.
                with self._lock:
                    request.advance()
                if answer.finish_reason:
                    break
                yield answer.take_chunk()
        except Exception:
            answer.finish("error")
            raise
        finally:
            result = request.result()
            self._append_record(result)
        yield answer.take_chunk(result)

    def _append_record(self, result: Result) -> None:
        if not self._record:
            return
        backend = self._decoder.backend
        append_record(
            RunRecord(
                time=datetime.now(timezone.utc).isoformat(timespec="seconds"),
                device=self._device,
                backend=backend.name,
                isa=backend.isa,
                threads=backend.threads,
                model=self._manifest.source.model,
                weights=self._manifest.weights,
                drafter=result.drafter,
                finish_reason=result.finish_reason,
                prompt_tokens=result.prompt_tokens,
                cached_tokens=result.cached_tokens,
                new_tokens=result.new_tokens,
                steps=result.steps,
                mean_accepted=result.mean_accepted,
                ttft_s=result.ttft_s,
                decode_tokens_per_s=result.decode_tokens_per_s,
                expert_share=result.expert_share,
            )
        )
