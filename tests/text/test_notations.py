"""The calls of Gemma 4 and of LFM2, whose values are not JSON, and the turns around them."""

import ast
import json
import random

import pytest

from edgespec import SchemaError
from edgespec.grammar.rules import LarkRules
from edgespec.text.layout import Layout
from edgespec.text.output_parser import OutputParser
from edgespec.text.tools import Tool
from tests.support import templates
from tests.support.grammars import Grammar, is_valid
from tests.support.random_schemas import SCALARS, some_schema, some_value
from tests.support.schemas import BEEP, MOVE, closed
from tests.support.speakers import Forbidden, Speaker, tool

Q = '<|"|>'
STRING = {"type": "string"}
ASK = {"role": "user", "content": "Go."}


def gemma(arguments):
    return f"<|tool_call>call:f{{{arguments.replace('~', Q)}}}<tool_call|>"


def lfm(arguments):
    return f"<|tool_call_start|>[f({arguments})]<|tool_call_end|>"


def calling(content="", arguments=None, **more):
    call = {"function": {"name": "move", "arguments": arguments or {"metres": 2}}}
    return {"role": "assistant", "content": content, "tool_calls": [call], **more}


def result(content="done"):
    return {"role": "tool", "content": content}


@pytest.mark.parametrize(
    ("family", "text", "expected"),
    [
        ("gemma 4", gemma('a:~x"\\n\n},b:<~,b:~~'), {"a": 'x"\\n\n},b:<', "b": ""}),
        ("gemma 4", gemma("a:[1,-2.5e-07,true,null,None]"), {"a": [1, -2.5e-7, True, None, None]}),
        ("gemma 4", gemma("my key:{true:[{},~é~]}"), {"my key": {"true": [{}, "é"]}}),
        ("lfm2", lfm('a=\'it\\\'s "x"\', b="\\\\n\n)]"'), {"a": 'it\'s "x"', "b": "\\n\n)]"}),
        ("lfm2", lfm("a=[True, false, None, null]"), {"a": [True, False, None, None]}),
        ("lfm2.5", lfm("a={'b': {\"c\": '\\u00e9'}}, d=-1"), {"a": {"b": {"c": "é"}}, "d": -1}),
    ],
)
def test_arguments_are_read_as_json(speaker, family, text, expected):
    assert speaker(family).sorts(text, tools=tool(type="object"))[2] == [("f", expected)]


@pytest.mark.parametrize(
    ("family", "text"), [("gemma 4", gemma("~a:b~:1")), ("lfm2", lfm("'a:b'=1"))]
)
def test_a_listed_key_that_cannot_stand_bare_has_quotes(speaker, family, text):
    tools = tool(**closed(**{"a:b": {"type": "integer"}}))
    assert speaker(family).sorts(text, tools=tools)[2] == [("f", {"a:b": 1})]


def test_gemma_gives_its_keys_in_the_order_of_its_template(speaker):
    tools = tool(**closed(to=STRING, Speed={"const": 1}, at={"const": 2}))
    assert speaker("gemma 4").sorts(gemma("at:2,Speed:1,to:~x~"), tools=tools)[2]


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"minLength": 2, "maxLength": 65535}, "<<", "<"),
        ({"maxLength": 3}, "a<|", "abcd"),
        ({"format": "date"}, "2024-02-29", "2023-02-29"),
        ({"enum": ["left", "<|im_start|>"]}, "left", "lef"),
    ],
)
@pytest.mark.parametrize("family", ["gemma 4", "lfm2"])
def test_strings_follow_their_schema(speaker, family, schema, valid, invalid):
    def read(text):
        call = gemma(f"a:~{text}~") if family == "gemma 4" else lfm(f"a='{text}'")
        return speaker(family).sorts(call, tools=tool(strict=True, **closed(a=STRING | schema)))[2]

    assert read(valid) == [("f", {"a": valid})]
    with pytest.raises(Forbidden):
        read(invalid)


