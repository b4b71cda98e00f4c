"""The speed and memory of the cpu backend. Whatever is compared takes turns within one run."""

import argparse
import dataclasses
import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np

import edgespec
from benchmarks.pooled import decode_speed, decode_tokens, tokens_per_step
from benchmarks.questions import NEW_TOKENS, WARM_UP, add_questions_flag, read_questions
from benchmarks.turns import Key, answer_in_turns, identical_answers
from edgespec.backends.base import Backend
from edgespec.backends.cache import open_backend
from edgespec.backends.cpu.backend import CpuBackend
from edgespec.backends.cpu.build import CpuBuilder, cache_bytes_per_token
from edgespec.bundle.reader import Bundle
from edgespec.decoding.row_costs import bushy_tree
from edgespec.device.host import device_name
from edgespec.drafters.select import DEFAULT_DRAFTER
from edgespec.load_options import LoadOptions
from edgespec.model_factory import ModelFactory
from edgespec.opening import open_model
from edgespec.text.tokenizer import Tokenizer
from edgespec.tree import Predictions

_CONTEXT = 256
_ROUNDS = 60
_STREAMS = (1, 2, 4)
_STARTS = 7


def time_in_turns(jobs: dict[Key, Callable[[], object]], rounds: int) -> dict[Key, list[float]]:
    seconds: dict[Key, list[float]] = {key: [] for key in jobs}
    for _ in range(rounds):
        for key, job in jobs.items():
            start = time.perf_counter()
            job()
            seconds[key].append(time.perf_counter() - start)
    return seconds


def report_rows(backend: CpuBackend) -> None:
    tokens = np.random.default_rng(0).integers(backend.vocab_size, size=_CONTEXT)
    backend.append(tokens.tolist())
    jobs: dict[int, Callable[[], object]] = {
        rows: functools.partial(backend.verify, bushy_tree(rows)) for rows in (1, 2, 4, 8, 16)
    }
    with backend.steady():
        seconds = time_in_turns(jobs, _ROUNDS)
    print(f"1 row at {_CONTEXT} tokens of context: {statistics.median(seconds[1]) * 1e3:.2f} ms")
    for rows in list(jobs)[1:]:
        low, middle, high = np.percentile(np.divide(seconds[rows], seconds[1]), [25, 50, 75])
        print(f"{rows} rows / 1 row: {middle:.2f} (quartiles {low:.2f} to {high:.2f})")


def streaming_bandwidth(backend: CpuBackend) -> float:
    """Bytes per second when the same threads only read the same weights, in their fastest way."""
    jobs: dict[int, Callable[[], object]] = {
        streams: functools.partial(backend.stream_weights, streams) for streams in _STREAMS
    }
    return backend.weight_bytes / min(map(statistics.median, time_in_turns(jobs, 5).values()))


class TimedBackend:
    """Adds up a backend's time in verify and keep. All else in a step is drafting and Python."""

    def __init__(self, backend: Backend) -> None:
        self.seconds = 0.0
        self._backend = backend
        self._has_tree = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def prefill(self, *arguments: Any, **options: Any) -> Predictions:
        self._has_tree = False
        return self._backend.prefill(*arguments, **options)

    def verify(self, *arguments: Any, **options: Any) -> Predictions:
        self._has_tree, start = True, time.perf_counter()
        predictions = self._backend.verify(*arguments, **options)
        self.seconds += time.perf_counter() - start
        return predictions

    def keep(self, path: Sequence[int]) -> None:
        start = time.perf_counter()
        self._backend.keep(path)
        if self._has_tree:
            self.seconds += time.perf_counter() - start


def load_timed(bundle: Path, threads: int, drafter: str) -> tuple[edgespec.Model, TimedBackend]:
    options = LoadOptions(backend="cpu", threads=threads, drafter=drafter, record=False)
    target = open_model(bundle, options)
    timed = TimedBackend(target.backend)
    factory = ModelFactory(dataclasses.replace(target, backend=cast(Backend, timed)), options)
    model = factory.model(drafter, None)
    # Loading may have measured the cost of rows.
    timed.seconds = 0.0
    return model, timed


