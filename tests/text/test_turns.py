"""Turns through their grammar and their parser, token by token, with no model."""

import functools
import json
import random

import jsonschema
import numpy as np
import pytest

import edgespec
from edgespec.text.layout import Layout
from edgespec.text.output_parser import OutputParser
from tests.support.schemas import BEEP, MOVE, closed
from tests.support.speakers import Forbidden, tool

TOOLS = [MOVE, BEEP]
OBJECT = '{"name": "move", "arguments": {"metres": 2}}'
TAGGED = f"<tool_call>\n{OBJECT}\n</tool_call>"
BARE = OBJECT.replace("arguments", "parameters")
MOVED = [("move", {"metres": 2})]
HISTORY = [
    {"role": "user", "content": "Go."},
    {"role": "assistant", "tool_calls": [{"function": {"name": "move", "arguments": "{}"}}]},
    {"role": "tool", "content": "done"},
]


def xml(name, **values):
    tags = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{tags}</function>\n</tool_call>"


CALLS = {
    "no tools": f"<tool_call>[{OBJECT}]</tool_call>",
    "qwen": TAGGED,
    "qwen xml": xml("move", metres=2),
    "hermes, without tokens": TAGGED,
    "granite": f"<|tool_call|>[{OBJECT}]",
    "mistral": f'[TOOL_CALLS][{OBJECT[:-1]}, "id": "a1b2c3d4e"}}]',
    "mistral 3": '[TOOL_CALLS]move[ARGS]{"metres": 2}',
    "llama": BARE,
    "gemma 4": "<|tool_call>call:move{metres:2}<tool_call|>",
    "lfm2": "<|tool_call_start|>[move(metres=2)]<|tool_call_end|>",
}


@pytest.mark.parametrize("family", CALLS)
def test_tools_with_a_schema_give_a_call_or_a_valid_answer(speaker, family):
    options = {"tools": TOOLS, "schema": closed(note={"type": "string"})}
    sorts = functools.partial(speaker(family).sorts, **options)
    assert sorts(CALLS[family]) == ("", "", MOVED)
    assert sorts('{"note": "[TOOL_CALLS <think"}') == ("", '{"note": "[TOOL_CALLS <think"}', [])
    for wrong in ("Hello.", '{"note": 1}', CALLS[family].replace("2", "7")):
        with pytest.raises(Forbidden):
            sorts(wrong)
    with pytest.raises(Forbidden):
        sorts('{"note": ""}', tool_choice="required")


def test_a_marker_in_a_string_of_the_answer_begins_no_call(speaker):
    text = json.dumps({"note": TAGGED})
    sorts = speaker("hermes, without tokens").sorts
    assert sorts(text, tools=TOOLS, schema={"type": "object"}) == ("", text, [])


@pytest.mark.parametrize("family", CALLS)
@pytest.mark.parametrize("options", [{"tools": TOOLS, "tool_choice": "none"}, {}])
def test_no_call_is_written_where_none_may_be_made(speaker, family, options):
    closing = "</think>" if family == "qwen xml" else ""
    assert speaker(family).sorts(f"{closing}1 < 2", HISTORY, **options) == ("", "1 < 2", [])
    with pytest.raises(Forbidden):
        speaker(family).say(closing + CALLS[family], HISTORY, **options)


def test_a_barred_marker_is_not_replaced_by_a_longer_one(speaker):
    with pytest.raises(Forbidden):
        speaker("no tools").say("<tool_calls>", HISTORY)


@pytest.mark.parametrize(
    "text", ['{"wheels": 4}', '{"name": "Bob", "parameters": {}}', '{"name": "move"}', "{", " {x"]
)
def test_json_that_is_no_call_stays_text(speaker, text):
    assert speaker("llama").sorts(text, tools=TOOLS) == ("", text, [])


@pytest.mark.parametrize(
    "text",
    [
        '\n{\n  "name": "move",\n  "parameters": {"metres": 2}}',
        '{"type": "function", "name":"move","parameters":{"metres": 2}}',
        f"<think>{BARE}</think>\n{BARE}",
    ],
)
def test_llamas_looser_calls_are_calls_and_are_enforced(speaker, text):
    assert speaker("llama").sorts(text, tools=TOOLS)[1:] == ("", MOVED)
    with pytest.raises(Forbidden):
        speaker("llama").say(text.replace("2", "7"), tools=TOOLS)


def test_an_answer_that_only_looks_like_a_call_is_none(speaker):
    text = BARE.replace("2", "7")
    assert speaker("llama").sorts(text, tools=TOOLS, schema={"type": "object"}) == ("", text, [])


