"""The prompts that the benchmarks ask."""

import argparse
from pathlib import Path

from edgespec.bench import questions

NEW_TOKENS = 128
WARM_UP = "Say hello."

_PER_TASK = 8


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
        asked = questions.read_questions(Path(__file__).with_name("prompts.txt"))
    else:
        asked = questions.select(questions.read_questions(spec_bench), _PER_TASK, 1)
    return [question.turns[0] for question in asked]
