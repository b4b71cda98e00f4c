"""One pass of a new bundle over our model-written dialogues, for as long as there is time."""

import contextlib
import json
import logging
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from edgespec.backends.base import Backend
from edgespec.backends.build_files import BuildFiles
from edgespec.backends.cpu.build import CpuBuilder
from edgespec.bundle import manifest as names
from edgespec.bundle.manifest import Manifest
from edgespec.bundle.tensors import WeightFile
from edgespec.device.host import default_threads
from edgespec.drafters.prior import Prior
from edgespec.drafters.transcript import Transcript
from edgespec.errors import EdgespecError, PromptError, first_line
from edgespec.files import require_disk
from edgespec.priming.fit import fitted_weights
from edgespec.priming.table import prior_entries, shared_length
from edgespec.text.prompt import PromptEncoder
from edgespec.text.tokenizer import Tokenizer
from edgespec.tree import TOP_K, Predictions

logger = logging.getLogger(__name__)

DEFAULT_SECONDS = 75
#: `python -m benchmarks.write_dialogues` writes it.
DIALOGUES = Path(__file__).with_name("dialogues.jsonl")

_CONTEXT = 1024
# With a tokenizer that splits English finely, the table would otherwise outgrow 20 MB.
_MOST_ROWS = 75_000

Progress = Callable[[str, int, int], None]


def write_prior(folder: Path, manifest: Manifest, *, seconds: float, progress: Progress) -> None:
    """The bundle is sound without one, so a machine that cannot run it gives only a warning."""
    if not seconds:
        return
    try:
        transcripts = study(folder, manifest, seconds, progress)
        weights = fitted_weights(transcripts, manifest.sizes.vocab_size)
        Prior(weights, prior_entries(transcripts)).write(folder / names.PRIOR_FILE)
    except (EdgespecError, MemoryError, OSError) as error:
        (folder / names.PRIOR_FILE).unlink(missing_ok=True)
        cause = first_line(error).partition("; ")[0] or "too little memory"
        logger.warning("The bundle gets no prior (%s); it only starts less fast.", cause)


def study(folder: Path, manifest: Manifest, seconds: float, progress: Progress) -> list[Transcript]:
    """At least one dialogue."""
    stage, start = "Making the drafter's prior", time.monotonic()
    progress(stage, 0, 100)
    context = min(_CONTEXT, manifest.sizes.max_context)
    texts, transcripts, rows = list(_encoded(folder, manifest, context)), list[Transcript](), 0
    with contextlib.closing(_open_on_cpu(folder, context)) as backend:
        for tokens, prompt_tokens in texts:
            before = transcripts[-1] if transcripts else None
            known = shared_length(before.tokens, tokens) if before else 0
            predictions = _predict(backend, tokens, known, before)
            transcripts.append(Transcript(tokens, prompt_tokens, predictions))
            rows += len(tokens) - known
            spent = (time.monotonic() - start) / seconds
            done = max(spent, len(transcripts) / len(texts), rows / _MOST_ROWS)
            progress(stage, max(1, min(int(100 * done), 100)), 100)
            if done >= 1:
                break
    logger.info("The prior is from %d of %d dialogues.", len(transcripts), len(texts))
    return transcripts


def _encoded(folder: Path, manifest: Manifest, context: int) -> Iterator[tuple[list[int], int]]:
    """Each dialogue's tokens, and how many of them are its prompt."""
    path = folder / names.TEMPLATE_FILE
    template = path.read_text("utf-8") if path.exists() else None
    definition = (folder / names.TOKENIZER_FILE).read_text("utf-8")
    tokenizer = Tokenizer(definition, manifest.end_ids, template or "")
    encoder = PromptEncoder(tokenizer, template, manifest.special_tokens, context)
    for line in DIALOGUES.read_bytes().splitlines():
        question, answer = json.loads(line)
        try:
            prompt = encoder.encode(question)
        except PromptError:  # a model without a template that works continues plain text
            prompt = encoder.encode(f"{question}\n", raw=True)
        tokens = prompt + tokenizer.encode_continuation(answer)
        tokens = [token for token in tokens if token < manifest.sizes.vocab_size][:context] or [0]
        yield tokens, max(1, min(len(prompt), len(tokens)))


def _open_on_cpu(folder: Path, context: int) -> Backend:
    """Not through the build cache, which knows a bundle by its finished manifest."""
    # Running needs no onnx, which takes a fifth of a second to import.
    from edgespec.bundle.onnx_graph import read_graph

    builder, weights = CpuBuilder(default_threads()), folder / names.WEIGHTS_FILE
    graph, size = read_graph(folder / names.GRAPH_FILE), weights.stat().st_size
    builder.require_memory(graph, size, context)
    require_disk(folder, size, "choose another --output")
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        builder.pack(graph, WeightFile(weights), Path(scratch))
        return builder.open(BuildFiles.of(Path(scratch)), context)


def _predict(
    backend: Backend, tokens: list[int], known: int, before: Transcript | None
) -> Predictions:
    """The first `known` tokens are those of the text before, and are in the KV cache."""
    ids = np.empty((len(tokens), TOP_K), np.int32)
    probabilities = np.empty(ids.shape, np.float32)
    if before:
        shared = before.predictions.rows(0, known)
        ids[:known], probabilities[:known] = shared.ids, shared.probabilities
    backend.rewind(known)
    for start in range(known, len(tokens), backend.prefill_rows):
        rows = slice(start, start + backend.prefill_rows)
        predicted = backend.prefill(tokens[rows], 0)
        ids[rows], probabilities[rows] = predicted.ids, predicted.probabilities
        backend.keep(range(len(predicted.ids)))
    return Predictions(ids, probabilities)
