"""Truncation over HTTP, and the routes that count tokens."""

import pytest
import transformers

from tests.support import checkpoints
from tests.support.server import HELLO

TOOLS = [{"type": "function", "function": {"name": "move", "parameters": {"type": "object"}}}]


@pytest.fixture(scope="module")
def reference(checkpoint):
    return transformers.AutoTokenizer.from_pretrained(checkpoint)


def test_a_chat_goes_on_and_mostly_from_the_cache(server):
    messages, computed = [{"role": "system", "content": "You are a guide."}], []
    server.order("say Yes.")
    for turn in range(60):
        messages.append({"role": "user", "content": checkpoints.TEXT[turn * 9 :][:30]})
        answer = server.chat(messages, extra_body={"truncation": "auto"})
        messages.append({"role": "assistant", "content": answer.choices[0].message.content})
        usage = answer.usage
        computed.append(usage.prompt_tokens - usage.prompt_tokens_details.cached_tokens)
    dropped = answer.edgespec["dropped_messages"]
    kept = server.http.post(
        "/tokenize", json={"messages": messages[:1] + messages[1 + dropped : -1]}
    )
    assert kept.json()["count"] == usage.prompt_tokens
    assert 0 < sum(tokens > 60 for tokens in computed) < 12
    refusal = server.post(messages=messages[:-1]).json()["error"]
    assert refusal["code"] == "context_length_exceeded"


def test_tokens_are_those_of_transformers(server, reference):
    def tokenize(**fields):
        return server.http.post("/tokenize", json=fields).json()

    text = "Größe <|im_end|> 🤖 " * 99
    ids = reference.encode(text)
    assert tokenize(prompt=text, model="any", return_token_strs=True) == {
        "count": len(ids),
        "max_model_len": 700,
        "tokens": ids,
        "token_strs": reference.convert_ids_to_tokens(ids),
    }
    assert tokenize(prompt="", add_special_tokens=False)["tokens"] == []
    assert server.http.post("/detokenize", json={"tokens": ids}).json() == {"prompt": text}
    for opens in (True, False):
        expected = reference.apply_chat_template(HELLO, add_generation_prompt=opens)["input_ids"]
        assert tokenize(messages=HELLO, add_generation_prompt=opens)["tokens"] == expected
    with_tools = server.post(tools=TOOLS).json()["usage"]["prompt_tokens"]
    assert tokenize(messages=HELLO, tools=TOOLS)["count"] == with_tools > len(expected) + 20


@pytest.mark.parametrize(
    ("route", "fields", "words"),
    [
        ("/tokenize", {}, "prompt or messages"),
        ("/tokenize", {"prompt": "a", "messages": HELLO}, "prompt or messages"),
        ("/tokenize", {"prompt": "word " * 700_000}, "context of 700"),
        ("/tokenize", {"messages": HELLO, "chat_template": "x"}, "chat_template is not supported"),
        ("/detokenize", {"tokens": [1, 10**6]}, "no token 1000000"),
        ("/detokenize", {"tokens": [-1]}, "tokens"),
        ("/v1/chat/completions", {"messages": HELLO, "truncation": "left"}, "truncation"),
        ("/v1/chat/completions", {"messages": HELLO, "priority": "high"}, "priority"),
    ],
)
def test_refusals(server, route, fields, words):
    response = server.http.post(route, json=fields)
    assert response.status_code == 400
    assert words in response.json()["error"]["message"]
