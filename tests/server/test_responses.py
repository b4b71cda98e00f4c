"""/v1/responses, through the official client and against its types."""

import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from edgespec.server.conversations import Conversations
from tests.support.server import HELLO, wait_for

ROUTE = "/v1/responses"
MOVE = {"type": "function", "name": "move", "parameters": {"properties": {"metres": {}}}}
CHAT_MOVE = {"type": "function", "function": {"name": "move", "parameters": MOVE["parameters"]}}
CALL = '<tool_call>[{"name": "move", "arguments": {"metres": 2}}]</tool_call>'
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def create(server, text="Go", **options):
    options = {"model": "any", "max_output_tokens": 90, "input": text} | options
    return server.client.responses.create(**options)


def events_of(response):
    events = []
    for frame in response.text.strip().split("\n\n"):
        name, data = (line.partition(": ")[2] for line in frame.split("\n"))
        events.append(event := EVENT.validate_json(data))
        assert (event.type, event.sequence_number) == (name, len(events) - 1)
    return events


def test_the_answer_is_the_chats(server):
    options = {"temperature": 1, "max_tokens": 12, "seed": 3, "top_logprobs": 2}
    chat = server.chat(
        [{"role": "system", "content": "Be brief."}, *HELLO], logprobs=True, **options
    )
    options["max_output_tokens"] = options.pop("max_tokens")
    asked = {"input": HELLO[0]["content"], "instructions": "Be brief."} | options
    response = Response.model_validate(server.http.post(ROUTE, json=asked).json())
    assert response.output_text == chat.choices[0].message.content
    assert [entry.model_dump() for entry in response.output[0].content[0].logprobs] == [
        entry.model_dump() for entry in chat.choices[0].logprobs.content
    ]
    assert (response.status, response.incomplete_details.reason) == (
        "incomplete",
        "max_output_tokens",
    )
    assert (response.usage.input_tokens, response.usage.output_tokens) == (
        chat.usage.prompt_tokens,
        12,
    )


def test_a_stream_of_reasoning_text_and_a_call(server):
    server.order(f"say <think>It is near.</think>On my way.{CALL}")
    asked = {"input": "Go", "tools": [MOVE], "reasoning": {"effort": "low", "summary": "auto"}}
    events = events_of(server.http.post(ROUTE, json=asked | {"stream": True}))
    names = [event.type.removeprefix("response.") for event in events]

    def item(kind):
        inner = [f"{kind}.delta", f"{kind}.done"]
        inner = ["content_part.added", *inner, "content_part.done"] if "text" in kind else inner
        return ["output_item.added", *inner, "output_item.done"]

    assert [name for name, last in zip(names, ["", *names], strict=False) if name != last] == [
        *("created", "in_progress"),
        *item("reasoning_text"),
        *item("output_text"),
        *item("function_call_arguments"),
        "completed",
    ]
    deltas = [
        [e.delta for e in events if "delta" in e.type and e.output_index == i] for i in range(3)
    ]
    whole = Response.model_validate(server.http.post(ROUTE, json=asked).json())
    for response in (events[-1].response, whole):
        thought, message, call = response.output
        texts = [thought.content[0].text, message.content[0].text, call.arguments]
        assert texts == list(map("".join, deltas)) == ["It is near.", "On my way.", '{"metres": 2}']
        assert (
            0
            < response.usage.output_tokens_details.reasoning_tokens
            < response.usage.output_tokens / 2
        )


def test_typed_output_with_the_clients_helpers(server):
    class Report(pydantic.BaseModel):
        arrived: bool

    server.order('say {"arrived": true}')
    asked = {"model": "any", "input": "Go", "text_format": Report}
    assert server.client.responses.parse(**asked).output_parsed == Report(arrived=True)
    server.order("say Anything but JSON")
    with server.client.responses.stream(**asked) as stream:
        assert isinstance(stream.get_final_response().output_parsed, Report)


def test_a_tool_loop_has_the_chats_prompt_whether_stored_or_sent_again(server):
    server.order(f"say {CALL}")
    first = create(server, tools=[MOVE], instructions="Not carried over.")
    (call,) = first.output
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "done"}
    function = {"name": "move", "arguments": call.arguments}
    messages = [
        {"role": "user", "content": "Go"},
        {"role": "assistant", "tool_calls": [{"id": call.call_id, "function": function}]},
        {"role": "tool", "tool_call_id": call.call_id, "content": "done"},
    ]
    server.order("")
    options = {"tools": [MOVE], "temperature": 0, "max_output_tokens": 9}
    stored = create(server, [result], previous_response_id=first.id, **options)
    again = create(server, [messages[0], *first.output, result], **options)
    chat = server.chat(messages, tools=[CHAT_MOVE], temperature=0, max_tokens=9)
    assert {(r.usage.input_tokens, r.output_text) for r in (stored, again)} == {
        (chat.usage.prompt_tokens, chat.choices[0].message.content)
    }


def test_only_its_caller_can_continue_a_stored_response(server):
    kept, unkept = (create(server, user="a", store=s, max_output_tokens=2) for s in (True, False))
    assert create(server, user="a", previous_response_id=kept.id).previous_response_id == kept.id
    for name, user in [(kept.id, "b"), (unkept.id, "a"), ("resp_0", "a")]:
        with pytest.raises(openai.NotFoundError, match="previous response is unknown"):
            create(server, user=user, previous_response_id=name)


def test_a_stored_conversation_outlasts_the_context(server):
    server.order("say Yes.")
    name, dropped = None, 0
    for _ in range(12):
        response = create(server, "q " * 50, previous_response_id=name, truncation="auto")
        name, dropped = response.id, dropped + response.edgespec["dropped_messages"]
    assert 10 < dropped < 23


def test_a_failure_ends_a_stream_as_the_client_expects(server):
    server.order("slow")
    stream = create(server, stream=True, max_output_tokens=600)
    next(stream)
    server.order("fail once")
    with pytest.raises(openai.APIError, match="server's log"):
        list(stream)
    wait_for(lambda: not server.health()["busy"])


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"input": ""}, "input is empty"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "item_reference"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "content"),
        ({"input": HELLO * 4097}, "4096"),
        ({"input": HELLO * 4096, "instructions": "a"}, "4096"),
        ({"input": "q " * 500}, "context of 700"),
        ({"tools": [{"type": "web_search"}]}, "tools.0"),
        ({"tool_choice": {"type": "function", "name": "fly"}}, "tool_choice"),
        ({"background": True}, "background"),
        ({"conversation": "a"}, "conversation is not supported"),
        ({"text": {"format": {"type": "json_schema", "schema": {"maximun": 1}}}}, "maximun"),
    ],
    ids=range(11),
)
def test_refusals(server, fields, words):
    response = server.http.post(ROUTE, json={"input": "Go"} | fields)
    assert response.status_code == 400
    assert words in response.json()["error"]["message"]


def test_a_flood_evicts_its_own_conversations_and_not_a_quiet_callers():
    store, messages = Conversations(50_000), [{"role": "user", "content": "x" * 4000}]
    store.add("quiet", "first", messages)
    for number in range(100):
        assert store.add("loud", str(number), messages)
    kept = [number for number in range(100) if store.get("loud", str(number))]
    assert kept == list(range(100 - len(kept), 100))
    assert 25_000 < (len(kept) + 1) * len(json.dumps(messages)) < 50_000
    assert not store.add("loud", "huge", messages * 20)
    assert store.get("quiet", "first") == messages
