"""A real server process."""

import json
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx
import openai

from tests.support.targets import REPOSITORY

HELLO = [{"role": "user", "content": "Tell me about the museum."}]


def wait_for(condition, seconds=60):
    end = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < end, "waited in vain"
        time.sleep(0.02)
    return value


class Server:
    """tests/support/steered_server.py lists the orders."""

    def __init__(self, folder, *arguments, order="", env=None, wait=True, key=None):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self._log = folder, folder / "log"
        self.order(order)
        address = [] if {"--socket", "--config"} & set(arguments) else ["--port=0"]
        command = [sys.executable, "-m", "tests.support.steered_server", "serve", "--threads=1"]
        own = {"CONTROL": folder / "control", "XDG_STATE_HOME": folder} | (env or {})
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*command, *address, *map(str, arguments)],
                stderr=log,
                cwd=REPOSITORY,
                env=os.environ | {name: str(value) for name, value in own.items()},
            )
        place = self.wait_for_log(r"Listening on (\S+),")[1].replace("0.0.0.0", "127.0.0.1")
        is_unix = not place.startswith("http")
        self.url = "http://localhost" if is_unix else place
        transport = httpx.HTTPTransport(uds=place) if is_unix else None
        self.http = httpx.Client(
            base_url=self.url, transport=transport, timeout=60, trust_env=False
        )
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key or "none", max_retries=0)
        if wait:
            self.wait_for_log("Ready on")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    @property
    def log(self):
        return self._log.read_text()

    @property
    def steps(self):
        return (self.folder / "steps").stat().st_size

    @property
    def records(self):
        path = self.folder / "edgespec/runs.jsonl"
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []

    def order(self, text):
        (self.folder / "next").write_text(text)
        (self.folder / "next").replace(self.folder / "control")

    def wait_for_log(self, pattern):
        def found():
            has_ended = self.process.poll() is not None
            match = re.search(pattern, self.log)
            assert match or not has_ended, self.log
            return match

        return wait_for(found)

    def health(self):
        return self.http.get("/health").json()

    def wait_for_requests(self, *, waiting, busy):
        """From one look at both, since a request waits for a moment before it runs."""
        wait_for(lambda: self.health().items() >= {"waiting": waiting, "busy": busy}.items())

    def settle(self):
        """Otherwise the next test could take what this one left running for its own request."""
        self.order("")
        self.wait_for_requests(waiting=0, busy=False)

    def chat(self, messages=HELLO, **options):
        options = {"model": "any", "max_tokens": 20} | options
        return self.client.chat.completions.create(messages=messages, **options)

    def post(self, route="/v1/chat/completions", headers=None, **fields):
        body = {"messages": HELLO, "max_tokens": 5} if "chat" in route else {"prompt": "The"}
        return self.http.post(route, json=body | fields, headers=headers)

    def fuzz(self, phases, examples, *flags):
        """Schemathesis must find no 500, and leave the next answer as it was."""
        before = self.chat().choices[0].message.content
        command = [
            *(Path(sys.executable).with_name("schemathesis"), "run", f"{self.url}/openapi.json"),
            "--checks=not_a_server_error,status_code_conformance,response_schema_conformance",
            *(f"--phases={phases}", f"--max-examples={examples}", *flags),
            *("--seed=1", "--workers=1", "--no-color"),
        ]
        done = subprocess.run(command, capture_output=True, text=True, cwd=self.folder)
        assert done.returncode == 0, done.stdout[-5000:]
        assert 'status="500"' not in self.http.get("/metrics").text
        assert self.chat().choices[0].message.content == before

    def send_raw(self, data):
        connection = socket.create_connection(("127.0.0.1", int(self.url.rpartition(":")[2])), 60)
        connection.sendall(data)
        return connection

    def ask_and_wait(self, **fields):
        """An open connection, whose answer nobody reads."""
        body = json.dumps({"messages": HELLO} | fields).encode()
        head = (
            b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
        )
        return self.send_raw(head % len(body) + body)
