"""A bundle that turns texts into vectors: an encoder, a tokenizer, and how to pool its rows."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from edgespec.bundle import manifest as names
from edgespec.bundle.encoder.graph import EncoderGraph
from edgespec.bundle.encoder.ops import Shape
from edgespec.bundle.manifest import FileRecord, Sizes, Source, checked_fields, checksummed_json
from edgespec.bundle.reader import CheckedFolder
from edgespec.bundle.tensors import WEIGHT_BITS
from edgespec.storage.atomic import read_cached_json
from edgespec.typed_json import as_type

EMBEDDING_FORMAT_VERSION = 1
#: The encoder's inputs, output and tables.
EMBEDDINGS, MASK, ROWS, WORDS, POSITIONS = "embeddings", "mask", "rows", "words", "positions"

PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


@dataclass(frozen=True)
class Dense:
    """A layer after the pooling."""

    #: One of the encoder's: [outputs, inputs + 1], with the bias last.
    table: str
    tanh: bool


@dataclass(frozen=True)
class Pooling:
    """From a text's rows to its vector, as in sentence-transformers."""

    #: Their results stand side by side.
    modes: list[PoolingMode]
    dense: list[Dense]
    #: So many of the first numbers are kept.
    dimensions: int
    normalise: bool


@dataclass(frozen=True)
class EmbeddingQuality:
    """The bundle against transformers in float32, with activations as the cpu backend has them."""

    texts: int
    mean_cosine: float
    least_cosine: float


@dataclass(frozen=True)
class EmbeddingManifest:
    exported_by: str
    source: Source
    weights: str
    #: `max_context` is the most tokens of one text, with its special tokens.
    sizes: Sizes
    pooling: Pooling
    #: By name, what may be put before a text.
    prompts: dict[str, str]
    default_prompt: str | None
    quality: EmbeddingQuality
    files: dict[str, FileRecord]

    def to_json(self) -> str:
        header = {"format": names.EMBEDDING_FORMAT, "format_version": EMBEDDING_FORMAT_VERSION}
        return checksummed_json(header | dataclasses.asdict(self))

    @staticmethod
    def from_json(text: bytes) -> "EmbeddingManifest":
        """Raises ValueError, with the key at fault."""
        fields = checked_fields(text, names.EMBEDDING_FORMAT, EMBEDDING_FORMAT_VERSION)
        manifest: EmbeddingManifest = as_type(EmbeddingManifest, fields)
        conditions = {
            "weights": manifest.weights in WEIGHT_BITS,
            "sizes": min(dataclasses.astuple(manifest.sizes)) > 0,
            "pooling": bool(manifest.pooling.modes) and manifest.pooling.dimensions > 0,
            "default_prompt": manifest.default_prompt in (None, *manifest.prompts),
            "files": manifest.files.keys() == names.EMBEDDING_FILES,
        }
        for key, holds in conditions.items():
            if not holds:
                raise ValueError(f"'{key}' has an impossible value")
        return manifest

    def fits(self, graph: EncoderGraph) -> bool:
        width, longest = self.sizes.hidden_size, self.sizes.max_context
        tables = {name: (table.outputs, table.inputs) for name, table in graph.tables.items()}
        size = width * len(self.pooling.modes)
        for layer in self.pooling.dense:
            outputs, inputs = tables.get(layer.table, (0, 0))
            size = outputs * (inputs == size + 1)
        return (
            graph.inputs == {EMBEDDINGS: width, MASK: 1}
            and graph.shapes.get(graph.outputs.get(ROWS, "")) == Shape(width)
            and graph.row_multiple == 1
            and tables.get(WORDS) == (self.sizes.vocab_size, width)
            and tables.get(POSITIONS) == (longest, width)
            and longest <= graph.most_rows
            and self.pooling.dimensions <= size
        )


class EmbeddingBundle(CheckedFolder[EmbeddingManifest]):
    kind = "embedding bundle"
    newest_version = EMBEDDING_FORMAT_VERSION
    writers = "`edgespec export sentence-transformers/all-MiniLM-L6-v2 -o BUNDLE`"
    mix_up = "makes no embeddings; export a sentence-transformers model, and give its bundle"
    telltale = names.ENCODER_GRAPH_FILE

    def _from_json(self, text: bytes) -> EmbeddingManifest:
        return EmbeddingManifest.from_json(text)


def is_embedding_bundle(folder: Path) -> bool:
    """By what its manifest claims."""
    fields = read_cached_json(folder / names.MANIFEST_FILE)
    return isinstance(fields, dict) and fields.get("format") == names.EMBEDDING_FORMAT
