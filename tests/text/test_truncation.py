"""Chats that outgrow the context."""

import random

import pytest

import edgespec
from edgespec.errors import OptionError, PromptTooLongError
from edgespec.text.truncation import truncate
from tests.support import checkpoints

CONTEXT = 1024
SYSTEM = {"role": "system", "content": "x" * 200}
TOOL = {"type": "function", "function": {"name": "move", "parameters": {"type": "object"}}}


def random_turn(chance):
    def say(role, **fields):
        return {"role": role, "content": "x" * chance.randrange(5, 90), **fields}

    call = {"function": {"name": "move", "arguments": "{}"}}
    middle = [say("assistant", tool_calls=[call]), say("tool")] * chance.choice([0, 0, 1])
    return [say("user"), *middle], say("assistant")


@pytest.mark.parametrize("characters_per_token", [1, 2.5, 4, 12])
@pytest.mark.parametrize("max_tokens", [None, 30, 5000])
def test_hundreds_of_turns_fit_and_are_seldom_cut_anew(characters_per_token, max_tokens):
    chance, messages, cuts, counted = random.Random(0), [SYSTEM], [], []

    def count(kept):
        counted.append(sum(4 + int(len(m["content"]) / characters_per_token) for m in kept))
        return counted[-1]

    free = CONTEXT - count([SYSTEM, {"content": "."}])
    room = min(max_tokens, free // 2) if max_tokens else free // 4
    for _ in range(200):
        asked, answer = random_turn(chance)
        messages += asked
        counted.clear()
        kept, ids = truncate(messages, lambda some: [0] * count(some), CONTEXT, max_tokens)
        cuts.append(dropped := len(messages) - len(kept))
        assert len(counted) < 20
        assert max(counted) < 4 * CONTEXT
        assert (kept[0], kept[1]["role"], kept[-len(asked) :]) == (SYSTEM, "user", asked)
        assert len(ids) == count(kept) <= CONTEXT - room
        assert (dropped == 0) == (count(messages) + room <= CONTEXT)
        messages.append(answer)
    # On average, a new cut follows at least a sixth of the room.
    assert len(set(cuts)) < count(messages) / (free / 6)


def test_an_instruction_goes_with_the_turn_that_follows_it():
    roles = ["system", "developer", *["user", "assistant", "system"] * 9, "user", "system"]
    messages = [{"role": role, "content": "x" * 100} for role in roles]
    kept, _ = truncate(messages, lambda some: [0] * 30 * len(some), 190, None)
    assert [m["role"] for m in kept] == [*roles[:2], *roles[-3:]]


@pytest.fixture(scope="module")
def model(bundle):
    return edgespec.load(bundle, drafter="none")


def chat(turns):
    texts = (checkpoints.TEXT[7 * i % 900 :][:40] for i in range(2 * turns - 1))
    return [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(texts)]


def test_the_answer_is_that_to_the_kept_turns(model):
    options = {"system": "Be brief.", "tools": [TOOL], "max_tokens": 6, "logprobs": 0}
    result = model.generate(messages := chat(2000), truncation="auto", **options)
    kept = model.generate(messages[result.dropped_messages :], **options)
    assert (result.logprobs, result.prompt_tokens) == (kept.logprobs, kept.prompt_tokens)
    assert kept.dropped_messages == 0
    with pytest.raises(PromptTooLongError):
        model.generate(messages, **options)


def test_what_cannot_fit_is_refused_with_both_numbers(model):
    long = "q " * 500
    with pytest.raises(PromptTooLongError, match=r"system prompt .* take 1\d+ tokens.* of 700"):
        model.generate(chat(3), system=long, truncation="auto")
    with pytest.raises(PromptTooLongError, match=r"has 1\d+ tokens.* of 700"):
        model.generate([*chat(3)[:-1], {"role": "user", "content": long}], truncation="auto")
    with pytest.raises(OptionError, match="choose from auto, disabled"):
        model.generate("Hi", truncation=True)


def test_a_last_turn_that_leaves_little_room_is_still_answered(model):
    messages = [*chat(3)[:-1], {"role": "user", "content": "q " * 320}]
    assert model.generate(messages, truncation="auto").dropped_messages == 4
