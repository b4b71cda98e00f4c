"""A bundle's shapes, which are known before any weight is."""

from dataclasses import dataclass

from edgespec.bundle.encoder.graph import EncoderGraph
from edgespec.bundle.graph import Graph
from edgespec.bundle.manifest import Sizes, Source
from edgespec.bundle.vision import Vision


@dataclass(frozen=True)
class Outline:
    source: Source
    weights: str
    sizes: Sizes
    #: Its tensors need not have a place in a file.
    graph: Graph
    #: None for a model that takes no images.
    vision: tuple[Vision, EncoderGraph] | None = None
