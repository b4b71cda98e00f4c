"""An OpenAI-compatible server to compare with."""

import contextlib
import dataclasses
import json
import os
import ssl
import time
import urllib.parse
from collections.abc import Iterator, Sequence
from typing import Any

import httpx
import httpx_sse

from edgespec.bench.methods import Method, ServerError
from edgespec.bench.turn import Turn, ends_in_a_loop
from edgespec.decoding.options import GenerationKeywords
from edgespec.device.monitor import Monitor, Watch
from edgespec.errors import OptionError, first_line
from edgespec.text.prompt import Message
from edgespec.text.tokenizer import Tokenizer
from edgespec.typed_json import parse_json

#: For the first server only. That of the second ends in _2, and so on.
KEY_VARIABLE = "EDGESPEC_AGAINST_KEY"

_SILENCE_S = 300


def base_url(given: str) -> str:
    """From a host's address, its /v1, or the route of chat completions."""
    try:
        url = urllib.parse.urlsplit(given)
        is_valid = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or url.username or url.query:
        raise OptionError(
            "--against is no plain address; give one such as http://localhost:8080/v1, and any key "
            f"in {KEY_VARIABLE}."
        )
    path = url.path.rstrip("/").removesuffix("/chat/completions")
    return f"{url.scheme}://{url.netloc}{path or '/v1'}"


class ServerMethod(Method):
    def __init__(
        self, number: int, url: str, model: str | None, tokenizer: Tokenizer, monitor: Monitor
    ) -> None:
        self.name = "server" if number == 1 else f"server-{number}"
        key = os.environ.get(KEY_VARIABLE if number == 1 else f"{KEY_VARIABLE}_{number}")
        # A server that compresses would hold tokens back.
        self._headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
        if key:
            self._headers["Authorization"] = f"Bearer {key.strip()}"
        self._system_certificates = ssl.create_default_context()
        self._url, self._model, self._tokenizer = url, model, tokenizer
        # Our sensors say nothing of another machine.
        is_here = urllib.parse.urlsplit(url).hostname in ("localhost", "127.0.0.1", "::1")
        self._watching = (
            monitor.watching if is_here else lambda: contextlib.nullcontext(Watch(None))
        )

    def answer(self, messages: Sequence[Message], options: GenerationKeywords) -> Turn:
        try:
            with self._client() as client, self._watching() as watch:
                turn = self._answer(client, messages, options)
            seen = watch.conditions(turn.wall_time, turn.new_tokens)
            return dataclasses.replace(turn, watts=seen.watts, throttled=seen.throttled)
        except httpx.HTTPStatusError as error:
            raise ServerError(f"it answered with status {error.response.status_code}") from error
        except httpx_sse.SSEError as error:
            raise ServerError("its answer is not a stream of events") from error
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise ServerError(f"the connection failed: {first_line(error)}") from error
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise ServerError(
                f"its answer is not in OpenAI's format: {first_line(error)}"
            ) from error

    def _answer(
        self, client: httpx.Client, messages: Sequence[Message], options: GenerationKeywords
    ) -> Turn:
        given: dict[str, Any] = dict(options)
        body = {
            "model": self._model or self._first_model(client),
            "messages": messages,
            "stream": True,
            "stream_options": {"include_usage": True},
            **{name: given[name] for name in ("max_tokens", "temperature", "top_p", "seed")},
        }
        pieces: list[str] = []
        counted, has_ended = None, False
        start = first = end = time.perf_counter()
        for event in _events(client, body):
            counted = (event.get("usage") or {}).get("completion_tokens") or counted
            for choice in event.get("choices") or []:
                delta, end = choice.get("delta") or {}, time.perf_counter()
                # llama.cpp's name and vLLM's. Some versions of vLLM send both.
                reasoning = delta.get("reasoning_content") or delta.get("reasoning") or ""
                if piece := reasoning + (delta.get("content") or ""):
                    first = first if pieces else end
                    pieces.append(piece.encode(errors="replace").decode())
                has_ended = has_ended or bool(choice.get("finish_reason"))
        if not has_ended:
            raise ServerError("its stream ended before the answer did")
        if counted is not None and not (type(counted) is int and 0 < counted < 2**31):
            raise ValueError("completion_tokens is not a count")
        text = "".join(pieces).strip()
        ids = self._tokenizer.encode(text)
        return Turn(
            text=text,
            new_tokens=counted or len(ids),
            wall_time=end - start,
            # An answer in one piece shows no decoding.
            ttft_s=(first if len(pieces) > 1 else end) - start,
            first_tokens=max(1, len(self._tokenizer.encode_continuation("".join(pieces[:1])))),
            accept_lengths=[],
            recounted_tokens=len(ids) - 1,
            loops=ends_in_a_loop(ids),
        )

    def _first_model(self, client: httpx.Client) -> str:
        listed = parse_json(client.get("models").raise_for_status().content)
        self._model = str(listed["data"][0]["id"])
        return self._model

    def _client(self) -> httpx.Client:
        return httpx.Client(
            base_url=self._url,
            headers=self._headers,
            timeout=_SILENCE_S,
            verify=self._system_certificates,
            trust_env=False,  # a proxy would be timed too
        )


def _events(client: httpx.Client, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
    content = json.dumps(body)
    with httpx_sse.connect_sse(client, "POST", "chat/completions", content=content) as source:
        source.response.raise_for_status()
        for event in source.iter_sse():
            if event.data.strip() == "[DONE]":
                return
            if event.data:
                yield parse_json(event.data)
