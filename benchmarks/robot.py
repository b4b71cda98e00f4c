"""What a robot or a kiosk waits for: urgent requests, long chats, and the first visitor."""

import argparse
import contextlib
import itertools
import json
import random
import statistics
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx

from benchmarks.questions import read_questions
from benchmarks.service import ROBOT_REQUESTS
from benchmarks.serving import connect, events, running_server
from edgespec.opening import open_bundle, open_tokenizer

_SYSTEM = "You are a household robot. Answer in a few words."
_ALARMS = ("Stop! There is a child in your way.", "Halt, the stairs are ahead!", "Wait, back off!")
_SHORT_TOKENS, _CHAT_TOKENS, _CHAT_CONTEXT = 12, 5, 1024
_TURNS_PER_NEW_CHAT = 5

Body = dict[str, Any]


@dataclass(frozen=True)
class Answer:
    text: str
    sent_at: float
    first_at: float
    last_at: float
    figures: dict[str, Any]

    @property
    def first_token_s(self) -> float:
        return self.first_at - self.sent_at


def ask(client: httpx.Client, body: Body, begun: list[float] | None = None) -> Answer:
    """The time of each event is added to `begun`."""
    figures: Body = {}
    sent_at, times, text = time.perf_counter(), [] if begun is None else begun, ""
    for event in events(client, body):
        times.append(time.perf_counter())
        text += "".join(choice["delta"].get("content", "") for choice in event["choices"])
        figures = event.get("edgespec", figures)
    return Answer(text, sent_at, times[0], times[-1], figures)


def chat(question: str, system: str = _SYSTEM, **fields: object) -> Body:
    turns = [{"role": "system", "content": system}, {"role": "user", "content": question}]
    return {"messages": turns, "temperature": 0, **fields}


