"""An embedding table that stays on disk."""

from dataclasses import dataclass

from edgespec.bundle.ops.embed import Embed


@dataclass(frozen=True)
class MappedEmbed(Embed):
    """A model may have one, such as Gemma 4's per-layer embeddings.

    A step reads its rows from the bundle's file. No backend needs a kernel for it, since
    `backends/mapped_table.py` makes it an Input.
    """
