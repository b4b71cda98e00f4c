"""Which turns of a long chat to leave out, so that it fits the context.

The places to cut are counted from the chat's start. So its next turn is cut at the same place,
and finds its prompt in the cache, until that overflows too. Nothing is remembered between turns.
"""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from edgespec.errors import PromptTooLongError

_Messages = Sequence[Mapping[str, Any]]

_INSTRUCTING = ("system", "developer")
# Only to space the cuts without tokenizing the whole chat. What fits is counted exactly.
_BYTES_PER_TOKEN, _TOKENS_PER_MESSAGE, _TOKENS_PER_PICTURE = 4, 5, 100
# Turns are not tried if they would not fit even at this share of the later ones' tokens per byte.
_LEAST_RATE = 0.6
_TEXT_KEYS = ("content", "text", "tool_calls", "function", "arguments")


def instruction_count(messages: _Messages) -> int:
    """The system messages at the start, which are always kept."""
    roles = (message.get("role") for message in messages)
    return sum(1 for _ in itertools.takewhile(lambda role: role in _INSTRUCTING, roles))


def without(messages: _Messages, dropped: int) -> list[Mapping[str, Any]]:
    kept = instruction_count(messages)
    return [*messages[:kept], *messages[kept + dropped :]]


def truncate(
    messages: _Messages,
    encode: Callable[[_Messages], list[int]],
    context: int,
    max_tokens: int | None,
) -> tuple[list[Mapping[str, Any]], list[int]]:
    """The messages that stay, and their ids. `encode` gives a prompt's, with the tools'.

    The last turn always stays, whether it fits or not.
    """
    ids = functools.cache(lambda dropped: encode(without(messages, dropped)))
    bare = [*messages[: instruction_count(messages)], {"role": "user", "content": "."}]

    @functools.cache
    def length(dropped: int) -> float:
        try:
            return len(ids(dropped))
        except PromptTooLongError:
            return float("inf")

    dropped = _messages_to_drop(messages, length, lambda: len(encode(bare)), context, max_tokens)
    return without(messages, dropped), ids(dropped)


def _messages_to_drop(
    messages: _Messages,
    length: Callable[[int], float],
    bare_length: Callable[[], int],
    context: int,
    max_tokens: int | None,
) -> int:
    """After the instructions. `length` is the prompt's without that many."""
    chat = messages[instruction_count(messages) :]
    offsets = [0.0, *itertools.accumulate(_TOKENS_PER_MESSAGE + _estimate(m) for m in chat)]

    def answer_room(free: int) -> int:
        return max(min(max_tokens, free // 2) if max_tokens else free // 4, 1)

    if offsets[-1] < context and length(0) + answer_room(context) <= context:
        return 0
    fixed = bare_length()
    if fixed >= context:
        raise PromptTooLongError(
            f"The system prompt and the tools take {fixed} tokens, which leaves no room for a chat "
            f"in a context of {context}; shorten them or raise --context."
        )
    free = context - fixed
    # A quarter at least, so that a smaller max_tokens does not move the cut.
    room = free - max(answer_room(free), free // 4)
    cut = _cut(_turn_starts(chat), offsets, lambda cut: length(cut) - fixed, room, free)
    # The whole is rendered only if, at the rate of what is kept, it comes near to fitting.
    kept_share = 1 - offsets[cut] / offsets[-1] if cut else 1
    may_fit = length(cut) - fixed < 2 * free * kept_share
    return 0 if may_fit and length(0) + answer_room(free) <= context else cut


def _cut(
    starts: list[int], offsets: list[float], length: Callable[[int], float], room: int, free: int
) -> int:
    """The earliest that leaves at most `room` tokens, of cuts half of the `free` ones apart."""
    step = free / 2
    while True:
        cuts = starts if step < _TOKENS_PER_MESSAGE else _spaced(starts, offsets, step)
        cut = _earliest(cuts, lambda cut: offsets[-1] - offsets[cut], length, room)
        if cuts is starts:
            return starts[-1] if cut is None else cut
        # Where tokens are shorter than estimated, a step can be so long that little is left.
        if cut is not None and (cut == 0 or length(cut) >= free / 8):
            return cut
        step /= 2


def _turn_starts(chat: _Messages) -> list[int]:
    """A turn is what the user says, with any instruction before it, and all that answers it."""
    opens = [message.get("role") in ("user", *_INSTRUCTING) for message in chat]
    is_user = [message.get("role") == "user" for message in chat]
    last = max((index for index, value in enumerate(is_user) if value), default=0)
    return [
        0,
        *(i for i in range(1, last + 1) if opens[i] and (is_user[i - 1] or not opens[i - 1])),
    ]


def _spaced(starts: list[int], offsets: list[float], step: float) -> list[int]:
    """The first turn of each stretch of `step` tokens."""
    stretches = itertools.groupby(starts, key=lambda start: offsets[start] // step)
    return [next(stretch) for _, stretch in stretches]


def _earliest(
    cuts: list[int], estimate: Callable[[int], float], length: Callable[[int], float], room: int
) -> int | None:
    """Searched from where the estimate puts it, since each `length` renders a prompt."""
    index = min(sum(estimate(cut) > room for cut in cuts), len(cuts) - 1)
    while index > 0 and length(cuts[index]) <= room:
        more = estimate(cuts[index - 1]) - estimate(cuts[index])
        rate = min(length(cuts[index]) / estimate(cuts[index]), 1)
        if length(cuts[index]) + _LEAST_RATE * rate * more > room:
            break
        index -= 1
    return next((cut for cut in cuts[index:] if length(cut) <= room), None)


def _estimate(value: object, depth: int = 0) -> float:
    if isinstance(value, str):
        return len(value.encode(errors="replace")) / _BYTES_PER_TOKEN
    if depth > len(_TEXT_KEYS):
        return 0
    if isinstance(value, list | tuple):
        return sum(_estimate(item, depth + 1) for item in value)
    if isinstance(value, Mapping):
        if len(value) == 2 and isinstance(text := value.get("content"), str):
            return _estimate(text)  # the usual message, of which there may be thousands
        texts = [value[key] for key in _TEXT_KEYS if key in value]
        return sum(_estimate(text, depth + 1) for text in texts) if texts else _TOKENS_PER_PICTURE
    return 0
