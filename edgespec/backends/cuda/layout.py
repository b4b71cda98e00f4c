"""The sizes of a packed matrix. kernels/cuda/weights.cuh and table.cuh describe its bytes."""

from dataclasses import dataclass

from edgespec.bundle.tensors import Matrix
from edgespec.native.binding import MatrixRecord

TILE_OUTPUTS = 16
#: The outputs of a block, and the most inputs of a chunk.
SPAN = 128
FLOAT_BYTES = 4
_NARROW_CHUNK = 64


def divide_up(count: int, by: int) -> int:
    return -(-count // by)


@dataclass(frozen=True)
class Layout:
    bits: int
    group_size: int
    outputs: int
    inputs: int
    swiglu: bool = False
    #: Whether it is a ReLU-routed expert's `down`: its chunks are shorter, and it has one factor.
    narrow: bool = False
    has_planes: bool = False

    @staticmethod
    def for_packing(
        matrix: Matrix, *, swiglu: bool = False, narrow: bool = False, is_table: bool = False
    ) -> "Layout":
        # The groups of floats only pad their rows.
        group_size = matrix.group_size if matrix.bits <= 8 else 32
        # A group lies within one chunk, so a wider one repeats its scale.
        group_size = min(group_size, _NARROW_CHUNK if narrow else SPAN)
        has_planes = is_table and (matrix.bits, group_size) == (8, 32)
        sizes = matrix.bits, group_size, matrix.outputs, matrix.inputs
        return Layout(*sizes, swiglu, narrow, has_planes)

    @staticmethod
    def of(record: MatrixRecord) -> "Layout":
        flags = (bool(record.layout >> bit & 1) for bit in range(3))
        return Layout(record.bits, record.group_size, record.outputs, record.inputs, *flags)

    def record(self, offset: int) -> MatrixRecord:
        return MatrixRecord(
            offset,
            self.nbytes,
            bits=self.bits,
            group_size=self.group_size,
            outputs=self.outputs,
            inputs=self.inputs,
            layout=self.swiglu | self.narrow << 1 | self.has_planes << 2,
        )

    @property
    def width(self) -> int:
        """Of the result."""
        return self.outputs // 2 if self.swiglu else self.outputs

    @property
    def tiles(self) -> int:
        return divide_up(self.outputs, TILE_OUTPUTS)

    @property
    def spans(self) -> int:
        return divide_up(self.outputs, SPAN)

    @property
    def chunk_inputs(self) -> int:
        return min(_NARROW_CHUNK if self.narrow else SPAN, 1024 // self.bits)

    @property
    def chunks(self) -> int:
        return divide_up(self.inputs, self.chunk_inputs)

    @property
    def record_bytes(self) -> int:
        """Of a tile's chunk, in both planes."""
        header = {4: 4, 8: 2}.get(self.bits, 0) * (self.chunk_inputs // self.group_size)
        return TILE_OUTPUTS * (self.chunk_inputs * self.bits // 8 + header)

    @property
    def row_record_bytes(self) -> int:
        """Of a chunk of one row's activations."""
        return self.chunk_inputs * (4 if self.bits == 32 else 2) + 16

    @property
    def tile_bytes(self) -> int:
        return self.chunks * self.record_bytes

    @property
    def vectors(self) -> dict[str, int]:
        """The lengths of the float vectors that follow the tiles, in order."""
        factors = {"factors": 1 if self.narrow else self.tiles * TILE_OUTPUTS}
        if self.has_planes:
            groups, tokens = 4 * self.chunks, self.spans * SPAN
            return factors | {"of_groups": groups, "of_tokens": tokens, "of_spans": self.spans}
        return factors if self.bits == 4 else {}

    def vector_addresses(self, address: int) -> dict[str, int]:
        addresses, at = {}, address + self.tiles * self.tile_bytes
        for name, length in self.vectors.items():
            addresses[name], at = at, at + FLOAT_BYTES * length
        return addresses

    @property
    def nbytes(self) -> int:
        return self.tiles * self.tile_bytes + FLOAT_BYTES * sum(self.vectors.values())
