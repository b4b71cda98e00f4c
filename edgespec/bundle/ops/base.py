"""What every operator declares."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from edgespec.bundle.ops.fields import Role, fields_of
from edgespec.bundle.ops.forward import ForwardPass
from edgespec.bundle.tensors import Floats, Tensor

#: NumPy's name of the element type, and the shape. A string is a size that is chosen at run time.
TensorType = tuple[str, tuple[int | str, ...]]


class Operator(ABC):
    """A frozen dataclass, whose `str` fields name float32 values of [rows, width]."""

    #: The graph's inputs that it reads, such as `tokens`.
    step_inputs: ClassVar[tuple[str, ...]] = ()
    #: If it keeps something between steps, the `kv` of `past_kv.N`.
    cache_name: ClassVar[str] = ""
    #: Whether what it keeps is a recurrent state, which cannot be rewound.
    is_recurrent: ClassVar[bool] = False
    #: Whether each layer has one, straight after the layer's first operator.
    marks_layer: ClassVar[bool] = False
    #: The fields that its node holds even at their defaults, in the node's order.
    always_written: ClassVar[tuple[str, ...]] = ()

    if TYPE_CHECKING:
        __dataclass_fields__: ClassVar[dict[str, Any]]

        @property
        def output(self) -> str: ...

    @property
    @abstractmethod
    def output_width(self) -> int: ...

    @abstractmethod
    def fits(self, widths: Mapping[str, int]) -> bool:
        """Whether its shapes agree with each other, and with the values that it reads."""

    @abstractmethod
    def compute(self, values: Mapping[str, Floats], forward: ForwardPass) -> Floats:
        """Its definition, with which every backend is compared."""

    def cache_type(self, cache_bits: int) -> TensorType:
        """Only with a `cache_name`."""
        raise NotImplementedError

    @property
    def graph_outputs(self) -> dict[str, TensorType]:
        return {}

    @property
    def stacks(self) -> dict[str, int]:
        """The matrices that hold several of equal size, one after another, and how many."""
        return {}

    def given(self, role: Role) -> dict[str, Any]:
        """Its fields of that role that are not None."""
        fields = ((f.name, getattr(self, f.name)) for f in fields_of(type(self)) if f.role is role)
        return {name: value for name, value in fields if value is not None}

    @property
    def reads(self) -> list[str]:
        """The names of the values that it reads."""
        return list(self.given(Role.VALUE).values())

    @property
    def options(self) -> list[str]:
        """The fields that have left their defaults, and that a reader may not know."""
        return [
            field.name
            for field in fields_of(type(self))
            if not (field.is_required or field.name in self.always_written)
            and getattr(self, field.name) != field.default
        ]


def is_vector(tensor: Tensor | None, length: int) -> bool:
    return tensor is None or (tensor.dtype, tensor.shape) == ("float32", (length,))
