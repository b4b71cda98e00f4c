"""Mixed requests from eight clients. Each whole answer must be plain decoding's."""

import argparse
import collections
import concurrent.futures
import contextlib
import random
import sys
import threading
import time
from pathlib import Path
from typing import Any

import httpx

import edgespec
from benchmarks.service import ROBOT_REQUESTS, ROBOT_SYSTEM
from benchmarks.serving import CHAT, connect, events, running_server

_CLIENTS, _CASES = 8, 120
_WARM_UP_SHARE = 0.1
_PATIENCE_S = 60.0
_KINDS = {"whole": 4, "streamed": 3, "left mid-stream": 1, "left at once": 1, "bad": 1}
_BAD_BODIES = (b"{", b"[" * 999, b'{"messages": []}', b'{"n": 2}', b'{"messages": "\xff"}')

Case = tuple[dict[str, Any], str]


def make_cases(bundle: Path) -> list[Case]:
    """Requests with their answers: greedy and seeded, free and under a schema, with six systems."""
    chance, cases = random.Random(0), []
    with edgespec.load(bundle, drafter="none", record=False) as model:
        for seed in range(_CASES):
            system = {"role": "system", "content": f"Unit {seed % 6}. {ROBOT_SYSTEM}"}
            messages = [system, {"role": "user", "content": chance.choice(ROBOT_REQUESTS)}]
            options: Any = {"max_tokens": chance.randint(2, 8), "seed": seed}
            options |= {"temperature": chance.choice([0, 0.8]), "frequency_penalty": seed % 5 / 4}
            schema = {"enum": ["go", f"stop {seed}"]} if seed % 4 == 0 else None
            text = model.generate(messages, schema=schema, **options).text
            form = {"type": "json_schema", "json_schema": {"schema": schema}} if schema else None
            cases.append(({"messages": messages, "response_format": form, **options}, text))
    return cases


def outcome_of(client: httpx.Client, kind: str, case: Case, chance: random.Random) -> str:
    """A request that is broken off leaves no answer to compare, so it is never `right`."""
    body, expected = case
    if kind == "whole":
        answer = client.post(CHAT, json=body).raise_for_status().json()
        return _verdict(answer["choices"][0]["message"]["content"] == expected)
    if kind == "streamed":
        deltas = [choice["delta"] for event in events(client, body) for choice in event["choices"]]
        return _verdict("".join(delta.get("content", "") for delta in deltas) == expected)
    if kind == "bad":
        return _verdict(client.post(CHAT, content=chance.choice(_BAD_BODIES)).status_code == 400)
    long = body | {"max_tokens": 200, "stream": True}
    if kind == "left mid-stream":
        with client.stream("POST", CHAT, json=long) as response:
            has_begun = response.is_success and next(response.iter_lines()).startswith("data: ")
        return "broken off" if has_begun else "wrong"
    with contextlib.suppress(httpx.ReadTimeout):
        client.post(CHAT, json=long, timeout=httpx.Timeout(60, read=0.005)).raise_for_status()
    return "broken off"


def _verdict(is_right: bool) -> str:
    return "right" if is_right else "wrong"


def requests_left(client: httpx.Client) -> int:
    """Waiting or being answered, once the server has had time to notice who has gone."""
    deadline = time.monotonic() + _PATIENCE_S
    while True:
        health = client.get("/health").json()
        left: int = health["waiting"] + health["busy"]
        if not left or time.monotonic() > deadline:
            return left
        time.sleep(0.05)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--requests", type=int, default=5000)
    arguments = parser.parse_args()
    cases, own = make_cases(arguments.bundle), threading.local()
    with running_server(arguments.bundle) as (url, process), contextlib.ExitStack() as clients:

        def ask(number: int) -> tuple[str, str]:
            chance = random.Random(number)
            (kind,) = chance.choices(list(_KINDS), list(_KINDS.values()))
            own.client = getattr(own, "client", None) or clients.enter_context(connect(url))
            try:
                return kind, outcome_of(own.client, kind, chance.choice(cases), chance)
            except httpx.HTTPError:
                return kind, "lost"

        warm = round(_WARM_UP_SHARE * arguments.requests)
        with concurrent.futures.ThreadPoolExecutor(_CLIENTS) as pool:
            outcomes = collections.Counter(pool.map(ask, range(warm)))
            before = process.memory_info().rss
            outcomes.update(pool.map(ask, range(warm, arguments.requests)))
        left = requests_left(clients.enter_context(connect(url)))
        after = process.memory_info().rss
    for (kind, outcome), count in sorted(outcomes.items()):
        print(f"{kind}: {count} {outcome}")
    print(f"memory: {before / 1e6:.1f} MB after {warm} requests, then {after / before - 1:+.2%}")
    print(f"left in the queue: {left}")
    if any(outcome in ("lost", "wrong") for _, outcome in outcomes):
        sys.exit("Some requests were lost or wrong.")
    if left:
        sys.exit("The queue did not empty.")


if __name__ == "__main__":
    main()
