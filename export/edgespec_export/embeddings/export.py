"""The steps of an embedding model's export."""

import dataclasses
import importlib.metadata
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import torch

from edgespec.bundle import manifest as names
from edgespec.bundle.embedding_bundle import (
    EMBEDDINGS,
    MASK,
    POSITIONS,
    ROWS,
    WORDS,
    Dense,
    EmbeddingManifest,
    EmbeddingQuality,
    Pooling,
)
from edgespec.bundle.encoder.graph import Values, run_encoder
from edgespec.bundle.encoder.stored import StoredEncoder
from edgespec.bundle.manifest import FileRecord, Sizes, Source
from edgespec.bundle.pooling import Pooler
from edgespec.bundle.replacing import OTHER_OUTPUT, check_replaceable
from edgespec.errors import ExportError
from edgespec.storage.atomic import replacing_folder
from edgespec.storage.disk import sha256_of
from edgespec.storage.hub_names import hub_name
from edgespec.storage.paths import user_path
from edgespec_export.embeddings import bert
from edgespec_export.embeddings.modules import Modules
from edgespec_export.encoders.builder import EncoderBuilder
from edgespec_export.finding import find_folder
from edgespec_export.hub import MODULES
from edgespec_export.original import quiet_transformers
from edgespec_export.sample_texts import shipped_text, spread_text
from edgespec_export.tokenizer import read_tokenizer
from edgespec_export.weights import Progress

_MOST_SEQUENCES, _LEAST_ROWS = 128, 512
_LEAST_COSINE = {"fp32": 0.9999, "fp16": 0.999, "int8": 0.99}
# Other texts fare up to twice as badly as the worst of ours, and should still reach 0.999.
_DEFAULT_COSINE = 0.9995
# A kiosk's queries are often this short, and rounding hurts them most.
_SHORT_TEXTS = ("", "help", "OPEN 9-17", "Where is the lift?")


def is_embedding_model(model: str, revision: str | None = None) -> bool:
    on_hub = hub_name(model)
    if on_hub and on_hub.is_gguf:
        return False
    return ((find_folder(model, revision).path if on_hub else user_path(model)) / MODULES).exists()