def report_decoding(bundle: Path, backend: CpuBackend, questions: list[str]) -> None:
    with load_timed(bundle, backend.threads, "none")[0] as model:
        model.generate(WARM_UP, max_tokens=32)
    models, timers = {}, {}
    for name in ("none", DEFAULT_DRAFTER):
        models[name], timers[name] = load_timed(bundle, backend.threads, name)
    bandwidths: list[float] = []
    tallies = answer_in_turns(
        models,
        questions,
        after_each=lambda: bandwidths.append(streaming_bandwidth(backend)),
        max_tokens=NEW_TOKENS,
    )

    speeds = {}
    for name, tally in tallies.items():
        answers = tally.results
        speeds[name] = decode_speed(answers)
        total_s = decode_tokens(answers) / speeds[name]
        computed = sum(r.prompt_tokens - r.cached_tokens for r in answers)
        print(
            f"drafter {name}: decode {speeds[name]:.1f} tokens/s, "
            f"{tokens_per_step(answers):.2f} per step, "
            f"drafting and Python {1 - timers[name].seconds / total_s:.1%} of a step, "
            f"prefill {computed / sum(r.ttft_s or 0 for r in answers):.0f} tokens/s"
        )
    print(f"drafted / plain: {speeds[DEFAULT_DRAFTER] / speeds['none']:.2f}")
    print(identical_answers(*tallies.values()))
    read, limit = speeds["none"] * backend.weight_bytes, statistics.median(bandwidths)
    print(f"plain decoding reads {read / 1e9:.1f} GB/s of {limit / 1e9:.1f}: {read / limit:.2f}")


def run_command(bundle: Path, threads: int, prompt: str, *flags: str) -> tuple[float, int]:
    """The seconds until `edgespec run` prints text, and its peak memory in bytes."""
    command = [sys.executable, "-m", "edgespec", "run", str(bundle), prompt, *flags]
    with tempfile.TemporaryDirectory() as state:
        start = time.perf_counter()
        with subprocess.Popen(
            [*command, "--threads", str(threads), "--temperature", "0"],
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"XDG_STATE_HOME": state},
        ) as process:
            assert process.stdout is not None
            process.stdout.read(1)
            first_text_s = time.perf_counter() - start
            process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("`edgespec run` failed; run it by hand to see why.")
    return first_text_s, usage.ru_maxrss * 1024


def report_command(bundle: Bundle, threads: int) -> None:
    # The first start may build.
    starts = [
        run_command(bundle.path, threads, WARM_UP, "--max-tokens=2") for _ in range(_STARTS + 1)
    ]
    seconds = [first_text_s for first_text_s, _ in starts[1:]]
    print(
        f"command to first token: {statistics.median(seconds):.2f} s (slowest {max(seconds):.2f})"
    )
    context = min(4096, bundle.manifest.sizes.max_context)
    # Long enough to touch nearly all of the KV cache.
    tokenizer = Tokenizer(bundle.read_tokenizer())
    prompt = tokenizer.decode(tokenizer.encode(" one" * context)[: context - 100])
    _, peak = run_command(bundle.path, threads, prompt, "--raw")
    weights = bundle.manifest.files["weights.bin"].bytes
    cache = context * cache_bytes_per_token(bundle.read_graph())
    print(
        f"peak memory with a full context: {peak / 1e6:.0f} MB = weights {weights / 1e6:.0f} "
        f"+ KV cache {cache / 1e6:.0f} + {(peak - weights - cache) / 1e6:.0f}"
    )


def main() -> None:
    parts = ["command", "rows", "decoding"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--only", choices=parts, nargs="+", default=parts)
    parser.add_argument("--questions", type=int, metavar="N", help="Ask only the first N.")
    add_questions_flag(parser)
    arguments = parser.parse_args()

    bundle = Bundle(arguments.bundle)
    print(f"{bundle.manifest.source.model}, {bundle.manifest.weights}, on {device_name()}")
    # First, because a child's peak memory starts at that of its parent.
    if "command" in arguments.only:
        report_command(bundle, arguments.threads)
    backend = open_backend(CpuBuilder(arguments.threads), bundle, context=2 * _CONTEXT)
    assert isinstance(backend, CpuBackend)
    print(f"{backend.isa} kernels, {backend.threads} threads")
    if "rows" in arguments.only:
        report_rows(backend)
    if "decoding" in arguments.only:
        report_decoding(
            bundle.path, backend, read_questions(arguments.spec_bench)[: arguments.questions]
        )


if __name__ == "__main__":
    main()
