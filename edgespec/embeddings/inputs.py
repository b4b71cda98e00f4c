"""From what a caller gives to the token ids that the encoder takes."""

from collections.abc import Sequence
from dataclasses import dataclass

import tokenizers

from edgespec.bundle.embedding_bundle import EmbeddingManifest
from edgespec.errors import OptionError, PromptError, PromptTooLongError
from edgespec.ranges import check_integer

# For each token that a text may have. So much of a text is tokenised at first.
_CHARACTERS_PER_TOKEN = 64


@dataclass(frozen=True)
class Limit:
    tokens: int
    #: Whether a longer text loses its end, or is refused.
    cuts: bool


class TextInputs:
    """Any thread may use it. Making one raises Exception if the tokenizer does not fit."""

    def __init__(self, definition: str, manifest: EmbeddingManifest) -> None:
        self._tokenizer, self._manifest = tokenizers.Tokenizer.from_str(definition), manifest
        self.vocab_size, self.max_tokens = manifest.sizes.vocab_size, manifest.sizes.max_context
        probe = self._tokenizer.encode("a")
        start = probe.special_tokens_mask.index(0)
        end = len(probe.ids) - probe.special_tokens_mask[::-1].index(0)
        #: The special tokens around every text, such as [CLS] and [SEP].
        self._before: list[int] = probe.ids[:start]
        self._after: list[int] = probe.ids[end:]
        self._frame = len(self._before + self._after)
        if not 0 < self._frame < self.max_tokens:
            raise ValueError("it puts no special tokens around a text, or they leave no room")
        if max(self._before + self._after) >= self.vocab_size:
            raise ValueError("its special tokens are not the model's")

    def limit(self, truncate: bool | int, option: str = "truncate") -> Limit:
        if isinstance(truncate, bool):
            return Limit(self.max_tokens, truncate)
        return Limit(check_integer(option, truncate, self._frame + 1, self.max_tokens), True)

    def of_texts(
        self, texts: Sequence[str], limit: Limit, prompt_name: str | None = None
    ) -> list[list[int]]:
        prompt = self._prompt(prompt_name)
        return [self._of_text(index, prompt, text, limit) for index, text in enumerate(texts)]

    def are_own_ids(self, ids: list[int]) -> bool:
        """Whether they look as this tokenizer writes a text, with its special tokens."""
        is_framed = ids == self._before + self._inside(ids) + self._after
        return is_framed and max(ids) < self.vocab_size

    def of_own_ids(
        self, texts: Sequence[list[int]], limit: Limit, prompt_name: str | None
    ) -> list[list[int]]:
        """A prompt is checked and not added, since its last token may depend on the text."""
        prompt = self._prompt(prompt_name)
        start = self._before + self._tokenizer.encode(prompt.rstrip(), add_special_tokens=False).ids
        if any(ids[: len(start)] != start for ids in texts):
            which = "this model's default prompt" if prompt_name is None else "prompt_name's prompt"
            raise PromptError(
                f"These token ids do not start with {which}, {prompt!r:.200}; put it before each "
                "text that you tokenise, or send text."
            )
        return [self._framed(index, self._inside(ids), limit) for index, ids in enumerate(texts)]

    def _inside(self, ids: list[int]) -> list[int]:
        return ids[len(self._before) : len(ids) - len(self._after)]

    def _prompt(self, name: str | None) -> str:
        prompts = self._manifest.prompts
        name = self._manifest.default_prompt if name is None else name
        if name is not None and not (isinstance(name, str) and name in prompts):
            remedy = f"choose from {', '.join(prompts)}" if prompts else "it has none, so omit it"
            raise OptionError(f"prompt_name is none of this model's prompts; {remedy}.")
        return "" if name is None else prompts[name]

    def _of_text(self, index: int, prompt: str, text: str, limit: Limit) -> list[int]:
        if not isinstance(text, str):
            raise PromptError(f"Text {index} is of type {type(text).__name__}; give strings.")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise PromptError(f"Text {index} is not valid Unicode; send UTF-8.") from error
        # Tokenising takes a hundred times a text's size, so a long one is read only far enough.
        length = _CHARACTERS_PER_TOKEN * self.max_tokens
        while True:
            ids = self._tokenizer.encode(prompt + text[:length], add_special_tokens=False).ids
            if length >= len(text) or len(ids) > 2 * self.max_tokens:
                return self._framed(index, ids, limit, is_whole=length >= len(text))
            length *= 2

    def _framed(self, index: int, ids: list[int], limit: Limit, is_whole: bool = True) -> list[int]:
        room = limit.tokens - self._frame
        if len(ids) > room and not limit.cuts:
            raise PromptTooLongError(
                f"Text {index} has {'' if is_whole else 'over '}{len(ids) + self._frame} tokens, "
                f"and this model embeds at most {limit.tokens}; split it, or have it cut with "
                "truncate=True, which over HTTP is truncate_prompt_tokens: -1."
            )
        if max(ids, default=0) >= self.vocab_size:
            raise PromptError(
                f"Text {index} spells a special token that this model has no weights for; "
                "leave that out."
            )
        return self._before + ids[:room] + self._after