@quiet_transformers()
def export_embedding_bundle(
    model: str,
    output: Path,
    weights: str | None = None,
    progress: Progress = lambda *_: None,
    *,
    calibration: str | None = None,
    revision: str | None = None,
) -> EmbeddingManifest:
    """By default the weights are int8 if that keeps the vectors, and else fp16."""
    output = user_path(output).resolve()
    check_replaceable(output, "embedding bundle")
    if weights not in (None, *_LEAST_COSINE):
        raise ExportError(f"An embedding model has no {weights} weights; choose --weights int8.")
    if not is_embedding_model(model, revision):
        raise ExportError(
            f"{model} has no {MODULES}, so it makes no embeddings; give a sentence-transformers "
            "model, such as sentence-transformers/all-MiniLM-L6-v2."
        )
    progress(f"Reading {model}", 0, 0)
    source = find_folder(model, revision)
    config, modules = bert.read_config(source), Modules(source)
    source.fetch(["vocab.txt", "sentencepiece.bpe.model"])
    given, settings = read_tokenizer(source.path, config), modules.settings
    definition = _lowercasing(given.definition) if settings.do_lower_case else given.definition
    most = min(settings.max_seq_length or given.original.model_max_length, bert.most_tokens(config))
    if most < 3:
        raise ExportError(f"{model} takes texts of only {most} tokens; correct max_seq_length.")
    original, dense = bert.load_original(source, config), modules.dense_layers(config.hidden_size)
    words, positions = original.get_input_embeddings().weight, bert.position_rows(original, most)
    size = len(dense[-1][0]) if dense else config.hidden_size * len(modules.modes)
    pooling = Pooling(
        modules.modes,
        [Dense(f"dense.{index}", has_tanh) for index, (_, has_tanh) in enumerate(dense)],
        min(size, max(settings.truncate_dim or size, 1)),
        modules.normalise,
    )

    tokenizer = tokenizers.Tokenizer.from_str(definition)
    tokenizer.enable_truncation(most)

    def encode(texts: Sequence[str]) -> list[list[int]]:
        return [[min(i, len(words) - 1) for i in tokenizer.encode(text).ids] for text in texts]

    samples = [_inputs(words.numpy(), positions.numpy(), t) for t in encode(_samples(calibration))]
    paragraphs = shipped_text("comparison").split("\n\n")
    texts = encode([*_SHORT_TEXTS, paragraphs[0], *(_sentences(p)[-1] for p in paragraphs[1:])])

    def write(folder: Path, weights: str) -> EmbeddingQuality:
        progress(f"Writing {weights} weights", 0, 0)
        builder = EncoderBuilder(folder, weights)
        builder.table(WORDS, words, exact=False)
        builder.table(POSITIONS, positions)
        for layer, (table, _) in zip(pooling.dense, dense, strict=True):
            builder.table(layer.table, table)
        outputs = {ROWS: bert.describe_layers(original, builder)}
        stored = builder.finish(outputs, samples, max(most, _LEAST_ROWS), _MOST_SEQUENCES)
        progress("Comparing the bundle with the original", 0, 0)
        return _compare(original, stored, pooling, texts)

    with replacing_folder(output, OTHER_OUTPUT) as folder:
        (folder / names.TOKENIZER_FILE).write_text(definition, "utf-8")
        quality = write(folder, weights or "int8")
        if weights is None and not quality.least_cosine >= _DEFAULT_COSINE:
            weights, quality = "fp16", write(folder, "fp16")
        weights = weights or "int8"
        if not quality.least_cosine >= _LEAST_COSINE[weights]:
            remedy = "report a bug" if weights == "fp32" else "export with --weights fp32"
            raise ExportError(
                f"With {weights} weights, a vector has a cosine of only {quality.least_cosine:.4f} "
                f"with the original's; {remedy}."
            )
        manifest = EmbeddingManifest(
            exported_by=f"edgespec {importlib.metadata.version('edgespec')}",
            source=Source(source.name, source.revision, config.model_type),
            weights=weights,
            sizes=Sizes(
                sum(p.numel() for name, p in original.named_parameters() if "pooler" not in name),
                len(words),
                config.hidden_size,
                config.num_hidden_layers,
                most,
            ),
            pooling=pooling,
            prompts=modules.prompts,
            default_prompt=settings.default_prompt_name,
            quality=quality,
            files={},
        )
        paths = sorted(folder.iterdir())
        files = {path.name: FileRecord(path.stat().st_size, sha256_of(path)) for path in paths}
        manifest = dataclasses.replace(manifest, files=files)
        (folder / names.MANIFEST_FILE).write_text(manifest.to_json())
        check_replaceable(output, "embedding bundle")
    return manifest


def _lowercasing(definition: str) -> str:
    fields = json.loads(definition)
    steps = [{"type": "Lowercase"}, *filter(None, [fields["normalizer"]])]
    fields["normalizer"] = {"type": "Sequence", "normalizers": steps}
    return json.dumps(fields, ensure_ascii=False)


def _sentences(text: str) -> list[str]:
    return re.split(r"(?<=[.?!])\s+|\n+", text.strip())


def _samples(own: str | None) -> list[str]:
    """Of all lengths. The first gives the reference values."""
    ours = shipped_text("calibration")
    sentences = _sentences(ours)[::2] + (_sentences(spread_text(own, 16, 400))[:64] if own else [])
    return [ours[:600], *sentences, *(" ".join(s.split()[:2]) for s in sentences[::2])]


def _inputs(words: Any, positions: Any, ids: list[int]) -> Values:
    return {
        EMBEDDINGS: words[ids] + positions[: len(ids)],
        MASK: np.ones((len(ids), 1), np.float32),
    }


def _compare(
    original: Any, stored: StoredEncoder, pooling: Pooling, texts: list[list[int]]
) -> EmbeddingQuality:
    tables = {name: stored.table(name) for name in stored.graph.tables}
    pool, cosines = Pooler(pooling, tables), []
    for ids in texts:
        inputs = {n: x[None] for n, x in _inputs(tables[WORDS], tables[POSITIONS], ids).items()}
        rows = run_encoder(stored.graph, stored.weights, inputs, in_int8=True)[ROWS][0]
        expected = original(torch.tensor([ids])).last_hidden_state[0].numpy()
        a, b = (pool(x, pooling.dimensions).astype(np.float64) for x in (rows, expected))
        cosines.append(a @ b / (np.linalg.norm(a) * np.linalg.norm(b)))
    return EmbeddingQuality(len(texts), float(np.mean(cosines)), float(np.min(cosines)))
