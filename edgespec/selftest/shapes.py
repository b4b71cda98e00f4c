"""The sizes of real models, from their published configurations."""

from dataclasses import dataclass, replace
from pathlib import Path

from edgespec.bundle.ops import Linear, SparseExperts, TreeAttention
from edgespec.bundle.tensors import USUAL_GROUP_SIZES
from edgespec.selftest.random_model import ExpertShape, RandomModel

# As `edgespec export` writes them, but for `gate_and_up_group_size`.
GROUP_SIZES = USUAL_GROUP_SIZES
# Later layers repeat the weights of the first ones, once those are many times the device's cache.
_LEAST_DISTINCT_LAYERS, _CACHE_MULTIPLE = 4, 4


@dataclass(frozen=True)
class Shape:
    hidden: int
    inner: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab_size: int
    #: In place of every layer's MLP.
    experts: ExpertShape | None = None

    @property
    def qkv_width(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_dim

    def model(self, folder: Path, bits: int, cache_bytes: int = 0) -> RandomModel:
        """With a tied table, which stays int8 in an int4 model."""
        model = RandomModel(
            folder, bits, GROUP_SIZES[bits], self.hidden, self.vocab_size, max(bits, 8)
        )
        if self.experts and not self.experts.top_k:
            model.add_shared_direction()
        start, distinct = len(model.operators), 0
        enough = model.writer.path.stat().st_size + _CACHE_MULTIPLE * cache_bytes
        while distinct < self.layers and (
            distinct < _LEAST_DISTINCT_LAYERS or model.writer.path.stat().st_size < enough
        ):
            distinct += 1
            model.add_attention(self.heads, self.kv_heads, self.head_dim, qk_norm=True)
            if self.experts:
                model.add_experts(self.experts)
            else:
                model.add_mlp(self.inner)
        period = len(model.operators) - start

        def later(name: str) -> str:
            return f"x{int(name[1:]) + period}"

        while len(model.operators) < start + period // distinct * self.layers:
            op = model.operators[-period]
            assert isinstance(op, Linear | TreeAttention | SparseExperts)
            op = replace(op, input=later(op.input), output=later(op.output))
            if not isinstance(op, TreeAttention) and op.residual:
                op = replace(op, residual=later(op.residual))
            model.operators.append(op)
        return model.finish(head=model.table)


SHAPES = {
    "qwen3-8b": Shape(4096, 12288, 36, 32, 8, 128, 151936),
    "qwen3-1.7b": Shape(2048, 6144, 28, 16, 8, 128, 151936),
    "smollm2-135m": Shape(576, 1536, 30, 9, 3, 64, 49152),
    "deco-1.2b": Shape(1792, 4480, 32, 14, 14, 128, 73448, ExpertShape(102, 64, shared_width=128)),
    "granite-1b": Shape(1024, 512, 24, 16, 8, 64, 49155, ExpertShape(32, 512, top_k=8)),
    "tiny": Shape(128, 256, 2, 4, 2, 32, 512),
}
