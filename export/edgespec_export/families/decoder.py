"""The pre-norm decoder with grouped-query attention that all families share."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from edgespec.bundle.ops import MAX_HEAD_DIM, Embed, Head, Linear, Operator, TreeAttention
from edgespec.bundle.tensors import Floats, Matrix, Tensor
from edgespec_export.balance import Junction
from edgespec_export.original import Loader, load_with_transformers
from edgespec_export.quantise import Role
from edgespec_export.refusals import refusal
from edgespec_export.rope import rope_frequencies
from edgespec_export.weights import Part, WeightSink

_EMBEDDING = "model.embed_tokens.weight"
_HEAD = "lm_head.weight"


class SparseLayers(Protocol):
    """The layers whose feed-forward part has experts."""

    def __contains__(self, layer: int) -> bool: ...

    def operators(
        self, weights: WeightSink, layer: int, norm: Tensor, epsilon: float
    ) -> list[Operator]:
        """From the value `{layer}.out` to `{layer}.down`."""

    def readers_of_norm(self, weights: WeightSink, layer: int) -> list[str]: ...

    def field_behind(self, tensor: str) -> str:
        """The field that decides whether a tensor of the feed-forward part exists."""


def feed_forward_norm(layer: int) -> str:
    return f"model.layers.{layer}.post_attention_layernorm.weight"


@dataclass(frozen=True)
class Decoder:
    config: Any
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    sparse: SparseLayers | None = None
    attention_scale: float | None = None
    embedding_scale: float = 1.0
    #: Of what each layer adds to the residual stream.
    branch_scale: float = 1.0
    logit_scale: float = 1.0
    #: The checkpoint's own names for transformers' fields.
    spellings: Mapping[str, str] = field(default_factory=dict)
    load_original: Loader = load_with_transformers

    def __post_init__(self) -> None:
        c = self.config
        if c.num_attention_heads % c.num_key_value_heads:
            reason = f"that does not divide the {c.num_attention_heads} heads"
            name = self.spellings.get("num_key_value_heads", "num_key_value_heads")
            raise refusal(name, c.num_key_value_heads, reason)
        if self.head_dim % 2 or not 0 < self.head_dim <= MAX_HEAD_DIM:
            raise refusal("head_dim", self.head_dim, f"it must be even and at most {MAX_HEAD_DIM}")
        if not set(getattr(c, "layer_types", None) or []) <= {
            "full_attention",
            "sliding_attention",
        }:
            raise refusal("layer_types", c.layer_types)
        self.rope_frequencies()

    @property
    def head_dim(self) -> int:
        c = self.config
        return int(getattr(c, "head_dim", None) or c.hidden_size // c.num_attention_heads)

    @property
    def max_context(self) -> int:
        """A sliding window changes nothing until a text is longer, so no longer one is allowed."""
        c = self.config
        window = getattr(c, "sliding_window", None)
        return int(min(c.max_position_embeddings, window or math.inf))

    def rope_frequencies(self) -> Floats:
        return rope_frequencies(self.config.rope_parameters, self.head_dim)

    def field_behind(self, tensor: str) -> str:
        """The field that decides whether a tensor exists."""
        layer = re.match(r"model\.layers\.(\d+)\.(mlp\.|block_sparse_moe\.)?", tensor)
        if not layer:
            return "tie_word_embeddings" if tensor == _HEAD else "model_type"
        if int(layer[1]) >= self.config.num_hidden_layers:
            return "num_hidden_layers"
        if layer[2] and self.sparse:
            return self.sparse.field_behind(tensor)
        if tensor.endswith(".bias"):
            return "mlp_bias" if layer[2] else "attention_bias"
        return "num_hidden_layers or model_type"

    def junctions(self, weights: WeightSink) -> Iterator[Junction]:
        for layer in range(self.config.num_hidden_layers):
            prefix, norm = f"model.layers.{layer}", feed_forward_norm(layer)
            qkv = [f"{prefix}.self_attn.{name}_proj.weight" for name in "qkv"]
            yield Junction([f"{prefix}.input_layernorm.weight"], qkv)
            if self.sparse and layer in self.sparse:
                readers = self.sparse.readers_of_norm(weights, layer)
                yield Junction([norm], readers, follows_norm=True)
                continue
            gate, up, down = (f"{prefix}.mlp.{n}_proj.weight" for n in ("gate", "up", "down"))
            yield Junction([norm], [gate, up])
            yield Junction([up, f"{prefix}.mlp.up_proj.bias"], [down])

    @property
    def _stream_epsilon(self) -> float:
        """The graph's stream is the model's over `branch_scale`, which no norm notices otherwise.

        Scaling each branch's weights instead would push their fp16 scales into the subnormals.
        """
        return float(self.config.rms_norm_eps / self.branch_scale**2)

    def operators(self, weights: WeightSink, vocab_size: int) -> list[Operator]:
        """`vocab_size` leaves out the rows that only pad the model's vocabulary."""
        c = self.config
        tied = c.tie_word_embeddings and weights.merge_if_equal(_EMBEDDING, _HEAD)

        def table(name: str, source: str, scale: float = 1.0) -> Matrix:
            part = Part(source, c.vocab_size, "vocab_size", used_rows=vocab_size, scale=scale)
            return weights.matrix(name, [part], c.hidden_size, "hidden_size", role="table")

        table_scale = self.embedding_scale / self.branch_scale
        embedding = table("embedding", _EMBEDDING, table_scale)
        frequencies = weights.constant("rope.frequencies", self.rope_frequencies())
        operators: list[Operator] = [Embed("embedded", embedding)]
        stream = "embedded"
        for layer in range(c.num_hidden_layers):
            operators += self._attention(weights, layer, stream, frequencies)
            operators += self._mlp(weights, layer)
            stream = f"{layer}.down"
        gain = self.logit_scale / (table_scale if tied else 1)
        norm = weights.vector(
            "head.norm", [Part("model.norm.weight", c.hidden_size, "hidden_size", scale=gain)]
        )
        head = embedding if tied else table("head", _HEAD)
        return [*operators, Head(stream, head, norm, self._stream_epsilon)]

    def _attention(
        self, weights: WeightSink, layer: int, stream: str, frequencies: Tensor
    ) -> list[Operator]:
        c, dim = self.config, self.head_dim
        heads, kv_heads = c.num_attention_heads, c.num_key_value_heads
        prefix = f"model.layers.{layer}.self_attn"
        qkv = [
            Part(f"{prefix}.q_proj", heads * dim, "num_attention_heads and head_dim"),
            Part(f"{prefix}.k_proj", kv_heads * dim, "num_key_value_heads and head_dim"),
            Part(f"{prefix}.v_proj", kv_heads * dim, "num_key_value_heads and head_dim"),
        ]
        query_norm, key_norm = (
            weights.vector(f"{layer}.{name}", [Part(f"{prefix}.{name}.weight", dim, "head_dim")])
            if self.qk_norm
            else None
            for name in ("q_norm", "k_norm")
        )
        out = [Part(f"{prefix}.o_proj", c.hidden_size, "hidden_size")]
        return [
            self._expanding(weights, layer, "qkv", stream, qkv, self.qkv_bias),
            TreeAttention(
                f"{layer}.qkv",
                f"{layer}.attended",
                heads,
                kv_heads,
                dim,
                scale=dim**-0.5 if self.attention_scale is None else float(self.attention_scale),
                frequencies=frequencies,
                query_norm=query_norm,
                key_norm=key_norm,
                epsilon=c.rms_norm_eps,
            ),
            Linear(
                f"{layer}.attended",
                f"{layer}.out",
                weights.matrix(f"{layer}.out", _suffixed(out, "weight"), heads * dim, "head_dim"),
                bias=_bias(weights, f"{layer}.out", out, self.output_bias),
                residual=stream,
            ),
        ]

    def _mlp(self, weights: WeightSink, layer: int) -> list[Operator]:
        c, prefix = self.config, f"model.layers.{layer}.mlp"
        if self.sparse and layer in self.sparse:
            gain = Part(feed_forward_norm(layer), c.hidden_size, "hidden_size")
            norm = weights.vector(f"{layer}.experts.norm", [gain])
            return self.sparse.operators(weights, layer, norm, self._stream_epsilon)
        inner, stream, name = c.intermediate_size, f"{layer}.out", f"{layer}.down"
        gate_up = [Part(f"{prefix}.{p}_proj", inner, "intermediate_size") for p in ("gate", "up")]
        down = [Part(f"{prefix}.down_proj", c.hidden_size, "hidden_size")]
        return [
            self._expanding(weights, layer, "gate_up", stream, gate_up, self.mlp_bias),
            Linear(
                f"{layer}.gate_up",
                name,
                weights.matrix(name, _suffixed(down, "weight"), inner, "intermediate_size"),
                bias=_bias(weights, name, down, self.mlp_bias),
                residual=stream,
            ),
        ]

    def _expanding(
        self, weights: WeightSink, layer: int, kind: str, stream: str, parts: list[Part], bias: bool
    ) -> Linear:
        """Several projections of the normalised stream, as one matrix."""
        name, hidden = f"{layer}.{kind}", self.config.hidden_size
        norm = "input_layernorm" if kind == "qkv" else "post_attention_layernorm"
        gain = Part(f"model.layers.{layer}.{norm}.weight", hidden, "hidden_size")
        role: Role = "other" if kind == "qkv" else "gate and up"
        return Linear(
            stream,
            name,
            weights.matrix(name, _suffixed(parts, "weight"), hidden, "hidden_size", role),
            norm=weights.vector(f"{name}.norm", [gain]),
            epsilon=self._stream_epsilon,
            bias=_bias(weights, name, parts, bias),
            swiglu=kind == "gate_up",
        )


def _suffixed(modules: list[Part], suffix: str) -> list[Part]:
    return [Part(f"{part.name}.{suffix}", part.rows, part.rows_field) for part in modules]


def _bias(weights: WeightSink, name: str, modules: list[Part], present: bool) -> Tensor | None:
    return weights.vector(f"{name}.bias", _suffixed(modules, "bias")) if present else None
