"""The sizes of real models, from their published configurations."""

from dataclasses import dataclass, replace
from pathlib import Path

from edgespec.bundle.operators import Linear, TreeAttention
from edgespec.selftest.random_model import RandomModel

# As `edgespec export` writes them.
GROUP_SIZES = {4: 64, 8: 32, 16: 32, 32: 32}
# More layers than this repeat these weights: they are already many times any GPU's L2.
_DISTINCT_LAYERS = 4


@dataclass(frozen=True)
class Shape:
    hidden: int
    inner: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab_size: int

    @property
    def qkv_width(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_dim

    def model(self, folder: Path, bits: int) -> RandomModel:
        """With a tied table, which stays int8 in an int4 model."""
        model = RandomModel(
            folder, bits, GROUP_SIZES[bits], self.hidden, self.vocab_size, max(bits, 8)
        )
        for _ in range(min(self.layers, _DISTINCT_LAYERS)):
            model.add_attention(self.heads, self.kv_heads, self.head_dim, qk_norm=True)
            model.add_mlp(self.inner)
        period = len(model.operators) - 1
        while len(model.operators) <= period * self.layers // min(self.layers, _DISTINCT_LAYERS):
            op = model.operators[-period]
            assert isinstance(op, Linear | TreeAttention)
            op = replace(op, input=model.newest, output=f"x{len(model.operators)}")
            if isinstance(op, Linear) and op.residual:
                op = replace(op, residual=f"x{int(op.residual[1:]) + period}")
            model.operators.append(op)
        return model.finish(head=model.table)


SHAPES = {
    "qwen3-8b": Shape(4096, 12288, 36, 32, 8, 128, 151936),
    "qwen3-1.7b": Shape(2048, 6144, 28, 16, 8, 128, 151936),
    "smollm2-135m": Shape(576, 1536, 30, 9, 3, 64, 49152),
    "tiny": Shape(128, 256, 2, 4, 2, 32, 512),
}
