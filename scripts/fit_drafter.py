"""Fits the weights that racer-adaptive starts with, on this project's own prompts alone."""

import argparse
import contextlib
import json
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import edgespec
from benchmarks.pooled import tokens_per_step
from benchmarks.questions import NEW_TOKENS, read_questions
from edgespec.bench import questions
from edgespec.bundle.reader import Bundle
from edgespec.drafters.adaptive import STARTING_WEIGHTS, AdaptiveRacer
from edgespec.drafters.prior import Prior
from edgespec.native.binding import CHANCE_WEIGHTS

_ROWS = 8
_TEMPERATURE = 0.8


def own_prompts() -> list[str]:
    built_in = questions.select(questions.read_questions(None), None, None)
    return [question.turns[0] for question in built_in] + read_questions(None)


def fit(
    bundle: Path, weights: NDArray[np.float32], temperature: float, prompts: list[str]
) -> NDArray[np.float32]:
    """One pass, from empty tables, so that no prompt is ever met twice."""
    drafter = AdaptiveRacer(Bundle(bundle).manifest.sizes.vocab_size, Prior(weights))
    with contextlib.closing(
        edgespec.load(bundle, drafter=drafter, tree_size=_ROWS, record=False)
    ) as model:
        results = [
            model.generate(p, max_tokens=NEW_TOKENS, temperature=temperature, seed=1)
            for p in prompts
        ]
    accepted = tokens_per_step(results)
    print(f"{bundle.name}, temperature {temperature}: {accepted:.3f} tokens per step", flush=True)
    return drafter.weights()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundles", type=Path, nargs="+")
    parser.add_argument("--output", type=Path, default=STARTING_WEIGHTS)
    arguments = parser.parse_args()
    weights, prompts = np.zeros(CHANCE_WEIGHTS, np.float32), own_prompts()
    for bundle in arguments.bundles:
        weights = fit(bundle, weights, 0, prompts)
        prompts.reverse()
    weights[1] = weights[0]
    weights = fit(arguments.bundles[-1], weights, _TEMPERATURE, prompts)
    hundredths = np.rint(100 * weights).astype(int).tolist()
    arguments.output.write_text(json.dumps(hundredths, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
