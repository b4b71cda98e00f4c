"""What Cactus gains in accepted tokens, and what it costs the text. Nothing here is timed."""

import argparse
import contextlib
import statistics
from pathlib import Path

from benchmarks.pooled import tokens_per_step
from benchmarks.questions import NEW_TOKENS, add_questions_flag, read_questions
from edgespec.bench.turn import ends_in_a_loop
from edgespec.drafters.select import DEFAULT_DRAFTER
from edgespec.load_options import LoadOptions
from edgespec.loading import open_factory

_ROWS = 8
_TEMPERATURE = 0.8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--deltas", type=float, nargs="+", default=[0, 0.1, 0.5, 1])
    parser.add_argument("--questions", type=int, metavar="N", help="Ask only the first N.")
    add_questions_flag(parser)
    arguments = parser.parse_args()
    questions = read_questions(arguments.spec_bench)[: arguments.questions]
    with contextlib.closing(open_factory(arguments.bundle, LoadOptions(record=False))) as factory:
        for delta in arguments.deltas:
            results, scores = [], []
            for seed, question in enumerate(questions):
                # Cactus carries no state between requests, so exact sampling may not either.
                model = factory.model(DEFAULT_DRAFTER, _ROWS)
                result = model.generate(
                    question,
                    max_tokens=NEW_TOKENS,
                    temperature=_TEMPERATURE,
                    seed=seed,
                    cactus_delta=delta,
                    logprobs=0,
                )
                results.append(result)
                scores += [token.logprob for token in result.logprobs or ()]
            accepted = tokens_per_step(results)
            looping = statistics.fmean(ends_in_a_loop(r.token_ids) for r in results)
            print(
                f"delta {delta:g}: {accepted:.2f} tokens per step, {looping:.0%} loop, "
                f"mean log-probability {statistics.fmean(scores):.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
