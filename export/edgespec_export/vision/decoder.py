"""What a family's graph needs beside its own operators in order to read images."""

import dataclasses

from edgespec.bundle.graph import Graph, layer_starts
from edgespec.bundle.ops import Embed, Input, MappedEmbed, Norm, Operator, TreeAttention
from edgespec.bundle.tensors import Floats, WeightFile
from edgespec_export.blueprint import Blueprint
from edgespec_export.vision.tower import Tower, unsupported


def add_image_inputs(blueprint: Blueprint, tower: Tower) -> None:
    """Each output of the encoder is added to the stream as that enters a layer.

    Adding leaves a row of text as it is, even if it reads a hidden state for another reason.
    """
    operators = blueprint.operators
    width, starts = operators[0].output_width, layer_starts([type(op) for op in operators])
    if tower.deep_layers >= len(starts):
        raise unsupported("The vision encoder has more outputs than the decoder has layers")
    # A MappedEmbed's rows come first in the hidden states.
    column = sum(op.output_width for op in operators if isinstance(op, MappedEmbed))
    streams = [operators[0].output, *(operators[at].reads[0] for at in starts[1:])]
    for index, stream in enumerate(streams[: 1 + tower.deep_layers]):
        at = next(at for at, op in enumerate(operators) if op.output == stream)
        text, rows = f"{stream}.text", f"{stream}.images"
        adding: list[Operator] = [
            dataclasses.replace(operators[at], output=text),
            Input(rows, width, column + index * width),
            Norm(rows, stream, width, residual=text),
        ]
        operators[at : at + 1] = adding
    shifts = "shifts" if tower.vision.rope_axes else None
    if shifts:
        after = column + (1 + tower.deep_layers) * width
        operators.insert(1, Input(shifts, len(tower.vision.rope_axes), after))
    for at, op in enumerate(operators):
        if isinstance(op, TreeAttention):
            is_mutual = tower.vision.is_mutual and (
                op.window > 0 or not tower.full_layers_are_causal
            )
            operators[at] = dataclasses.replace(op, shifts=shifts, mutual_images=is_mutual)
    tower.vision = dataclasses.replace(tower.vision, column=column)


def row_of_embedding(graph: Graph, weights: WeightFile, token: int) -> Floats:
    embed = graph.operators[0]
    assert isinstance(embed, Embed)
    row: Floats = weights.dequantise(embed.weight, token, token + 1)[0]
    return row