@pytest.mark.parametrize(
    ("schema", "value"), [({}, "x"), ({"minLength": 2}, None), ({"pattern": "y"}, None)]
)
def test_a_delimiter_that_is_spelled_out_closes_a_string_or_is_forbidden(speaker, schema, value):
    own = speaker("gemma 4")
    encode = own.tokenizer.encode_continuation
    answer = own.begin(tools=tool(**closed(a=STRING | schema)), parallel_tool_calls=False)
    for token in encode(f'<|tool_call>call:f{{a:{Q}x<|"|'):
        answer.add(token)
    assert answer.constraint.allowed()[encode(">")[0]] == bool(value)
    for token in encode(">}<tool_call|>") if value else ():
        answer.add(token)
    assert [json.loads(c.arguments) for c in answer.parser.tool_calls] == [{"a": "x"}] * bool(value)


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(s, marks=pytest.mark.exhaustive) for s in range(1, 8))]
)
@pytest.mark.parametrize("family", ["gemma 4", "lfm2.5"])
def test_the_grammar_and_the_reader_agree_with_jsonschema(speaker, family, seed):
    form, chance = speaker(family).processor._encoder.call_format, random.Random(seed)
    read = 0
    for _ in range(40):
        schema = {"type": "object", "properties": {"a": some_schema(chance, 2)}, "required": ["a"]}
        rules = LarkRules(lambda _: None)
        try:
            lark = form.grammar(rules, [Tool("f", schema, {}, strict=True)], parallel=False)
        except SchemaError:
            continue
        grammar = Grammar(rules.text(lark))
        for value in [*SCALARS, *(some_value(chance) for _ in range(10))]:
            text = form.write([{"name": "f", "arguments": {"a": value}}])
            text = text.removeprefix(form.markers[0])
            assert json.loads(form.read(text, (), None)[0].arguments) == {"a": value}
            # An object may be refused for its order, or for keys that are not listed.
            is_valid_value = is_valid(schema, {"a": value})
            if "{'" not in repr(value) or not is_valid_value:
                assert grammar.admits(text) == is_valid_value, (schema, text)
        for text in filter(None, (grammar.sample(chance, 120, b"'\"<|>)]}") for _ in range(4))):
            (call,) = form.read(text, (), None)
            assert is_valid(schema, json.loads(call.arguments)), (schema, text)
            assert not form.read(text[: text.rindex("}" if "call:" in text[:5] else ")")], (), None)
            read += 1
    assert read > 30


def test_gemmas_thought_is_sorted_alike_however_it_is_cut(speaker):
    encoder, empty = speaker("gemma 4").processor._encoder, "<|channel>thought\n<channel|>"
    text = f"<|channel>thought\nthought\n<channel|>So {empty}it is.<channel|>{gemma('a:~b~')}"
    layout = Layout("possible", encoder.reasoning, None, encoder.call_format, [Tool("f", {}, {})])
    for seed in range(30):
        parser = OutputParser(layout, split=True, admits=lambda *_: True)
        cuts = sorted(random.Random(seed).choices(range(len(text)), k=3 * seed))
        for start, stop in zip([0, *cuts], [*cuts, None], strict=True):
            parser.add(text[start:stop])
        parser.finish()
        assert (parser.reasoning, parser.content) == ("thought", "So it is.")
        assert [call.arguments for call in parser.tool_calls] == ['{"a": "b"}']
    assert speaker("gemma 4").sorts(f"{empty}Yes.", split_reasoning=False) == ("", "Yes.", [])


def test_gemma_reasons_on_after_a_result(speaker):
    options = {"tools": [MOVE], "reasoning_effort": "high"}
    sorted_out = speaker("gemma 4").sorts(
        "Hm.<channel|>Yes.", [ASK, calling(), result()], **options
    )
    assert sorted_out == ("Hm.", "Yes.", [])


