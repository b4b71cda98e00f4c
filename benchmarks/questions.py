"""The prompts that the benchmarks ask."""

import argparse
from pathlib import Path

from edgespec.bench import questions

NEW_TOKENS = 128
WARM_UP = "Say hello."
UNSEEN = Path(__file__).with_name("unseen.txt")

_PER_TASK = 8


def add_questions_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--unseen",
        dest="spec_bench",
        action="store_const",
        const=UNSEEN,
        help="Ask the dozen prompts of benchmarks/unseen.txt, on which nothing is tuned.",
    )
    parser.add_argument(
        "--spec-bench",
        type=Path,
        metavar="FILE",
        help="Spec-Bench's question.jsonl, of which every tenth question is asked. "
        "Default: benchmarks/prompts.txt",
    )


def read_questions(spec_bench: Path | None) -> list[str]:
    if spec_bench in (None, UNSEEN):
        asked = questions.read_questions(spec_bench or Path(__file__).with_name("prompts.txt"))
    else:
        asked = questions.select(questions.read_questions(spec_bench), _PER_TASK, 1)
    return [question.turns[0] for question in asked]
