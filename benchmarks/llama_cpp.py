"""edgespec beside llama.cpp, on the same model and threads. The two always take turns."""

import argparse
import contextlib
import json
import os
import re
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import httpx

import edgespec
from benchmarks.questions import NEW_TOKENS, add_questions_flag, read_questions
from benchmarks.serving import connect
from benchmarks.speed import run_command
from edgespec.drafters.select import DEFAULT_DRAFTER
from edgespec.opening import open_bundle, open_tokenizer

# Its fastest settings that we know of. Weights on huge pages beat a mapped file.
_ENVIRONMENT = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
_FLAGS = "--load-mode none --parallel 1 --no-cache-prompt --cache-ram 0"
_SPECULATION = "--spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 4"

_CONTEXT, _LONG_PROMPT, _PROMPT = 4096, 4000, 1000
_PREFILL_ROUNDS, _LONG_ROUNDS, _LONG_TOKENS = 3, 7, 24


@contextlib.contextmanager
def llama_server(arguments: argparse.Namespace, flags: str = "") -> Iterator[tuple[str, int]]:
    """Yields its address and its process id."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [arguments.server, "--model", arguments.gguf, "--host", "127.0.0.1"]
    command += f"--port {port} -t {arguments.threads} -c {_CONTEXT} {_FLAGS} {flags}".split()
    url, quiet = f"http://127.0.0.1:{port}", subprocess.DEVNULL
    with (
        subprocess.Popen(command, env=os.environ | _ENVIRONMENT, stderr=quiet) as process,
        connect(url) as client,
    ):
        try:
            while process.poll() is None:
                with contextlib.suppress(httpx.TransportError):
                    if client.get("/health").is_success:
                        break
                time.sleep(0.1)
            else:
                sys.exit(f"This failed; run it by hand to see why: {' '.join(map(str, command))}")
            yield url, process.pid
        finally:
            process.terminate()


def report_decoding(arguments: argparse.Namespace) -> None:
    command = [sys.executable, "-m", "edgespec", "bench", arguments.bundle, "-o", arguments.output]
    command += ["--questions", arguments.spec_bench] if arguments.spec_bench else []
    command += (
        f"--per-task {arguments.per_task} --turns 1 --max-tokens {NEW_TOKENS} --backend cpu "
        f"--threads {arguments.threads} --drafters {DEFAULT_DRAFTER}"
    ).split()
    with llama_server(arguments) as (plain, _), llama_server(arguments, _SPECULATION) as (ngram, _):
        subprocess.run([*command, "--against", plain, "--against", ngram], check=True)
    methods = json.loads((arguments.output / "summary.json").read_bytes())["methods"]
    speed = {name: tasks["overall"]["decode_tokens_per_s"] for name, tasks in methods.items()}
    _print("plain decoding, tokens/s", [speed["none"]], [speed["server"]])
    best = max(speed["server"], speed["server-2"])
    _print("best decoding, tokens/s", [speed[DEFAULT_DRAFTER]], [best])


def report_long_prompts(arguments: argparse.Namespace) -> None:
    """llama.cpp's times are its own, so they leave out HTTP."""
    tokenizer = open_tokenizer(open_bundle(arguments.bundle))
    text = " ".join(read_questions(arguments.spec_bench))
    tokens = tokenizer.encode(text * (1 + 8 * _LONG_PROMPT // len(text)))
    short, long = (tokenizer.decode(tokens[:length]) for length in (_PROMPT, _LONG_PROMPT))
    # First, because a child's peak memory starts at that of its parent.
    flags = "--raw", "--backend=cpu", f"--context={_CONTEXT}", f"--max-tokens={_LONG_TOKENS}"
    _, our_peak = run_command(arguments.bundle, arguments.threads, long, *flags)

    def load(drafter: str) -> edgespec.Model:
        options: Any = {"threads": arguments.threads, "context": _CONTEXT, "record": False}
        return edgespec.load(arguments.bundle, backend="cpu", drafter=drafter, **options)

    with llama_server(arguments) as (url, pid), connect(url) as client:

        def timings(prompt: str, **options: object) -> Any:
            body = {"prompt": prompt, "temperature": 0, **options}
            return client.post("/completion", json=body).raise_for_status().json()["timings"]

        ours, theirs = [], []
        with load(DEFAULT_DRAFTER) as model:
            for _ in range(_PREFILL_ROUNDS):
                model.forget_cache()
                result = model.generate(short, raw=True, max_tokens=1)
                ours.append(result.prompt_tokens / (result.ttft_s or 0))
                theirs.append(timings(short, n_predict=1)["prompt_per_second"])
        _print(f"prefill of {_PROMPT} tokens, tokens/s", ours, theirs)

        ours, theirs = [], []
        with load("none") as model:
            for _ in range(1 + _LONG_ROUNDS):
                result = model.generate(long, raw=True, max_tokens=_LONG_TOKENS, temperature=0)
                ours.append(result.decode_tokens_per_s or 0)
                timed = timings(long, n_predict=_LONG_TOKENS, cache_prompt=True)
                theirs.append(timed["predicted_per_second"])
        _print(f"plain decoding after {_LONG_PROMPT} tokens, tokens/s", ours[1:], theirs[1:])
        (their_peak,) = re.findall(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    _print("peak memory, MB", [our_peak / 1e6], [int(their_peak) * 1024 / 1e6])


def _print(figure: str, ours: list[float], theirs: list[float]) -> None:
    ratio = statistics.median(a / b for a, b in zip(ours, theirs, strict=True))
    print(
        f"{figure}: edgespec {statistics.median(ours):.1f}, "
        f"llama.cpp {statistics.median(theirs):.1f}, ratio {ratio:.2f}",
        flush=True,
    )


def main() -> None:
    parts = {"long-prompts": report_long_prompts, "decoding": report_decoding}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("gguf", type=Path, help="The same model, for llama.cpp.")
    parser.add_argument("-o", "--output", type=Path, required=True, help="A new folder.")
    parser.add_argument("--server", default="llama-server", help="Build it for this CPU.")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--per-task", type=int, default=8)
    parser.add_argument("--only", choices=parts, nargs="+", default=list(parts))
    add_questions_flag(parser)
    arguments = parser.parse_args()
    for name, report in parts.items():
        if name in arguments.only:
            report(arguments)


if __name__ == "__main__":
    main()
