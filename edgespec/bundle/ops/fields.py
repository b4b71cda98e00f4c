"""An operator's fields, sorted by their annotations. Nodes, records and slots follow from these."""

import dataclasses
import enum
import functools
import types
import typing
from dataclasses import dataclass
from typing import Any

from edgespec.bundle.tensors import Matrix, Tensor


class Role(enum.Enum):
    """By the type of a field. A `bool` and an `IntEnum` are integers."""

    #: The name of a value that the operator reads.
    VALUE = str
    MATRIX = Matrix
    VECTOR = Tensor
    INTEGER = int
    FLOAT = float


@dataclass(frozen=True)
class Field:
    name: str
    role: Role
    #: Without `| None`.
    type: type
    default: Any

    @property
    def is_required(self) -> bool:
        return self.default is dataclasses.MISSING

    @property
    def is_number(self) -> bool:
        return self.role in (Role.INTEGER, Role.FLOAT)


@functools.cache
def fields_of(kind: type) -> tuple[Field, ...]:
    """In order, without `output`."""
    hints, found = typing.get_type_hints(kind), []
    for field in dataclasses.fields(kind):
        (plain,) = set(typing.get_args(hints[field.name]) or [hints[field.name]]) - {types.NoneType}
        (role,) = (role for role in Role if issubclass(plain, role.value))
        found.append(Field(field.name, role, plain, field.default))
    return tuple(field for field in found if field.name != "output")


def has_output(kind: type) -> bool:
    """Whether it writes a value for later operators."""
    return any(field.name == "output" for field in dataclasses.fields(kind))
