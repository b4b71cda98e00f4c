"""Callers who connect and then stall."""

import asyncio
import contextlib
import functools
import logging
import resource
import select
import socket

import pytest
import uvicorn
from uvicorn.server import ServerState

from edgespec.server import connections
from edgespec.server.logs import RateLimit
from tests.support.server import wait_for

GET = b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"
POST = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"


def is_closed(connection):
    try:
        return connection.recv(1, socket.MSG_DONTWAIT) == b""
    except BlockingIOError:
        return False
    except ConnectionResetError:
        return True


def test_silent_connections_shut_nobody_out_and_end_no_answer(server):
    limits = resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (400, limits[1]))
    with contextlib.ExitStack() as stack:
        stack.callback(resource.prlimit, server.process.pid, resource.RLIMIT_NOFILE, limits)
        server.order("hold")
        waiting = stack.enter_context(server.ask_and_wait(max_tokens=1))
        wait_for(lambda: server.health()["busy"])
        before = len(server.log)
        silent = [stack.enter_context(server.send_raw(b"")) for _ in range(500)]
        with server.send_raw(GET.replace(b"/ ", b"/health ")) as probe:
            assert probe.recv(12) == b"HTTP/1.1 200"
        server.order("")
        assert waiting.recv(12) == b"HTTP/1.1 200"
        silent[0].setblocking(False)
        assert is_closed(silent[0])
        lines = server.log[before:].splitlines()
        assert {line.split()[0] for line in lines} == {"dropped", "answer"}
        assert lines.count("dropped code=too_many_connections") == 10


def test_bodies_that_are_still_arriving_hold_no_place(server):
    with contextlib.ExitStack() as stack:
        for _ in range(12):
            stack.enter_context(server.send_raw(POST % 100 + b"{"))
        assert server.post().is_success


def test_large_bodies_that_are_still_arriving_take_bounded_memory(server):
    """Eight fit. Which of the nine overflows depends on the order in which the server reads."""
    body = b'{"prompt": "The", "max_tokens": 1}'.ljust(4_000_000)
    with contextlib.ExitStack() as stack:
        senders = [
            stack.enter_context(server.send_raw(POST % len(body) + body[:-1])) for _ in range(9)
        ]
        (refused,) = wait_for(lambda: select.select(senders, [], [], 0)[0])
        assert refused.recv(12) == b"HTTP/1.1 429"
        assert server.post().is_success
        senders.remove(refused)
        for sender in senders:
            sender.sendall(body[-1:])
            assert sender.recv(12) == b"HTTP/1.1 200"
    with server.send_raw(POST % len(body) + body) as later:
        assert later.recv(12) == b"HTTP/1.1 200"


@pytest.mark.parametrize(
    ("sent", "answer_bytes", "reason"),
    [
        ([], 0, "slow_headers"),
        ([GET[:9]], 0, "slow_headers"),
        ([GET, GET[:9]], 1, "slow_headers"),
        ([GET], 1 << 23, "slow_reader"),
    ],
)
def test_a_stalled_caller_is_dropped(monkeypatch, sent, answer_bytes, reason):
    reasons, answered = [], asyncio.Event()
    monkeypatch.setattr(connections, "HEADER_TIMEOUT_S", 0.05)
    monkeypatch.setattr(connections, "READER_TIMEOUT_S", 0.05)
    monkeypatch.setattr(connections, "log_refusal", reasons.append)

    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": bytes(answer_bytes)})
        answered.set()

    async def stall():
        config = uvicorn.Config(app, log_config=None, ws="none", timeout_keep_alive=75)
        state, (ours, theirs) = ServerState(), socket.socketpair()
        make = functools.partial(
            connections.Connection, limit=9, config=config, server_state=state, app_state={}
        )
        with theirs:
            theirs.sendall(b"".join(sent[:1]))
            await asyncio.get_running_loop().connect_accepted_socket(make, ours)
            for data in sent[1:]:
                await answered.wait()
                theirs.sendall(data)
            while state.connections:
                await asyncio.sleep(0.01)

    asyncio.run(asyncio.wait_for(stall(), 60))
    assert reasons == [reason]


def test_a_refusal_is_logged_with_its_code_alone_and_says_whether_to_retry(server):
    response = server.http.get("/my-secret")
    assert response.headers["X-Should-Retry"] == "false"
    assert "refused status=404 code=invalid_route" in server.log
    assert "secret" not in server.log


def test_each_code_has_ten_lines_a_minute():
    limit = RateLimit()

    def shown(second, **facts):
        own = {"name": "edgespec.server", "msg": "line", "created": 1000 + second}
        record = logging.makeLogRecord(own | facts)
        return limit.filter(record) and record.getMessage()

    assert [shown(second, code="a") for second in range(13)] == ["line"] * 10 + [False] * 3
    assert shown(13, code="b") == "line"
    assert shown(60, code="a") == "line left_out=3"
    assert all(shown(0) for _ in range(20))
    assert not all(shown(0, name="asyncio") for _ in range(20))
