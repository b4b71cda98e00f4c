"""Fits the weights that racer-merged starts with, on this project's own prompts alone."""

import argparse
import contextlib
import json
from pathlib import Path

import numpy as np

from benchmarks.pooled import tokens_per_step
from benchmarks.questions import NEW_TOKENS
from edgespec.drafters.merged import MERGING_WEIGHTS, MergedRacer, starting_merging_weights
from edgespec.drafters.select import make_drafter
from edgespec.load_options import LoadOptions
from edgespec.loading import open_factory
from scripts.fit_drafter import own_prompts

_ROWS = 12
_TEMPERATURES = 0, 0.8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("head", type=Path)
    parser.add_argument("--output", type=Path, default=MERGING_WEIGHTS)
    arguments = parser.parse_args()
    options, weights = (
        LoadOptions(draft_head=arguments.head, record=False),
        starting_merging_weights().copy(),
    )
    with contextlib.closing(open_factory(arguments.bundle, options)) as factory:
        for index, temperature in enumerate(_TEMPERATURES):
            drafter = make_drafter(MergedRacer.name, factory.resources)
            assert isinstance(drafter, MergedRacer)
            model, results, snapshots = factory.model(drafter, _ROWS), [], []
            for prompt in own_prompts():
                results.append(
                    model.generate(prompt, max_tokens=NEW_TOKENS, temperature=temperature, seed=1)
                )
                snapshots.append(drafter.merging_weights()[index])
            # The mean of the later ones has less of the last texts' noise.
            weights[index] = np.mean(snapshots[len(snapshots) // 2 :], axis=0)
            print(f"temperature {temperature}: {tokens_per_step(results):.3f} tokens per step")
    hundredths = np.rint(100 * weights).astype(int).tolist()
    arguments.output.write_text(json.dumps(hundredths, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
