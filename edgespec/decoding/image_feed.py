"""Gives the rows of a prompt's images to the target, through its buffer of hidden states."""

from collections.abc import Sequence

import numpy as np

from edgespec.backends.base import Backend
from edgespec.bundle.tensors import Floats
from edgespec.images.encoding import TileEncoder
from edgespec.images.prompt import Tile
from edgespec.tree import FIRST_GIVEN_ROW, NO_STATES, StateRows


class ImageFeed:
    def __init__(self, backend: Backend, encoder: TileEncoder) -> None:
        self._backend, self.encoder, self._vision = backend, encoder, encoder.vision
        self._width = backend.read_states(0, 0).shape[1]
        #: The tiles of the answer whose row the buffer holds, if it holds one.
        self._answering: Sequence[Tile] | None = None

    def chunk_end(self, tiles: Sequence[Tile], start: int, end: int, owner: str | None) -> int:
        """A chunk has one pass of the encoder at most, so that an urgent request can follow.

        Rows that see each other are a chunk of their own. Its start may be in the cache, since
        that was computed with the whole image too.
        """
        tiles = _within(tiles, start, end)
        if tiles and self._vision.is_mutual:
            return tiles[0].start if start < tiles[0].start else tiles[0].end
        new = [tile for tile in tiles if not self.encoder.has(tile, owner)]
        return new[1].start if new[1:] else end

    def give(
        self, tiles: Sequence[Tile], start: int, chunk: list[int], owner: str | None
    ) -> tuple[list[int], StateRows]:
        """The tokens to embed for a chunk that begins at `start`, and its hidden states."""
        end, vision = start + len(chunk), self._vision
        if not ((own := _within(tiles, start, end)) or vision.rope_axes):
            return chunk, NO_STATES
        tokens, given = list(chunk), self._text_rows(tiles, start, end)
        for tile in own:
            first, last = max(tile.start, start), min(tile.end, end)
            rows = self.encoder.rows(tile, owner)[first - tile.start : last - tile.start]
            given[first - start : last - start, vision.column :][:, : rows.shape[1]] = rows
            tokens[first - start : last - start] = [vision.stand_in] * len(rows)
        self._write(given)
        sources = range(FIRST_GIVEN_ROW, FIRST_GIVEN_ROW + len(chunk))
        return tokens, StateRows(sources, is_image=vision.is_mutual and bool(own))

    def after(self, tiles: Sequence[Tile], rows: int) -> StateRows:
        """For a step of the answer. Under M-RoPE, all its rows have one shift."""
        if not (tiles and self._vision.rope_axes):
            return NO_STATES
        if self._answering is not tiles:
            self._write(self._text_rows(tiles, tiles[-1].end, tiles[-1].end + 1))
            self._answering = tiles
        return StateRows([FIRST_GIVEN_ROW] * rows)

    def _write(self, rows: Floats) -> None:
        self._answering = None
        self._backend.write_states(FIRST_GIVEN_ROW, rows)

    def _text_rows(self, tiles: Sequence[Tile], start: int, end: int) -> Floats:
        """Zeros, but for the shifts."""
        rows, axes = np.zeros((end - start, self._width), np.float32), self._vision.rope_axes
        first = self._vision.column + self.encoder.width
        rows[:, first : first + len(axes)] = _shifts(tiles, start, end)[:, axes]
        return rows


def _within(tiles: Sequence[Tile], start: int, end: int) -> list[Tile]:
    return [tile for tile in tiles if tile.start < end and start < tile.end]


def _shifts(tiles: Sequence[Tile], start: int, end: int) -> Floats:
    """M-RoPE's three positions of each row, less its place in the cache.

    The tokens of an image at p stand at (p, p + row, p + column), and the text goes on after its
    longer side.
    """
    shifts = np.zeros((end - start, 3), np.float32)
    for tile in tiles:
        rows, columns = tile.picture.rows, tile.picture.columns
        index = np.arange(start, end) - tile.start
        own = index[inside := (index >= 0) & (index < rows * columns)]
        shifts[inside] += np.stack([-own, own // columns - own, own % columns - own], axis=1)
        shifts[index >= rows * columns] += max(rows, columns) - rows * columns
    return shifts
