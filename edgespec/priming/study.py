"""One pass of a new bundle over our model-written dialogues, for as long as there is time."""

import contextlib
import logging
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from edgespec.backends.base import Backend
from edgespec.backends.build_files import BuildFiles
from edgespec.backends.cpu.build import CpuBuilder
from edgespec.backends.mapped_table import MappedTable, without_table, write_table_place
from edgespec.bundle import manifest as names
from edgespec.bundle.manifest import Manifest
from edgespec.bundle.tensors import WeightFile
from edgespec.decoding.transcribing import transcribe
from edgespec.device.host import default_threads
from edgespec.drafters.prior import Prior
from edgespec.drafters.transcript import Transcript
from edgespec.errors import EdgespecError, first_line
from edgespec.priming.dialogues import Dialogue, read_dialogues
from edgespec.priming.fit import fitted_weights
from edgespec.priming.table import prior_entries
from edgespec.storage.disk import require_disk

logger = logging.getLogger(__name__)

DEFAULT_SECONDS = 60

_CONTEXT = 1024

Progress = Callable[[str, int, int], None]


def write_prior(folder: Path, manifest: Manifest, *, seconds: float, progress: Progress) -> None:
    """The bundle is sound without one, so a machine that cannot run it gives only a warning."""
    if not seconds:
        return
    try:
        dialogues = read_dialogues(folder, manifest, min(_CONTEXT, manifest.sizes.max_context))
        studied = study(folder, dialogues, seconds, progress)
        others = [dialogue.as_written() for dialogue in dialogues[len(studied) :]]
        weights = fitted_weights(studied, others, manifest.sizes.vocab_size)
        Prior(weights, prior_entries(studied + others)).write(folder / names.PRIOR_FILE)
    except (EdgespecError, MemoryError, OSError) as error:
        (folder / names.PRIOR_FILE).unlink(missing_ok=True)
        cause = first_line(error).partition("; ")[0] or "too little memory"
        logger.warning("The bundle gets no prior (%s); it only starts less fast.", cause)


def study(
    folder: Path, dialogues: Sequence[Dialogue], seconds: float, progress: Progress
) -> list[Transcript]:
    """The model's predictions for the first dialogues, and at least for one."""
    stage, start = "Making the drafter's prior", time.monotonic()
    progress(stage, 0, 100)
    transcripts = list[Transcript]()
    context = max(len(dialogue.tokens) for dialogue in dialogues)
    with contextlib.closing(_open_on_cpu(folder, context)) as backend:
        for dialogue in dialogues:
            before = transcripts[-1] if transcripts else None
            transcripts.append(transcribe(backend, dialogue.tokens, dialogue.prompt_tokens, before))
            done = max((time.monotonic() - start) / seconds, len(transcripts) / len(dialogues))
            progress(stage, max(1, min(int(100 * done), 100)), 100)
            if done >= 1:
                break
    logger.info("The model read %d of %d dialogues.", len(transcripts), len(dialogues))
    return transcripts


def _open_on_cpu(folder: Path, context: int) -> Backend:
    """Not through the build cache, which knows a bundle by its finished manifest."""
    # Running needs no onnx, which takes a fifth of a second to import.
    from edgespec.bundle.onnx_graph import read_graph

    builder, weights = CpuBuilder(default_threads()), WeightFile(folder / names.WEIGHTS_FILE)
    stored = read_graph(folder / names.GRAPH_FILE)
    graph, size = without_table(stored, weights)
    builder.require_memory(graph, size, context)
    require_disk(folder, size, "choose another --output")
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        builder.pack(graph, weights, Path(scratch))
        write_table_place(stored, Path(scratch))
        files = BuildFiles.of(Path(scratch))
        backend = builder.open(files, context)
        backend.table = MappedTable.of(files, weights.path)
        return backend
