"""Rewrites a conversation where its template would refuse a turn or silently drop it."""

import hashlib
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from edgespec.text.formats.base import Call, as_json
from edgespec.text.formats.fallback import result_from_user
from edgespec.text.history import Turn
from edgespec.text.traits import Traits

_Write = Callable[[Sequence[Call]], str]
_NO_PARAMETERS = {"type": "object", "properties": {}}


def fitted(turns: list[Turn], traits: Traits, write: _Write) -> list[Turn]:
    """`write` spells the calls that the template cannot."""
    if any("tool_calls" in turn or turn["role"] == "tool" for turn in turns):
        turns = _with_tool_turns(turns, traits, write)
    if any("reasoning_content" in turn for turn in turns):
        turns = [_with_reasoning_as(traits.reasoning_key, turn) for turn in turns]
    if any(map(_is_empty_answer, turns)) and not traits.takes_empty_answers:
        turns = [turn for turn in turns if not _is_empty_answer(turn)] or turns
    turns = _with_answered_results(_with_system(turns, traits), traits)
    pairs = itertools.pairwise(turns)
    if any(_can_merge(*pair) for pair in pairs) and not traits.shows_repeated_roles:
        turns = _merged(turns)
    first = int(turns[0]["role"] == "system")
    greets = any(turn["role"] == "assistant" for turn in turns[first : first + 1])
    if greets and not traits.shows_greeting:
        turns = [*turns[:first], _blank(), *turns[first:]]
    return turns


def fitted_tools(tools: Sequence[Mapping[str, Any]], traits: Traits) -> Sequence[Mapping[str, Any]]:
    defaults = {"description": "", "parameters": _NO_PARAMETERS}
    if all(defaults.keys() <= tool["function"].keys() for tool in tools) or traits.takes_bare_tools:
        return tools
    # The first keeps the order of the keys, and the last their values.
    return [{**t, "function": {**t["function"], **defaults, **t["function"]}} for t in tools]


def with_instruction(turns: list[Turn], text: str) -> list[Turn]:
    first, *rest = turns
    if first["role"] == "system":
        return [first | {"content": _joined(first["content"], text)}, *rest]
    return [{"role": "system", "content": text}, *turns]


def _with_tool_turns(turns: list[Turn], traits: Traits, write: _Write) -> list[Turn]:
    if not traits.takes_any_id:
        turns = [_with_short_ids(turn) for turn in turns]
    if traits.sample.call and not traits.sample.two_calls:
        turns = _one_call_per_turn(turns)
    turns = [_with_calls(turn, traits, write) if "tool_calls" in turn else turn for turn in turns]
    if traits.has_results_in_answer:
        turns = [part for turn in turns for part in _text_before_calls(turn, traits)]
    return _with_shown_results(turns, traits)


def _with_shown_results(turns: list[Turn], traits: Traits) -> list[Turn]:
    shown, follows_call = [], False
    for turn in turns:
        if turn["role"] != "tool":
            follows_call = "tool_calls" in turn
        elif not (traits.shows_results if follows_call else traits.shows_lone_results):
            shown.append(result_from_user(turn))
            continue
        shown.append(turn)
    return shown


def _text_before_calls(turn: Turn, traits: Traits) -> list[Turn]:
    """Gemma 4's templates would show it after the results, and end the turn with it."""
    if "tool_calls" not in turn or not turn["content"]:
        return [turn]
    if traits.joins_text_to_call:
        calls = {"role": turn["role"], "content": "", "tool_calls": turn["tool_calls"]}
        return [{key: value for key, value in turn.items() if key != "tool_calls"}, calls]
    # The first of them have no other place before a call.
    thought = _joined(str(turn.get("reasoning_content", "")), turn["content"])
    return [turn | {"content": "", "reasoning": thought, "reasoning_content": thought}]


def _with_reasoning_as(key: str, turn: Turn) -> Turn:
    return {key: turn["reasoning_content"], **turn} if "reasoning_content" in turn else turn