@pytest.mark.parametrize(
    ("family", "opening"),
    [
        ("qwen xml", ""),
        ("qwen", "<think>"),
        ("hermes, without tokens", "<think>"),
        ("gemma 4", "<|channel>thought"),
    ],
)
def test_a_call_ends_reasoning_that_was_not_closed(speaker, family, opening):
    text = f"{opening}\nFar.\n{CALLS[family]}"
    assert speaker(family).sorts(text, tools=TOOLS) == ("Far.", "", MOVED)


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("qwen", "<think>\nNo.\nWait.\n</think>\n\nYes\nNo."),
        ("qwen xml", "No.\nWait.\n</think>\n\nYes\nNo."),
        ("gemma 4", "<|channel>thought\nNo.\nWait.\n<channel|>Yes\nNo."),
        ("mistral 3", "[THINK]No.\nWait.[/THINK]Yes\nNo."),
        ("granite", "<think>No.\nWait.</think>\n<response>Yes\nNo.</response>"),
    ],
)
def test_stop_strings_and_log_probabilities_are_of_the_answer(speaker, family, text):
    sorts, spell = speaker(family).sorts, speaker(family).tokenizer.spell
    assert sorts(text) == ("No.\nWait.", "Yes\nNo.", [])
    assert sorts(text, stop=["\n", "No"]) == ("No.\nWait.", "Yes", [])
    assert "Wait." in sorts(text, stop="No", split_reasoning=False)[1]
    answer = speaker(family).say(text.removesuffix("</response>"), logprobs=0)
    assert spell([own.token_id for own in answer.logprobs]) == "Yes\nNo."
    assert [own for chunk in answer.streamed for own in chunk.logprobs] == answer.logprobs


def test_reasoning_that_is_not_split_off_stays_as_written(speaker):
    text = " <think>\nNo.\n</think>\n\nYes. "
    assert speaker("qwen").sorts(text, split_reasoning=False) == ("", text, [])
    assert speaker("qwen").sorts(text, stop="</think>") == ("No.", "", [])


def test_a_stop_string_cuts_an_answer_under_a_schema(speaker):
    assert speaker("qwen").sorts("[1, 2]", schema={"type": "array"}, stop=",") == ("", "[1", [])


def test_the_effort_sets_thinking(speaker):
    qwen, always = speaker("qwen"), speaker("qwen xml")
    assert qwen.prompt(reasoning_effort="low") == qwen.prompt()
    for one in (qwen, always):
        assert one.prompt(reasoning_effort="none").endswith("</think>\n\n")
        counted = one.processor.tokenize("Go.", {"reasoning_effort": "none"}, raw=False)
        assert counted == one.begin(reasoning_effort="none").history
    with pytest.raises(edgespec.OptionError, match="choose from none"):
        qwen.begin(reasoning_effort="huge")


@pytest.mark.parametrize(
    ("family", "thought"),
    [
        ("qwen", "<think>\nHm.\n</think>\n\n"),
        ("qwen xml", "Hm.</think>\n"),
        ("granite", "<think>Hm.</think>"),
        ("gemma 4", "<|channel>thought\nHm.\n<channel|>"),
    ],
)
def test_with_an_effort_the_model_reasons_before_it_is_bound(speaker, family, thought):
    sorts = functools.partial(speaker(family).sorts, reasoning_effort="high")
    assert sorts(f"{thought}[1]", schema={"type": "array"}) == ("Hm.", "[1]", [])
    assert sorts(thought + CALLS[family], tools=TOOLS, tool_choice="required") == ("Hm.", "", MOVED)
    for text in (f"{thought}No.", thought.rpartition("<")[0]):
        with pytest.raises(Forbidden):
            sorts(text, schema={"type": "array"})


def test_only_allowed_tools_are_called_though_all_are_shown(speaker):
    listed = [{"type": "function", "function": {"name": "beep"}}]
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": listed}}
    qwen, options = speaker("qwen"), {"tools": TOOLS, "tool_choice": choice}
    assert qwen.prompt(**options) == qwen.prompt(tools=TOOLS)
    assert qwen.sorts("No.", **options) == ("", "No.", [])
    with pytest.raises(Forbidden):
        qwen.say(TAGGED, **options)
    listed.clear()
    assert qwen.sorts("No.", **options) == ("", "No.", [])
    with pytest.raises(Forbidden):
        qwen.say(TAGGED, **options)


def test_continued_reasoning_is_still_reasoning(speaker):
    messages = [HISTORY[0], {"role": "assistant", "content": "<think>Far"}]
    sorts = speaker("qwen").sorts
    assert sorts(".</think>No.", messages, continue_final_message=True) == (".", "No.", [])


_POINT = closed(x={"type": "integer", "minimum": 0, "maximum": 9})
_MIXED = {
    "$defs": {"point": _POINT, "side": {"enum": ["left", "7"]}},
    "properties": {
        "text": {"type": "string", "minLength": 1, "maxLength": 12},
        "day": {"type": "string", "format": "date"},
        "code": {"type": "string", "pattern": r"^\d{2}$"},
        "on": {"type": "boolean"},
        "side": {"$ref": "#/$defs/side"},
        "at": {"anyOf": [{"$ref": "#/$defs/point"}, {"type": "null"}]},
        "count": {"type": ["integer", "string"], "minimum": 5, "maximum": 9, "maxLength": 2},
    },
    "required": ["text"],
}


