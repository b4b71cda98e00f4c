"""The official client, against a server's process."""

import json
import runpy

import jsonschema
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

import edgespec
from tests.support import checkpoints
from tests.support.schemas import BEEP, COMMAND, MOVE
from tests.support.server import HELLO, Server
from tests.support.targets import REPOSITORY
from tests.support.templates import export_family


@pytest.fixture(scope="module")
def plain(bundle):
    return edgespec.load(bundle, drafter="none")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.9, "seed": 5, "top_p": 0.8},
        {"presence_penalty": 1.5, "frequency_penalty": -1},
    ],
)
def test_chat_gives_plain_decodings_answer_streamed_or_not(server, plain, options):
    expected = plain.generate(HELLO, max_tokens=20, **options)
    whole = server.chat(**options)
    type(whole).model_validate(whole.to_dict())
    assert (whole.choices[0].message.content, whole.model) == (expected.text, "tiny")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (
        expected.prompt_tokens,
        20,
    )

    *chunks, last = server.chat(stream=True, stream_options={"include_usage": True}, **options)
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(c.choices[0].delta.content or "" for c in chunks) == expected.text
    assert [c.choices[0].finish_reason for c in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert len({chunk.id for chunk in chunks}) == 1


@pytest.mark.filterwarnings("ignore:deprecated")
def test_completions_streamed_or_not(server, plain):
    expected = plain.generate("The museum", raw=True, max_tokens=16, logprobs=2)
    ask = {"model": "tiny", "prompt": "The museum", "logprobs": 2}
    (choice,) = server.client.completions.create(**ask).choices
    assert (choice.text, choice.finish_reason) == (expected.text, "length")
    assert choice.logprobs.token_logprobs == [own.logprob for own in expected.logprobs]
    assert [len(top) for top in choice.logprobs.top_logprobs] == [2] * 16
    parts = [chunk.choices[0] for chunk in server.client.completions.create(stream=True, **ask)]
    assert "".join(part.text for part in parts) == expected.text
    assert [t for p in parts if p.logprobs for t in p.logprobs.tokens] == choice.logprobs.tokens


def test_log_probabilities_spell_the_answer(server):
    (choice,) = server.chat(logprobs=True, top_logprobs=3).choices
    content = choice.logprobs.content
    assert (
        bytes(b for own in content for b in own.bytes).decode(errors="replace")
        == choice.message.content
    )
    assert all(own.top_logprobs[0].logprob == own.logprob < 0 for own in content)
    parts = [
        chunk.choices[0].logprobs
        for chunk in server.chat(logprobs=True, top_logprobs=3, stream=True)
    ]
    assert [own for part in parts if part for own in part.content] == content


def test_stop_strings_biases_and_seeds(server):
    server.order("say One, two, three.")
    (choice,) = server.chat(stop=["", "x", ", th"]).choices
    assert (choice.message.content, choice.finish_reason) == ("One, two", "stop")
    server.order("")
    assert server.chat(logit_bias={"2": 100}).choices[0].message.content == ""
    texts = [
        server.chat(temperature=1, seed=seed).choices[0].message.content for seed in (-1, 1, -1)
    ]
    assert texts[0] == texts[2] != texts[1]


def test_a_schema_and_the_example(server):
    form = {"type": "json_schema", "json_schema": {"name": "c", "schema": COMMAND, "strict": True}}
    (choice,) = server.chat(response_format=form, max_tokens=200, temperature=1).choices
    jsonschema.validate(json.loads(choice.message.content), COMMAND)
    server.order('say {"any": [1]}')
    (choice,) = server.chat(response_format={"type": "json_object"}).choices
    assert (choice.message.content, choice.finish_reason) == ('{"any": [1]}', "stop")
    server.order("")
    example = runpy.run_path(str(REPOSITORY / "examples/robot_command.py"))
    assert isinstance(example["understand"](server.client, "Fetch a cup."), example["Command"])


def test_a_round_of_tools_with_a_model_that_thinks(tmp_path):
    with Server(tmp_path, export_family("qwen", tmp_path)) as server:
        call = '{"name": "move", "arguments": {"metres": 3}}'
        server.order(f"say <think>\nFar.\n</think>\n\n<tool_call>\n{call}\n</tool_call>")
        ask = {"tools": [MOVE, BEEP], "max_tokens": 200}
        (whole,) = server.chat(**ask).choices
        with server.client.chat.completions.stream(model="any", messages=HELLO, **ask) as stream:
            (streamed,) = stream.get_final_completion().choices
        for choice in (whole, streamed):
            (called,) = choice.message.tool_calls
            assert (called.function.name, called.function.arguments) == ("move", '{"metres": 3}')
            assert (choice.finish_reason, choice.message.reasoning_content) == (
                "tool_calls",
                "Far.",
            )
            assert not choice.message.content

        server.order("say There.")
        result = {"role": "tool", "tool_call_id": called.id, "content": "done"}
        thinking = server.chat([*HELLO, streamed.message, result], **ask)
        off = {"chat_template_kwargs": {"enable_thinking": False}}
        direct = server.chat([*HELLO, whole.message, result], extra_body=off, **ask)
        assert thinking.choices[0].message.content == direct.choices[0].message.content == "There."
        assert direct.usage.prompt_tokens > thinking.usage.prompt_tokens


def test_hints_and_nulls_change_nothing(server):
    hints = {"verbosity": "low", "cache_prompt": True, "keep_alive": "5m", "store": False}
    nulls = dict.fromkeys(["reasoning_effort", "audio", "functions", "web_search_options", "n"])
    expected = server.chat().choices[0].message.content
    for more in (hints, nulls, {"stream_options": {"unheard_of": None}}):
        assert server.chat(extra_body=more).choices[0].message.content == expected
    assert server.chat(reasoning_effort="none").choices[0].message.content == expected


def test_histories_as_other_clients_write_them(server):
    def prompt_tokens(**answer):
        messages = [*HELLO, {"role": "assistant", **answer}, {"role": "user", "content": " "}]
        return server.chat(messages, max_tokens=1).usage.prompt_tokens

    expected = prompt_tokens(content="No.")
    assert prompt_tokens(content="No.", tool_calls=[], function_call=None, audio=None) == expected
    assert prompt_tokens(content=[{"type": "refusal", "refusal": "No."}]) == expected
    assert prompt_tokens(content=None, refusal="No.") == expected


def test_a_last_turn_is_continued(server, plain):
    messages = [*HELLO, {"role": "assistant", "content": "The museum"}]
    text = f"<|im_start|>user\n{HELLO[0]['content']}<|im_end|>\n<|im_start|>assistant\nThe museum"
    more = {"continue_final_message": True, "add_generation_prompt": False}
    (choice,) = server.chat(messages, extra_body=more).choices
    assert choice.message.content == plain.generate(text, raw=True, max_tokens=20).text
    with pytest.raises(openai.BadRequestError, match="add_generation_prompt"):
        server.chat(messages, extra_body=more | {"add_generation_prompt": True})


def test_tools_with_a_response_format(server):
    listed = [{"type": "function", "function": {"name": "beep"}}]
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": listed}}
    ask = {"tools": [MOVE, BEEP], "response_format": {"type": "json_object"}, "max_tokens": 99}
    server.order('say <tool_call>[{"name": "beep", "arguments": {}}]</tool_call>')
    (called,) = server.chat(tool_choice=choice, **ask).choices[0].message.tool_calls
    server.order('say {"done": true}')
    text = server.chat(**ask).choices[0].message.content
    server.order("")
    assert (called.function.name, text) == ("beep", '{"done": true}')


def test_cached_tokens_when_callers_take_turns(server):
    for turn, question in enumerate(["Why?", "How?"]):
        for start in (2000, 2500):
            system = {"role": "developer", "content": checkpoints.TEXT[start : start + 400]}
            usage = server.chat([system, {"role": "user", "content": question}]).usage
            assert (usage.prompt_tokens - usage.prompt_tokens_details.cached_tokens < 20) == bool(
                turn
            )


def test_models_health_and_metrics(server):
    assert [model.id for model in server.client.models.list()] == ["tiny"]
    assert server.client.models.retrieve("tiny").max_model_len == 700
    with pytest.raises(openai.NotFoundError):
        server.client.models.retrieve("other/model")
    health = server.health()
    assert (health["status"], health["backend"]) == ("ready", "cpu")

    def metrics():
        families = text_string_to_metric_families(server.http.get("/metrics").text)
        return {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}

    before = metrics()
    server.order("slow")
    figures = server.chat(max_tokens=220).edgespec
    after = metrics()
    grown = {key: value - before.get(key, 0) for key, value in after.items()}
    assert grown["edgespec_new_tokens_total",] == 220
    assert grown["edgespec_energy_joules_total", "module"] == pytest.approx(
        220 * figures["joules_per_token"]
    )
    assert after["edgespec_joules_per_token",] == figures["joules_per_token"]
    assert after["edgespec_power_watts", "module"] == pytest.approx(6.831)
    assert [key for key in after if "celsius" in key[0]] == [
        ("edgespec_temperature_celsius", "tj-thermal")
    ]
    assert after["process_resident_memory_bytes",] > 0


def test_errors_are_the_clients_own(server):
    with pytest.raises(openai.BadRequestError, match=r"has \d+ tokens.*context of 700") as caught:
        server.chat([{"role": "user", "content": "museum " * 900}], stream=True)
    assert caught.value.code == "context_length_exceeded"
    with pytest.raises(openai.BadRequestError) as caught:
        server.chat(n=0)
    assert (caught.value.param, caught.value.type) == ("n", "invalid_request_error")
    with pytest.raises(openai.NotFoundError):
        server.client.embeddings.create(model="tiny", input="Hi")
