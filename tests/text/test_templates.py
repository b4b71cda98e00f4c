"""What is found out about a template, and how conversations are fitted to it."""

import pytest
import transformers

import edgespec
from edgespec.text.formats.fallback import FALLBACK
from edgespec.text.prompt import PromptEncoder
from edgespec.text.tokenizer import Tokenizer
from edgespec_export.tokenizer import read_tokenizer
from tests.support import checkpoints
from tests.support.schemas import BEEP, MOVE
from tests.support.templates import HERMES, LLAMA, MISTRAL, MISTRAL_LIST, XML, chatml

CALL = {"id": "a1b2c3d4e", "name": "move", "arguments": {"to": "hall", "metres": 2}}
_ALTERNATING = (
    "{% for m in messages %}{% if m.role != loop.cycle('user', 'assistant') or "
    "(m.role == 'assistant' and not m.content) %}{{ raise_exception('Roles must alternate') }}"
    "{% endif %}{{ m.role }}:{{ m.content }}|{% endfor %}"
)


def turn(role, content=None, **more):
    return {"role": role, "content": content, **more}


def calling(*ids, arguments="{}"):
    calls = [{"id": i, "function": {"arguments": arguments, "name": f"f{i}"}} for i in ids]
    return turn("assistant", tool_calls=calls)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    checkpoints.save_byte_level_tokenizer(folder)
    return read_tokenizer(folder, transformers.LlamaConfig())


@pytest.fixture(scope="module")
def encoder(source):
    tokenizer = Tokenizer(source.definition)
    return lambda template, for_tools=None: PromptEncoder(tokenizer, template, {}, 4096, for_tools)


@pytest.fixture(scope="module")
def render(source, encoder):
    def rendered(template, messages, **options):
        return source.original.decode(encoder(template).encode(messages, **options))

    return rendered


@pytest.mark.parametrize(
    "spelling",
    [
        HERMES,
        HERMES.replace(">\n{", ">{").replace("}\n<", "}<"),
        HERMES.replace(" | tojson", " + ''"),
        XML,
        MISTRAL,
        MISTRAL.replace("[ARGS]", "[CALL_ID]{{ c.id }}[ARGS]"),
        MISTRAL_LIST.replace(', "id": "{{ c.id }}"', "").replace("][", "] ["),
        LLAMA,
    ],
)
def test_calls_are_spelled_as_the_template_renders_them(encoder, render, spelling):
    # A mention of another format decides nothing.
    template = chatml(spelling, hint="Not <|tool_call|>.", before="{# [TOOL_CALLS] #}")
    calls = [CALL] * (1 if spelling == LLAMA else 2)
    history = [turn("user", "Go."), turn("assistant", tool_calls=calls)]
    written = encoder(template).call_format.write(calls)
    assert f"assistant\n{written}<|im_end|>" in render(template, history)


@pytest.mark.parametrize(
    ("hint", "spelling"),
    [
        ("Put calls in <tool_call></tool_call> tags.", HERMES),
        ('So: <tool_call>\n{"name": NAME, "arguments": OBJECT}\n</tool_call>', HERMES),
        ("So: <tool_call>\n<function=NAME>\n<parameter=KEY>", XML),
        ('So: {"name": NAME, "parameters": OBJECT}', LLAMA),
    ],
)
def test_a_template_may_only_describe_its_calls(encoder, hint, spelling):
    described, rendered = encoder(chatml(hint=hint)), encoder(chatml(spelling))
    assert described.call_format.write([CALL]) == rendered.call_format.write([CALL])


@pytest.mark.parametrize(
    ("template", "named"),
    [
        (chatml("<tool_call>{{ f.name }}<arg_key>k</arg_key></tool_call>"), "NAME<arg_key>"),
        (chatml("<|call|>[{{ f.name }}()]", hint="<tool_call>"), "[NAME()]"),
        (chatml(f"<|action|>{LLAMA}"), '<|action|>{"name"'),
        (chatml(hint="Answer with <TOOLCALL>[...]</TOOLCALL>."), "<TOOLCALL>"),
        (chatml(hint="So: <tool_call>NAME\n<arg_key>"), "<tool_call>"),
    ],
)
def test_a_spelling_that_is_not_implemented_is_refused_by_name(encoder, template, named):
    with pytest.raises(edgespec.OptionError, match="not implemented") as caught:
        encoder(template).encode("Go.", tools=[MOVE])
    assert named in str(caught.value)
    assert encoder(template).encode([turn("user", "Go."), calling("1"), turn("tool", "done")])


def test_a_template_without_a_spelling_is_taught_one(encoder, render):
    for template in (checkpoints.CHATML, chatml(before="{# <tool_call> #}")):
        assert encoder(template).call_format is FALLBACK
        assert "<tool_call>[" in render(template, "Go.", tools=[MOVE])
    unlisted = chatml(MISTRAL).replace("{% if tools %}", "{% if false %}")
    assert "[TOOL_CALLS]function_name[ARGS]" in render(unlisted, "Go.", tools=[MOVE])


def test_a_model_that_was_taught_gets_results_from_the_user_and_is_told_to_go_on(render):
    results = [turn("tool", f"r{i}", tool_call_id=i) for i in "12"]
    history = [turn("user", "Go."), calling("1", "2"), *results]
    text = render(checkpoints.CHATML, history, tools=[MOVE])
    assert "user\nResult of f1: r1<|im_end|>" in text
    assert "user\nResult of f2: r2\nNow answer me in words, or call another function.<|" in text
    later = [*history, turn("assistant", "There."), turn("user", "Thanks.")]
    assert render(checkpoints.CHATML, later, tools=[MOVE]).startswith(text)
    assert "Now answer" not in render(chatml(HERMES), history, tools=[MOVE])


