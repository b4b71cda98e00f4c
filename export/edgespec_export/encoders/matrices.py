"""Writing an encoder's matrices. In int8 they are calibrated, so that activations can be too."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

import msgspec
import numpy as np
import torch

from edgespec.bundle.encoder import ops
from edgespec.bundle.encoder.graph import EncoderGraph, Values
from edgespec.bundle.tensors import Matrix, WeightFile, WeightWriter
from edgespec.errors import ExportError
from edgespec_export.quantise import Scheme, quantise, scheme_for
from edgespec_export.smoothing import smoothing_factors

# A few of an MLP's neurons fire hundreds of times as strongly as the rest, on a few rows.
_OUTLIERS = 32
_GROUP_SIZE = 128


def write_matrix(writer: WeightWriter, name: str, rows: torch.Tensor, scheme: Scheme) -> Matrix:
    arrays = quantise(rows, scheme)
    if not all(np.isfinite(array).all() for array in arrays):
        raise ExportError(
            f"The encoder has weights that are NaN, or too large for {scheme.name}; check the "
            "checkpoint, or export with --weights fp32."
        )
    names = (f"{name}.{part}" for part in ("values", "scales"))
    return Matrix(scheme.bits, scheme.group_size, rows.shape[1], *map(writer.write, names, arrays))


def with_matrices(
    graph: EncoderGraph,
    floats: Mapping[str, torch.Tensor],
    samples: Sequence[Values],
    writer: WeightWriter,
) -> Iterator[ops.AnyOperation]:
    """The graph's operations. `floats` has the weight of each Linear, by its output."""
    if graph.weights == "int8":
        yield from _calibrated(graph, floats, samples, writer)
        return
    scheme = scheme_for(graph.weights, "other", 0)
    for op in graph.operations:
        if isinstance(op, ops.Linear):
            weight = write_matrix(writer, f"{op.output}.weight", floats[op.output], scheme)
            op = msgspec.structs.replace(op, weight=weight)
        yield op


def _calibrated(
    graph: EncoderGraph,
    floats: Mapping[str, torch.Tensor],
    samples: Sequence[Values],
    writer: WeightWriter,
) -> Iterator[ops.AnyOperation]:
    """Takes all samples through one operation after another, in float32."""
    values = {n: [np.asarray(s[n][None], np.float32) for s in samples] for n in graph.inputs}
    vectors, made = WeightFile(writer.path), dict[str, ops.Linear]()
    for op, done in zip(graph.operations, graph.last_reads(), strict=True):
        reads = [values[name] for name in op.inputs]
        if isinstance(op, ops.Linear):
            x = torch.from_numpy(np.concatenate(reads[0], axis=1)[0])
            if op.output not in made:
                readers = [o for o in graph.operations if o.inputs == op.inputs]
                linears = [o for o in readers if isinstance(o, ops.Linear)]
                made |= {each.output: each for each in _in_int8(linears, floats, x, writer)}
            y = (x @ floats[op.output].float().T).numpy() + (
                vectors.read(op.bias) if op.bias else 0
            )
            ends = list(itertools.accumulate(each.shape[1] for each in reads[0]))
            values[op.output] = np.split(y[None], ends[:-1], axis=1)
        else:
            values[op.output] = [op.compute(vectors, *each) for each in zip(*reads, strict=True)]
        for name in done:
            del values[name]
        yield made.get(op.output, op)


def _in_int8(
    readers: Sequence[ops.Linear],
    floats: Mapping[str, torch.Tensor],
    x: torch.Tensor,
    writer: WeightWriter,
) -> Iterator[ops.Linear]:
    """All that read `x` share its smoothing, so that it is rounded once."""
    squares = sum(floats[op.output].float().square().sum(0) for op in readers)
    factors = smoothing_factors(x.square().mean(0), squares)
    # Apart from the rest, they cost a pass over the output. So only narrow ones have them.
    is_narrowing = x.shape[1] >= 2 * max(_OUTLIERS, sum(op.weight.outputs for op in readers))
    peaks = x.square().amax(0) * squares
    channels = peaks.topk(_OUTLIERS * is_narrowing).indices.sort().values
    is_rounded = torch.ones(x.shape[1]).index_fill(0, channels, 0)
    smoothing = writer.write(f"{readers[0].output}.smoothing", (is_rounded / factors).numpy())
    for op in readers:
        rows, outliers = floats[op.output].float(), None
        if is_narrowing:
            kept = writer.write(f"{op.output}.outliers", rows[:, channels].numpy())
            outliers = ops.Outliers(tuple(channels.tolist()), kept)
        weight = _by_row(writer, f"{op.output}.weight", rows * factors * is_rounded)
        yield msgspec.structs.replace(op, weight=weight, smoothing=smoothing, outliers=outliers)


def _by_row(writer: WeightWriter, name: str, rows: torch.Tensor) -> Matrix:
    """All groups of a row get the same scale, and it leaves room for the sum of each pair.

    That costs a tenth more error. AVX2's products then cannot saturate, and are a third faster.
    """
    groups = -(-rows.shape[1] // _GROUP_SIZE)
    padded = torch.nn.functional.pad(rows, (0, -rows.shape[1] % _GROUP_SIZE))
    largest_sums = (padded[:, ::2] + padded[:, 1::2]).abs().amax(1, keepdim=True)
    values, scales = quantise(torch.cat([padded, largest_sums], 1), Scheme(8, padded.shape[1] + 1))
    tensors = (
        writer.write(f"{name}.values", np.ascontiguousarray(values[:, :-1])),
        writer.write(f"{name}.scales", scales.repeat(groups, 1)),
    )
    return Matrix(8, _GROUP_SIZE, rows.shape[1], *tensors)
