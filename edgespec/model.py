"""A loaded model: what `edgespec.load` returns."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from ctypes import c_int32
from datetime import datetime, timezone
from typing import TYPE_CHECKING, Protocol

from edgespec.backends.check import check_build
from edgespec.bundle.tensors import Floats
from edgespec.decoding.caller import OWNER, Caller
from edgespec.decoding.generation import Generation
from edgespec.decoding.input_processor import InputProcessor
from edgespec.decoding.lessons import Lessons
from edgespec.decoding.loop import Decoder
from edgespec.decoding.options import GenerationKeywords
from edgespec.decoding.request import Request
from edgespec.decoding.results import Chunk, Result
from edgespec.decoding.speculators import Speculators
from edgespec.device.host import device_name, process_memory
from edgespec.device.monitor import Monitor
from edgespec.device.pacing import Pacer
from edgespec.device.records import Recorder, RunRecord
from edgespec.drafters.transcript import Transcript
from edgespec.embeddings.embedder import Embedder
from edgespec.errors import OptionError, PromptError, PromptTooLongError
from edgespec.images.prompt import with_images
from edgespec.opening import LoadedModel
from edgespec.text.prompt import Message, Prompt
from edgespec.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Cancellation(Protocol):
    """Such as a threading.Event. It is asked before every step and every chunk of the prefill."""

    def is_set(self) -> bool: ...


class Model:
    """Answers one prompt at a time. Threads may share it: each gets the answer it would alone."""

    def __init__(
        self,
        target: LoadedModel,
        decoder: Decoder,
        *,
        speculators: Speculators,
        on_close: Callable[[], None],
        max_celsius: float | None,
        record: bool,
        embedder: Embedder | None = None,
    ) -> None:
        self._target, self._decoder = target, decoder
        self._speculators, self._drafter_name = speculators, decoder.drafter.name
        self._on_close, self.embedder = on_close, embedder
        self._records, self.recorder = record, Recorder()
        self._device = decoder.backend.gpu_name or device_name()
        self._lock = threading.RLock()
        self.input_processor = InputProcessor(
            target.manifest, target.tokenizer, target.encoder, self.context
        )
        self.monitor = Monitor(decoder.backend.gpu_name)
        self.pacer = Pacer(self.monitor, max_celsius)

    @property
    def name(self) -> str:
        return self._target.manifest.source.model

    @property
    def backend(self) -> str:
        return self._decoder.backend.name

    @property
    def on_gpu(self) -> bool:
        return self._decoder.backend.on_gpu

    @property
    def drafter(self) -> str:
        return self._drafter_name

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its answer can have together."""
        return self._decoder.backend.context

    @property
    def tokenizer(self) -> Tokenizer:
        return self._target.tokenizer

    @property
    def vocab_size(self) -> int:
        return self._decoder.backend.vocab_size

    @property
    def takes_images(self) -> bool:
        return self._target.manifest.vision is not None

    def __str__(self) -> str:
        backend = self._decoder.backend
        return (
            f"{self.name} ({self._target.manifest.weights}) on {backend.name} "
            f"({backend.hardware}), drafter {self.drafter}"
        )

    def generate(
        self,
        prompt: Prompt,
        *,
        system: str | None = None,
        images: Sequence[object] = (),
        raw: bool = False,
        cancel: Cancellation | None = None,
        caller: str | None = None,
        **options: Unpack[GenerationKeywords],
    ) -> Result:
        """The whole answer. The arguments are those of `stream`."""
        with self._lock:
            *_, last = self.stream(
                prompt,
                system=system,
                images=images,
                raw=raw,
                cancel=cancel,
                caller=caller,
                **options,
            )
        assert last.result is not None
        return last.result

    def stream(
        self,
        prompt: Prompt,
        *,
        system: str | None = None,
        images: Sequence[object] = (),
        raw: bool = False,
        cancel: Cancellation | None = None,
        caller: str | None = None,
        **options: Unpack[GenerationKeywords],
    ) -> Generator[Chunk, None, None]:
        """The answer, a step at a time. Bad input is refused at once, before the first chunk.

        A string is one user message, unless `raw` is true. Setting `cancel`, or leaving the loop,
        ends the answer within one step. Requests that name different callers share no cached
        prompt and no drafter. `images` go before the last message's text: Pillow images, NumPy
        arrays, paths, or the bytes of files.
        """
        prompt = with_images(prompt, images)
        generation = self.input_processor.make(prompt, system, raw, options)
        return self._chunks(self._request(generation, cancel, caller), pauses_in_prefill=False)

    def steps(
        self,
        generation: Generation,
        cancel: Cancellation,
        caller: str,
        chunk_rows: int | None,
        preempting: c_int32 | None = None,
    ) -> Generator[Chunk, None, None]:
        """For a scheduler: as `stream`, with an empty chunk after each chunk of the prefill.

        While `preempting` is set, a backend may break its step off, which gives an empty chunk too.
        """
        request = self._request(generation, cancel, caller, chunk_rows, preempting)
        return self._chunks(request, pauses_in_prefill=True)

    def warm(self, messages: Sequence[Message], **options: Unpack[GenerationKeywords]) -> int:
        """Computes the start of chats that begin with these messages, and the options' tools.

        It serves every caller, and is never evicted. Returns the number of its tokens.
        """
        tokens = self.input_processor.start_of_prompts(messages, options)
        with self._lock:
            self._decoder.pin(tokens)
        return len(tokens)

    def keep_lessons(self, saved: Mapping[str, Sequence[Transcript]]) -> Lessons:
        """Restores what named callers' drafters have learnt. The result collects what follows."""
        with self._lock:
            return self._speculators.keep_lessons(saved)

    def embed(
        self,
        texts: str | Iterable[str],
        *,
        truncate: bool | int = False,
        prompt_name: str | None = None,
        dimensions: int | None = None,
    ) -> Floats:
        """`Embedder.embed`, with the `embedding_bundle` that was loaded beside this model."""
        if self.embedder is None:
            raise OptionError(
                "This model has no embedding model beside it; give `load` one as embedding_bundle."
            )
        return self.embedder.embed(
            texts, truncate=truncate, prompt_name=prompt_name, dimensions=dimensions
        )

    def check(self) -> None:
        """Raises BackendError unless the bundle's reference logits are reproduced, here and now."""
        with self._lock:
            self._decoder.forget()
            check_build(self._target.backend, self._target.builder, self._target.manifest)

    def forget_cache(self) -> None:
        """The next answer computes its whole prompt, but for a start that is warm."""
        with self._lock:
            self._decoder.forget()

    def prepare_for_new_caller(self) -> None:
        """For idle moments: a new caller's drafter takes a while to learn the warm start."""
        with self._lock:
            self._speculators.prepare()

    def learn(self, prompt: list[int], answer: list[int]) -> Transcript:
        """Teaches the drafter an answer, as token ids, with one pass of the model over it."""
        prompt, answer = list(prompt), list(answer)
        ids = range(self._decoder.backend.vocab_size)
        if not prompt or not all(isinstance(t, int) and t in ids for t in prompt + answer):
            raise PromptError(
                f"`learn` takes token ids from 0 to {ids[-1]}, and a prompt of one or more."
            )
        if len(prompt + answer) > self.context:
            raise PromptTooLongError(
                f"The prompt and the answer have {len(prompt + answer)} tokens, and the context "
                f"holds {self.context}; shorten them, or raise the context."
            )
        with self._lock:
            transcript = self._decoder.transcribe(prompt, answer)
            transcript.teach(self._speculators.of(OWNER.name)[0])
            return transcript

    def close(self) -> None:
        """Frees the weights and the threads now, without waiting for the garbage collector."""
        with self._lock:
            self._decoder.close()
            self._on_close()

    def __enter__(self) -> Model:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _request(
        self,
        generation: Generation,
        cancel: Cancellation | None,
        caller: str | None,
        chunk_rows: int | None = None,
        preempting: c_int32 | None = None,
    ) -> Request:
        if cancel is not None and not hasattr(cancel, "is_set"):
            raise OptionError(f"cancel is {cancel!r}; give a threading.Event.")
        if not isinstance(caller, str | None):
            raise OptionError(f"caller is of type {type(caller).__name__}; give a string.")
        who = OWNER if caller is None else Caller(caller, self._control_tokens(generation.history))
        return Request(
            self._decoder,
            generation,
            who,
            (cancel or threading.Event()).is_set,
            self.pacer,
            self._speculators,
            self.drafter,
            chunk_rows,
            preempting,
        )

    def _control_tokens(self, tokens: list[int]) -> set[int]:
        tokenizer, end_ids = self._target.tokenizer, self._target.manifest.end_ids
        return {token for token in set(tokens) if token in end_ids or tokenizer.is_silent(token)}

    def _chunks(self, request: Request, *, pauses_in_prefill: bool) -> Generator[Chunk, None, None]:
        generation = request.generation
        with self.monitor.watching() as watch:
            try:
                while True:
                    # Never held across a yield, so that an abandoned stream blocks nobody.
                    with self._lock:
                        request.advance()
                        while not (
                            pauses_in_prefill or generation.chosen or generation.finish_reason
                        ):
                            request.advance()
                    if generation.finish_reason:
                        break
                    yield generation.take_chunk()
            except Exception:
                generation.finish("error")
                raise
            finally:
                request.end()
                result = request.result(watch)
                if self._records:
                    self.recorder.append(self._record_of(result))
        yield generation.take_chunk(result)

    def _record_of(self, result: Result) -> RunRecord:
        backend, board = self._decoder.backend, self.monitor.board
        names = {field.name for field in dataclasses.fields(RunRecord)}
        return RunRecord(
            time=datetime.now(timezone.utc).isoformat(timespec="seconds"),
            device=self._device,
            isa=backend.isa,
            threads=backend.threads,
            model=self.name,
            weights=self._target.manifest.weights,
            l4t=board.l4t if board else None,
            memory_bytes=process_memory(),
            **{name: value for name, value in vars(result).items() if name in names},
        )
