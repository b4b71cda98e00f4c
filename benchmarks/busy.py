"""All threads against one, while other programs keep some cores busy. The two take turns."""

import argparse
import contextlib
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import edgespec
from benchmarks.pooled import decode_speed
from benchmarks.questions import NEW_TOKENS, WARM_UP, add_questions_flag, read_questions
from benchmarks.turns import answer_in_turns, identical_answers
from edgespec.device.host import default_threads
from edgespec.drafters.select import DEFAULT_DRAFTER


@contextlib.contextmanager
def busy_core() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def compare(models: dict[int, edgespec.Model], questions: list[str]) -> None:
    tallies = answer_in_turns(models, questions, max_tokens=NEW_TOKENS)
    for threads, tally in tallies.items():
        tokens = sum(len(answer.token_ids) for answer in tally.results)
        print(
            f"{threads} threads: {decode_speed(tally.results):.1f} tokens/s, "
            f"{1e3 * tally.cpu_seconds / tokens:.1f} CPU ms per token, with its prompt"
        )
    one, many = tallies.values()
    ratio = decode_speed(many.results) / decode_speed(one.results)
    print(f"all / one: {ratio:.2f}; {identical_answers(one, many)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--threads", type=int, default=max(2, default_threads()))
    parser.add_argument("--busy", type=int, default=1, metavar="CORES")
    parser.add_argument("--drafter", default=DEFAULT_DRAFTER)
    parser.add_argument("--questions", type=int, metavar="N", help="Ask only the first N.")
    add_questions_flag(parser)
    arguments = parser.parse_args()
    with contextlib.ExitStack() as stack:
        models = {}
        for threads in (1, arguments.threads):
            model = edgespec.load(
                arguments.bundle,
                backend="cpu",
                threads=threads,
                drafter=arguments.drafter,
                record=False,
            )
            models[threads] = stack.enter_context(model)
            model.generate(WARM_UP, max_tokens=8)
        for _ in range(arguments.busy):
            stack.enter_context(busy_core())
        compare(models, read_questions(arguments.spec_bench)[: arguments.questions])


if __name__ == "__main__":
    main()
