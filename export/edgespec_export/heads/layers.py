"""A head's decoder layers: Llama's, with whatever biases and Q/K norms the checkpoint has."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from edgespec.bundle.ops import TreeAttention
from edgespec.bundle.tensors import Tensor
from edgespec_export.heads.builder import HeadBuilder, Operand
from edgespec_export.heads.layer_config import LayerConfig
from edgespec_export.parts import Size


@dataclass(frozen=True)
class Layer:
    #: Within the layer's prefix.
    head: HeadBuilder
    config: LayerConfig
    window: int

    def has_norm(self, norm: str) -> bool:
        return self.head.checkpoint.has(f"{norm}.weight")

    def plain(self, value: str) -> Operand:
        return Operand(value, self.config.hidden.length)

    def normed(self, value: str, norm: str = "input_layernorm") -> Operand:
        hidden = self.config.hidden
        return Operand(value, hidden.length, self.head.gain(norm, hidden), self.config.epsilon)

    def attention(
        self, operands: Sequence[Operand], residual: str, bidirectional: bool = False
    ) -> str:
        head, heads, hidden = self.head, self.config.heads, self.config.hidden
        weights, biases = self._projections(operands)
        bias = head.store.vector(head.name("qkv.bias"), *biases) if biases else None
        qkv = head.linear("qkv", operands, weights, bias=bias)
        attended = self._attend(qkv, heads.count, bidirectional)
        return head.linear(
            "o_proj",
            [Operand(attended, heads.queries.length)],
            [head.checkpoint.take("self_attn.o_proj.weight", hidden, heads.queries)],
            bias=head.bias("self_attn.o_proj", hidden),
            residual=residual,
        )

    def fill_cache(self, operand: Operand) -> None:
        """Only keys and values matter, so there are as few queries as fit, and all are zero."""
        head, heads = self.head, self.config.heads
        weights, biases = (
            [torch.zeros_like(parts[1]), *parts[1:]] if parts else []
            for parts in self._projections([operand])
        )
        bias = head.store.vector(head.name("kv.bias"), *biases) if biases else None
        self._attend(head.linear("kv", [operand], weights, bias=bias), heads.kv_count)

    def mlp(self, x: str) -> str:
        head, hidden, width = self.head, self.config.hidden, self.config.mlp
        modules = {"mlp.gate_proj": width, "mlp.up_proj": width}
        weights = [head.checkpoint.take(f"{m}.weight", width, hidden) for m in modules]
        biases = self._biases(modules)
        wide = head.linear(
            "gate_up",
            [self.normed(x, "post_attention_layernorm")],
            weights,
            bias=head.store.vector(head.name("gate_up.bias"), *biases) if biases else None,
            swiglu=True,
        )
        return head.linear(
            "down_proj",
            [Operand(wide, width.length)],
            [head.checkpoint.take("mlp.down_proj.weight", hidden, width)],
            bias=head.bias("mlp.down_proj", hidden),
            residual=x,
        )

    def _projections(
        self, operands: Sequence[Operand]
    ) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        heads = self.config.heads
        rows = {"q": heads.queries, "k": heads.keys, "v": heads.keys}
        modules = {f"self_attn.{letter}_proj": size for letter, size in rows.items()}
        inputs = Size(sum(operand.width for operand in operands), "hidden_size")
        take = self.head.checkpoint.take
        weights = [take(f"{module}.weight", size, inputs) for module, size in modules.items()]
        return weights, self._biases(modules)

    def _biases(self, modules: dict[str, Size]) -> list[torch.Tensor]:
        """Of all, or of none."""
        checkpoint = self.head.checkpoint
        if not any(checkpoint.has(f"{module}.bias") for module in modules):
            return []
        return [checkpoint.take(f"{module}.bias", size) for module, size in modules.items()]

    def _attend(self, qkv: str, query_heads: int, bidirectional: bool = False) -> str:
        config, heads = self.config, self.config.heads
        # CATS's adapters may differ in their RoPE, and readings in its base.
        table = self.head.name(f"frequencies.{config.rope_base:g}")
        query_norm, key_norm = self._head_norms()
        return self.head.add(
            TreeAttention(
                qkv,
                f"{qkv}.attended",
                query_heads,
                heads.kv_count,
                heads.dim,
                config.score_scale,
                self.head.store.vector(table, config.frequencies),
                query_norm,
                key_norm,
                config.epsilon,
                self.window,
                bidirectional,
            )
        )

    def _head_norms(self) -> list[Tensor | None]:
        norms, dim = ("self_attn.q_norm", "self_attn.k_norm"), self.config.heads.dim
        are_there = any(map(self.has_norm, norms))
        return [self.head.gain(n, Size(dim, "head_dim")) if are_there else None for n in norms]


def layers_of(head: HeadBuilder, config: LayerConfig) -> list[Layer]:
    prefixes = [f"layers.{index}." for index in range(len(config.windows))]
    if head.checkpoint.has("midlayer.self_attn.q_proj.weight"):
        prefixes[0] = "midlayer."
    return [
        Layer(head.within(prefix), config, window)
        for prefix, window in zip(prefixes, config.windows, strict=True)
    ]
