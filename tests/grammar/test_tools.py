"""Tool calls and reasoning, in each family's spelling."""

import functools
import json
import re

import jsonschema
import pytest

import edgespec
from edgespec.text.tools import ToolCall
from tests.support.schemas import BEEP, COMMAND, MOVE
from tests.support.scripts import ScriptedBackend
from tests.support.templates import export_family
from tests.support.wrapping import wrap_loaded_models

TOOLS = [MOVE, BEEP]
_MOVE, _BEEP = '{"name": "move", "arguments": {"metres": 2}}', '{"name": "beep", "arguments": {}}'
_TAGGED = f"On my way.\n<tool_call>\n{_MOVE}\n</tool_call>\n<tool_call>\n{_BEEP}\n</tool_call>"
_XML = (
    "<tool_call>\n<function=move>\n<parameter=metres>\n2\n</parameter>\n</function>\n</tool_call>\n"
    "<tool_call>\n<function=beep>\n</function>\n</tool_call>"
)
SPELLINGS = {
    "qwen xml": f"Hm.\n</think>\n\nOn my way.\n\n{_XML}",
    "mistral 3": '[THINK]Hm.[/THINK]On my way.[TOOL_CALLS]move[ARGS]{"metres": 2}'
    "[TOOL_CALLS]beep[ARGS]{}",
    "mistral 3.2": 'On my way.[TOOL_CALLS]move[CALL_ID]a1b2c3d4e[ARGS]{"metres": 2}'
    "[TOOL_CALLS]beep[ARGS]{}",
    "no tools": f"On my way. <tool_call>[{_MOVE}, {_BEEP}]</tool_call>",
    "qwen": f"<think>\nHm.\n</think>\n\n{_TAGGED}",
    "hermes, without tokens": _TAGGED,
    "granite": f"On my way.<|tool_call|>[{_MOVE}, {_BEEP}]",
    "granite, as 3.1 writes": f"On my way.<tool_call>[{_MOVE}, {_BEEP}]",
    "mistral": f"On my way.[TOOL_CALLS][{_MOVE}, {_BEEP}]",
    "llama": _MOVE.replace("arguments", "parameters"),
    "gemma 3": f"On my way. <tool_call>[{_MOVE}, {_BEEP}]</tool_call>",
    "gemma 4": "<|channel>thought\nHm.\n<channel|>On my way."
    "<|tool_call>call:move{metres:2}<tool_call|><|tool_call>call:beep{}<tool_call|>",
    "lfm2.5": "<think>Hm.</think>On my way."
    "<|tool_call_start|>[move(metres=2), beep()]<|tool_call_end|>",
    "always thinks": f"Hm.\n</think>\n\nOn my way.<tool_call>[{_MOVE}, {_BEEP}]</tool_call>",
}


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    @functools.cache
    def bundle_of(family):
        return export_family(family, tmp_path_factory.mktemp("family"))

    return lambda family, **options: edgespec.load(bundle_of(family), **options)


@pytest.fixture
def say(monkeypatch):
    def in_models_loaded_later(text):
        wrap_loaded_models(
            lambda target: ScriptedBackend(target, lambda: text), monkeypatch.setattr
        )

    return in_models_loaded_later


def prompt_of(model):
    answer = model._decoder.current
    return model._target.tokenizer.spell(answer.history[: answer.prompt_tokens])


@pytest.mark.parametrize("family", SPELLINGS)
def test_the_models_own_calls_are_understood(model_of, say, family):
    say(SPELLINGS[family])
    chunks = list(model_of(family).stream("Go.", tools=TOOLS, split_reasoning=True))
    result, calls = chunks[-1].result, [ToolCall("move", '{"metres": 2}'), ToolCall("beep", "{}")]
    expected = ("", calls[:1]) if family == "llama" else ("On my way.", calls)
    assert (result.text, result.tool_calls, result.finish_reason) == (*expected, "tool_calls")
    assert result.reasoning == ("Hm." if "Hm." in SPELLINGS[family] else "")
    assert "".join(chunk.text for chunk in chunks) == result.text


@pytest.mark.parametrize("family", SPELLINGS)
def test_a_model_may_answer_without_a_call(model_of, say, family):
    say("No need, as 1 < 2.")
    result = model_of(family).generate("Go.", tools=TOOLS)
    assert (result.text, result.finish_reason) == ("No need, as 1 < 2.", "stop")


@pytest.mark.parametrize("family", [family for family in SPELLINGS if family != "llama"])
def test_a_call_that_goes_wrong_is_put_right(model_of, say, family):
    say(SPELLINGS[family].replace("move", "explode"))
    result = model_of(family).generate("Go.", tools=TOOLS, parallel_tool_calls=False)
    assert [call.name in ("move", "beep") for call in result.tool_calls] == [True]


