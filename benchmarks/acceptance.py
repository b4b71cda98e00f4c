"""A drafter's mean accepted tokens per step, at fixed tree sizes. Nothing here is timed."""

import argparse
import functools
from pathlib import Path

import edgespec
from benchmarks.pooled import tokens_per_step
from benchmarks.questions import NEW_TOKENS, add_questions_flag, read_questions
from edgespec.bundle.reader import Bundle
from edgespec.drafters.adaptive import AdaptiveRacer
from edgespec.drafters.select import DEFAULT_DRAFTER
from edgespec.load_options import DrafterChoice


def mean_accepted(
    bundle: Path, questions: list[str], drafter: DrafterChoice, rows: int, head: Path | None = None
) -> float:
    """Greedy, from a fresh start, with the drafter's state kept from question to question."""
    with edgespec.load(
        bundle, drafter=drafter, tree_size=rows, draft_head=head, record=False
    ) as model:
        results = [model.generate(q, max_tokens=NEW_TOKENS, temperature=0) for q in questions]
    return tokens_per_step(results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--rows", type=int, nargs="+", default=[8, 16, 64])
    parser.add_argument("--drafter", default=DEFAULT_DRAFTER)
    parser.add_argument("--draft-head", type=Path)
    parser.add_argument("--questions", type=int, metavar="N", help="Ask only the first N.")
    parser.add_argument("--without-prior", action="store_true", help="For the default drafter.")
    add_questions_flag(parser)
    arguments = parser.parse_args()
    questions = read_questions(arguments.spec_bench)[: arguments.questions]
    drafter = arguments.drafter
    if arguments.without_prior:
        vocab_size = Bundle(arguments.bundle).manifest.sizes.vocab_size
        drafter = functools.partial(AdaptiveRacer, vocab_size)
    for rows in arguments.rows:
        accepted = mean_accepted(arguments.bundle, questions, drafter, rows, arguments.draft_head)
        print(f"{rows:2} rows: {accepted:.3f}", flush=True)


if __name__ == "__main__":
    main()
