"""An embedding model that is open: what `edgespec.load_embedder` returns."""

from __future__ import annotations

import collections
import threading
from collections.abc import Generator, Iterable

import numpy as np

from edgespec.backends.builder import Builder
from edgespec.backends.encoders.base import Encoder
from edgespec.backends.encoders.opening import open_encoder
from edgespec.bundle.embedding_bundle import (
    EMBEDDINGS,
    MASK,
    POSITIONS,
    ROWS,
    WORDS,
    EmbeddingBundle,
    EmbeddingManifest,
)
from edgespec.bundle.encoder.stored import StoredEncoder
from edgespec.bundle.manifest import MANIFEST_FILE, TOKENIZER_FILE
from edgespec.bundle.origin import note_use
from edgespec.bundle.pooling import Pooler
from edgespec.bundle.tensors import Floats
from edgespec.embeddings.inputs import TextInputs
from edgespec.errors import PromptError, first_line
from edgespec.ranges import check_integer

# A text is padded by its own length alone, so that its vector does not depend on the others.
_ROW_MULTIPLE = 4
# A batch is what an urgent request waits for, and on a CPU a larger one is no faster.
_BATCH_ROWS = 512


class Embedder:
    """Turns texts into vectors. Threads may share it."""

    def __init__(self, manifest: EmbeddingManifest, inputs: TextInputs, encoder: Encoder) -> None:
        self.inputs, self._encoder = inputs, encoder
        self.name, self.backend = manifest.source.model, encoder.name
        #: The length of a vector.
        self.dimensions = manifest.pooling.dimensions
        #: Of one text, with its special tokens.
        self.max_tokens = inputs.max_tokens
        self._pool = Pooler(manifest.pooling, encoder.tables)
        self._lock = threading.Lock()

    def embed(
        self,
        texts: str | Iterable[str],
        *,
        truncate: bool | int = False,
        prompt_name: str | None = None,
        dimensions: int | None = None,
    ) -> Floats:
        """A row for each text, or one vector for one string.

        A text that is too long is refused, unless `truncate` is true or a number of tokens.
        `prompt_name` puts one of the model's own prompts before each text.
        """
        if isinstance(texts, bytes) or not isinstance(texts, Iterable):
            raise PromptError(f"texts is of type {type(texts).__name__}; give a list of strings.")
        listed = [texts] if isinstance(texts, str) else list(texts)
        vectors = np.empty((len(listed), self.resolve_dimensions(dimensions)), np.float32)
        ids = self.inputs.of_texts(listed, self.inputs.limit(truncate), prompt_name)
        for places, batch in self.batches(ids, vectors.shape[1]):
            vectors[places] = batch
        return vectors.reshape(-1) if isinstance(texts, str) else vectors

    def resolve_dimensions(self, asked: int | None) -> int:
        most = self.dimensions
        return most if asked is None else check_integer("dimensions", asked, 1, most)

    def batches(
        self, texts: list[list[int]], dimensions: int
    ) -> Generator[tuple[list[int], Floats], None, None]:
        """For a scheduler: the places of some of the texts and their vectors, a run at a time."""
        graph, alike = self._encoder.graph, collections.defaultdict(list)
        for place, ids in enumerate(texts):
            alike[min(len(ids) + -len(ids) % _ROW_MULTIPLE, self.max_tokens)].append(place)
        for rows, places in alike.items():
            count = min(max(1, min(_BATCH_ROWS, graph.most_rows) // rows), graph.most_sequences)
            for start in range(0, len(places), count):
                some = places[start : start + count]
                yield some, self._run([texts[place] for place in some], rows, dimensions)

    def close(self) -> None:
        """Frees the weights and the threads now, without waiting for the garbage collector."""
        with self._lock:
            self._encoder.close()

    def __enter__(self) -> Embedder:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self, texts: list[list[int]], rows: int, dimensions: int) -> Floats:
        tables, lengths = self._encoder.tables, np.array([len(ids) for ids in texts])
        padded = [ids + [0] * (rows - len(ids)) for ids in texts]
        inputs = {
            EMBEDDINGS: tables[WORDS][padded] + tables[POSITIONS][:rows],
            MASK: (np.arange(rows) < lengths[:, None])[..., None].astype(np.float32),
        }
        with self._lock:
            outputs = self._encoder.run_batch(inputs)[ROWS]
        return np.stack(
            [self._pool(x[:length], dimensions) for x, length in zip(outputs, lengths, strict=True)]
        )


def open_embedder(builder: Builder, bundle: EmbeddingBundle, *, rebuild: bool = False) -> Embedder:
    manifest = bundle.manifest
    if not manifest.fits(StoredEncoder.of(bundle).graph):
        raise bundle.damaged(MANIFEST_FILE, "its sizes are not the encoder's")
    try:
        inputs = TextInputs((bundle.path / TOKENIZER_FILE).read_text("utf-8"), manifest)
    except Exception as error:  # the library raises no narrower type
        raise bundle.damaged(TOKENIZER_FILE, first_line(error)) from error
    note_use(bundle)
    return Embedder(manifest, inputs, open_encoder(builder, bundle, rebuild=rebuild))
