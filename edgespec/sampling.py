"""How a token is chosen from logits."""

from dataclasses import dataclass

from edgespec.bundle.manifest import SamplingDefaults


@dataclass(frozen=True)
class Sampling(SamplingDefaults):
    """Applied in this order: repetition penalty, temperature, top-k, top-p, min-p."""

    seed: int = 0
