"""One picture of a prompt. It is scaled only if the encoder has to read it."""

import hashlib
from contextlib import nullcontext

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from edgespec.bundle.vision import Vision
from edgespec.images.reading import decoded, strips
from edgespec.images.sources import Source
from edgespec.images.tiling import tiling_of


class Picture:
    def __init__(self, source: Source, name: str, vision: Vision, budget: float) -> None:
        """Raises ImageError if it is damaged."""
        self._name, self._vision = name, vision
        with decoded(source, name) as image:
            self._tiling = tiling_of(image.size, vision.preprocessing, budget)
            #: Equal for pictures of which the encoder gets the same.
            self.digest = _digest(image, repr((image.size, self._tiling)))
            # A file is much smaller than its pixels, and a request may wait in a queue. Pixels
            # are a copy, since a camera may reuse its buffer meanwhile.
            self._source = source if isinstance(source, bytes) else image
        self.tile_count = self._tiling.count
        #: The tokens of each tile.
        self.columns, self.rows = (n // vision.preprocessing.token_side for n in self._tiling.tile)

    def tiles(self) -> list[NDArray[np.uint8]]:
        # Pixels are upright already, though faulty metadata may still say otherwise.
        kept = self._source
        with decoded(kept, self._name) if isinstance(kept, bytes) else nullcontext(kept) as image:
            tiles = self._tiling.cut(image, self._vision.preprocessing.resample)
        return [np.asarray(tile) for tile in tiles]

    def spelling(self, token: str) -> str:
        """What stands for it in the prompt, with a `token` for each row of the encoder."""
        vision, tokens = self._vision, token * (self.columns * self.rows)
        if vision.preprocessing.resizing != "tiles":
            return vision.before + tokens + vision.after
        columns, rows = self._tiling.cuts
        lines = [
            "".join(f"{vision.before}<row_{r + 1}_col_{c + 1}>{tokens}" for c in range(columns))
            for r in range(rows)
        ]
        parts = "\n".join(lines) + "\n\n" if lines else ""
        return f"{parts}{vision.before}<global-img>{tokens}{vision.after}"


def _digest(image: Image.Image, shape: str) -> bytes:
    digest = hashlib.sha256(shape.encode())
    for _, strip in strips(image):
        digest.update(strip.tobytes())
    return digest.digest()
