"""Texts per second and cosines, against sentence-transformers on the same CPU.

It needs `pip install sentence-transformers`. The two take turns, on model-written texts.
"""

import argparse
import importlib
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import edgespec
from edgespec.bundle.embedding_bundle import EmbeddingBundle
from edgespec.priming.dialogues import DIALOGUES

# Lets the threads of the one that ran last stop spinning.
_PAUSE_S = 0.05


def workloads(count: int) -> dict[str, list[list[str]]]:
    """Each is a list of calls."""
    dialogues = [json.loads(line) for line in DIALOGUES.read_text("utf-8").splitlines()]
    questions = [turns[0] for turns in dialogues if len(turns[0]) < 200][:count]
    passages = [turns[1][:1000] for turns in dialogues if len(turns[1]) > 300][: -(-count // 8)]
    return {
        "questions, one at a time": [[text] for text in questions[: -(-count // 4)]],
        "questions, in one call": [questions],
        "passages, in one call": [passages],
    }


def compare(bundle: Path, model: str | None, count: int, rounds: int, threads: int) -> None:
    manifest = EmbeddingBundle(bundle).manifest
    importlib.import_module("torch").set_num_threads(threads)
    library = importlib.import_module("sentence_transformers")
    baseline = library.SentenceTransformer(model or manifest.source.model, device="cpu")
    print(f"{manifest.source.model}, {manifest.weights}, {threads} threads")
    with edgespec.load_embedder(bundle, backend="cpu", threads=threads) as ours:
        engines: list[Callable[[list[str]], Any]] = [
            lambda texts: ours.embed(texts, truncate=True),
            lambda texts: baseline.encode(texts, show_progress_bar=False),
        ]
        for name, calls in workloads(count).items():
            # This pass is also the warm-up.
            a, b = (np.concatenate([embed(texts) for texts in calls]) for embed in engines)
            cosines = (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)
            rates: tuple[list[float], list[float]] = [], []
            for turn in range(rounds):
                for index in (turn % 2, 1 - turn % 2):
                    rates[index].append(len(a) / _seconds(engines[index], calls))
            ratios = np.divide(*rates)
            print(
                f"  {len(a)} {name}: {statistics.median(rates[0]):.0f} against "
                f"{statistics.median(rates[1]):.0f} texts/s, ratio {np.median(ratios):.2f} "
                f"({ratios.min():.2f} to {ratios.max():.2f}); cosine {cosines.mean():.5f}, "
                f"least {cosines.min():.5f}"
            )


def _seconds(embed: Callable[[list[str]], Any], calls: list[list[str]]) -> float:
    time.sleep(_PAUSE_S)
    start = time.perf_counter()
    for texts in calls:
        embed(texts)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundles", type=Path, nargs="+")
    parser.add_argument("--model", help="What the bundles came from, if that is not on the Hub.")
    parser.add_argument("--texts", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=2)
    given = parser.parse_args()
    for bundle in given.bundles:
        compare(bundle, given.model, given.texts, given.rounds, given.threads)


if __name__ == "__main__":
    main()
