"""An operator as native code gets it: one record of a fixed size, whatever its kind."""

import collections
import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from edgespec.bundle.ops import OPERATORS, Operator
from edgespec.bundle.ops.fields import Field, Role, fields_of
from edgespec.native.binding import ABSENT, OperatorRecord, ValueRecord

#: For each role, its array in the record, and the member of an entry that says where it lies.
_ARRAYS = {
    Role.VALUE: ("values", "buffer"),
    Role.MATRIX: ("matrices", "offset"),
    Role.VECTOR: ("vectors", "offset"),
    Role.INTEGER: ("integers", ""),
    Role.FLOAT: ("floats", ""),
}


class Record:
    """Has an attribute for each of the operator's fields.

    It is a number, a ValueRecord, a MatrixRecord or a VectorRecord; or None, as the field was.
    """

    def __init__(self, data: bytes) -> None:
        self._native = OperatorRecord.from_buffer_copy(data)
        self.kind = OPERATORS[self._native.kind.decode()]
        #: Its buffer is ABSENT if no operator can read it.
        self.output: ValueRecord = self._native.output
        for field, index in _slots(self.kind):
            array, place = _ARRAYS[field.role]
            entry = getattr(self._native, array)[index]
            setattr(self, field.name, None if place and getattr(entry, place) == ABSENT else entry)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def __bytes__(self) -> bytes:
        return bytes(self._native)

    @staticmethod
    def of(op: Operator, output_buffer: int, places: Mapping[str, Any]) -> "Record":
        """`places` has an entry for each value, matrix and vector that is not None."""
        output = ValueRecord(output_buffer, op.output_width)
        native = OperatorRecord(type(op).__name__.encode(), output)
        for field, index in _slots(type(op)):
            array, place = _ARRAYS[field.role]
            entries = getattr(native, array)
            if field.is_number:
                entries[index] = getattr(op, field.name)
            elif field.name in places:
                entries[index] = places[field.name]
            else:
                setattr(entries[index], place, ABSENT)
        return Record(bytes(native))

    def given(self, *roles: Role) -> dict[str, Any]:
        """Its fields of these roles that are not None."""
        names = (field.name for field in fields_of(self.kind) if field.role in roles)
        return {name: entry for name in names if (entry := getattr(self, name)) is not None}

    @property
    def weights(self) -> dict[str, Any]:
        return self.given(Role.MATRIX, Role.VECTOR)

    def without_places(self) -> "Record":
        """Its bytes are the same for operators that differ only in their buffers and offsets."""
        twin = Record(bytes(self))
        for value in (twin.output, *twin.given(Role.VALUE).values()):
            value.buffer = 0
        for weight in twin.weights.values():
            weight.offset = 0
        return twin


@functools.cache
def _slots(kind: type[Operator]) -> list[tuple[Field, int]]:
    """Each array is filled in the order of the fields."""
    taken: collections.Counter[Role] = collections.Counter()
    slots = []
    for field in fields_of(kind):
        slots.append((field, taken[field.role]))
        taken[field.role] += 1
    return slots
