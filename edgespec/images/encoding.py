"""A vision encoder, with the rows of the tiles that it has read of late."""

from collections import OrderedDict

import numpy as np
from numpy.typing import NDArray

from edgespec.backends.encoders.base import Encoder
from edgespec.bundle.encoder.graph import EncoderGraph
from edgespec.bundle.tensors import Floats
from edgespec.bundle.vision import Preprocessing, Vision
from edgespec.device.host import require_memory
from edgespec.images.inputs import encoder_inputs, output_name
from edgespec.images.prompt import Tile

_CACHE_BYTES = 32 * 10**6


def output_width(graph: EncoderGraph) -> int:
    return sum(graph.shapes[value].width for value in graph.outputs.values())


def cache_rows(vision: Vision, width: int, context: int) -> int:
    return max(vision.preprocessing.most_tile_tokens, min(context, _CACHE_BYTES // (4 * width)))


class TileEncoder:
    """The cache's memory is taken at the start, and the least recently used tile goes first.

    Callers share none of it, since a hit shows in the time that somebody has sent that picture.
    """

    def __init__(self, encoder: Encoder, vision: Vision, context: int, state_width: int) -> None:
        """Raises ValueError unless the three fit together."""
        self._encoder, self.vision = encoder, vision
        graph = encoder.graph
        self.width = width = output_width(graph)
        has_room = vision.column + width + len(vision.rope_axes) <= state_width
        if not (has_room and _fits(encoder, vision.preprocessing)):
            raise ValueError("its vision does not fit the graphs")
        count = cache_rows(vision, width, context)
        require_memory(4 * count * width, "The rows of images", "lower --context")
        # Not zeros, whose pages would be taken only when they are written.
        self._memory = np.ones((count, width), np.float32)
        #: Passes of the encoder so far.
        self.passes = 0
        self.clear()

    def clear(self) -> None:
        #: By a tile's owner and first key, its rows of the memory.
        self._places: OrderedDict[tuple[str | None, int], list[int]] = OrderedDict()
        #: The tiles of the last picture that was scaled, after its owner and digest.
        self._scaled: tuple[object, list[NDArray[np.uint8]]] = None, []

    def has(self, tile: Tile, owner: str | None) -> bool:
        return (owner, tile.keys[0]) in self._places

    def rows(self, tile: Tile, owner: str | None) -> Floats:
        """The encoder's outputs, side by side."""
        key = owner, tile.keys[0]
        if key not in self._places:
            rows = self._encode(tile, owner)
            places = self._free_places(len(rows))
            self._memory[places] = rows
            self._places[key] = places
        self._places.move_to_end(key)
        return self._memory[self._places[key]]

    def _encode(self, tile: Tile, owner: str | None) -> Floats:
        if self._scaled[0] != (owner, tile.picture.digest):
            self._scaled = (owner, tile.picture.digest), tile.picture.tiles()
        pixels, encoder = self._scaled[1][tile.index], self._encoder
        outputs = encoder.run(encoder_inputs(pixels, self.vision.preprocessing, encoder.tables))
        self.passes += 1
        return np.hstack([outputs[output_name(index)] for index in range(len(outputs))])

    def _free_places(self, count: int) -> list[int]:
        free = set(range(len(self._memory))).difference(*self._places.values())
        while len(free) < count:
            free.update(self._places.popitem(last=False)[1])
        return sorted(free)[:count]


def _fits(encoder: Encoder, how: Preprocessing) -> bool:
    graph, pixels = encoder.graph, np.zeros((how.token_side, how.token_side, 3), np.uint8)
    try:
        widths = {n: x.shape[1] for n, x in encoder_inputs(pixels, how, encoder.tables).items()}
    except LookupError:
        return False
    strides = {name: graph.shapes[value].stride for name, value in graph.outputs.items()}
    return (
        widths == graph.inputs
        and strides == {output_name(index): how.merge**2 for index in range(len(strides))}
        and how.most_patches <= graph.most_rows
    )
