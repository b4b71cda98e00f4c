"""edgespec beside llama.cpp and its forks, on the same model and threads. All take turns."""

import argparse
import contextlib
import json
import os
import re
import shutil
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx

import edgespec
from benchmarks.questions import NEW_TOKENS, UNSEEN, add_questions_flag, read_questions
from benchmarks.serving import connect
from benchmarks.speed import run_command
from edgespec.drafters.select import DEFAULT_DRAFTER
from edgespec.opening import open_bundle, open_tokenizer

# Weights on huge pages beat a mapped file.
_ENVIRONMENT = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
_CONTEXT, _LONG_PROMPT, _PROMPT = 4096, 4000, 1000
_PREFILL_ROUNDS, _LONG_ROUNDS, _LONG_TOKENS = 3, 7, 24


@dataclass(frozen=True)
class Peer:
    """A server, with its fastest settings that we know of."""

    name: str
    server: str
    flags: str
    speculation: str

    @staticmethod
    def at(server: str) -> "Peer":
        if not shutil.which(server):
            sys.exit(f"{server} is no program; give the path of a llama-server as --server.")
        usage = subprocess.run([server, "--help"], capture_output=True, text=True).stdout
        if "--run-time-repack" in usage:
            ngrams = "ngram-simple:n_max=4,ngram_size_n=3,ngram_size_m=4"
            flags = "-rtr -thp --log-disable"  # or it leaves a llama.log in the current folder
            return Peer("ik_llama.cpp", server, flags, f"--spec-type {ngrams}")
        ngrams = "ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 4"
        flags = "--load-mode none --no-cache-prompt"
        return Peer("llama.cpp", server, flags, f"--spec-type {ngrams}")


@contextlib.contextmanager
def serving(
    peer: Peer, arguments: argparse.Namespace, flags: str = ""
) -> Iterator[tuple[str, int]]:
    """Yields its address and its process id."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [peer.server, "--model", arguments.gguf, "--host", "127.0.0.1", "--port", str(port)]
    command += f"-t {arguments.threads} -c {_CONTEXT} --parallel 1 --cache-ram 0".split()
    command += f"{peer.flags} {flags}".split()
    url, quiet = f"http://127.0.0.1:{port}", subprocess.DEVNULL
    with (
        subprocess.Popen(
            command, env=os.environ | _ENVIRONMENT, stdout=quiet, stderr=quiet
        ) as process,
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


def report_decoding(peers: list[Peer], arguments: argparse.Namespace) -> None:
    command = [sys.executable, "-m", "edgespec", "bench", arguments.bundle, "-o", arguments.output]
    command += ["--questions", arguments.spec_bench] if arguments.spec_bench else []
    command += [] if arguments.spec_bench == UNSEEN else ["--per-task", str(arguments.per_task)]
    command += (
        f"--turns 1 --max-tokens {NEW_TOKENS} --backend cpu "
        f"--threads {arguments.threads} --drafters {DEFAULT_DRAFTER}"
    ).split()
    with contextlib.ExitStack() as stack:
        for peer in peers:
            for flags in ("", peer.speculation):
                command += ["--against", stack.enter_context(serving(peer, arguments, flags))[0]]
        subprocess.run(command, check=True)
    methods = json.loads((arguments.output / "summary.json").read_bytes())["methods"]
    speed = {name: tasks["overall"]["decode_tokens_per_s"] for name, tasks in methods.items()}
    theirs = [speed["server"], *(speed[f"server-{n + 1}"] for n in range(1, 2 * len(peers)))]
    plain = [[own] for own in theirs[::2]]
    best = [[max(both)] for both in zip(theirs[::2], theirs[1::2], strict=True)]
    _print("plain decoding, tokens/s", [speed["none"]], peers, plain)
    _print("best decoding, tokens/s", [speed[DEFAULT_DRAFTER]], peers, best)


def report_long_prompts(peers: list[Peer], arguments: argparse.Namespace) -> None:
    """The peers' times are their own, so they leave out HTTP."""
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

    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(serving(peer, arguments)) for peer in peers]
        clients = [stack.enter_context(connect(url)) for url, _ in servers]

        def timings(figure: str, prompt: str, **options: object) -> list[float]:
            body = {"prompt": prompt, "temperature": 0, **options}
            replies = (client.post("/completion", json=body) for client in clients)
            return [reply.raise_for_status().json()["timings"][figure] for reply in replies]

        ours, rounds = [], []
        with load(DEFAULT_DRAFTER) as model:
            for _ in range(_PREFILL_ROUNDS):
                model.forget_cache()
                result = model.generate(short, raw=True, max_tokens=1)
                ours.append(result.prompt_tokens / (result.ttft_s or 0))
                rounds.append(timings("prompt_per_second", short, n_predict=1, cache_prompt=False))
        _print(f"prefill of {_PROMPT} tokens, tokens/s", ours, peers, zip(*rounds, strict=True))

        ours, rounds = [], []
        with load("none") as model:
            for _ in range(1 + _LONG_ROUNDS):
                result = model.generate(long, raw=True, max_tokens=_LONG_TOKENS, temperature=0)
                ours.append(result.decode_tokens_per_s or 0)
                rounds.append(
                    timings("predicted_per_second", long, n_predict=_LONG_TOKENS, cache_prompt=True)
                )
        figure = f"plain decoding after {_LONG_PROMPT} tokens, tokens/s"
        _print(figure, ours[1:], peers, zip(*rounds[1:], strict=True))
        peaks = [[_peak_megabytes(pid)] for _, pid in servers]
    _print("peak memory, MB", [our_peak / 1e6], peers, peaks, best=min)


def _peak_megabytes(pid: int) -> float:
    (peak,) = re.findall(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    return int(peak) * 1024 / 1e6


def _print(
    figure: str,
    ours: list[float],
    peers: list[Peer],
    samples: Iterable[Sequence[float]],
    best: Callable[..., Sequence[float]] = max,
) -> None:
    theirs = list(samples)
    baseline = best(theirs, key=statistics.median)
    ratio = statistics.median(a / b for a, b in zip(ours, baseline, strict=True))
    others = ", ".join(
        f"{peer.name} {statistics.median(own):.1f}" for peer, own in zip(peers, theirs, strict=True)
    )
    print(
        f"{figure}: edgespec {statistics.median(ours):.1f}, {others}; / the best: {ratio:.2f}",
        flush=True,
    )


def main() -> None:
    parts = {"long-prompts": report_long_prompts, "decoding": report_decoding}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("gguf", type=Path, help="The same model, for the peers.")
    parser.add_argument("-o", "--output", type=Path, required=True, help="A new folder.")
    parser.add_argument(
        "--server",
        action="append",
        help="A llama-server that was built for this CPU. Repeat it for several peers.",
    )
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--per-task", type=int, default=8)
    parser.add_argument("--only", choices=parts, nargs="+", default=list(parts))
    add_questions_flag(parser)
    arguments = parser.parse_args()
    peers = [Peer.at(server) for server in arguments.server or ["llama-server"]]
    for name, report in parts.items():
        if name in arguments.only:
            report(peers, arguments)


if __name__ == "__main__":
    main()
