"""The memory that `edgespec info` expects, over the measured peak of `edgespec run`."""

import argparse
from pathlib import Path

from benchmarks.speed import run_command
from edgespec import export_cache
from edgespec.bundle.reader import Bundle
from edgespec.priming.dialogues import DIALOGUES
from edgespec.sizing.report import report_on, report_on_bundle
from edgespec.text.tokenizer import Tokenizer

_ANSWER_TOKENS = 32
_MOST_CHARACTERS_PER_TOKEN = 10


def peak_bytes(bundle: Bundle, context: int, threads: int) -> int:
    """The prompt is varied text, so that the drafter's tables are touched as in real use."""
    tokenizer = Tokenizer(bundle.read_tokenizer())
    text = DIALOGUES.read_text("utf-8")[: _MOST_CHARACTERS_PER_TOKEN * context]
    prompt = tokenizer.decode(tokenizer.encode(text)[: context - _ANSWER_TOKENS])
    return run_command(bundle.path, threads, prompt, "--raw", f"--context={context}")[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundles", type=Path, nargs="+")
    parser.add_argument("--contexts", type=int, nargs="+", default=[1024, 4096])
    parser.add_argument("--model", help="What the bundles came from, if that is not on the Hub.")
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()

    # All are measured before torch is imported, because a child's peak starts at its parent's.
    peaks = {}
    for bundle in map(Bundle, arguments.bundles):
        # The first start may build.
        run_command(bundle.path, arguments.threads, "Hello", "--raw", "--max-tokens=1")
        peaks[bundle] = {n: peak_bytes(bundle, n, arguments.threads) for n in arguments.contexts}

    print("| Model | Weights | Context | Peak, MB | From the bundle | From the config |")
    print("|---|---|---|---|---|---|")
    for bundle, by_context in peaks.items():
        name, weights = bundle.manifest.source.model, bundle.manifest.weights
        outline = export_cache.outline(arguments.model or name, weights)
        for context, peak in by_context.items():
            reports = report_on_bundle(bundle, context, None), report_on(outline, context, None)
            ratios = " | ".join(f"{report.memory.memory_bytes / peak:.2f}" for report in reports)
            print(f"| {Path(name).name} | {weights} | {context} | {peak / 1e6:.0f} | {ratios} |")


if __name__ == "__main__":
    main()
