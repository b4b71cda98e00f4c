"""The manifest's `vision`: how a picture becomes an encoder's input, and rows of a prompt."""

import math
from dataclasses import dataclass, field
from typing import Literal

from edgespec.tree import MAX_CHUNK_ROWS

MOST_ASPECT_RATIO = 200
#: Of one pass of an encoder, whose attention grows with the square of this.
MOST_TILE_TOKENS = 1120
#: For each `detail`, the most tokens of a picture. Gemma 4 was trained for the first three.
BUDGETS = {"low": 70, "auto": 280, "high": MOST_TILE_TOKENS, "original": math.inf}
_MOST_SIDE = 4096

#: `tiles` is SmolVLM's, `square` Gemma 3's, `within_area` Qwen's and `to_area` Gemma 4's.
Resizing = Literal["tiles", "square", "within_area", "to_area"]


@dataclass(frozen=True)
class Preprocessing:
    resizing: Resizing
    #: Pillow's number of the filter.
    resample: int
    #: For red, green and blue, on a scale from 0 to 1.
    mean: list[float]
    std: list[float]
    #: The side of a patch, in pixels, and of the patches that make one token.
    patch: int
    merge: int
    #: Of the encoder's input, if that is fixed.
    side: int = 0
    #: `tiles` first scales a picture's longer side to this.
    longest_side: int = 0
    splits: bool = False
    #: The bounds of `within_area`.
    least_tokens: int = 1
    most_tokens: int = MOST_TILE_TOKENS

    @property
    def token_side(self) -> int:
        """In pixels."""
        return self.patch * self.merge

    @property
    def most_tile_tokens(self) -> int:
        return (self.side // self.token_side) ** 2 if self.side else self.most_tokens

    @property
    def most_patches(self) -> int:
        """Of one pass of the encoder."""
        return self.most_tile_tokens * self.merge**2

    @property
    def longest_run(self) -> int:
        """The most tokens along one side, under `to_area`."""
        return min(self.most_tokens, math.isqrt(self.most_tokens * MOST_ASPECT_RATIO))

    def is_possible(self) -> bool:
        return (
            0 <= self.resample <= 5
            and len(self.mean) == len(self.std) == 3
            and min(self.std) > 0
            and min(self.patch, self.merge) > 0
            and self.token_side <= 256
            and all(0 <= side <= _MOST_SIDE for side in (self.side, self.longest_side))
            and bool(self.side) == (self.resizing in ("tiles", "square"))
            and bool(self.longest_side) == (self.resizing == "tiles")
            and self.side // self.patch % self.merge == 0
            and 0 < self.least_tokens <= self.most_tokens <= MOST_TILE_TOKENS
            and 0 < self.most_tile_tokens <= MOST_TILE_TOKENS
        )


@dataclass(frozen=True)
class Vision:
    preprocessing: Preprocessing
    #: The token that the chat template writes for an image.
    placeholder: int
    #: It becomes `before`, one `token` for each row of the encoder, and `after`.
    token: int
    before: str
    after: str
    #: The token that is embedded for such a row. The encoder's output is added to that.
    stand_in: int
    #: Of the hidden states, the first that the graph reads the encoder's outputs from.
    column: int = 0
    #: M-RoPE: for each frequency, 1 if an image's token turns by its row, 2 by its column, and 0
    #: by the image's own position. The shifts follow the encoder's outputs in the hidden states.
    rope_axes: list[int] = field(default_factory=list)
    #: Whether some layers let the rows of an image see each other.
    is_mutual: bool = False
    #: The encoder's RMS error against transformers' in float32, over the RMS of its rows.
    error: float = 0.0

    def is_possible(self, vocab_size: int) -> bool:
        ids = self.placeholder, self.token, self.stand_in
        are_known = all(0 <= token < vocab_size for token in ids)
        return (
            self.preprocessing.is_possible()
            and are_known
            and self.column >= 0
            and set(self.rope_axes) <= {0, 1, 2}
            and not (self.is_mutual and self.preprocessing.most_tile_tokens > MAX_CHUNK_ROWS)
        )
