"""What the reference computes for a short prompt, kept small enough for the manifest."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from edgespec.bundle.graph import Graph
from edgespec.bundle.manifest import KNOWN_ROWS, KnownAnswer
from edgespec.bundle.ops import SparseExperts
from edgespec.bundle.ops.forward import product
from edgespec.bundle.ops.sparse_experts import route
from edgespec.bundle.reference import run_graph
from edgespec.bundle.tensors import Floats, Matrix, WeightFile

_PROMPT_TOKENS = 24
_BEST_IDS = 8
_SPREAD_IDS = 24
_ACTIVATION_BLOCK = 32
# Router logits this close, over their spread, may change places when activations are rounded.
_NEAR_TIE = 0.1


def record_known_answer(
    graph: Graph, weights: WeightFile, tokens: Sequence[int], logits: Floats
) -> KnownAnswer:
    """From the reference's logits for every row of a text. Only its start is used."""
    prompt = list(tokens[:_PROMPT_TOKENS])
    rows = logits[: len(prompt)][-KNOWN_ROWS:]
    spread = np.linspace(0, logits.shape[1] - 1, _SPREAD_IDS).astype(int)
    ids = [[*np.argsort(-row)[:_BEST_IDS].tolist(), *spread.tolist()] for row in rows]
    values = [[float(f"{x:.7g}") for x in row[some]] for row, some in zip(rows, ids, strict=True)]
    known = KnownAnswer(prompt, ids, values, rounding_error=0.0)
    # Models differ widely in how they amplify rounding, so no one tolerance would suit all.
    rounded = run_graph(graph, weights, prompt, multiply=_product_of_int8_activations)
    known = dataclasses.replace(
        known, rounding_error=known_answer_error(known, rounded[-KNOWN_ROWS:])
    )
    if not any(isinstance(op, SparseExperts) and op.top_k for op in graph.operators):
        return known
    rerouted = run_graph(graph, weights, prompt, router=_route_near_ties_the_other_way)
    return dataclasses.replace(
        known, routing_error=known_answer_error(known, rerouted[-KNOWN_ROWS:])
    )


def spread_logits(known: KnownAnswer) -> list[list[float]]:
    """Those of the ids that are the same in every export of a model."""
    return [row[-_SPREAD_IDS:] for row in known.logits]


def _route_near_ties_the_other_way(
    op: SparseExperts, weights: WeightFile, logits: Floats
) -> tuple[NDArray[np.bool_], Floats]:
    if 0 < op.top_k < op.experts:
        logits = logits.copy()
        for row in logits:
            pair = np.argsort(-row)[op.top_k - 1 : op.top_k + 1]
            if row[pair[0]] - row[pair[1]] < _NEAR_TIE * row.std():
                row[pair] = row[pair[::-1]]
    return route(op, weights, logits)


def _product_of_int8_activations(x: Floats, matrix: Matrix, weights: WeightFile) -> Floats:
    padded = np.pad(x, [(0, 0), (0, -matrix.inputs % _ACTIVATION_BLOCK)])
    blocks = padded.reshape(len(x), -1, _ACTIVATION_BLOCK)
    steps = np.abs(blocks).max(axis=-1, keepdims=True) / 127 + np.float32(1e-30)
    rounded = (np.round(blocks / steps) * steps).reshape(padded.shape)
    return product(rounded[:, : matrix.inputs], matrix, weights)


def known_answer_error(known: KnownAnswer, logits: Floats) -> float:
    """The RMS error of the prompt's last rows, relative to the spread of their logits.

    It is about 1 for nonsense. Each row's mean is taken out, since it changes no probability.
    """
    expected = np.array(known.logits)
    errors = np.take_along_axis(logits, np.array(known.ids), axis=1) - expected
    return float(np.sqrt(errors.var(axis=1).mean() / max(expected.var(axis=1).mean(), 1e-12)))
