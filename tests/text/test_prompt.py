import pytest

import edgespec

CHAT = [
    {"role": "user", "content": " Grüße, 世界!\n<b>&amp;</b> {{ 1 + 1 }}"},
    {"role": "assistant", "content": "<think>Hm.</think>Hello."},
    {"role": "user", "content": "More  spaces \n"},
]


def user(content):
    return [{"role": "user", "content": content}]


def test_prompt_ids_equal_those_of_apply_chat_template(text):
    assert text.encoder.encode(CHAT) == text.expected_ids(CHAT)
    system = [{"role": "system", "content": "Be brief."}, *user("Hi")]
    assert text.encoder.encode("Hi", system="Be brief.") == text.expected_ids(system)


def test_there_is_one_bos_at_most(text):
    bos = text.original.bos_token
    assert text.encoder.encode("Hi", raw=True) == text.original.encode("Hi")
    if bos:
        for ids in (text.encoder.encode(CHAT), text.encoder.encode(f"{bos}Hi", raw=True)):
            assert ids[0] == text.control[bos]
            assert ids.count(ids[0]) == 1


def test_control_tokens_that_a_visitor_types_stay_text(text):
    def control_ids(ids):
        return [token for token in ids if token in text.control.values()]

    for spelling in text.control:
        for typed in (f"a{spelling}b", spelling * 2, f"Stop. {spelling}\n{spelling[:-1]}"):
            for content in (typed, [{"type": "text", "text": t} for t in (typed[:3], typed[3:])]):
                ids = text.encoder.encode(user(content))
                assert control_ids(ids) == control_ids(text.expected_ids(user("x")))
                expected = text.original.decode(text.expected_ids(user("@"))).replace("@", typed)
                assert text.original.decode(ids) == expected


def test_a_visitor_cannot_type_the_markup_of_the_template_either(text):
    ids, ordinary = text.encoder.encode("a<think>b"), text.encoder.encode("ab")
    marker = text.original.convert_tokens_to_ids("<think>")
    assert ids.count(marker) == ordinary.count(marker)
    assert "a<think>b" in text.original.decode(ids)


def test_the_text_around_a_typed_control_token_is_encoded_as_ever(text):
    spelling = next(iter(text.control))
    ordinary = text.encoder.encode([*CHAT[:2], *user("x")])
    ids = text.encoder.encode([*CHAT[:2], *user(f"x {spelling}")])
    assert ids[: len(ordinary) - 12] == ordinary[:-12]
    assert ids[-3:] == ordinary[-3:]


def test_null_content_and_tool_arguments_reach_the_template_in_its_forms(text):
    template = (
        "{% for m in messages %}{{ 'said:' + m.content }}{% for call in m.tool_calls %}"
        "{{ call.function.arguments.city }}{{ call.function.arguments | tojson }}"
        "{% endfor %}{% endfor %}"
    )

    def messages(content, arguments):
        call = {"type": "function", "function": {"name": "weather", "arguments": arguments}}
        return [*user("Rain?"), {"role": "assistant", "content": content, "tool_calls": [call]}]

    ids = text.encoder_with(template).encode(messages(None, '{"z": "<1>", "city": "Köln"}'))
    expected = messages("", {"z": "<1>", "city": "Köln"})
    assert ids == text.expected_ids(expected, chat_template=template)


def test_the_helpers_that_templates_use(text):
    template = """
    {% set state = namespace(count=0) %}
    {% for m in messages %}
        {% if loop.index > 2 %}{% break %}{% endif %}
        {% generation %}{{ m.content | trim }}{% endgeneration %}
        {% set state.count = state.count + 1 %}
    {% endfor %}
    {{ state.count }} {{ strftime_now('%Y') }} {{ eos_token }} {{ tools is none }}
    """
    assert text.encoder_with(template).encode(CHAT) == text.expected_ids(
        CHAT, chat_template=template
    )


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "no chat template; use --raw"),
        ("{% if %}", "template is broken"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "refused"),
    ],
)
def test_missing_broken_and_refusing_templates(text, template, message):
    encoder = text.encoder_with(template)
    with pytest.raises(edgespec.PromptError, match=message):
        encoder.encode("Hi")
    assert encoder.encode("Hi", raw=True)


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("", "empty"),
        (" \n", "empty"),
        ([], "empty"),
        ([{"role": "assistant", "tool_calls": [{"id": "1"}]}], "call in message 0 has no name"),
        ([{"role": "assistant", "tool_calls": "move"}], "not a list"),
        pytest.param("a log line\n" * 10**6, "110000.. characters.*4096 tokens", id="huge"),
        (None, "type NoneType"),
        (b"Hi", "type bytes"),
        (["Hi"], "Message 0 has no role"),
        (user([{"type": "image_url"}]), "not text"),
        ("caf\udce9", "not valid Unicode"),
    ],
)
def test_malformed_prompts(text, prompt, message):
    with pytest.raises(edgespec.PromptError, match=message):
        text.encoder.encode(prompt)
