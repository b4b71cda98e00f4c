"""A drafter's mean accepted tokens per step, at fixed tree sizes. Nothing here is timed."""

import argparse
from pathlib import Path

import edgespec
from benchmarks.pooled import tokens_per_step
from benchmarks.questions import NEW_TOKENS, add_questions_flag, read_questions
from edgespec.drafters.select import DEFAULT_DRAFTER


def mean_accepted(bundle: Path, questions: list[str], drafter: str, rows: int) -> float:
    """Greedy, from a cold start, with the drafter's state kept from question to question."""
    with edgespec.load(bundle, drafter=drafter, tree_size=rows, record=False) as model:
        results = [model.generate(q, max_tokens=NEW_TOKENS, temperature=0) for q in questions]
    return tokens_per_step(results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--rows", type=int, nargs="+", default=[8, 16, 64])
    parser.add_argument("--drafter", default=DEFAULT_DRAFTER)
    parser.add_argument("--questions", type=int, metavar="N", help="Ask only the first N.")
    add_questions_flag(parser)
    arguments = parser.parse_args()
    questions = read_questions(arguments.spec_bench)[: arguments.questions]
    for rows in arguments.rows:
        accepted = mean_accepted(arguments.bundle, questions, arguments.drafter, rows)
        print(f"{rows:2} rows: {accepted:.3f}", flush=True)


if __name__ == "__main__":
    main()
