"""Gives the rows of a prompt's images to the target, through its buffer of hidden states."""

from collections.abc import Sequence

import numpy as np

from edgespec.backends.base import Backend
from edgespec.images.encoding import TileEncoder
from edgespec.images.prompt import Tile
from edgespec.tree import FIRST_GIVEN_ROW


class ImageFeed:
    def __init__(self, backend: Backend, encoder: TileEncoder) -> None:
        self._backend, self.encoder, self._vision = backend, encoder, encoder.vision
        self._width = backend.read_states(0, 0).shape[1]

    def chunk_end(self, tiles: Sequence[Tile], start: int, end: int, owner: str | None) -> int:
        """A chunk has one pass of the encoder at most, so that an urgent request can follow."""
        new = [tile for tile in _within(tiles, start, end) if not self.encoder.has(tile, owner)]
        return new[1].start if new[1:] else end

    def give(
        self, tiles: Sequence[Tile], start: int, chunk: list[int], owner: str | None
    ) -> tuple[list[int], Sequence[int]]:
        """The tokens to embed for a chunk that begins at `start`, and its hidden states."""
        end, column = start + len(chunk), self._vision.column
        if not (tiles := _within(tiles, start, end)):
            return chunk, ()
        tokens, given = list(chunk), np.zeros((len(chunk), self._width), np.float32)
        for tile in tiles:
            first, last = max(tile.start, start), min(tile.end, end)
            rows = self.encoder.rows(tile, owner)[first - tile.start : last - tile.start]
            given[first - start : last - start, column : column + rows.shape[1]] = rows
            tokens[first - start : last - start] = [self._vision.stand_in] * len(rows)
        self._backend.write_states(FIRST_GIVEN_ROW, given)
        return tokens, range(FIRST_GIVEN_ROW, FIRST_GIVEN_ROW + len(chunk))


def _within(tiles: Sequence[Tile], start: int, end: int) -> list[Tile]:
    return [tile for tile in tiles if tile.start < end and start < tile.end]
