"""What each backend provides for an encoder."""

from abc import ABC, abstractmethod
from pathlib import Path

import numpy as np

from edgespec.backends.build_files import BuildFiles
from edgespec.backends.builder import Tolerance
from edgespec.bundle.encoder.graph import EncoderGraph, Values
from edgespec.bundle.encoder.stored import StoredEncoder
from edgespec.bundle.tensors import Floats
from edgespec.errors import BackendError


class Encoder(ABC):
    """An encoder that is built and open. One thread at a time may use it."""

    #: Of the backend.
    name: str

    def __init__(self, stored: StoredEncoder) -> None:
        self.graph = stored.graph
        self.tables = {name: stored.table(name) for name in stored.graph.tables}
        self._is_closed = False

    def run(self, inputs: Values) -> dict[str, Floats]:
        """One sequence, as [rows, width]."""
        outputs = self.run_batch({name: x[None] for name, x in inputs.items()})
        return {name: y[0] for name, y in outputs.items()}

    def run_batch(self, inputs: Values) -> dict[str, Floats]:
        """[sequences, rows, width]."""
        if self._is_closed:
            raise BackendError("This model is closed; load it again.")
        _check_inputs(self.graph, inputs)
        outputs = self._run({n: np.ascontiguousarray(x, np.float32) for n, x in inputs.items()})
        if not all(np.isfinite(y).all() for y in outputs.values()):
            raise BackendError(
                f"The encoder computed a value that is NaN or infinite on the {self.name} backend; "
                "export the model with --weights fp32, or choose another --backend."
            )
        return outputs

    def close(self) -> None:
        self._is_closed = True
        self._close()

    @abstractmethod
    def _run(self, inputs: Values) -> dict[str, Floats]: ...

    @abstractmethod
    def _close(self) -> None: ...


class EncoderTarget(ABC):
    """Builds encoders for one backend on this device. Making one may raise BackendError."""

    #: The backend and its variant, as the start of a folder's name.
    target: str
    #: All that a build depends on, apart from the bundle.
    key: dict[str, str]

    @abstractmethod
    def tolerance(self, graph: EncoderGraph) -> Tolerance:
        """Of `relative_error` on the reference values."""

    @abstractmethod
    def write(self, stored: StoredEncoder, folder: Path) -> None:
        """Writes files, and no folders, into an empty folder."""

    @abstractmethod
    def open(self, stored: StoredEncoder, files: BuildFiles) -> Encoder:
        """Checks first that there is memory for it."""


def _check_inputs(graph: EncoderGraph, inputs: Values) -> None:
    """A mistake here is the caller's, and a kernel must not meet it."""
    shapes = {name: x.shape for name, x in inputs.items()}
    sequences, rows = next(iter(shapes.values()))[:2]
    if shapes != {name: (sequences, rows, width) for name, width in graph.inputs.items()}:
        raise ValueError(f"The encoder takes the widths {graph.inputs}, and not {shapes}.")
    is_within = 0 < sequences <= graph.most_sequences and 0 < sequences * rows <= graph.most_rows
    if not is_within or rows % graph.row_multiple:
        raise ValueError(f"The encoder cannot take {sequences} sequences of {rows} rows.")