def test_xml_values_get_their_types_from_the_schema(speaker):
    def read(**values):
        return speaker("qwen xml").sorts(xml("f", **values), tools=tool(**_MIXED))[2][0][1]

    written = {"on": True, "text": '4 "a"\n<b>\\', "side": "7", "code": "12", "day": "2024-02-29"}
    assert read(**written) == written
    assert read(at='{"x": 1}', count=6, text="6") == {"at": {"x": 1}, "count": 6, "text": "6"}
    assert read(at=None, count=3, on="false", text="null") == {
        "at": None,
        "count": "3",
        "on": False,
        "text": "null",
    }
    wrong = [{"text": ""}, {"text": "a" * 13}, {"day": "2023-02-29"}, {"code": "1"}, {"on": 1}]
    for values in [*wrong, {"side": "right"}, {"at": '{"x": 10}'}, {"invented": 1}]:
        with pytest.raises(Forbidden):
            read(**{"text": "a"} | values)
    for text in (xml("f", on=True), xml("f", text="a", other="b").replace("other", "text")):
        with pytest.raises(Forbidden):
            speaker("qwen xml").say(text, tools=tool(**_MIXED))


@pytest.mark.parametrize(
    ("schema", "arguments"),
    [
        ({"additionalProperties": {"type": "integer"}}, {"a": 1, "b": 2}),
        ({"anyOf": [closed(a={"type": "string"}), closed(b={"type": "number"})]}, {"b": 0.5}),
        (
            closed(a={"type": "string", "minLength": 3, "maxLength": 65535}, b={"format": "uri"}),
            {"a": "x\ny\n<z>", "b": "http://a"},
        ),
        ({"properties": {"a": {"type": "str"}}, "required": True}, {"a": 1}),
        ({"$ref": "#/$defs/p", "$defs": {"p": _POINT}}, {"x": 3}),
        ({"properties": {f"k{n}": {"const": n} for n in range(70)}}, {"k9": 9, "k1": 1, "k69": 69}),
    ],
)
def test_xml_arguments_of_other_shapes(speaker, schema, arguments):
    assert speaker("qwen xml").sorts(xml("f", **arguments), tools=tool(**schema))[2] == [
        ("f", arguments)
    ]


def test_a_strict_tool_is_refused_what_xml_cannot_enforce(speaker):
    schema = {"properties": {"a": {}, "b": {}}, "maxProperties": 1}
    speaker("qwen xml").begin(tools=tool(**schema))
    with pytest.raises(edgespec.SchemaError, match="f has maxProperties"):
        speaker("qwen xml").begin(tools=tool(strict=True, **schema))


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(s, marks=pytest.mark.exhaustive) for s in range(1, 30))]
)
def test_whatever_the_xml_grammar_lets_through_is_a_valid_call(speaker, seed):
    options = {"tools": tool(**_MIXED), "tool_choice": "required", "parallel_tool_calls": False}
    answer, choose = speaker("qwen xml").begin(**options), random.Random(seed).choice
    while not answer.finish_reason:
        grammar = answer.constraint
        answer.add(choose(grammar.forced[:1] or np.flatnonzero(grammar.allowed()).tolist()))
    (call,) = answer.parser.tool_calls
    jsonschema.validate(json.loads(call.arguments), _MIXED | {"additionalProperties": False})


@pytest.mark.parametrize(
    ("text", "reasoning", "content", "calls"),
    [
        ("\n<think>\na < b\n</think>\n\nSo <think> it is.\n", "a < b", "So <think> it is.\n", 0),
        ("<think>never <tool_ closed ", "never <tool_ closed", "", 0),
        (" <thin air <tool_cal", "", " <thin air <tool_cal", 0),
        (f'Yes.\n<tool_call>[{OBJECT}, {{"name": "beep", "arguments": {{', "", "Yes.", 1),
        ("<think>STOP</think> <response> a <b STOP </response>", "STOP", "a <b ", 0),
        ("<response>a </respon</response>\n", "", "a </respon", 0),
    ],
)
def test_a_reply_is_sorted_alike_however_it_is_cut(speaker, text, reasoning, content, calls):
    encoder = speaker("granite").processor._encoder
    tools = speaker("granite").begin(tools=TOOLS).parser._layout.tools
    layout = Layout("possible", encoder.reasoning, form=encoder.call_format, tools=tools)
    for seed in range(30):
        parser = OutputParser(
            layout,
            ["STOP", "_call"],
            split=True,
            admits=speaker("granite").processor.grammars.admits,
        )
        cuts = sorted(random.Random(seed).choices(range(len(text)), k=seed))
        for start, stop in zip([0, *cuts], [*cuts, None], strict=True):
            parser.add(text[start:stop])
        parser.finish()
        assert (parser.reasoning, parser.content) == (reasoning, content)
        assert len(parser.tool_calls) == calls
