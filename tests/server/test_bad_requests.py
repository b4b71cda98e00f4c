import contextlib
import json

import pytest

from edgespec.server.admission import MOST_BODY_BYTES
from tests.support.server import HELLO, Server


def nested(levels):
    return json.loads('{"a":' * levels + "1" + "}" * levels)


def schema(definition):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": definition}}}


def post_routes(server, **options):
    paths = server.http.get("/openapi.json", **options).json()["paths"]
    return [path for path, methods in paths.items() if "post" in methods]


def assert_refused(response, status, *words):
    assert response.status_code == status, response.text
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}
    for word in words:
        assert word in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("fields", "word"),
    [
        ({"stop": ["a"] * 33}, "32"),
        ({"stop": "a" * 257}, "256"),
        ({"temperature": "1"}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "king", "content": "a"}]}, "messages.0.role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "content"),
        ({"reasoning_effort": "huge"}, "reasoning_effort"),
        ({"functions": []}, "functions is not supported"),
        ({"modalities": ["audio"]}, "modalities"),
        ({"top_logprobs": 2}, "logprobs"),
        ({"logit_bias": {"999": 1}}, "403"),
        ({"metadata": nested(64)}, "64 levels"),
        ({"metadata": {"a": [0] * 310_001}}, "310000 values"),
        ({"metadata": {"\\": [[[], '"']] * 110_000}}, "310000 values"),
        ({"messages": [{"role": "user", "content": [{}] * 190_000}]}, "16384"),
        ({"messages": [{"role": "user", "content": [{}] * 16_000}]}, "content.0.type"),
        (dict.fromkeys(map(str, range(190_000)), 1), "0 is not supported"),
        ({"logit_bias": dict.fromkeys(map(str, range(1025)), 1)}, "1024"),
        (schema({"enum": ["x" * 300_000]}), "262144"),
        (schema({"type": "array", "uniqueItems": True}), "uniqueItems"),
        ({"response_format": {"type": "json_schema"}}, "json_schema"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"chat_template_kwargs": {"messages": 1}}, "messages"),
        ({"messages": [{"role": "user", "content": "word " * 700_000}]}, "characters"),
    ],
)
def test_a_request_past_a_limit_or_with_an_unsupported_field(server, fields, word):
    assert_refused(server.post(**fields), 400, word)


@pytest.mark.parametrize(
    "fields", [{"echo": True}, {"suffix": "a"}, {"prompt": [1, -2]}, {"prompt": []}, {"best_of": 2}]
)
def test_completions_refuse_what_they_cannot_do(server, fields):
    assert_refused(server.post("/v1/completions", **fields), 400, *fields)


