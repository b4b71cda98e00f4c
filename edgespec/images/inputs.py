"""From a tile's pixels to the inputs of an encoder. Its tables say which it has.

Patches come in blocks of `merge` by `merge`, so that the encoder merges only neighbouring rows.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgespec.bundle.encoder.stored import Table
from edgespec.bundle.tensors import Floats
from edgespec.bundle.vision import Preprocessing

#: Each patch as (y, x, channel).
PATCHES = "patches"
#: From a square table that is stretched over the tile, or as the sum of a row's and a column's.
POSITIONS, GRID_TABLE, ROW_TABLE, COLUMN_TABLE = "positions", "grid", "rows", "columns"
#: Of RoPE. The table's first row multiplies a patch's row, and its second the column.
COSINES, SINES, FREQUENCY_TABLE = "cosines", "sines", "frequencies"


def output_name(index: int) -> str:
    """The first replaces the embedding, and each other is added after one layer."""
    return f"rows.{index}"


def encoder_inputs(
    pixels: NDArray[np.uint8], how: Preprocessing, tables: Mapping[str, Table | Floats]
) -> dict[str, Floats]:
    # A last strip that is narrower than a patch is left out, as a convolution would.
    height, width = (side // how.patch for side in pixels.shape[:2])
    cut = pixels[: height * how.patch, : width * how.patch]
    grid = _in_blocks(cut, how.patch).reshape(height, width, -1)
    patches = _in_blocks(grid, how.merge).reshape(height * width, -1)
    mean, std = (np.tile(np.array(v, np.float32), how.patch**2) for v in (how.mean, how.std))
    inputs = {PATCHES: (patches / np.float32(255) - mean) / std}

    places = _in_blocks(np.mgrid[:height, :width].transpose(1, 2, 0), how.merge).reshape(-1, 2)
    y, x = places.T
    if GRID_TABLE in tables:
        inputs[POSITIONS] = _stretched(tables[GRID_TABLE][:], height, width)[y, x]
    else:
        inputs[POSITIONS] = tables[ROW_TABLE][y] + tables[COLUMN_TABLE][x]
    if FREQUENCY_TABLE in tables:
        angles = places.astype(np.float32) @ tables[FREQUENCY_TABLE][:]
        inputs |= {COSINES: np.cos(angles), SINES: np.sin(angles)}
    return inputs


def _in_blocks(grid: NDArray[Any], side: int) -> NDArray[Any]:
    """From [y, x, rest] to [block's y, block's x, y, x, rest]."""
    height, width, rest = grid.shape
    return grid.reshape(height // side, side, width // side, side, rest).swapaxes(1, 2)


def _stretched(table: Floats, height: int, width: int) -> Floats:
    """Bilinear, with the corners in place."""
    side = math.isqrt(len(table))
    grid = table.reshape(side, side, -1)
    for length in (height, width):
        if length != side:
            at = np.linspace(0, side - 1, length, dtype=np.float32)
            share, below = (at % 1)[:, None, None], at.astype(int)
            grid = grid[below] * (1 - share) + grid[np.minimum(below + 1, side - 1)] * share
        grid = grid.swapaxes(0, 1)
    return grid
