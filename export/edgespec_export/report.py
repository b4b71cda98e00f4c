"""What became of each matrix of a quantised checkpoint, in a few lines."""

import collections
import itertools
import re
from collections.abc import Mapping, Sequence

from edgespec_export.copying import Outcome


def describe_outcomes(outcomes: Mapping[str, Outcome]) -> str:
    """Matrices of one kind that fared alike share a line."""
    layers: dict[tuple[str, ...], list[int]] = collections.defaultdict(list)
    for name, outcome in outcomes.items():
        match = re.fullmatch(r"(?:(\d+)\.)?(.*)", name)
        assert match
        row = (match[2], outcome.stored_as, outcome.scheme.name, outcome.fidelity)
        layers[row] += [int(match[1])] if match[1] else []
    kinds = [row[0] for row in layers]
    rows: list[tuple[str, ...]] = [("Matrix", "From", "To", "Result", "Layers")]
    rows += [
        (*row, _ranges(layers[row])) for row in sorted(layers, key=lambda r: kinds.index(r[0]))
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    counts = collections.Counter(outcome.fidelity for outcome in outcomes.values())
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    total = ", ".join(f"{counts[kind]} {kind}" for kind in ("exact", "rounded", "requantised"))
    return "\n".join([*lines, f"{len(outcomes)} matrices: {total}"])


def _ranges(numbers: Sequence[int]) -> str:
    runs = itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    spans = ([number for _, number in run] for _, run in runs)
    return ",".join(f"{span[0]}-{span[-1]}" if span[1:] else str(span[0]) for span in spans)
