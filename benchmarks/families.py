"""What a family's windows or recurrent state cost, and its speed beside llama.cpp.

Nothing here depends on what the model says, so its weights may be random.
"""

import argparse
import functools
import itertools
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import edgespec
from benchmarks.llama_cpp import Peer, serving
from benchmarks.serving import connect
from benchmarks.speed import run_command
from edgespec.backends.cpu.build import cpu_footprint
from edgespec.bundle.reader import Bundle
from edgespec.decoding.row_costs import bushy_tree
from edgespec.load_options import LoadOptions
from edgespec.opening import open_model, open_tokenizer
from edgespec.priming.dialogues import DIALOGUES
from edgespec.tree import Tree

_NEW_TOKENS = 32
_STEPS_PER_ROUND = 8


def text_of(bundle: Path, tokens: int) -> str:
    tokenizer = open_tokenizer(Bundle(bundle))
    return tokenizer.decode(tokenizer.encode(DIALOGUES.read_text("utf-8")[: 10 * tokens])[:tokens])


def report(figure: str, timers: Mapping[str, Callable[[], float]], rounds: int) -> None:
    """Two figures in turns, after a round that warms up, and the median of their ratios."""
    first, second = zip(*([t() for t in timers.values()] for _ in range(1 + rounds)), strict=True)
    ratios = [a / b for a, b in zip(first[1:], second[1:], strict=True)]
    both = ", ".join(
        f"{name} {statistics.median(own[1:]):.1f}"
        for name, own in zip(timers, (first, second), strict=True)
    )
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    print(f"{figure}: {both}; ratio {statistics.median(ratios):.2f} ({spread})", flush=True)


def _load(arguments: argparse.Namespace, **options: Any) -> edgespec.Model:
    return edgespec.load(
        arguments.bundle, backend="cpu", threads=arguments.threads, record=False, **options
    )


def report_memory(arguments: argparse.Namespace) -> None:
    """It comes first, because a child's peak starts at its parent's."""
    context = arguments.prompt_tokens + 2 * _NEW_TOKENS
    flags = "--raw", "--backend=cpu", f"--context={context}", f"--max-tokens={_NEW_TOKENS}"
    prompt = text_of(arguments.bundle, arguments.prompt_tokens)
    # The first start may build.
    run_command(arguments.bundle, arguments.threads, "Hello", *flags)
    _, peak = run_command(arguments.bundle, arguments.threads, prompt, *flags, "--tree-size=64")
    sizes = cpu_footprint(Bundle(arguments.bundle).read_graph(), context)
    beyond = (peak - sizes.weights - sizes.kv_cache) / 1e6
    print(f"peak memory beyond weights and KV cache, with 64-row trees: {beyond:.0f} MB")


def report_peer(arguments: argparse.Namespace) -> None:
    """The peer's times are its own, so they leave out HTTP."""
    peer, prompt = Peer.at(arguments.server), text_of(arguments.bundle, arguments.prompt_tokens)
    with (
        serving(peer, arguments) as (url, _),
        connect(url) as client,
        _load(arguments, drafter="none") as plain,
        _load(arguments) as drafting,
    ):

        def theirs(figure: str, text: str, tokens: int) -> float:
            body = {"prompt": text, "n_predict": tokens, "temperature": 0, "ignore_eos": True}
            reply = client.post("/completion", json=body | {"cache_prompt": False})
            return float(reply.raise_for_status().json()["timings"][figure])

        def ours(model: edgespec.Model, text: str, tokens: int) -> edgespec.Result:
            model.forget_cache()
            return model.generate(text, raw=True, max_tokens=tokens, temperature=0)

        def prefill() -> float:
            result = ours(drafting, prompt, 1)
            return result.prompt_tokens / (result.ttft_s or 0)

        decoding = {
            "edgespec": lambda: ours(plain, "Hello", _NEW_TOKENS).decode_tokens_per_s or 0,
            peer.name: lambda: theirs("predicted_per_second", "Hello", _NEW_TOKENS),
        }
        report("plain decoding, tokens/s", decoding, 2 * arguments.rounds)
        prefills = {"edgespec": prefill, peer.name: lambda: theirs("prompt_per_second", prompt, 1)}
        report(f"prefill of {arguments.prompt_tokens} tokens, tokens/s", prefills, arguments.rounds)


def _stepper(arguments: argparse.Namespace, length: int) -> Callable[[int], float]:
    """Milliseconds a step, with keeping its deepest path, which a recurrent state must replay."""
    options = LoadOptions(backend="cpu", threads=arguments.threads, context=length + 1024)
    backend = open_model(arguments.bundle, options).backend
    tokens = list(itertools.islice(itertools.cycle(range(backend.vocab_size)), length))
    backend.append(tokens)
    go_back = backend.bookmark(length)

    def milliseconds(rows: int) -> float:
        tree, times = Tree(tokens[:rows], bushy_tree(rows).parents), []
        go_back()
        with backend.steady():
            for _ in range(_STEPS_PER_ROUND):
                start = time.perf_counter()
                backend.verify(tree)
                backend.keep(tree.path_to(rows - 1))
                times.append(time.perf_counter() - start)
        return 1e3 * statistics.median(times)

    return milliseconds


def report_rows(arguments: argparse.Namespace) -> None:
    step = _stepper(arguments, arguments.prompt_tokens // 4)
    for rows in (4, 8):
        timers = {f"{n} rows": functools.partial(step, n) for n in (rows, 1)}
        report("a step, ms", timers, 3 * arguments.rounds)


def report_long_context(arguments: argparse.Namespace) -> None:
    lengths = 8 * arguments.prompt_tokens, arguments.prompt_tokens
    timers = {f"at {n} tokens": functools.partial(_stepper(arguments, n), 1) for n in lengths}
    report("a step of one row, ms", timers, 3 * arguments.rounds)


def report_second_turn(arguments: argparse.Namespace) -> None:
    """The history has another answer than the model gave, as when a template drops reasoning."""
    first = [{"role": "user", "content": text_of(arguments.bundle, arguments.prompt_tokens)}]
    answer = {"role": "assistant", "content": text_of(arguments.bundle, _NEW_TOKENS)}
    second = [*first, answer, {"role": "user", "content": "Thank you. And what comes after that?"}]
    with _load(arguments) as model:

        def first_token(*, follows: bool) -> float:
            model.forget_cache()
            if follows:
                model.generate(first, max_tokens=4)
            return 1e3 * (model.generate(second, max_tokens=1).ttft_s or 0)

        timers = {
            "after the first": functools.partial(first_token, follows=True),
            "uncached": functools.partial(first_token, follows=False),
        }
        report("first token of a second turn, ms", timers, arguments.rounds)


def main() -> None:
    parts = {
        "memory": report_memory,
        "peer": report_peer,
        "rows": report_rows,
        "long-context": report_long_context,
        "second-turn": report_second_turn,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("gguf", type=Path, help="The same model, for llama.cpp.")
    parser.add_argument("--server", default="llama-server", help="One built for this CPU.")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--prompt-tokens", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=parts, nargs="+", default=list(parts))
    arguments = parser.parse_args()
    for name, part in parts.items():
        if name in arguments.only:
            part(arguments)


if __name__ == "__main__":
    main()
