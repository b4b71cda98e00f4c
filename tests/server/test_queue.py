"""One model, several callers."""

import concurrent.futures
import contextlib
import secrets
import time

import openai
import pytest

from tests.support import checkpoints
from tests.support.server import wait_for


def text_of(server, seed):
    return server.chat(temperature=1, seed=seed, max_tokens=40).choices[0].message.content


def test_callers_at_once_get_the_answers_that_they_would_alone(server):
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        together = list(pool.map(lambda seed: text_of(server, seed), range(18)))
    assert together == [text_of(server, seed) for seed in range(18)]


def test_the_queue_is_bounded_and_those_who_leave_free_their_places(server):
    server.order("hold")
    callers = [server.ask_and_wait() for _ in range(9)]
    server.wait_for_requests(waiting=8, busy=True)
    assert server.health()["status"] == "ready"
    with pytest.raises(openai.RateLimitError) as caught:
        server.chat()
    assert caught.value.response.headers["Retry-After"] == "1"
    for caller in callers:
        caller.close()
    wait_for(lambda: server.health()["waiting"] == 0)
    server.order("")
    assert server.chat().usage.completion_tokens == 20


@pytest.mark.parametrize("stream", [False, True])
def test_a_caller_who_leaves_ends_the_answer_within_a_step(server, stream):
    server.order("slow")
    start = server.steps
    caller = server.ask_and_wait(stream=stream)
    wait_for(lambda: server.steps > start + 3)
    server.order("hold")
    caller.close()
    time.sleep(0.5)
    held = server.steps
    server.order("")
    wait_for(lambda: not server.health()["busy"])
    assert (server.steps, server.records[-1]["finish_reason"]) == (held, "cancelled")


def test_deadlines_in_the_queue_and_in_a_stream(server):
    server.order("hold")
    with server.ask_and_wait():
        wait_for(lambda: server.health()["busy"])
        assert (
            server.post(timeout_s=0.1, stream=True).json()["error"]["code"] == "deadline_exceeded"
        )
        assert server.health()["waiting"] == 0
    server.order("slow")
    chunks = server.chat(stream=True, max_tokens=600, extra_body={"timeout_s": 2})
    next(chunks)
    server.order("hold")
    with pytest.raises(openai.APIError, match="deadline"):
        list(chunks)


def test_nobody_waits_for_anothers_schema(server):
    server.order("hold schemas")
    with server.ask_and_wait(structured_outputs={"json": {"const": "held"}}):
        wait_for(lambda: (server.folder / "control").read_text() == "holding")
        answer = server.post(structured_outputs={"json": {"const": 0}}, timeout_s=30)
        assert answer.json()["choices"][0]["message"]["content"] == "0"


@pytest.mark.parametrize("prompt", ["Hello", checkpoints.TEXT[:900]], ids=["answer", "prefill"])
def test_an_urgent_request_takes_the_next_step_and_changes_no_answer(server, prompt):
    asked = {"messages": [{"role": "user", "content": prompt}], "temperature": 1, "seed": 4}
    asked |= {"max_tokens": 60, "logit_bias": {"0": -100, "2": -100}}

    def ask(**fields):
        return server.post(cache_salt=secrets.token_hex(), **fields).json()

    alone, start = ask(**asked), server.steps
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        server.order("slow")
        long = pool.submit(ask, **asked)
        wait_for(lambda: server.steps > start + 2)
        server.order("hold")
        urgent = pool.submit(ask, max_tokens=1, priority=-1)
        wait_for(lambda: server.health()["waiting"] == 1)
        server.order("")
        assert long.result()["choices"] == alone["choices"]
        assert urgent.result()["usage"]["completion_tokens"] == 1
    assert [record["new_tokens"] for record in server.records[-2:]] == [1, 60]


def test_a_full_queue_has_places_for_urgent_requests(server):
    server.order("hold")
    with contextlib.ExitStack() as callers:
        for count, priority in enumerate([0] * 9 + [-1] * 4 + [-2]):
            callers.enter_context(server.ask_and_wait(priority=priority, max_tokens=2))
            server.wait_for_requests(waiting=count, busy=True)
        assert [server.post(priority=p).status_code for p in (1, 0, -1)] == [429] * 3


def test_a_caller_who_leaves_while_interrupted_is_recorded(server):
    server.order("slow")
    start = server.steps
    with server.ask_and_wait(max_tokens=600):
        wait_for(lambda: server.steps > start + 3)
        urgent = server.ask_and_wait(priority=-1, max_tokens=600)
        wait_for(lambda: server.health()["waiting"] == 1)
        known = len(server.records)
    with urgent:
        wait_for(lambda: server.health()["waiting"] == 0 and len(server.records) > known)
        assert server.records[known]["finish_reason"] == "cancelled"
