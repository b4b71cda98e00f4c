"""The sizes to which each family scales a picture, and the tiles that it cuts.

The arithmetic is that of transformers' processors, down to the order of its divisions.
"""

import math
from dataclasses import dataclass

from PIL import Image

from edgespec.bundle.vision import Preprocessing

#: Width and height, as in Pillow.
Size = tuple[int, int]


@dataclass(frozen=True)
class Tiling:
    """A tile is what the encoder reads in one pass."""

    #: The picture is scaled to each of these in turn.
    steps: tuple[Size, ...]
    tile: Size
    #: The columns and rows of tiles that are cut from it. The last tile is the whole picture.
    cuts: Size = (0, 0)

    @property
    def count(self) -> int:
        return math.prod(self.cuts) + 1

    def cut(self, image: Image.Image, resample: int) -> list[Image.Image]:
        for size in self.steps:
            image = image.resize(size, resample)
        (width, height), (columns, rows) = self.tile, self.cuts
        corners = ((c * width, r * height) for r in range(rows) for c in range(columns))
        parts = [image.crop((x, y, x + width, y + height)) for x, y in corners]
        return [*parts, image.resize(self.tile, resample)]


def tiling_of(size: Size, how: Preprocessing, budget: float) -> Tiling:
    """It has at most `budget` tokens, as far as the model can go that low."""
    if how.resizing == "tiles":
        return _tiles(size, how, budget)
    if how.resizing == "square":
        return Tiling((), (how.side, how.side))
    most = int(max(how.least_tokens, min(budget, how.most_tokens)))
    if how.resizing == "within_area":
        columns, rows = _within_area(size, how.token_side, how.least_tokens, most)
    else:
        columns, rows = _to_area(size, how.token_side, most)
    # A thin picture's shorter side is rounded up.
    columns, rows = min(columns, how.most_tokens // rows or 1), min(rows, how.most_tokens)
    return Tiling((), (columns * how.token_side, rows * how.token_side))


def _tiles(size: Size, how: Preprocessing, budget: float) -> Tiling:
    side, across = how.side, math.ceil(how.longest_side / how.side) if how.splits else 1
    while across > 1 and (across**2 + 1) * how.most_tile_tokens > budget:
        across -= 1
    if across == 1:
        return Tiling((_scaled(size, how.longest_side, 2),), (side, side))
    first = _scaled(size, min(how.longest_side, across * side), 2)
    width, height = _scaled(first, across * side, side)
    return Tiling((first, (width, height)), (side, side), (width // side, height // side))


def _scaled(size: Size, longest: int, multiple: int) -> Size:
    """The shorter side is rounded up to a multiple."""
    ratio = size[0] / size[1]
    shorter = int(longest / ratio if ratio >= 1 else longest * ratio)
    shorter = max(shorter + -shorter % multiple, 1)
    return (longest, shorter) if ratio >= 1 else (shorter, longest)


def _within_area(size: Size, unit: int, least: int, most: int) -> Size:
    """In tokens. It keeps its scale if it can."""
    columns, rows = (round(side / unit) for side in size)
    if columns * rows > most:
        factor = math.sqrt(math.prod(size) / (most * unit**2))
        columns, rows = (max(1, math.floor(side / factor / unit)) for side in size)
    elif columns * rows < least:
        factor = math.sqrt(least * unit**2 / math.prod(size))
        columns, rows = (math.ceil(side * factor / unit) for side in size)
    return columns, rows


def _to_area(size: Size, unit: int, tokens: int) -> Size:
    """In tokens."""
    factor = math.sqrt(tokens * unit**2 / math.prod(size))
    columns, rows = (math.floor(factor * side / unit) for side in size)
    if columns and rows:
        return columns, rows
    length = min(max(size) // min(size), tokens)
    return (length, 1) if columns else (1, length)
