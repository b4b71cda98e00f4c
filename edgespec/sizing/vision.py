"""What a vision encoder adds to a model."""

from dataclasses import dataclass

from edgespec.backends.encoders.footprint import encoder_bytes
from edgespec.bundle.encoder.graph import EncoderGraph
from edgespec.bundle.vision import BUDGETS, Vision
from edgespec.images.encoding import cache_rows, output_width
from edgespec.tree import MAX_CHUNK_ROWS

_FRAME = 640, 480


@dataclass(frozen=True)
class VisionReport:
    parameters: int
    weights: str
    #: Of a frame of 640x480, for each `detail`.
    image_tokens: dict[str, int]
    #: With its largest input, on the CPU and on a GPU.
    memory_bytes: int
    gpu_memory_bytes: int


def report_on_vision(vision: Vision, encoder: EncoderGraph, context: int) -> VisionReport:
    # Pillow takes time and memory, which a text model should not pay for.
    from edgespec.images.tiling import tiling_of

    def tokens(budget: float) -> int:
        tiling, side = tiling_of(_FRAME, how, budget), how.token_side
        return tiling.count * (tiling.tile[0] // side) * (tiling.tile[1] // side)

    how, width = vision.preprocessing, output_width(encoder)
    # The cache of encoded images, and a chunk's rows on their way to the model.
    rows = 4 * width * (cache_rows(vision, width, context) + MAX_CHUNK_ROWS)
    return VisionReport(
        encoder.parameters,
        encoder.weights,
        {detail: tokens(budget) for detail, budget in BUDGETS.items()},
        rows + encoder_bytes(encoder, on_gpu=False),
        rows + encoder_bytes(encoder, on_gpu=True),
    )
