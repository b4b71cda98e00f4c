"""What HTTP costs, what the prefix cache and a schema gain, and what an idle server uses."""

import argparse
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import httpx
import psutil

import edgespec
from benchmarks.pooled import decode_speed
from benchmarks.questions import NEW_TOKENS, WARM_UP, read_questions
from benchmarks.serving import CHAT, connect, events, running_server
from edgespec.opening import open_bundle, open_tokenizer

ROBOT_SYSTEM = "You control a household robot. Turn the request into one command, as JSON."
ROBOT_FIELDS = {
    "action": {"enum": ["move", "pick_up", "put_down", "open", "close", "stop"]},
    "object": {"type": "string", "maxLength": 24},
    "location": {"enum": ["kitchen", "living_room", "bedroom", "office", "hallway"]},
    "speed": {"enum": ["slow", "normal", "fast"]},
    "priority": {"type": "integer", "minimum": 1, "maximum": 5},
    "needs_confirmation": {"type": "boolean"},
}
ROBOT_SCHEMA = {
    "type": "object",
    "properties": ROBOT_FIELDS,
    "required": list(ROBOT_FIELDS),
    "additionalProperties": False,
}
ROBOT_REQUESTS = (
    "Pick up the red cup in the kitchen.",
    "Go to the office, quickly.",
    "Open the bedroom window.",
    "Put the newspaper down in the living room.",
    "Stop right now!",
    "Close the hallway door, gently.",
    "Fetch my glasses from the office.",
    "Carry the laundry basket to the bedroom.",
    "Could you open the fridge?",
    "Take the parcel from the hallway.",
    "Slowly set the vase on the kitchen table.",
    "Shut the laptop in the office.",
)
_SYSTEM_TOKENS, _TURNS, _IDLE_S = 1000, 5, 30


def _timed(work: Callable[..., Any], *arguments: Any, **options: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    value = work(*arguments, **options)
    return time.perf_counter() - start, value


def http_share(bundle: Path, streamed: httpx.Client, whole: httpx.Client) -> None:
    """Three copies of the model take turns, so that each drafter has learned the same."""
    with edgespec.load(bundle, record=False) as model:
        ways: dict[str, Callable[[dict[str, Any]], object]] = {
            "in process": lambda b: model.generate(
                b["messages"], max_tokens=NEW_TOKENS, temperature=0
            ),
            "streamed": lambda body: list(events(streamed, body)),
            "whole": lambda body: whole.post(CHAT, json=body).raise_for_status(),
        }
        seconds, names = dict.fromkeys(ways, 0.0), list(ways)
        for index, question in enumerate([WARM_UP, *2 * read_questions(None)]):
            messages = [{"role": "user", "content": question}]
            body = {"messages": messages, "max_tokens": NEW_TOKENS, "temperature": 0}
            for name in names[index % 3 :] + names[: index % 3]:
                seconds[name] += _timed(ways[name], body)[0] * (index > 0)
    for name in names[1:]:
        print(
            f"tokens/s over HTTP, {name} / in process: {seconds['in process'] / seconds[name]:.3f}"
        )


def prefix_gain(bundle: Path, client: httpx.Client) -> None:
    tokenizer = open_tokenizer(open_bundle(bundle))
    filler = tokenizer.decode(
        tokenizer.encode(" ".join(20 * read_questions(None)))[:_SYSTEM_TOKENS]
    )

    def first_token(caller: str, question: str) -> float:
        system = {"role": "system", "content": f"{caller}. {filler}"}
        body = {"messages": [system, {"role": "user", "content": question}], "max_tokens": 8}
        answer = events(client, body)
        seconds = _timed(next, answer)[0]
        list(answer)
        return seconds

    uncached, cached = [], []
    for turn in range(_TURNS):
        callers = [f"{turn} kiosk", f"{turn} robot"]
        uncached += [first_token(caller, ROBOT_REQUESTS[0]) for caller in callers]
        cached += [first_token(caller, ask) for ask in ROBOT_REQUESTS[1:3] for caller in callers]
    slow, fast = statistics.median(uncached), statistics.median(cached)
    print(f"first token: uncached {slow:.3f} s, cached {fast:.3f} s, ratio {fast / slow:.3f}")


def schema_gain(bundle: Path) -> None:
    """From a cold start, and no request is repeated."""
    with (
        edgespec.load(bundle, drafter="none", record=False) as plain,
        edgespec.load(bundle, record=False) as fast,
    ):
        pairs = [
            [
                m.generate(ask, system=ROBOT_SYSTEM, schema=ROBOT_SCHEMA, temperature=0)
                for m in (plain, fast)
            ]
            for ask in ROBOT_REQUESTS
        ]
    speeds = [decode_speed(results) for results in zip(*pairs, strict=True)]
    same = sum(a.token_ids == b.token_ids for a, b in pairs)
    print(
        f"under a schema: plain {speeds[0]:.1f} tokens/s, drafted {speeds[1]:.1f}, "
        f"ratio {speeds[1] / speeds[0]:.2f}; identical answers: {same} of {len(pairs)}"
    )


def idle_use(process: psutil.Process) -> None:
    print(f"CPU use when idle: {process.cpu_percent(_IDLE_S):.2f}% of one core")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    bundle = parser.parse_args().bundle
    schema_gain(bundle)
    with running_server(bundle, "--no-record") as (url, process), connect(url) as client:
        with running_server(bundle, "--no-record") as (other, _), connect(other) as second:
            http_share(bundle, client, second)
        prefix_gain(bundle, client)
        idle_use(process)


if __name__ == "__main__":
    main()
