"""A server process for the benchmarks."""

import contextlib
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import httpx
import httpx_sse
import psutil

CHAT = "/v1/chat/completions"


@contextlib.contextmanager
def running_server(bundle: Path, *flags: str) -> Iterator[tuple[str, psutil.Process]]:
    """Yields its address once it is ready."""
    port = [] if any(flag.startswith("--socket") for flag in flags) else ["--port=0"]
    command = [sys.executable, "-m", "edgespec", "serve", str(bundle), *port, *flags]
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stderr=log) as process:
        try:
            while not (ready := re.search(r"Ready on (\S+): ", text := Path(log.name).read_text())):
                if process.poll() is not None:
                    sys.exit(text)
                time.sleep(0.1)
            yield ready[1], psutil.Process(process.pid)
        finally:
            process.terminate()


def connect(url: str) -> httpx.Client:
    return httpx.Client(base_url=url, timeout=600, trust_env=False)


def events(client: httpx.Client, body: dict[str, Any], route: str = CHAT) -> Iterator[Any]:
    streamed = body | {"stream": True, "stream_options": {"include_usage": True}}
    with httpx_sse.connect_sse(client, "POST", route, json=streamed) as source:
        source.response.raise_for_status()
        yield from (event.json() for event in source.iter_sse() if event.data != "[DONE]")