@pytest.mark.parametrize("family", SPELLINGS)
def test_required_calls_validate_and_are_the_same_under_speculation(model_of, family):
    plain, fast = model_of(family, drafter="none"), model_of(family, tree_size=16)
    named = {"type": "function", "function": {"name": "move"}}
    for seed, choice in enumerate(["required", "required", named]):
        options = {"tools": TOOLS, "tool_choice": choice, "temperature": 1, "seed": seed}
        result = fast.generate("Go.", max_tokens=300, **options)
        assert result.token_ids == plain.generate("Go.", max_tokens=300, **options).token_ids
        assert (result.text, bool(result.tool_calls)) == ("", True)
        for call in result.tool_calls:
            schema = MOVE["function"]["parameters"] if call.name == "move" else {"const": {}}
            jsonschema.validate(json.loads(call.arguments), schema)
    assert [call.name for call in result.tool_calls] == ["move"]


@pytest.mark.parametrize("family", ["qwen", "granite", "llama"])
def test_a_stop_string_does_not_cut_a_call(model_of, say, family):
    say(SPELLINGS[family])
    result = model_of(family).generate("Go.", tools=TOOLS, stop=["}", "\n{"])
    assert result.tool_calls[0] == ToolCall("move", '{"metres": 2}')


@pytest.mark.parametrize("family", ["gemma 4", "lfm2.5", "qwen xml"])
def test_strings_in_calls_are_the_same_under_speculation(model_of, family):
    tools = [{"type": "function", "function": {"name": "act", "parameters": COMMAND}}]
    options = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    options |= {"temperature": 1, "seed": 0}
    result = model_of(family, tree_size=16).generate("Go.", **options)
    assert result.token_ids == model_of(family, drafter="none").generate("Go.", **options).token_ids
    assert result.steps < result.new_tokens
    jsonschema.validate(json.loads(result.tool_calls[0].arguments), COMMAND)


def test_the_token_that_awaits_results_ends_gemmas_answer(model_of):
    target = model_of("gemma 4")._target
    assert target.tokenizer.id_of("<|tool_response>") in target.manifest.end_ids
    assert target.tokenizer.id_of("<tool_call|>") not in target.manifest.end_ids


def test_gemma_3s_turns_alternate_and_end_with_its_own_token(model_of, say):
    say("Done.<end_of_turn>Not this.")
    model, call = model_of("gemma 3"), {"function": {"name": "move", "arguments": "{}"}}
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Go."},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "there"},
        {"role": "user", "content": "Thanks."},
    ]
    result = model.generate(messages, tools=TOOLS)
    assert (result.text, result.finish_reason) == ("Done.", "stop")
    _, first, answer, last, _ = prompt_of(model).split("<start_of_turn>")
    assert first.startswith("user\nBe brief.")
    assert answer.startswith('model\n<tool_call>[{"name": "move"')
    assert last == "user\nResult of move: there\n\nThanks.<end_of_turn>\n"


def test_parameters_that_are_put_together_from_parts(model_of):
    parts = {"properties": {"a": {"const": 1}}, "allOf": [{"required": ["b"]}]}
    tool = {"type": "function", "function": {"name": "f", "parameters": parts}}
    assert model_of("qwen").generate("Go.", tools=[tool], max_tokens=1).new_tokens == 1


@pytest.mark.parametrize("family", ["no tools", "granite"])
def test_tools_and_earlier_calls_reach_a_template_that_has_no_place_for_them(model_of, family):
    call = {"id": "1", "function": {"name": "move", "arguments": '{"metres": 2}'}}
    messages = [
        {"role": "user", "content": "Go."},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "done", "tool_call_id": "1"},
    ]
    model = model_of(family)
    model.generate(messages, tools=TOOLS, max_tokens=1)
    assert f"[{_MOVE}]" in prompt_of(model)
    assert '"name": "beep"' in prompt_of(model)
    # The description's spelling of it stays text.
    assert model._decoder.current.history.count(2) == (4 if family == "no tools" else 3)
    model.generate(messages, tools=TOOLS, tool_choice="none", max_tokens=1)
    assert "beep" not in prompt_of(model)


@pytest.mark.parametrize("family", ["qwen", "always thinks"])
def test_under_a_schema_thinking_is_off(model_of, family):
    model, wish = model_of(family), {"enable_thinking": True}
    result = model.generate("Go.", schema=COMMAND, chat_template_kwargs=wish, split_reasoning=True)
    assert re.search(r"<think>\s+</think>\n\n$", prompt_of(model))
    assert result.reasoning == ""
    jsonschema.validate(json.loads(result.text), COMMAND)


@pytest.mark.parametrize(
    "options",
    [
        {"tools": "move"},
        {"tools": [MOVE, MOVE]},
        {"tools": [{"function": {"name": 'a"b'}}]},
        {"tools": [{"function": {"name": "a", "parameters": {"type": "string"}}}]},
        {"tools": [MOVE], "tool_choice": {"function": {"name": "beep"}}},
        {"tool_choice": "required"},
        {"tools": [MOVE], "raw": True},
        {"chat_template_kwargs": {"messages": []}},
        {"chat_template_kwargs": {"eos_token": "x"}},
    ],
)
def test_mistakes(model_of, options):
    with pytest.raises(edgespec.OptionError, match="; "):
        model_of("qwen").stream("Go.", **options)
