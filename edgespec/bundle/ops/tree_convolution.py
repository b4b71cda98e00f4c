"""A short causal convolution, for a tree of rows."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from edgespec.bundle.ops.base import Operator, TensorType, is_vector
from edgespec.bundle.ops.forward import ForwardPass, silu
from edgespec.bundle.tensors import Floats, Tensor

MAX_TAPS = 8


@dataclass(frozen=True)
class TreeConvolution(Operator):
    """Each channel is a weighted sum over the row and its nearest ancestors, plus an optional bias.

    If `gated`, a row of the input is [B; C; z], and the output is C * conv(B * z), as in LFM2.
    Otherwise it is SiLU(conv(x)) of the input's first `width` columns, as in Qwen3.5. The state
    holds what was convolved at the last `taps - 1` positions, which is zero before the text.
    """

    input: str
    output: str
    width: int
    taps: int
    #: [taps][width], flat. The last tap is the row's own.
    weight: Tensor
    bias: Tensor | None = None
    gated: bool = False

    step_inputs = ("parents", "past_length")
    cache_name = "conv"
    is_recurrent = marks_layer = True
    always_written = ("bias", "gated")

    @property
    def output_width(self) -> int:
        return self.width

    def cache_type(self, cache_bits: int) -> TensorType:
        return "float32", (self.taps - 1, self.width)

    def fits(self, widths: Mapping[str, int]) -> bool:
        given = widths.get(self.input, 0)
        return (
            self.width > 0
            and 2 <= self.taps <= MAX_TAPS
            and (given == 3 * self.width if self.gated else given >= self.width)
            and is_vector(self.weight, self.taps * self.width)
            and is_vector(self.bias, self.width)
        )

    def compute(self, values: Mapping[str, Floats], forward: ForwardPass) -> Floats:
        first, c, z = np.split(values[self.input], [self.width, 2 * self.width], axis=1)
        # Row -1 is what lies before the text, and is its own parent.
        x = np.pad(first * z if self.gated else first, ((0, 1), (0, 0)))
        parents, rows = np.array([*forward.ancestry.parents, -1]), np.arange(len(first))
        y = np.zeros_like(first)
        for tap in forward.weights.read(self.weight).reshape(self.taps, -1)[::-1]:
            y += tap * x[rows]
            rows = parents[rows]
        if self.bias is not None:
            y += forward.weights.read(self.bias)
        return c * y if self.gated else silu(y)
