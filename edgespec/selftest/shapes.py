"""The sizes of real models, from their published configurations."""

from dataclasses import dataclass
from pathlib import Path

from edgespec.bundle.tensors import USUAL_GROUP_SIZES
from edgespec.selftest import random_layers
from edgespec.selftest.random_layers import DeltaShape
from edgespec.selftest.random_model import ExpertShape, RandomModel

# As `edgespec export` writes them, but for `gate_and_up_group_size`.
GROUP_SIZES = USUAL_GROUP_SIZES
# Later layers repeat the weights of the first ones, once those are many times the device's cache.
_LEAST_DISTINCT_LAYERS, _CACHE_MULTIPLE = 4, 4
LFM2_TAPS = 3


@dataclass(frozen=True)
class GemmaShape:
    """Its MLP is GeGLU, and each branch ends in a norm. The other fields are Gemma 4's."""

    window: int
    #: Of the layers that have no window.
    full_head_dim: int = 0
    #: The last layers, which read an earlier one's cache and have an MLP of twice the width.
    shared_layers: int = 0
    per_layer_width: int = 0
    soft_cap: float = 0.0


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
    #: The layers, repeated: Attention, attention with a Window, Convolution, DeltaNet.
    pattern: str = "A"
    #: With it, attention has an output gate.
    delta: DeltaShape | None = None
    gemma: GemmaShape | None = None

    @property
    def qkv_width(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_dim

    def model(
        self, folder: Path, bits: int, cache_bytes: int = 0, kind: type[RandomModel] = RandomModel
    ) -> RandomModel:
        """With a tied table, which stays int8 in an int4 model."""
        model = kind(folder, bits, GROUP_SIZES[bits], self.hidden, self.vocab_size, max(bits, 8))
        if self.experts and not self.experts.top_k:
            model.add_shared_direction()
        enough = model.writer.path.stat().st_size + _CACHE_MULTIPLE * cache_bytes
        stream, per_layer = model.newest, ""
        if self.gemma and self.gemma.per_layer_width:
            # Without its table, whose rows come from the host.
            model.add_linear(self.layers * self.gemma.per_layer_width, expands=False)
            per_layer = model.add_norm(groups=self.layers).newest
        for layer in range(self.layers):
            is_enough = model.writer.path.stat().st_size >= enough
            model.repeats = layer >= _LEAST_DISTINCT_LAYERS and is_enough
            if self.gemma:
                self._add_gemma_layer(model, self.gemma, layer, stream, per_layer)
            else:
                self._add_layer(model, self.pattern[layer % len(self.pattern)])
            stream = model.newest
        return model.finish(model.table, self.gemma.soft_cap if self.gemma else 0)

    def _add_layer(self, model: RandomModel, kind: str) -> None:
        stream, delta = model.newest, self.delta
        if kind == "C":
            model.add_linear(3 * self.hidden, expands=True)
            random_layers.add_convolution(model, self.hidden, LFM2_TAPS, gated=True)
        elif kind == "D" and delta:
            model.add_linear(delta.convolved_width + delta.output_width, expands=True)
            random_layers.add_delta_net(model, delta, stream)
        else:
            gates = self.heads * self.head_dim if delta else 0
            model.add_linear(self.qkv_width + gates, expands=True)
            sizes = self.heads, self.kv_heads, self.head_dim
            model.add_tree_attention(*sizes, qk_norm=True, output_gate=gates > 0)
        model.add_linear(self.hidden, expands=False, residual=stream)
        if self.experts:
            model.add_experts(self.experts)
        else:
            model.add_mlp(self.inner)

    def _add_gemma_layer(
        self, model: RandomModel, gemma: GemmaShape, layer: int, stream: str, per_layer: str
    ) -> None:
        window = gemma.window if self.pattern[layer % len(self.pattern)] == "W" else 0
        dim = self.head_dim if window else gemma.full_head_dim or self.head_dim
        is_shared = layer >= self.layers - gemma.shared_layers
        heads = self.heads + (0 if is_shared else 2 * self.kv_heads)
        model.add_linear(heads * dim, expands=True, source=stream)
        if is_shared:
            caches = random_layers.kv_caches(model)
            source = max(i for i, op in enumerate(caches) if op.window == window)
            random_layers.add_shared_attention(model, caches, source, window=window)
        else:
            options = {"window": window, "value_norm": gemma.full_head_dim > 0}
            model.add_tree_attention(self.heads, self.kv_heads, dim, True, **options)
        stream = model.add_linear(self.hidden, expands=False).add_norm(residual=stream).newest
        model.add_linear(2 * self.inner * (1 + is_shared), expands=True, swiglu=True, gelu=True)
        stream = model.add_linear(self.hidden, expands=False).add_norm(residual=stream).newest
        if width := gemma.per_layer_width:
            model.add_linear(width, expands=False)
            random_layers.add_gate(model, per_layer, width, column=layer * width)
            model.add_linear(self.hidden, expands=False)
            model.add_norm(scale=0.6, residual=stream, residual_scale=0.6)


SHAPES = {
    "qwen3-8b": Shape(4096, 12288, 36, 32, 8, 128, 151936),
    "qwen3-1.7b": Shape(2048, 6144, 28, 16, 8, 128, 151936),
    "qwen3.5-0.8b": Shape(
        1024, 3584, 24, 8, 2, 256, 248320, pattern="DDDA", delta=DeltaShape(16, 16)
    ),
    "qwen3.5-4b": Shape(
        2560, 9216, 32, 16, 4, 256, 248320, pattern="DDDA", delta=DeltaShape(16, 32)
    ),
    "gemma3-1b": Shape(1152, 6912, 26, 4, 1, 256, 262144, pattern="WWWWWA", gemma=GemmaShape(512)),
    "gemma4-e2b": Shape(
        1536, 6144, 35, 8, 1, 256, 262144, pattern="WWWWA", gemma=GemmaShape(512, 512, 20, 256, 30)
    ),
    "lfm2-1.2b": Shape(2048, 8192, 16, 32, 8, 64, 65536, pattern="CCACCACCACACACAC"),
    "smollm2-135m": Shape(576, 1536, 30, 9, 3, 64, 49152),
    "deco-1.2b": Shape(1792, 4480, 32, 14, 14, 128, 73448, ExpertShape(102, 64, shared_width=128)),
    "granite-1b": Shape(1024, 512, 24, 16, 8, 64, 49155, ExpertShape(32, 512, top_k=8)),
    "tiny": Shape(128, 256, 2, 4, 2, 32, 512),
}
#: Each kind of layer that `tiny` lacks, as small as it can be.
TINY_FAMILIES = {
    "Gemma 4": Shape(64, 96, 4, 2, 1, 32, 96, pattern="WA", gemma=GemmaShape(125, 64, 2, 16, 3)),
    "LFM2": Shape(64, 96, 3, 4, 2, 16, 96, pattern="CAC"),
    "Qwen3.5": Shape(64, 96, 3, 2, 1, 32, 96, pattern="DAD", delta=DeltaShape(2, 4, 32, 16)),
}
