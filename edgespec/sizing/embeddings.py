"""What `edgespec info` says of an embedding bundle."""

from dataclasses import dataclass

from edgespec.backends.encoders.footprint import encoder_bytes
from edgespec.bundle.embedding_bundle import EmbeddingBundle, EmbeddingQuality, Pooling
from edgespec.bundle.encoder.stored import StoredEncoder
from edgespec.bundle.manifest import Sizes, Source
from edgespec.sizing.memory import TOKENIZER_BYTES_PER_TOKEN


@dataclass(frozen=True)
class EmbeddingReport:
    source: Source
    sizes: Sizes
    weights: str
    pooling: Pooling
    prompts: dict[str, str]
    default_prompt: str | None
    quality: EmbeddingQuality
    exported_by: str
    #: The bytes of each.
    files: dict[str, int]
    #: What it adds to a process, on the CPU and on a GPU.
    memory_bytes: int
    gpu_memory_bytes: int


def report_on_embeddings(bundle: EmbeddingBundle) -> EmbeddingReport:
    manifest, graph = bundle.manifest, StoredEncoder.of(bundle).graph
    tokenizer = TOKENIZER_BYTES_PER_TOKEN * manifest.sizes.vocab_size
    return EmbeddingReport(
        manifest.source,
        manifest.sizes,
        manifest.weights,
        manifest.pooling,
        manifest.prompts,
        manifest.default_prompt,
        manifest.quality,
        manifest.exported_by,
        {name: record.bytes for name, record in manifest.files.items()},
        tokenizer + encoder_bytes(graph, on_gpu=False),
        tokenizer + encoder_bytes(graph, on_gpu=True),
    )
