"""What the build cache and the self-test ask of each backend."""

import copy
import functools
import hashlib
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from edgespec.backends.base import Backend
from edgespec.backends.build_files import BuildFiles
from edgespec.bundle.graph import NO_TAPS, Graph, Taps
from edgespec.bundle.ops import Operator
from edgespec.bundle.tensors import WeightFile
from edgespec.errors import BackendError, ResourceError

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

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


@dataclass(frozen=True)
class Footprint:
    """The bytes that an open backend holds, once its context is full."""

    weights: int
    kv_cache: int
    working: int

    def __add__(self, other: "Footprint") -> "Footprint":
        return Footprint(
            self.weights + other.weights,
            self.kv_cache + other.kv_cache,
            self.working + other.working,
        )


@dataclass(frozen=True)
class Sharing:
    """What a program takes from others that are open. It must be closed before them."""

    #: Lends its threads or its stream, its hidden states and its weights.
    target: Backend
    #: Its attention operators use the first so many caches of each of these, in order. It then has
    #: none of its own: it runs at their length, which they must share, and never keeps a row.
    caches: tuple[tuple[Backend, int], ...] = ()


class Builder(ABC):
    """Making one raises BackendError if its backend cannot run on this machine."""

    name: str
    #: The backend and its variant, as a folder's name.
    target: str
    #: The same for its packed weights, which other backends may share.
    weights_target: str
    #: All that a build depends on, apart from the bundle. The names appear in messages.
    key: dict[str, str]
    threads: int
    #: Whether what it opens computes every expert. The build is the same.
    dense_experts = False
    #: What `auto` takes if this one fails.
    fallback: "Builder | None" = None
    #: Whether a build that failed is not tried again until its key changes.
    remembers_failures = False
    #: Tells the tuning in use from others.
    tuning_label = ""
    #: Of the device's last cache, where that is known.
    cache_bytes = 0
    #: Those of `Operator.options` that its kernels have, each as `Operator.field`.
    options: Collection[str] = ()
    taps: Taps = NO_TAPS
    sharing: Sharing | None = None

    def with_taps(self, taps: Taps) -> "Builder":
        """For a target. Its packed weights are the same with any."""
        twin = copy.copy(self)
        twin.taps, twin.fallback = taps, self.fallback and self.fallback.with_taps(taps)
        return twin

    def with_sharing(self, sharing: Sharing) -> "Builder":
        """For a program beside a target that this builder, or its fallback, has opened."""
        if self.fallback and sharing.target.name == self.fallback.name:
            return self.fallback.with_sharing(sharing)
        twin = copy.copy(self)
        twin.sharing, twin.fallback = sharing, self.fallback and self.fallback.with_sharing(sharing)
        return twin

    def beside(self, builds: Path) -> "Builder":
        """With the settings that are stored beside a bundle's builds."""
        return self

    def tuned_for(self, graph: Graph, every_build: Path) -> "Builder":
        """The same for a graph outside the cache, from any bundle that has its sizes."""
        return self

    def forget_pages(self, weights: WeightFile) -> None:  # noqa: B027
        """Before `open`, for a device that cannot take memory from the page cache."""

    def require_tools(self) -> None:  # noqa: B027
        """Raises BackendError if something is missing that only a new build needs."""

    def require_operators(self, graph: Graph) -> None:
        """A kernel would silently ignore an option that it does not know."""
        kinds = self.operators()
        for op in graph.operators:
            name = type(op).__name__
            lacking = [] if type(op) in kinds else [f"operator {name}"]
            lacking += [
                f"option {option} of {name}"
                for option in op.options
                if f"{name}.{option}" not in self.options
            ]
            if lacking:
                raise BackendError(
                    f"The {self.name} backend lacks the {lacking[0]}, which this model needs; "
                    "choose another --backend."
                )

    @abstractmethod
    def operators(self) -> Collection[type[Operator]]:
        """Those that it has kernels for."""

    @abstractmethod
    def tolerance(self, weights: str) -> Tolerance:
        """For a bundle with this weight format. That of int4 and int8 also covers any mixture."""

    @abstractmethod
    def require_memory(self, graph: Graph, weight_bytes: int, context: int) -> None:
        """Raises ResourceError unless building and then running will fit."""

    def write(self, graph: Graph, folder: Path) -> None:  # noqa: B027
        """Writes the files that need no weights, and no folders, into an empty folder."""

    @abstractmethod
    def pack(self, graph: Graph, weights: WeightFile, folder: Path) -> None:
        """The same for the packed weights, and whatever comes of packing them."""

    @abstractmethod
    def open(self, files: BuildFiles, context: int) -> Backend:
        """Checks the memory again, since a cached build may be opened at any later time."""


def with_fallback(builder: Builder, attempt: Callable[[Builder], Result]) -> Result:
    try:
        return attempt(builder)
    except (BackendError, ResourceError) as error:
        if builder.fallback is None:
            raise
        logger.warning("Using the %s backend. %s", builder.fallback.name, error)
    # Outside the handler, whose traceback would keep the first attempt's objects alive.
    builder.fallback.dense_experts = builder.dense_experts
    return attempt(builder.fallback)


@functools.cache
def code_digest() -> str:
    """Packings, lowerings and launches are decided in Python, so any edit there rebuilds."""
    package, digest = Path(__file__).parents[1], hashlib.sha256()
    for folder in ("backends", "bundle", "native"):
        for path in sorted((package / folder).rglob("*.py")):
            digest.update(path.read_bytes() + b"\0")
    return digest.hexdigest()
