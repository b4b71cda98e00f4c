"""The service's HTTP interface, with the standard library, which every ROS installation has."""

import contextlib
import http.client
import json
import socket
import threading
import urllib.parse
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from edgespec_ros.errors import NodeError

Json = dict[str, Any]

_CONNECT_S = 2.0
_MOST_BYTES = 1 << 20


@dataclass
class Answer:
    text: str = ""
    reasoning: str = ""
    finish_reason: str = ""
    error: str = ""
    prompt_tokens: int = 0
    completion_tokens: int = 0
    tokens_per_second: float = 0.0


@dataclass(frozen=True)
class Service:
    """`address` is http://HOST:PORT, or the path of a Unix socket."""

    address: str
    api_key: str = field(default="", repr=False)

    def __post_init__(self) -> None:
        if not self.address.startswith("/"):
            self._host_and_port()

    def get(self, path: str, timeout_s: float) -> tuple[int, str]:
        with self.explaining(timeout_s), self.connect(timeout_s) as connection:
            response = self.send(connection, path)
            return response.status, response.read(_MOST_BYTES).decode(errors="replace")

    def connect(self, timeout_s: float) -> socket.socket:
        """Each request has a connection of its own, so a restart of the service needs no care."""
        if self.address.startswith("/"):
            with contextlib.ExitStack() as on_failure:
                connection = on_failure.enter_context(socket.socket(socket.AF_UNIX))
                connection.settimeout(_CONNECT_S)
                connection.connect(self.address)
                on_failure.pop_all()
        else:
            connection = socket.create_connection(self._host_and_port(), _CONNECT_S)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.settimeout(timeout_s)
        return connection

    def send(
        self, connection: socket.socket, path: str, body: Json | None = None
    ) -> http.client.HTTPResponse:
        is_unix = self.address.startswith("/")
        client = http.client.HTTPConnection(
            *("localhost", 80) if is_unix else self._host_and_port()
        )
        client.sock = connection
        headers = {"Content-Type": "application/json"}
        if self.api_key:
            headers["Authorization"] = f"Bearer {self.api_key}"
        data = None if body is None else json.dumps(body).encode()
        # A refusal can come before the body is whole, and says more than the broken pipe.
        with contextlib.suppress(BrokenPipeError, ConnectionResetError):
            client.request("GET" if data is None else "POST", path, data, headers)
        return client.getresponse()

    @contextlib.contextmanager
    def explaining(self, timeout_s: float) -> Iterator[None]:
        service, look = f"The service at {self.address}", "see `systemctl status edgespec`"
        try:
            yield
        except TimeoutError as error:
            raise NodeError(f"{service} was silent for up to {timeout_s:g} s; {look}.") from error
        except PermissionError as error:
            raise NodeError(
                f"{service} is closed to this user; join the group edgespec."
            ) from error
        except (OSError, http.client.IncompleteRead) as error:
            cause = getattr(error, "strerror", None) or "the connection was cut"
            raise NodeError(f"{service} is down ({cause}); {look}.") from error
        except (
            http.client.HTTPException,
            ValueError,
            LookupError,
            TypeError,
            AttributeError,
        ) as error:
            raise NodeError(f"{service} does not answer as edgespec does; check it.") from error

    def _host_and_port(self) -> tuple[str, int]:
        with contextlib.suppress(ValueError):
            parts = urllib.parse.urlsplit(self.address)
            if parts.scheme == "http" and parts.hostname and parts.path.strip("/") in ("", "v1"):
                return parts.hostname, parts.port or 80
        raise NodeError(f"address is {self.address!r}; give http://HOST:PORT, or a socket's path.")


class Call:
    """One streamed answer. Any thread may stop it."""

    def __init__(self, service: Service) -> None:
        self._service, self._lock = service, threading.Lock()
        self._connection: socket.socket | None = None
        self._stopped_as: tuple[str, str] | None = None

    @property
    def is_stopped(self) -> bool:
        return self._stopped_as is not None

    def stop(self, error: str = "") -> None:
        """The service notices the closed connection within a step."""
        with self._lock:
            self._stopped_as = self._stopped_as or ("error" if error else "cancelled", error)
            if self._connection:
                with contextlib.suppress(OSError):
                    self._connection.shutdown(socket.SHUT_RDWR)

    def run(
        self, make_body: Callable[[], Json], on_text: Callable[[str], None], timeout_s: float
    ) -> Answer:
        """A failure is in the answer, beside the text that came before it."""
        answer = Answer()
        pieces: dict[str, list[str]] = {"content": [], "reasoning_content": []}
        try:
            body = make_body() | {"stream": True, "stream_options": {"include_usage": True}}
            with self._service.explaining(timeout_s), self._connected(timeout_s) as connection:
                response = self._service.send(connection, "/v1/chat/completions", body)
                for event in _events(response):
                    for kind, text in _take(event, answer):
                        pieces[kind].append(text)
                        if kind == "content" and not self.is_stopped:
                            on_text(text)
        except NodeError as error:
            answer.finish_reason, answer.error = self._stopped_as or ("error", str(error))
        answer.text, answer.reasoning = map("".join, pieces.values())
        return answer

    @contextlib.contextmanager
    def _connected(self, timeout_s: float) -> Iterator[socket.socket]:
        with self._service.connect(timeout_s) as connection:
            with self._lock:
                if self.is_stopped:
                    raise ConnectionAbortedError
                self._connection = connection
            try:
                yield connection
            finally:
                with self._lock:
                    self._connection = None


def _events(response: http.client.HTTPResponse) -> Iterator[Json]:
    with response:
        if response.status != 200:
            raise NodeError(json.loads(response.read(_MOST_BYTES))["error"]["message"])
        while (line := response.readline(_MOST_BYTES)).strip() != b"data: [DONE]":
            if not line.endswith(b"\n"):
                raise ConnectionResetError
            if line.startswith(b"data:"):
                event = json.loads(line.removeprefix(b"data:"))
                if "error" in event:
                    raise NodeError(event["error"]["message"])
                yield event


def _take(event: Json, answer: Answer) -> Iterator[tuple[str, str]]:
    """Notes the event's figures in the answer, and yields its texts by kind."""
    if usage := event.get("usage"):
        answer.prompt_tokens = usage["prompt_tokens"]
        answer.completion_tokens = usage["completion_tokens"]
    if speed := event.get("edgespec", {}).get("decode_tokens_per_s"):
        answer.tokens_per_second = float(speed)
    for choice in event["choices"]:
        answer.finish_reason = choice["finish_reason"] or answer.finish_reason
        for kind in ("reasoning_content", "content"):
            # A ROS string would end at its first NUL.
            if text := (choice["delta"].get(kind) or "").replace("\0", ""):
                yield kind, text
