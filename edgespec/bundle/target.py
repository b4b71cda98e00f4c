"""A bundle's model as its checkpoint had it, for making a draft head."""

import functools

import numpy as np

from edgespec.bundle.graph import Taps
from edgespec.bundle.manifest import UNSCALED, Manifest
from edgespec.bundle.ops import (
    Embed,
    Head,
    Linear,
    MappedEmbed,
    Operator,
    SharedAttention,
    TreeAttention,
    TreeConvolution,
)
from edgespec.bundle.reader import Bundle
from edgespec.bundle.tensors import Floats
from edgespec.errors import BundleError, OptionError

_NOT_LENT: dict[type[Operator], str] = {
    TreeConvolution: "recurrent state",
    SharedAttention: "shared caches",
    MappedEmbed: "per-layer embeddings",
}


def taps_of(manifest: Manifest, layers: tuple[int, ...], spare_width: int = 0) -> Taps:
    scale = (manifest.scales or UNSCALED).stream
    return Taps(layers, manifest.sizes.hidden_size, scale, spare_width)


def require_scales(bundle: Bundle) -> None:
    if bundle.manifest.scales is None and bundle.manifest.source.family.startswith("granite"):
        raise BundleError(
            f"{bundle.path} does not record Granite's multipliers, which a draft head needs; "
            "export the model again with this release."
        )


class Target:
    """The weights are the bundle's, so they have been rounded."""

    def __init__(self, bundle: Bundle) -> None:
        require_scales(bundle)
        self.bundle, self.graph = bundle, bundle.read_graph()
        self.name, sizes = bundle.manifest.source.model, bundle.manifest.sizes
        self.hidden_size, self.layers = sizes.hidden_size, sizes.layers
        self.vocab_size = sizes.vocab_size
        self.scales = bundle.manifest.scales or UNSCALED
        embed, *_, head = self.graph.operators
        assert isinstance(embed, Embed)
        assert isinstance(head, Head)
        self._embed, self._head = embed, head
        #: The graph's LM head over the checkpoint's.
        self.head_scale = self.scales.embedding if head.weight == embed.weight else 1.0
        self.epsilon, self.soft_cap = head.epsilon * self.scales.stream**2, head.soft_cap

    @functools.cached_property
    def attention(self) -> TreeAttention:
        """Of the first layer that has one."""
        for op in self.graph.operators:
            if isinstance(op, TreeAttention):
                return op
        raise OptionError(f"{self.name} has no attention for a head to imitate; choose another.")

    @property
    def mlp_width(self) -> int | None:
        """None if it has only experts."""
        gated = (op for op in self.graph.operators if isinstance(op, Linear) and op.swiglu)
        return next((op.output_width for op in gated), None)

    def require_lendable(self, method: str, layers: int) -> None:
        """For a head that runs so many of the model's first layers itself."""
        for op in self.graph.operators[: self.graph.layer_starts[layers]]:
            if part := _NOT_LENT.get(type(op)):
                raise OptionError(
                    f"{method} runs the first layers of {self.name}, and cannot borrow their "
                    f"{part}; choose another method, such as eagle3."
                )

    def frequencies(self) -> Floats:
        return self.bundle.weights.read(self.attention.frequencies)

    def embedding(self, start: int = 0, stop: int | None = None) -> Floats:
        rows = self.bundle.weights.dequantise(self._embed.weight, start, stop)
        return rows / np.float32(self.scales.embedding)

    def head_weights(self, start: int = 0, stop: int | None = None) -> Floats:
        """Its logits are these times the normed final state, times `scales.logits`."""
        rows = self.bundle.weights.dequantise(self._head.weight, start, stop)
        return rows / np.float32(self.head_scale)

    def final_gain(self) -> Floats:
        gain: Floats = self.bundle.weights.read(self._head.norm)
        return gain * np.float32(self.head_scale / self.scales.logits)