@pytest.mark.parametrize(
    ("route", "fields", "words"),
    [
        ("embeddings", {"input": ["a"] * 2049}, "at most 2048"),
        ("embeddings", {"input": [[1]] * 2049}, "at most 2048"),
        ("embeddings", {"input": 5}, "input is not valid"),
        ("embeddings", {"input": [1, 2, "a"]}, "input.2 is not valid"),
        ("embeddings", {"input": [1] * 3000 + [-1]}, "input.3000 is not valid"),
        ("completions", {"prompt": ["a"] * 129}, "at most 128"),
        ("responses", {"tools": [{"type": "web_search"}]}, "tools.0.type"),
        ("responses", {"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
        ("responses", {"tool_choice": {"type": "allowed_tools", "tools": []}}, "tool_choice.mode"),
        ("responses", {"tool_choice": {"type": "file_search"}}, "tool_choice.type"),
        ("chat/completions", {"tool_choice": {"type": "allowed_tools"}}, "allowed_tools is not"),
        ("chat/completions", {"Stream": True}, "Stream is not supported"),
        ("chat/completions", {"n_predict": 3}, "use max_tokens"),
        ("chat/completions", {"guided_choice": ["a"]}, "use structured_outputs.choice"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_refusal_names_the_fault_of_the_form_that_was_meant(server, route, fields, words):
    chat = {"messages": HELLO} if route.startswith("chat") else {}
    assert_refused(server.http.post(f"/v1/{route}", json=chat | fields), 400, words)


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"[]",
        b"null",
        b"\xff",
        b"[" * 100_000,
        b'{"prompt": "\\ud800"}',
        b'{"prompt": "a", "top_p": NaN}',
        b'{"prompt": "a", "temperature": 1e999}',
        b'{"prompt": "a", "seed": %s}' % (b"9" * 5000),
    ],
    ids=lambda body: repr(body[:30]),
)
def test_a_malformed_body(server, body):
    assert_refused(server.http.post("/v1/completions", content=body), 400)


def test_what_is_within_the_limits_or_harmless_is_answered(server):
    assert server.post(metadata=nested(63), stop=["zq"] * 32, user="u", n=1, seed=None).is_success
    assert server.post(metadata={"a": '\\",[{' * 100_000}).is_success
    # As curl sends it, from a file that was saved on Windows.
    body = json.dumps({"messages": HELLO, "max_tokens": 1}).encode("utf-8-sig")
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    assert server.http.post("/v1/chat/completions", content=body, headers=form).is_success


def test_a_body_that_is_too_large(server):
    assert_refused(server.post(user="x" * (4 << 20)), 413)
    assert_refused(server.http.post("/v1/completions", content=iter([b" " * 2**20] * 5)), 413)
    head = (
        b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 999999999999\r\n\r\n"
    )
    with server.send_raw(head) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_every_post_route_has_the_same_limits(server):
    routes = post_routes(server)
    assert {"/v1/responses", "/v1/embeddings", "/tokenize", "/detokenize"} < set(routes)
    for route in routes:
        assert_refused(server.http.post(route, content=b" " * (MOST_BODY_BYTES + 1)), 413)
        assert_refused(server.http.post(route, json=nested(65)), 400, "64 levels")
        assert_refused(server.http.post(route, json=[0] * 310_001), 400, "310000 values")
        assert_refused(server.http.post(route, content=b"{"), 400, "not JSON")
        assert_refused(server.http.post(route, headers={"Origin": "http://other.example"}), 403)
    server.order("hold")
    with contextlib.ExitStack() as callers:
        for _ in range(9):
            callers.enter_context(server.ask_and_wait())
        server.wait_for_requests(waiting=8, busy=True)
        for route in routes:
            assert_refused(server.http.post(route, json={}), 429)


def test_no_generated_request_gives_a_500_or_affects_the_next(server, exhaustive):
    server.fuzz(*(("coverage,fuzzing", 60) if exhaustive else ("fuzzing", 20)))


def test_pages_of_other_origins(server):
    assert_refused(server.post(headers={"Origin": "http://other.example"}), 403, "allow_origins")
    assert_refused(server.post(headers={"Origin": "null"}), 403)
    assert_refused(server.http.get("/v1/models", headers={"Host": "rebound.example:8000"}), 403)
    assert server.post(headers={"Origin": server.url}).is_success
    allowed = {"Origin": "http://kiosk.example", "Access-Control-Request-Method": "POST"}
    for response in (
        server.http.options("/v1/completions", headers=allowed),
        server.post(headers=allowed),
    ):
        assert response.is_success
        assert response.headers["Access-Control-Allow-Origin"] == "http://kiosk.example"


def test_an_api_key(bundle, tmp_path):
    with Server(
        tmp_path, bundle, env={"EDGESPEC_API_KEY": "open-sesame"}, key="open-sesame"
    ) as server:
        assert server.chat().usage.completion_tokens == 20
        for route in post_routes(server, headers={"Authorization": "Bearer open-sesame"}):
            assert_refused(server.post(route), 401)
        assert_refused(server.post(headers={"Authorization": b"Bearer \xe9"}), 401)
        assert_refused(server.http.get("/metrics"), 401)
        assert server.health()["status"] == "ready"
        assert "sesame" not in server.log
