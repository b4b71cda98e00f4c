"""The target writes its own training text."""

import json
import random
from collections.abc import Sequence
from time import monotonic

from edgespec.bench.questions import Question
from edgespec.errors import PromptError, PromptTooLongError
from edgespec.model import Model
from edgespec.opening import LoadedModel
from edgespec.priming.dialogues import DIALOGUES
from edgespec.text.prompt import Message
from edgespec.training.prompts import fill
from edgespec.training.texts import Text, is_held_out
from edgespec.tree import common_length

USER, DIALOGUE = "user", "dialogue"

_SHARES = {
    "question": 24,
    "exercise": 30,
    "passage": 14,
    "reading": 16,
    "follow_up": 8,
    "opening": 8,
}
_ANSWER_TOKENS = 160
_QUESTION_TOKENS = 48
_TEMPERATURE = 0.8
# Of four attempts, so many go to the user's prompts, until each has been answered often enough.
_USER_TURNS, _USER_ROUNDS = 3, 16
# Another model wrote them, but reading is several times as fast as writing.
_DIALOGUES_PER_ATTEMPT = 2
_LOOP_TOKENS = 24


class Writer:
    """Each attempt follows from its number and the texts before it, so writing can be resumed."""

    def __init__(
        self, model: Model, target: LoadedModel, texts: Sequence[Text], users: Sequence[Question]
    ) -> None:
        self._model, self._tokenizer, self._encoder = model, target.tokenizer, target.encoder
        self._vocab_size = target.manifest.sizes.vocab_size
        lines = DIALOGUES.read_bytes().splitlines()
        self._dialogues = random.Random(0).sample(lines, len(lines))
        self._users = random.Random(0).sample(users, len(users))
        self._number = max((text.number for text in texts), default=-1)
        self._seen: set[int] = set()
        self._by_kind: dict[str, list[Text]] = {}
        self._since = monotonic()
        for text in texts:
            self._remember(text)

    def attempt(self) -> list[Text]:
        """Some new texts. Duplicates and prompts that are too long give none."""
        self._number += 1
        first = self._number * _DIALOGUES_PER_ATTEMPT
        lines = self._dialogues[first : first + _DIALOGUES_PER_ATTEMPT]
        return self._written() + [text for line in lines for text in self._dialogue(line)]

    def fits(self, prompt: str) -> bool:
        try:
            return len(self._encode([_said("user", prompt)])) < self._model.context
        except PromptTooLongError:
            return False

    def _dialogue(self, line: bytes) -> list[Text]:
        question, answer = json.loads(line)
        prompt = self._encode([_said("user", question)])
        tokens = (prompt + self._tokenizer.encode_continuation(answer))[: self._model.context]
        if len(tokens) <= len(prompt) or max(tokens) >= self._vocab_size:
            return []
        return [
            Text(DIALOGUE, question, tokens, len(prompt), is_held_out(question), 0, self._number)
        ]

    def _written(self) -> list[Text]:
        chance = random.Random(self._number)
        fours, place = divmod(self._number, 4)
        asked = fours * _USER_TURNS + place
        if place < _USER_TURNS and asked < _USER_ROUNDS * len(self._users):
            rounds, index = divmod(asked, len(self._users))
            turns = self._users[index].turns
            # A second greedy answer would be the first again.
            greedy = rounds == index % 2
            return self._converse(USER, [], turns, is_held_out(turns[0]), greedy)
        [kind] = chance.choices(list(_SHARES), list(_SHARES.values()))
        return self._own(kind, chance, greedy=chance.random() < 0.5)

    def _own(self, kind: str, chance: random.Random, greedy: bool) -> list[Text]:
        if kind == "reading" and (passages := self._by_kind.get("passage")):
            first = chance.choice(passages)
            alike = [text for text in passages if text.held_out == first.held_out]
            chosen = [first, *chance.choices(alike, k=chance.choice([0, 0, 1, 1, 3]))]
            prompt = fill(kind, chance, "\n".join(map(self._whole_sentences, chosen)))
            return self._converse(kind, [], [prompt], first.held_out, greedy)
        if kind == "follow_up" and (
            earlier := self._by_kind.get(chance.choice(["question", "exercise"]))
        ):
            text = chance.choice(earlier)
            history = [_said("user", text.asked), _said("assistant", self._whole_sentences(text))]
            return self._converse(kind, history, [fill(kind, chance)], text.held_out, greedy)
        if kind in ("reading", "follow_up"):
            kind = "passage"
        prompt = fill(kind, chance)
        if kind == "opening":
            prompt = self._completed(prompt)
        return self._converse(kind, [], [prompt], is_held_out(prompt), greedy)

    def _converse(
        self, kind: str, history: list[Message], turns: Sequence[str], held_out: bool, greedy: bool
    ) -> list[Text]:
        texts = []
        for turn in turns:
            history = [*history, _said("user", turn)]
            try:
                prompt = self._encode(history)
                result = self._model.generate(
                    prompt,
                    raw=True,
                    max_tokens=_ANSWER_TOKENS,
                    temperature=0 if greedy else _TEMPERATURE,
                    seed=self._number,
                )
            except PromptTooLongError:
                break
            history.append(_said("assistant", result.text))
            tokens = prompt + without_loop(result.token_ids)
            if result.token_ids and hash(tuple(tokens)) not in self._seen:
                before, self._since = self._since, monotonic()
                seconds = round(self._since - before, 4)
                texts.append(Text(kind, turn, tokens, len(prompt), held_out, seconds, self._number))
                self._remember(texts[-1])
        return texts

    def _completed(self, opening: str) -> str:
        """Magpie: the template stops inside the user's message, and the target goes on."""
        try:
            one, other = (self._encode([_said("user", f"{opening} {end}")]) for end in "a1")
            start = one[: common_length(one, other)] or one
            result = self._model.generate(
                start, raw=True, max_tokens=_QUESTION_TOKENS, temperature=1, seed=self._number
            )
        except PromptTooLongError:
            return opening
        question, mark, _ = result.text.partition("?")
        return opening + question + mark

    def _encode(self, messages: list[Message]) -> list[int]:
        try:
            return self._encoder.encode(messages)
        except PromptError:  # a model without a template that works continues plain text
            return self._encoder.encode("".join(f"{m['content']}\n" for m in messages), raw=True)

    def _whole_sentences(self, text: Text) -> str:
        answer = self._tokenizer.decode(text.answer)
        return answer[: answer.rfind(".") + 1] or answer

    def _remember(self, text: Text) -> None:
        self._seen.add(hash(tuple(text.tokens)))
        self._by_kind.setdefault(text.kind, []).append(text)


def without_loop(answer: list[int]) -> list[int]:
    """Up to where it has repeated a long stretch of itself."""
    seen = set()
    for end in range(_LOOP_TOKENS, len(answer)):
        if (stretch := tuple(answer[end - _LOOP_TOKENS : end])) in seen:
            return answer[:end]
        seen.add(stretch)
    return answer


def _said(role: str, content: str) -> Message:
    return {"role": role, "content": content}
