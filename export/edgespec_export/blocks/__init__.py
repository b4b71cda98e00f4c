"""The pieces that families share. Each adds its operators to a builder."""

from edgespec_export.blocks.attention import attention
from edgespec_export.blocks.experts import STACKED, ExpertNames, top_k_experts
from edgespec_export.blocks.heads import heads_of
from edgespec_export.blocks.mlp import gated_mlp
from edgespec_export.blocks.rope import no_rope, rope
from edgespec_export.blocks.stream import Stream, embed, head

__all__ = [
    "STACKED",
    "ExpertNames",
    "Stream",
    "attention",
    "embed",
    "gated_mlp",
    "head",
    "heads_of",
    "no_rope",
    "rope",
    "top_k_experts",
]
