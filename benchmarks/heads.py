"""The default drafter with each draft head, beside itself without one and beside plain decoding."""

import argparse
import contextlib
from pathlib import Path

import edgespec
from benchmarks.pooled import decode_speed, tokens_per_step
from benchmarks.questions import NEW_TOKENS, WARM_UP, add_questions_flag, read_questions
from benchmarks.turns import answer_in_turns, identical_answers

_TURN_TOKENS = 32


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("heads", type=Path, nargs="+")
    parser.add_argument("--alone", metavar="DRAFTER", help="Also the first head, with this one.")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--questions", type=int, metavar="N", help="Ask only the first N.")
    add_questions_flag(parser)
    arguments = parser.parse_args()
    choices: dict[str, tuple[str | None, Path | None]] = {"none": ("none", None)}
    choices["racer-adaptive"] = None, None
    choices |= {f"merged with {head.name}": (None, head) for head in arguments.heads}
    if arguments.alone:
        choices[arguments.alone] = arguments.alone, arguments.heads[0]
    with contextlib.ExitStack() as stack:
        models = {
            name: stack.enter_context(
                edgespec.load(
                    arguments.bundle,
                    drafter=drafter,
                    draft_head=head,
                    threads=arguments.threads,
                    record=False,
                )
            )
            for name, (drafter, head) in choices.items()
        }
        answer_in_turns(models, [WARM_UP], max_tokens=8)
        questions = read_questions(arguments.spec_bench)[: arguments.questions]
        tallies = answer_in_turns(
            models, questions, turn_tokens=_TURN_TOKENS, max_tokens=NEW_TOKENS
        )
    usual = tallies["racer-adaptive"].results
    for name, tally in tallies.items():
        speed = decode_speed(tally.results)
        wait, usual_wait = (
            sum(r.ttft_s or 0 for r in results) for results in (tally.results, usual)
        )
        print(
            f"{name}: {speed:.1f} tokens/s, {speed / decode_speed(usual):.3f} of racer-adaptive's; "
            f"{tokens_per_step(tally.results):.3f} tokens per step; "
            f"first token {wait / usual_wait:.3f}; {identical_answers(tally, tallies['none'])}"
        )


if __name__ == "__main__":
    main()
