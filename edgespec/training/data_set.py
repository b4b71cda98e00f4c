"""The data set of a bundle and the user's prompts, in the cache. All methods share it."""

import contextlib
import hashlib
import logging
import math
import random
from collections.abc import Callable, Sequence
from time import monotonic

from edgespec.backends.cache import builds_folder
from edgespec.bench.questions import Question
from edgespec.bundle.reader import Bundle
from edgespec.errors import DataError, OptionError
from edgespec.load_options import LoadOptions
from edgespec.loading import open_factory
from edgespec.opening import open_model
from edgespec.storage.disk import require_disk
from edgespec.training.gateway import Data, Example
from edgespec.training.locks import holding
from edgespec.training.plan import Budget, expected_tokens
from edgespec.training.states import States, starts_of
from edgespec.training.texts import Text, append_texts, read_texts
from edgespec.training.writer import DIALOGUE, USER, Writer

logger = logging.getLogger(__name__)

Progress = Callable[[str, int, int], None]

# Besides its states, a token takes this much as JSON.
_TEXT_BYTES = 8
# Of the time for writing. Less is not worth loading the model for.
_NEGLIGIBLE = 0.05
_LEAST_TEXTS = 2
_REMEDY = "lower --minutes, or set XDG_CACHE_HOME to another folder"


class DataSet:
    def __init__(self, bundle: Bundle, users: Sequence[Question], taps: tuple[int, ...]) -> None:
        digest = hashlib.sha256(repr([question.turns for question in users]).encode()).hexdigest()
        name = f"training-{digest[:12] if users else 'own'}"
        self.folder = builds_folder(bundle.id, bundle.cache) / name
        self.folder.mkdir(parents=True, exist_ok=True)
        self._bundle, self._users, self._taps = bundle, users, taps
        self._path = self.folder / "texts.jsonl"
        self._states = States(self.folder, bundle.manifest.sizes.hidden_size)

    def prepare(
        self, budget: Budget, options: LoadOptions, other_bytes: int, progress: Progress
    ) -> None:
        """Adds what is lacking, within the budget. The disk must hold `other_bytes` too."""
        with self._alone():
            texts = read_texts(self._path)
            self._states.trim(texts)
            self._require_disk(starts_of(texts)[-1], other_bytes)
            seconds = budget.writing - sum(text.seconds for text in texts)
            if seconds > _NEGLIGIBLE * budget.writing:
                texts += self._write(texts, seconds, options, other_bytes, progress)
                self._require_disk(starts_of(texts)[-1], other_bytes)
            if self._states.covered(texts, self._taps) < len(texts):
                self._read(texts, budget.reading, options, progress)

    def texts(self) -> list[Text]:
        """Those that have their states."""
        with self._alone():
            texts = read_texts(self._path)
            texts = texts[: self._states.covered(texts, self._taps)]
        if len(texts) < _LEAST_TEXTS:
            raise OptionError(
                f"{self._bundle.manifest.source.model} wrote too little text to train on in this "
                "time; raise --minutes."
            )
        return texts

    def data(self, texts: Sequence[Text]) -> Data:
        """The user's texts are repeated until they outweigh all others."""
        users, others, held_out = list[Example](), list[Example](), list[Example]()
        for text, start in zip(texts, starts_of(texts), strict=False):
            group = held_out if text.held_out else users if text.kind == USER else others
            group.append(Example(text.tokens, text.prompt_tokens, start))
        if not held_out:
            held_out.append((others or users).pop())
        elif not users and not others:
            others.append(held_out.pop())
        random.Random(0).shuffle(held_out)
        theirs, rest = (sum(e.answer_tokens for e in group) for group in (users, others))
        repeats = 1 + math.floor(rest / theirs) if theirs else 0
        states = {tap: self._states.read(tap) for tap in self._taps}
        return Data(users * repeats + others, held_out, states)

    def _alone(self) -> contextlib.AbstractContextManager[None]:
        return holding(
            self.folder / "data.lock",
            lambda: logger.info("Waiting for another process that is making the training data."),
        )

    def _require_disk(self, tokens: int, other_bytes: int) -> None:
        rows = sum(max(0, tokens - self._states.rows(tap)) for tap in self._taps)
        require_disk(self.folder, rows * self._states.row_bytes + other_bytes, _REMEDY)

    def _write(
        self,
        texts: list[Text],
        seconds: float,
        options: LoadOptions,
        other_bytes: int,
        progress: Progress,
    ) -> list[Text]:
        with contextlib.closing(open_factory(self._bundle.path, options)) as factory:
            tokens = expected_tokens(factory.target.backend, seconds)
            self._require_disk(starts_of(texts)[-1] + tokens, other_bytes + _TEXT_BYTES * tokens)
            model = factory.model(options.chosen_drafter, None)
            writer = Writer(model, factory.target, texts, self._users)
            self._check_lengths(writer, model.context)
            new, start, stage = list[Text](), monotonic(), "The model writes its training text"
            progress(stage, 0, 1000)
            while (spent := monotonic() - start) < seconds:
                progress(stage, max(1, int(1000 * spent / seconds)), 1000)
                append_texts(self._path, some := writer.attempt())
                new += some
            progress(stage, 1000, 1000)
        return new

    def _check_lengths(self, writer: Writer, context: int) -> None:
        long = sum(not writer.fits(question.turns[0]) for question in self._users)
        if long and long == len(self._users):
            raise DataError(f"No prompt fits a context of {context} tokens; shorten the prompts.")
        if long:
            logger.warning("Skipping the prompts that exceed %d tokens: %d.", context, long)

    def _read(
        self, texts: list[Text], seconds: float, options: LoadOptions, progress: Progress
    ) -> None:
        target = open_model(self._bundle.path, options, self._taps)
        stage, end = "Computing its hidden states", monotonic() + seconds
        with contextlib.closing(target.backend) as backend:
            progress(stage, 0, len(texts))
            for done in self._states.extend(backend, self._taps, texts):
                progress(stage, done, len(texts))
                if monotonic() > end and done >= _LEAST_TEXTS:
                    break


def unseen_prompts(texts: Sequence[Text]) -> list[list[int]]:
    """For measuring speed. The user's come first, and the prior knows the dialogues."""
    held_out = [text for text in texts if text.held_out and text.kind != DIALOGUE]
    ordered = sorted(held_out, key=lambda text: text.kind != USER)
    distinct = dict.fromkeys(tuple(text.tokens[: text.prompt_tokens]) for text in ordered)
    return [list(prompt) for prompt in distinct]
