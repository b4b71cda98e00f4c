"""All that `edgespec info` says."""

import logging
from dataclasses import dataclass

from edgespec.backends.builder import Footprint
from edgespec.backends.cpu.build import cpu_footprint
from edgespec.backends.cuda.build import CudaBuilder
from edgespec.backends.mapped_table import with_table_as_input
from edgespec.backends.select import choose_builder
from edgespec.bundle.encoder.stored import StoredEncoder
from edgespec.bundle.head_bundle import HeadBundle, target_record
from edgespec.bundle.manifest import PRIOR_FILE, Sizes, Source
from edgespec.bundle.outline import Outline
from edgespec.bundle.reader import Bundle
from edgespec.decoding.snapshots import LEAST_SNAPSHOTS
from edgespec.device.board import JETSONS, Jetson, find_jetson
from edgespec.device.system_files import system_root
from edgespec.errors import BackendError
from edgespec.opening import open_tokenizer, resolve_context
from edgespec.sizing.boards import BoardFit, GpuEstimate
from edgespec.sizing.contents import Contents, Format, formats_of
from edgespec.sizing.head import NO_HEAD, head_footprint
from edgespec.sizing.memory import Memory, peak_memory
from edgespec.sizing.vision import VisionReport, report_on_vision

logger = logging.getLogger(__name__)

# The most that export makes from its dialogues.
_PRIOR_BYTES = 20_000_000


@dataclass(frozen=True)
class Report:
    source: Source
    sizes: Sizes
    weights: str
    formats: list[Format]
    context: int
    backend: str
    memory: Memory
    weight_bytes_per_step: int
    boards: list[BoardFit]
    #: None for a model that is not exported yet.
    bundle: Contents | None
    #: None for a model that takes no images.
    vision: VisionReport | None


def report_on_bundle(
    bundle: Bundle, context: int | None, board: Jetson | None, head: HeadBundle | None = None
) -> Report:
    manifest = bundle.manifest
    if head:
        head.check_is_for(target_record(manifest, open_tokenizer(bundle).fingerprint))
    graph = bundle.read_graph()
    vision = (manifest.vision, StoredEncoder.of(bundle).graph) if manifest.vision else None
    outline = Outline(manifest.source, manifest.weights, manifest.sizes, graph, vision)
    return report_on(outline, context, board, Contents.of(manifest), head)


def report_on(
    outline: Outline,
    context: int | None,
    board: Jetson | None,
    contents: Contents | None = None,
    head: HeadBundle | None = None,
) -> Report:
    """Without a `board`, for every one."""
    # A table that stays on disk takes no memory.
    graph, context = with_table_as_input(outline.graph), resolve_context(context, outline)
    prior_bytes = contents.files.get(PRIOR_FILE, 0) if contents else _PRIOR_BYTES
    added = head_footprint(head, graph, context) if head else NO_HEAD
    added += Footprint(0, 0, LEAST_SNAPSHOTS * graph.state_bytes)
    vision = report_on_vision(*outline.vision, context) if outline.vision else None
    on_gpu = GpuEstimate(
        graph, context, prior_bytes, added, vision.gpu_memory_bytes if vision else 0
    )
    at_hand = find_jetson(system_root())
    if builder := _gpu_builder():
        memory = on_gpu.memory(builder.gpu)
    else:
        footprint = cpu_footprint(graph, context) + added
        vision_bytes = vision.memory_bytes if vision else 0
        memory = peak_memory(footprint, graph.vocab_size, prior_bytes, vision_bytes, on_gpu=False)
    return Report(
        source=outline.source,
        sizes=outline.sizes,
        weights=outline.weights,
        formats=formats_of(outline.graph),
        context=context,
        backend=builder.name if builder else "cpu",
        memory=memory,
        weight_bytes_per_step=on_gpu.step_bytes,
        boards=[on_gpu.fit(j, j == at_hand) for j in ([board] if board else JETSONS.values())],
        bundle=contents,
        vision=vision,
    )


def _gpu_builder() -> CudaBuilder | None:
    """A workstation that only exports may have a GPU, and none of our backends' libraries."""
    try:
        builder = choose_builder("auto", threads=1)
    except BackendError as error:
        cause = str(error).partition("; ")[0]
        logger.warning("%s, so this machine's figures are for the cpu backend.", cause)
        return None
    return builder if isinstance(builder, CudaBuilder) else None
