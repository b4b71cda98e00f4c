"""The pieces that families share. Each adds its operators to a builder."""

from edgespec_export.blocks.attention import AttentionNames, attention, llama_qkv, shared_attention
from edgespec_export.blocks.experts import STACKED, ExpertNames, top_k_experts
from edgespec_export.blocks.heads import heads_of
from edgespec_export.blocks.mlp import gated_mlp
from edgespec_export.blocks.projections import post_norm, project_in, project_out
from edgespec_export.blocks.recurrent import delta_net, short_convolution
from edgespec_export.blocks.rope import no_rope, rope, rope_by_type
from edgespec_export.blocks.stream import Stream, embed, head

__all__ = [
    "STACKED",
    "AttentionNames",
    "ExpertNames",
    "Stream",
    "attention",
    "delta_net",
    "embed",
    "gated_mlp",
    "head",
    "heads_of",
    "llama_qkv",
    "no_rope",
    "post_norm",
    "project_in",
    "project_out",
    "rope",
    "rope_by_type",
    "shared_attention",
    "short_convolution",
    "top_k_experts",
]
