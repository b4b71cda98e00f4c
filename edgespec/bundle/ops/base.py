"""What every operator declares."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import fields
from typing import TYPE_CHECKING, Any, ClassVar

from edgespec.bundle.ops.forward import ForwardPass
from edgespec.bundle.tensors import Floats, Tensor


class Operator(ABC):
    """A frozen dataclass, whose `str` fields name float32 values of [rows, width]."""

    if TYPE_CHECKING:
        __dataclass_fields__: ClassVar[dict[str, Any]]

        @property
        def output(self) -> str: ...

    @property
    def reads(self) -> list[str]:
        """The names of the values that it reads."""
        values = (getattr(self, field.name) for field in fields(self) if field.name != "output")
        return [value for value in values if isinstance(value, str)]

    @property
    @abstractmethod
    def output_width(self) -> int: ...

    @abstractmethod
    def fits(self, widths: Mapping[str, int]) -> bool:
        """Whether its shapes agree with each other, and with the values that it reads."""

    @abstractmethod
    def compute(self, values: Mapping[str, Floats], forward: ForwardPass) -> Floats:
        """Its definition, with which every backend is compared."""


def is_vector(tensor: Tensor | None, length: int) -> bool:
    return tensor is None or (tensor.dtype, tensor.shape) == ("float32", (length,))
