"""Camera frames of 640x480: edgespec beside llama.cpp, and its memory over many frames.

All are servers, timed by one client, and take turns. llama.cpp always cuts a frame into tiles, as
`--detail high` does. For five of them, set `size.longest_edge` to 1024 in the checkpoint's
preprocessor_config.json, and make the bundle and both GGUF files from that.
"""

import argparse
import base64
import contextlib
import io
import itertools
import random
import statistics
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
from matplotlib import cbook
from PIL import Image, ImageDraw, ImageOps

from benchmarks.llama_cpp import Peer, serving
from benchmarks.serving import connect, events, running_server

_SIZE = 640, 480
_QUESTIONS = (
    "Describe this image in detail.",
    "What do you see? List each object with its colour and its place.",
    "Explain this picture to someone who cannot see it.",
    "Write a detailed caption for this camera frame.",
)
_SECOND_QUESTION = "Is there a person in this picture?"
_COLOURS = ("red", "green", "blue", "yellow", "black", "orange", "purple")
# The two spell an image's borders a little differently.
_MOST_PROMPT_DIFFERENCE = 4
_WARM_UP_SHARE = 0.1


@dataclass(frozen=True)
class Timed:
    prompt_tokens: int
    first_s: float
    decoded: int
    decode_s: float


def frames() -> Iterator[str]:
    """As data URLs of JPEG files: crops of matplotlib's sample photograph, and drawn shapes."""
    chance = random.Random(0)
    path = cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)
    photograph = Image.open(path).convert("RGB")
    for index in itertools.count():
        if index % 2:
            frame = Image.new("RGB", _SIZE, "white")
            draw = ImageDraw.Draw(frame)
            for _ in range(3):
                x, y, side = chance.randrange(440), chance.randrange(280), chance.randint(80, 200)
                paint = chance.choice([draw.ellipse, draw.rectangle])
                paint((x, y, x + side, y + side), fill=chance.choice(_COLOURS))
        else:
            place = chance.random(), chance.random()
            frame = ImageOps.fit(photograph, _SIZE, bleed=chance.uniform(0, 0.2), centering=place)
        saved = io.BytesIO()
        frame.save(saved, "JPEG", quality=90)
        yield "data:image/jpeg;base64," + base64.b64encode(saved.getvalue()).decode()


def ask(client: httpx.Client, frame: str, question: str, tokens: int, detail: str) -> Timed:
    image = {"type": "image_url", "image_url": {"url": frame, "detail": detail}}
    messages = [{"role": "user", "content": [image, {"type": "text", "text": question}]}]
    body = {"messages": messages, "max_tokens": tokens, "temperature": 0}
    start, first, usage = time.perf_counter(), None, dict[str, int]()
    for event in events(client, body):
        if first is None and any(map(_has_begun, event.get("choices", ()))):
            first = time.perf_counter()
        usage = event.get("usage") or usage
    assert first
    decoded = max(usage["completion_tokens"] - 1, 0)
    return Timed(usage["prompt_tokens"], first - start, decoded, time.perf_counter() - first)


def _has_begun(choice: dict[str, Any]) -> bool:
    return bool(choice.get("delta", {}).get("content") or choice.get("finish_reason"))


def report_speed(arguments: argparse.Namespace) -> None:
    if not (arguments.gguf and arguments.mmproj):
        sys.exit("llama.cpp needs its files; give --gguf and --mmproj.")
    peer, tokens, detail = Peer.at(arguments.server), arguments.max_tokens, arguments.detail
    with contextlib.ExitStack() as stack:
        servers = {
            "edgespec": running_server(arguments.bundle, *_flags(arguments)),
            "edgespec, plain": running_server(
                arguments.bundle, *_flags(arguments), "--drafter=none"
            ),
            "llama.cpp": serving(peer, arguments, f"--mmproj {arguments.mmproj}"),
            "llama.cpp, n-grams": serving(
                peer, arguments, f"--mmproj {arguments.mmproj} {peer.speculation}"
            ),
        }
        clients = {
            name: stack.enter_context(connect(stack.enter_context(server)[0]))
            for name, server in servers.items()
        }
        runs: dict[str, list[Timed]] = {name: [] for name in clients}
        again = []
        # The first frame warms up.
        for index, frame in enumerate(itertools.islice(frames(), arguments.frames + 1)):
            question = _QUESTIONS[(index + index // 4) % len(_QUESTIONS)]
            for name, client in clients.items():
                runs[name].append(ask(client, frame, question, tokens if index else 2, detail))
            _check_prompts(runs["edgespec"][-1], runs["llama.cpp"][-1])
            again.append(ask(clients["edgespec"], frame, _SECOND_QUESTION, 1, detail).first_s)
    first = {name: statistics.median(t.first_s for t in own[1:]) for name, own in runs.items()}
    speed = {
        name: sum(t.decoded for t in own[1:]) / sum(t.decode_s for t in own[1:])
        for name, own in runs.items()
    }
    for name, own in runs.items():
        print(
            f"{name}: {own[-1].prompt_tokens} prompt tokens, first token after "
            f"{1000 * first[name]:.0f} ms, {speed[name]:.1f} tokens/s"
        )
    peers = [name for name in runs if name.startswith("llama.cpp")]
    ratios = {
        "first token / llama.cpp's best": first["edgespec"] / min(first[n] for n in peers),
        "tokens/s / llama.cpp's best": speed["edgespec"] / max(speed[n] for n in peers),
        "tokens/s / plain decoding's": speed["edgespec"] / speed["edgespec, plain"],
        "first token, second question / first": statistics.median(again[1:]) / first["edgespec"],
    }
    for name, ratio in ratios.items():
        print(f"{name}: {ratio:.2f}")


def _check_prompts(ours: Timed, theirs: Timed) -> None:
    if abs(ours.prompt_tokens - theirs.prompt_tokens) > _MOST_PROMPT_DIFFERENCE:
        sys.exit(
            f"The prompt has {ours.prompt_tokens} tokens here and {theirs.prompt_tokens} in "
            "llama.cpp; give an --mmproj that cuts as many tiles as --detail does."
        )


def report_memory(arguments: argparse.Namespace) -> None:
    count, resident = arguments.memory_frames, []
    with (
        running_server(arguments.bundle, *_flags(arguments)) as (url, process),
        connect(url) as client,
    ):
        for frame in itertools.islice(frames(), count):
            ask(client, frame, _SECOND_QUESTION, 4, arguments.detail)
            resident.append(process.memory_info().rss / 1e6)
    warm = resident[int(_WARM_UP_SHARE * count)]
    print(
        f"{count} frames: {warm:.1f} MB after the first {_WARM_UP_SHARE:.0%}, "
        f"{resident[-1]:.1f} MB at the end; growth: {resident[-1] / warm - 1:.2%}"
    )


def _flags(arguments: argparse.Namespace) -> list[str]:
    return ["--backend=cpu", f"--threads={arguments.threads}"]


def main() -> None:
    parts = {"speed": report_speed, "memory": report_memory}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--gguf", type=Path, help="The same language model, for llama.cpp.")
    parser.add_argument("--mmproj", type=Path, help="Its vision encoder.")
    parser.add_argument("--server", default="llama-server", help="One built for this CPU.")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--detail", default="high")
    parser.add_argument("--frames", type=int, default=8)
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--memory-frames", type=int, default=1000)
    arguments = parser.parse_args()
    parts[arguments.part](arguments)


if __name__ == "__main__":
    main()
