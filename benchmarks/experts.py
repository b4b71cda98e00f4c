"""What skipping experts gains on the CPU. Whatever is compared takes turns within one run."""

import argparse
import contextlib
import functools
import statistics
from pathlib import Path
from typing import Any

import edgespec
from benchmarks.pooled import decode_speed, tokens_per_step
from benchmarks.questions import NEW_TOKENS, WARM_UP, add_questions_flag, read_questions
from benchmarks.turns import Tally, answer_in_turns, identical_answers
from edgespec.bundle.graph import Graph
from edgespec.bundle.ops import Head, Linear, SparseExperts
from edgespec.bundle.reader import Bundle
from edgespec.device.host import device_name

_UNION_ROWS = (1, 2, 4, 8, 16)
# Long enough that the other models' threads, which spin for a moment, do not count.
_TURN_TOKENS = 32


def routed_fraction(graph: Graph) -> float:
    """Of the weights that a dense step reads, counted alike whatever their precision."""
    sparse = [op for op in graph.operators if isinstance(op, SparseExperts)]
    others = [op.weight for op in graph.operators if isinstance(op, Linear | Head)]
    routed = sum(m.outputs * m.inputs for op in sparse for m in (op.up, op.down))
    rest = sum(m.outputs * m.inputs for m in [*others, *(op.router for op in sparse)])
    return routed / (routed + rest)


def compare(
    bundle: Bundle, settings: dict[Any, dict[str, Any]], questions: list[str], tokens: int
) -> dict[Any, Tally]:
    load = functools.partial(edgespec.load, bundle.path, backend="cpu", record=False)
    raw = bundle.read_chat_template() is None
    with contextlib.ExitStack() as stack:
        models = {name: stack.enter_context(load(**given)) for name, given in settings.items()}
        for model in models.values():
            model.generate(WARM_UP, max_tokens=8, raw=raw, temperature=0)
        return answer_in_turns(
            models, questions, turn_tokens=_TURN_TOKENS, max_tokens=tokens, raw=raw
        )


def share(answers: list[edgespec.Result]) -> float:
    return statistics.fmean(r.expert_share or 0 for r in answers for _ in range(r.steps))


def report_pair(tallies: dict[str, Tally]) -> float:
    for name, tally in tallies.items():
        answers = tally.results
        accepted = tokens_per_step(answers)
        print(
            f"{name}: {decode_speed(answers):.1f} tokens/s, {accepted:.2f} per step, "
            f"{share(answers):.1%} of the experts read"
        )
    (first, ours), (second, baseline) = tallies.items()
    ratio = decode_speed(ours.results) / decode_speed(baseline.results)
    print(f"{first} / {second}: {ratio:.3f}; {identical_answers(ours, baseline)}")
    return ratio


def main() -> None:
    parts = ["dense", "union"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--only", choices=parts, nargs="+", default=parts)
    parser.add_argument("--max-tokens", type=int, default=NEW_TOKENS)
    parser.add_argument("--questions", type=int, metavar="N", help="Ask only the first N.")
    add_questions_flag(parser)
    arguments = parser.parse_args()

    bundle = Bundle(arguments.bundle)
    fraction = routed_fraction(bundle.read_graph())
    if not fraction:
        parser.error(f"{arguments.bundle} has no experts; give a bundle of a sparse model")
    print(f"{bundle.manifest.source.model}, {bundle.manifest.weights}, on {device_name()}")
    questions = read_questions(arguments.spec_bench)[: arguments.questions]
    run = functools.partial(compare, bundle, questions=questions, tokens=arguments.max_tokens)
    plain: dict[str, Any] = {"drafter": "none"}
    if "dense" in arguments.only:
        tallies = run({"sparse": plain, "dense": plain | {"dense_experts": True}})
        ratio = report_pair(tallies)
        ceiling = 1 / (1 - (1 - share(tallies["sparse"].results)) * fraction)
        print(f"routed experts: {fraction:.1%} of the weights read")
        print(f"ceiling at that share: {ceiling:.2f}, of which {ratio / ceiling:.0%} is reached")
    if "union" in arguments.only:
        for rows in _UNION_ROWS:
            (tally,) = run({rows: {"drafter": "racer", "tree_size": rows}}).values()
            print(f"union at {rows} rows: {share(tally.results):.1%} of the experts")


if __name__ == "__main__":
    main()
