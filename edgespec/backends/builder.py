"""What the build cache and the self-test ask of each backend."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

from edgespec.backends.base import Backend
from edgespec.backends.build_files import BuildFiles
from edgespec.bundle.operators import Graph
from edgespec.bundle.tensors import WeightFile

MEMORY_REMEDY = "lower --context, or export with --weights int4"


@dataclass(frozen=True)
class Tolerance:
    """A limit of `known_answer_error`: a floor, and a share of the model's own rounding error."""

    floor: float
    share: float = 0.0

    def at(self, rounding_error: float, routing_error: float = 0.0) -> float:
        """Any rounding at all can tip a near tie between experts, so each backend allows that."""
        never_tolerated = 0.7
        return min(self.floor + self.share * rounding_error + 1.5 * routing_error, never_tolerated)


class Builder(ABC):
    """Making one raises BackendError if its backend cannot run on this machine."""

    name: str
    #: The backend and its variant, as a folder's name.
    target: str
    #: All that a build depends on, apart from the bundle. The names appear in messages.
    key: dict[str, str]
    threads: int
    #: Whether what it opens computes every expert. The build is the same.
    dense_experts = False

    def require_tools(self) -> None:  # noqa: B027
        """Raises BackendError if something is missing that only a new build needs."""

    @abstractmethod
    def tolerance(self, weights: str) -> Tolerance:
        """For a bundle with this weight format."""

    @abstractmethod
    def require_memory(self, graph: Graph, weight_bytes: int, context: int) -> None:
        """Raises ResourceError unless building and then running will fit."""

    @abstractmethod
    def write(self, graph: Graph, weights: WeightFile, folder: Path) -> None:
        """Writes a build's files, and no folders, into an empty folder."""

    @abstractmethod
    def open(self, files: BuildFiles, context: int) -> Backend:
        """Checks the memory again, since a cached build may be opened at any later time."""