class Bench:
    def __init__(self, bundle: Path, flags: list[str]) -> None:
        self._bundle, self._flags = bundle, ["--no-record", *flags]
        opened = open_bundle(bundle)
        self._tokenizer = open_tokenizer(opened)
        self._endless: Body = {"logit_bias": dict.fromkeys(map(str, opened.manifest.end_ids), -100)}
        self._chance, self._numbers = random.Random(0), itertools.count()

    @contextlib.contextmanager
    def serving(self, *flags: str) -> Iterator[httpx.Client]:
        with running_server(self._bundle, *self._flags, *flags) as (url, _), connect(url) as client:
            yield client

    def filler(self, tokens: int) -> str:
        text = " ".join(read_questions(None))
        ids = self._tokenizer.encode(text)
        return self._tokenizer.decode(list(itertools.islice(itertools.cycle(ids), tokens)))

    def urgent(self, client: httpx.Client) -> Answer:
        """Its system prompt is cached, which is the idle server's best case. Its words are new."""
        number = next(self._numbers)
        words = f"{number}: {_ALARMS[number % len(_ALARMS)]}"
        return ask(client, chat(words, max_tokens=1, priority=-1))

    def urgent_during(
        self, client: httpx.Client, label: str, body: Body, pause_s: float, rounds: int
    ) -> list[str]:
        """Returns the texts of the interrupted answers."""
        idle, busy, texts = [], [], []
        for number in range(rounds):
            with ThreadPoolExecutor(1) as pool:
                long = pool.submit(ask, client, body | {"user": f"{label} {number}"})
                urgent = []
                while not long.done():
                    time.sleep(pause_s * self._chance.uniform(0.5, 1.5))
                    urgent.append(self.urgent(client))
            texts.append((answer := long.result()).text)
            start, end = answer.first_at, answer.last_at
            start, end = (answer.sent_at, start) if "prefill" in label else (start, end)
            busy += [u.first_token_s for u in urgent if start < u.sent_at < end]
            idle += [self.urgent(client).first_token_s for _ in urgent]
        if busy:
            slow, fast = statistics.median(busy), statistics.median(idle)
            print(
                f"urgent first token during {label}: median {slow:.3f} s of {len(busy)}, worst "
                f"{max(busy):.3f} s; idle {fast:.3f} s; ratio {slow / fast:.2f}"
            )
        return texts

    def urgent_requests(self, answer_tokens: int, prompt_tokens: int) -> None:
        with self.serving(f"--context={max(answer_tokens, prompt_tokens) + 512}") as client:
            self.urgent(client)
            story = chat("Tell a long story.", max_tokens=answer_tokens, **self._endless)
            self.urgent_during(client, "a long answer", story | {"temperature": 0.7}, 0.3, 6)
            long = chat(self.filler(prompt_tokens), max_tokens=_SHORT_TOKENS)
            texts = self.urgent_during(client, f"a prefill of {prompt_tokens}", long, 0.4, 1)
            is_same = texts == [ask(client, long | {"user": "undisturbed"}).text]
            print(f"the answer after that prefill is {'the same' if is_same else 'DIFFERENT'}")

    def interrupted_answers(self, count: int) -> None:
        """Only those count that end after the urgent request's first token."""
        interrupted = different = tried = 0
        with self.serving() as client, ThreadPoolExecutor(1) as pool:
            while interrupted < count and tried < 2 * count:
                question = ROBOT_REQUESTS[(tried := tried + 1) % len(ROBOT_REQUESTS)]
                options: Body = {"max_tokens": _SHORT_TOKENS, "temperature": 1, "seed": tried}
                body, times = chat(question, **options, **self._endless), list[float]()
                pending = pool.submit(ask, client, body, times)
                while not (times or pending.done()):
                    time.sleep(0.002)
                if self.urgent(client).first_at < (answer := pending.result()).last_at:
                    interrupted += 1
                    different += answer.text != ask(client, body | {"user": "undisturbed"}).text
        print(
            f"interrupted answers that differ from undisturbed ones: {different} of {interrupted}"
        )

    def long_chat(self, turns: int) -> None:
        """The client sends its whole history every time. New chats on another server take turns."""

        def talk(client: httpx.Client, count: int, first: int) -> Iterator[Answer]:
            messages = [{"role": "system", "content": _SYSTEM}]
            for turn in range(first, first + count):
                question = ROBOT_REQUESTS[turn % len(ROBOT_REQUESTS)]
                messages.append({"role": "user", "content": question})
                options = {"max_tokens": _CHAT_TOKENS, "temperature": 0, "truncation": "auto"}
                with contextlib.suppress(httpx.HTTPStatusError):
                    yield (answer := ask(client, {"messages": messages} | options))
                    messages.append({"role": "assistant", "content": answer.text})

        answers, second, flag = [], [], f"--context={_CHAT_CONTEXT}"
        with self.serving(flag) as client, self.serving(flag, "--prefix-cache-mb=0") as other:
            for turn, answer in enumerate(talk(client, turns, 0)):
                answers.append(answer)
                if turn % _TURNS_PER_NEW_CHAT == 0:
                    second.append([*talk(other, 2, turn)][1].first_token_s)
        seconds = [answer.first_token_s for answer in answers]
        usual, early = statistics.median(seconds), statistics.median(second)
        cuts = len({answer.figures["dropped_messages"] for answer in answers}) - 1
        print(
            f"{turns} turns in a context of {_CHAT_CONTEXT}: {turns - len(answers)} errors, {cuts} "
            f"cuts; first token: median {usual:.3f} s, worst {max(seconds):.3f} s, turn 2 "
            f"{early:.3f} s; ratio {usual / early:.2f}"
        )

    def first_visitor(self, system_tokens: int) -> None:
        system = self.filler(system_tokens)

        def after_a_start(*flags: str) -> float:
            with self.serving(*flags) as client:
                return ask(client, chat(ROBOT_REQUESTS[0], system, max_tokens=1)).first_token_s

        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "warm.json")).write_text(json.dumps({"system": system}))
            warm = after_a_start(f"--warm-prompts={path}")
        cold, whole = after_a_start(), after_a_start("--prefill-chunk=512")
        print(
            f"first token after a start, system prompt of {system_tokens}: warmed {warm:.3f} s, "
            f"not {cold:.3f} s; ratio {warm / cold:.3f}\n"
            f"not warmed, in the backend's longest chunks: {whole:.3f} s; "
            f"the default's short ones take {cold / whole:.2f} times that"
        )


def main() -> None:
    parts = ("urgent", "interrupted", "chat", "warm")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--scale", type=float, default=1.0, help="of all sizes, for a trial")
    parser.add_argument("--threads", type=int)
    given = parser.parse_args()
    bench = Bench(given.bundle, [f"--threads={given.threads}"] if given.threads else [])

    def scaled(size: int) -> int:
        return max(round(size * given.scale), 1)

    if "urgent" in given.only:
        bench.urgent_requests(scaled(400), scaled(3000))
    if "interrupted" in given.only:
        bench.interrupted_answers(scaled(200))
    if "chat" in given.only:
        bench.long_chat(scaled(500))
    if "warm" in given.only:
        bench.first_visitor(scaled(1000))


if __name__ == "__main__":
    main()
