"""From a Hugging Face checkpoint to a bundle. This runs on a workstation, and needs torch."""

from edgespec_export.description import outline_bundle
from edgespec_export.embeddings.export import export_embedding_bundle, is_embedding_model
from edgespec_export.export import export_bundle

__all__ = ["export_bundle", "export_embedding_bundle", "is_embedding_model", "outline_bundle"]
