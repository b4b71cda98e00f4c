"""The prompts that the benchmarks ask."""

import argparse
import json
from pathlib import Path

NEW_TOKENS = 128
WARM_UP = "Say hello."

_SPEC_BENCH_TASKS = 6


def add_questions_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--spec-bench",
        type=Path,
        metavar="FILE",
        help="Spec-Bench's question.jsonl, of which every tenth question is asked. "
        "Default: benchmarks/prompts.txt",
    )


def read_questions(spec_bench: Path | None) -> list[str]:
    if spec_bench is None:
        return Path(__file__).with_name("prompts.txt").read_text("utf-8").splitlines()
    lines = [line for line in spec_bench.read_text("utf-8-sig").split("\n") if line.strip()]
    first_turns = [json.loads(line)["turns"][0] for line in lines[::10]]
    # The file lists task after task. They take turns here, or a drafter would learn each in a row.
    per_task = max(1, len(first_turns) // _SPEC_BENCH_TASKS)
    return [turn for start in range(per_task) for turn in first_turns[start::per_task]]