def _with_calls(turn: Turn, traits: Traits, write: _Write) -> Turn:
    calls = turn["tool_calls"]
    if not all(_can_render(call["function"]["arguments"], traits) for call in calls):
        text = write([{"id": call["id"], **call["function"]} for call in calls])
        kept = {key: turn[key] for key in ("role", "reasoning_content") if key in turn}
        return kept | {"content": turn["content"] + text}
    if traits.wants_arguments_as_text:
        calls = [call | {"function": _with_text_arguments(call["function"])} for call in calls]
    return turn | {
        "tool_calls": calls,
        "content": None if traits.wants_null_content else turn["content"],
    }


def _can_render(arguments: object, traits: Traits) -> bool:
    if not traits.sample.call:
        return False
    if not isinstance(arguments, Mapping):
        return traits.takes_malformed_arguments
    return not (traits.call_format and traits.call_format.is_garbled_by_template(arguments))


def _with_text_arguments(function: Turn) -> Turn:
    given = function["arguments"]
    return function | {"arguments": given if isinstance(given, str) else as_json(given)}


def _with_short_ids(turn: Turn) -> Turn:
    """Mistral's templates take only nine letters and digits."""

    def short(given: object) -> str:
        text = str(given)
        fits = len(text) == 9 and text.isalnum()
        return text if fits else hashlib.sha256(text.encode()).hexdigest()[:9]

    if "tool_calls" in turn:
        return turn | {"tool_calls": [c | {"id": short(c["id"])} for c in turn["tool_calls"]]}
    is_result = turn["role"] == "tool"
    return turn | {"tool_call_id": short(turn.get("tool_call_id"))} if is_result else turn


def _one_call_per_turn(turns: list[Turn]) -> list[Turn]:
    """Each further call moves to just before its result."""
    spread: list[Turn] = []
    waiting: list[Turn] = []
    for turn in turns:
        if turn["role"] != "tool":
            spread, waiting = spread + waiting, []
        ids = [moved["tool_calls"][0]["id"] for moved in waiting]
        if len(calls := turn.get("tool_calls", ())) > 1:
            waiting = [
                (turn if call is calls[0] else {"role": turn["role"], "content": ""})
                | {"tool_calls": [call]}
                for call in calls
            ]
        elif turn.get("tool_call_id") in ids:
            spread += [waiting.pop(ids.index(turn["tool_call_id"])), turn]
        else:
            spread.append(turn)
    return spread + waiting


def _with_answered_results(turns: list[Turn], traits: Traits) -> list[Turn]:
    """Mistral's templates want an answer, and not an empty one, before the user speaks again."""
    answered = turns[:1]
    for earlier, turn in itertools.pairwise(turns):
        interrupts = (earlier["role"], turn["role"]) == ("tool", "user")
        if interrupts and not traits.takes_user_after_result:
            answered.append({"role": "assistant", "content": "..."})
        answered.append(turn)
    return answered


def _with_system(turns: list[Turn], traits: Traits) -> list[Turn]:
    if any(turn["role"] == "system" for turn in turns[1:]) and not traits.shows_later_system:
        text = _joined(*(turn["content"] for turn in turns if turn["role"] == "system"))
        turns = with_instruction([t for t in turns if t["role"] != "system"] or [_blank()], text)
    if turns[0]["role"] == "system" and not traits.shows_system:
        return _merged([turns[0] | {"role": "user"}, *turns[1:2]]) + turns[2:]
    return turns


def _merged(turns: list[Turn]) -> list[Turn]:
    merged = turns[:1]
    for turn in turns[1:]:
        if _can_merge(merged[-1], turn):
            merged[-1] = turn | {"content": _joined(merged[-1]["content"], turn["content"])}
        else:
            merged.append(turn)
    return merged


def _can_merge(earlier: Turn, later: Turn) -> bool:
    are_alike = earlier["role"] == later["role"] and later["role"] in ("user", "assistant")
    return are_alike and "tool_calls" not in earlier


def _is_empty_answer(turn: Turn) -> bool:
    return turn["role"] == "assistant" and not turn["content"] and "tool_calls" not in turn


def _blank() -> Turn:
    return {"role": "user", "content": ""}


def _joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))