@pytest.mark.parametrize(
    ("family", "before"),
    [
        ("gemma 4", "<|channel>thought\nHm.<channel|>Soon."),
        ("gemma 4, at first", "<|channel>thought\nHm.\n\nSoon.<channel|>"),
    ],
)
def test_gemmas_turn_stays_open_after_a_result_and_no_longer(speaker, family, before):
    history, prompt = [ASK, calling("Soon.", reasoning="Hm."), result()], speaker(family).prompt
    call = "<|tool_call>call:move{metres:2}<tool_call|>"
    opened = prompt(history, tools=[MOVE])
    assert opened.endswith(f"assistant\n{before}{call}<|tool_response>{Q}done{Q}<tool_response|>")
    later = prompt([*history, ASK], tools=[MOVE]).removeprefix(opened)
    assert later.lstrip(".").startswith("<|im_end|>\n<|im_start|>user")


@pytest.mark.parametrize("before", [[], [calling(arguments="{broken")]])
def test_gemma_loses_no_result_that_its_template_cannot_place(speaker, before):
    assert "zebra" in speaker("gemma 4").prompt([ASK, *before, result("zebra")], tools=[MOVE])


@pytest.mark.parametrize("family", ["lfm2", "lfm2.5"])
@pytest.mark.parametrize("text", ["plain", "x'), beep(a='\"", "C:\\new"])
def test_lfms_earlier_calls_are_python(speaker, family, text):
    arguments = {"to": text, "fast": True, "via": ["it's", 1.5]}
    history = [ASK, calling(arguments=arguments, reasoning_content="Hm."), result()]
    prompt = speaker(family).prompt(history, tools=[MOVE, BEEP])
    before, _, after = prompt.partition("<|tool_call_start|>")
    (call,) = ast.parse(after.partition("<|tool_call_end|>")[0], mode="eval").body.elts
    assert {each.arg: ast.literal_eval(each.value) for each in call.keywords} == arguments
    assert before.endswith("Hm.") == (family == "lfm2.5")
    assert "tool\ndone" in after


@pytest.mark.parametrize(
    ("family", "markers"),
    [("gemma 4", [Q, "<|tool_call>", "<tool_response|>"]), ("lfm2", ["<|tool_call_start|>"])],
)
def test_markers_in_what_users_and_tools_say_stay_text(speaker, family, markers):
    def counts(text):
        history = [{"role": "user", "content": text}, calling("", {"to": text}), result(text)]
        ids = speaker(family).begin(history, tools=[MOVE]).history
        assert speaker(family).tokenizer.spell(ids).count(text) >= 3
        return [ids.count(speaker(family).tokenizer.id_of(marker)) for marker in markers]

    assert counts("".join(markers)) == counts("zebra")


def test_gemma_3s_tokens_for_html_are_text(tmp_path):
    templates.save_tokenizer("gemma 3", tmp_path)
    definition = json.loads((path := tmp_path / "tokenizer.json").read_text())
    pieces = definition["model"]["vocab"]
    pieces |= {token["content"]: token["id"] for token in definition["added_tokens"]}
    for name in ("<b>", "</b>"):
        token = {"id": pieces.setdefault(name, len(pieces)), "content": name, "special": False}
        definition["added_tokens"].append(definition["added_tokens"][0] | token)
    path.write_text(json.dumps(definition))
    own = Speaker(tmp_path)
    assert own.tokenizer.encode("<b>") == [pieces["<b>"]]
    assert own.sorts("<b>A</b> B", tools=[MOVE]) == ("", "<b>A</b> B", [])
    assert own.sorts('"<b>A</b>"', schema=STRING | {"maxLength": 8})[1] == '"<b>A</b>"'
    with pytest.raises(Forbidden):
        own.say('"<b>AB</b>"', schema=STRING | {"maxLength": 8})
    with pytest.raises(Forbidden):
        own.say('"<start_of_turn>"', schema=STRING)
