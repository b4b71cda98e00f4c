"""What a bundle holds."""

import collections
from dataclasses import dataclass

from edgespec.bundle.graph import Graph
from edgespec.bundle.manifest import (
    PRIOR_FILE,
    TEMPLATE_FILE,
    TOOL_TEMPLATE_FILE,
    AnswerDefaults,
    Manifest,
    Quality,
    SamplingDefaults,
)
from edgespec.bundle.tensors import WEIGHT_BITS, Matrix


@dataclass(frozen=True)
class Format:
    """All matrices that are stored in one way."""

    format: str
    #: None for floats.
    group_size: int | None
    matrices: int
    parameters: int
    bytes: int


def formats_of(graph: Graph) -> list[Format]:
    """The largest first."""
    names = {bits: name for name, bits in WEIGHT_BITS.items()}
    alike = collections.defaultdict(list)
    for matrix in graph.weights:
        if isinstance(matrix, Matrix):
            alike[names[matrix.bits], matrix.group_size if matrix.scales else None].append(matrix)
    formats = (
        Format(*key, len(ms), sum(m.outputs * m.inputs for m in ms), sum(m.nbytes for m in ms))
        for key, ms in alike.items()
    )
    return sorted(formats, key=lambda each: (-each.bytes, each.format, each.group_size))


@dataclass(frozen=True)
class Contents:
    exported_by: str
    #: The bytes of each.
    files: dict[str, int]
    has_prior: bool
    has_chat_template: bool
    has_tool_template: bool
    quality: Quality
    sampling: SamplingDefaults
    answer: AnswerDefaults | None

    @staticmethod
    def of(manifest: Manifest) -> "Contents":
        return Contents(
            exported_by=manifest.exported_by,
            files={name: record.bytes for name, record in manifest.files.items()},
            has_prior=PRIOR_FILE in manifest.files,
            has_chat_template=TEMPLATE_FILE in manifest.files,
            has_tool_template=TOOL_TEMPLATE_FILE in manifest.files,
            quality=manifest.quality,
            sampling=manifest.sampling,
            answer=manifest.answer,
        )
