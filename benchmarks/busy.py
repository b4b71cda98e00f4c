"""All threads against one, while other programs keep some cores busy. The two take turns."""

import argparse
import contextlib
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import edgespec
from benchmarks.pooled import decode_speed
from benchmarks.questions import NEW_TOKENS, WARM_UP, add_questions_flag, read_questions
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
    results: dict[int, list[edgespec.Result]] = {threads: [] for threads in models}
    cpu_seconds = dict.fromkeys(models, 0.0)
    for index, question in enumerate(questions):
        for threads in sorted(models, reverse=bool(index % 2)):
            start = time.process_time()
            answer = models[threads].generate(question, max_tokens=NEW_TOKENS, temperature=0)
            cpu_seconds[threads] += time.process_time() - start
            results[threads].append(answer)
    for threads, answers in results.items():
        tokens = sum(len(answer.token_ids) for answer in answers)
        print(
            f"{threads} threads: {decode_speed(answers):.1f} tokens/s, "
            f"{1e3 * cpu_seconds[threads] / tokens:.1f} CPU ms per token, with its prompt"
        )
    one, many = results.values()
    same = sum(a.token_ids == b.token_ids for a, b in zip(one, many, strict=True))
    ratio = decode_speed(many) / decode_speed(one)
    print(f"all / one: {ratio:.2f}; identical answers: {same} of {len(questions)}")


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