def test_named_templates_are_picked_as_transformers_picks_them(tmp_path, encoder):
    named = {"default": checkpoints.CHATML, "tool_use": chatml(HERMES), "rag": "no"}
    checkpoints.save_byte_level_tokenizer(tmp_path, named)
    source = read_tokenizer(tmp_path, transformers.LlamaConfig())
    ours, messages = encoder(source.chat_template, source.tool_template), [turn("user", "Go.")]
    for tools in ([MOVE], None):
        expected = source.original.apply_chat_template(
            messages, tools=tools, add_generation_prompt=True, return_dict=False
        )
        assert ours.encode(messages, tools=tools or ()) == expected


@pytest.mark.parametrize(
    ("theirs", "plain"),
    [
        (turn("developer", "Hi"), turn("system", "Hi")),
        (turn("assistant", "Hi", tool_calls=[], function_call=None), turn("assistant", "Hi")),
        (turn("assistant", refusal="No"), turn("assistant", "No")),
        (turn("assistant", [{"type": "refusal", "refusal": "No"}]), turn("assistant", "No")),
        (
            turn("assistant", [{"type": "thinking", "thinking": "Hm"}, {"text": "Hi"}]),
            turn("assistant", "Hi"),
        ),
        (turn("assistant", "Hi", reasoning="Hm"), turn("assistant", "Hi", reasoning_content="Hm")),
        (calling("1", arguments=""), calling("1")),
        (calling("1", arguments="null"), calling("1", arguments={})),
        (turn("assistant", function_call={"name": "f1", "arguments": "{}"}), calling("1")),
        (turn("function", {"ok": True}), turn("tool", '{"ok": true}')),
    ],
)
def test_turns_as_other_clients_write_them(render, theirs, plain):
    template = chatml(HERMES).replace(
        "{{ m.content }}", "{{ m.reasoning_content }}{{ 'tool_calls' in m }}{{ m.content }}"
    )
    assert render(template, [theirs]) == render(template, [plain])


def test_no_turn_is_lost_to_a_template_that_takes_only_alternating_ones(render):
    history = [
        turn("system", "Be brief."),
        turn("assistant", "Hello."),
        turn("user", "Go"),
        turn("assistant", ""),
        turn("user", "now."),
        calling("1"),
        turn("tool", "done", tool_call_id="1"),
        turn("developer", "Be kind."),
        turn("user", "And?"),
    ]
    assert render(_ALTERNATING, history) == (
        "user:Be brief.\n\nBe kind.|assistant:Hello.|user:Go\n\nnow.|"
        "assistant:I called f1 with {}.|"
        "user:Result of f1: done\n\nAnd?|"
    )
    assert render(_ALTERNATING, history[1:3]) == "user:|assistant:Hello.|user:Go|"


def test_calls_are_fitted_to_the_template(render):
    def results(*ids):
        return [turn("tool", f"r{i}", tool_call_id=i) for i in ids]

    ask = turn("user", "Go.")
    together = [ask, calling("1", "2"), *results("2", "1")]
    apart = [ask, calling("2"), *results("2"), calling("1"), *results("1")]
    assert render(chatml(LLAMA), together) == render(chatml(LLAMA), apart)

    with_ids = chatml(MISTRAL_LIST).replace(
        "{{ m.content }}", "{{ m.tool_call_id }}{{ m.content }}"
    )
    for history in (together, [ask, calling(None), turn("tool", "done")]):
        text = render(with_ids, history)
        assert text.count(text.partition('"id": "')[2][:9]) == 2

    interrupted = [ask, calling("1"), *results("1"), turn("user", "Stop!")]
    assert "..." not in render(chatml(MISTRAL), interrupted)
    order = (
        "{% if 'tool user' in messages | map(attribute='role') | join(' ') %}"
        "{{ raise_exception('Roles must alternate') }}{% endif %}"
    )
    assert "Stop!" in render(chatml(MISTRAL, before=order), interrupted)

    assert "{broken" in render(chatml(XML), [ask, calling("1", arguments="{broken")])
    described = chatml(
        HERMES, hint="{% for t in tools %}{{ t.function.parameters.type }}{% endfor %}"
    )
    assert "object" in render(described, "Go.", tools=[BEEP])


@pytest.mark.parametrize("blank", ["", " \n", None])
def test_a_blank_last_turn_is_rendered(render, blank):
    assert f"user\n{blank or ''}<|im_end|>" in render(checkpoints.CHATML, [turn("user", blank)])


@pytest.mark.parametrize("template", [chatml(), chatml().replace("m.content", "m.content | trim")])
@pytest.mark.parametrize("begun", ["It is ", "It", "", "user"])
def test_a_last_turn_is_continued_as_in_transformers(source, encoder, template, begun):
    messages = [turn("user", "It is?"), turn("assistant", begun)]
    expected = source.original.apply_chat_template(
        messages, chat_template=template, continue_final_message=True, return_dict=False
    )
    assert encoder(template).encode(messages, continuing=True) == expected


def test_a_template_gets_the_nearest_effort_that_it_takes(render):
    template = (
        "{% if reasoning_effort not in ['none', 'high'] %}{{ raise_exception('no') }}{% endif %}"
        "{{ reasoning_effort }}"
    )
    assert [render(template, "Hi", effort=e) for e in ("none", "low")] == ["none", "high"]
