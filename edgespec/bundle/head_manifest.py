"""A draft head's manifest.json. docs/draft-heads.md lists the keys."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

from edgespec.bundle.manifest import (
    HEAD_FORMAT,
    WEIGHTS_FILE,
    FileRecord,
    checked_fields,
    checksummed_json,
)
from edgespec.bundle.ops import OPERATORS, Operator
from edgespec.bundle.ops.fields import fields_of
from edgespec.bundle.program import TARGET_TABLE, Program
from edgespec.bundle.tensors import Matrix, Tensor
from edgespec.tree import TOP_K
from edgespec.typed_json import as_type

HEAD_FORMAT_VERSION = 2
#: Only these need version 2. Earlier releases can open the others.
_NEWER_METHODS = ("mtp", "assistant")
#: A block runs as one tree.
MAX_BLOCK_ROWS = 64
#: Each method's programs, in order. Medusa has one for each depth, named from "0".
PROGRAMS = {
    "eagle3": ("layer",),
    "eagle": ("layer",),
    "medusa": ("0",),
    "dflash": ("context", "block"),
    "kangaroo": ("context", "draft"),
    "cats": ("context", "draft", "verifier-context", "verifier"),
    "mtp": ("layer",),
    "assistant": ("layers",),
}


@dataclass(frozen=True)
class TargetRecord:
    """What any export of the head's target has in common."""

    model: str
    #: A hash of the vocabulary.
    tokenizer: str
    vocab_size: int
    hidden_size: int
    layers: int
    #: Of evenly spread ids, after each of the last rows of the bundle's reference prompt.
    logits: list[list[float]]


@dataclass(frozen=True)
class Block:
    """What DFlash and DSpark need besides their programs."""

    rows: int
    #: The row whose logits are for the root's child: 1 for DFlash, and 0 for DSpark.
    first_slot: int
    #: What `Input` gives the rows after the first.
    mask_embedding: Tensor
    #: Logits become softcap * tanh(logits / softcap), unless it is 0.
    softcap: float = 0.0
    #: A row of the first per id of the target, and of the second per logit. Their product is added.
    markov: tuple[Matrix, Matrix] | None = None


@dataclass(frozen=True)
class Clusters:
    """An assistant may guess only among the tokens of the clusters that score best."""

    count: int
    chosen: int
    #: int32: one cluster after another, all of one size.
    tokens: Tensor

    def fit(self, spare_columns: int) -> bool:
        size, rest = divmod(math.prod(self.tokens.shape), max(self.count, 1))
        is_whole = self.tokens.dtype == "int32" and not rest and size * self.chosen >= TOP_K
        return is_whole and 0 < self.chosen <= self.count <= spare_columns


@dataclass(frozen=True)
class Design:
    """What the exporter makes of a checkpoint."""

    method: str
    #: The target's streams, which fill the first columns of the hidden states.
    taps: tuple[int, ...]
    programs: dict[str, Program]
    #: The columns after them. They are zero in the target's rows, and the taps' in the head's.
    spare_width: int = 0
    #: int32: the target's id for each logit, unless they are the same.
    vocabulary: Tensor | None = None
    block: Block | None = None
    clusters: Clusters | None = None

    @property
    def tensors(self) -> list[Tensor]:
        """All that lie in the head's own weights file."""
        operators = [op for program in self.programs.values() for op in program.operators]
        found = [getattr(op, field.name) for op in operators for field in dataclasses.fields(op)]
        found += [self.vocabulary, self.clusters and self.clusters.tokens]
        if self.block:
            found += [self.block.mask_embedding, *(self.block.markov or ())]
        matrices = [each for each in found if isinstance(each, Matrix) and each != TARGET_TABLE]
        vectors = [each for each in found if isinstance(each, Tensor)]
        return vectors + [tensor for matrix in matrices for tensor in matrix.tensors]


@dataclass(frozen=True)
class HeadManifest:
    exported_by: str
    source: str
    weights: str
    target: TargetRecord
    design: Design
    #: How often its first guess was the target's token when it was made.
    agreement: float
    files: dict[str, FileRecord]

    def to_json(self) -> str:
        fields = dataclasses.asdict(self)
        for name, program in self.design.programs.items():
            stored = fields["design"]["programs"][name]["operators"]
            for op, each in zip(program.operators, stored, strict=True):
                # Earlier releases refuse a field that they do not know.
                for field in fields_of(type(op)):
                    if not (field.is_required or field.name in (*op.always_written, *op.options)):
                        del each[field.name]
                each["kind"] = type(op).__name__
        if self.design.clusters is None:
            del fields["design"]["clusters"]
        version = HEAD_FORMAT_VERSION if self.design.method in _NEWER_METHODS else 1
        header = {"format": HEAD_FORMAT, "format_version": version}
        return checksummed_json(header | fields)

    @staticmethod
    def from_json(text: bytes) -> "HeadManifest":
        """Raises ValueError, with the key at fault."""
        fields = checked_fields(text, HEAD_FORMAT, HEAD_FORMAT_VERSION)
        design = as_type(dict[str, Any], fields.get("design"), "design")
        programs = as_type(dict[str, dict[str, Any]], design.get("programs"), "design.programs")
        bare = as_type(HeadManifest, fields | {"design": design | {"programs": {}}})
        manifest: HeadManifest = bare
        manifest.design.programs.update({name: _program(each) for name, each in programs.items()})
        manifest._check()
        return manifest

    def _check(self) -> None:
        design, target, block = self.design, self.target, self.design.block
        names = list(design.programs)
        expected = PROGRAMS.get(design.method)
        if design.method == "medusa":
            expected = tuple(map(str, range(max(len(names), 1))))
        size = self.files[WEIGHTS_FILE].bytes if WEIGHTS_FILE in self.files else 0
        conditions = {
            "files": self.files.keys() == {WEIGHTS_FILE},
            "design.method": expected is not None,
            "design.taps": all(0 <= tap <= target.layers for tap in design.taps)
            and 0 < len(design.taps) <= target.layers + 1
            and 0 <= design.spare_width <= 8 * target.hidden_size,
            "design.programs": tuple(names) == expected
            and all(
                0 <= program.target_layers <= target.layers
                and program.cache_of in (None, *names[:index])
                and (program.cache_of is not None or not program.target_layers)
                for index, program in enumerate(design.programs.values())
            ),
            "design.block": (block is not None) == (design.method == "dflash")
            and (block is None or (0 <= block.first_slot < block.rows <= MAX_BLOCK_ROWS)),
            "design.clusters": design.clusters is None
            or design.clusters.fit(design.spare_width - target.hidden_size),
            "design": all(_lies_within(tensor, size) for tensor in design.tensors),
        }
        for key, holds in conditions.items():
            if not holds:
                raise ValueError(f"'{key}' has an impossible value")


def _lies_within(tensor: Tensor, size: int) -> bool:
    is_known = tensor.dtype in ("int8", "int32", "float16", "float32")
    is_sound = is_known and min(tensor.shape, default=0) > 0
    return is_sound and 0 <= tensor.offset <= size - tensor.nbytes


def _program(fields: dict[str, Any]) -> Program:
    operators = as_type(list[dict[str, Any]], fields.get("operators"), "operators")
    bare: Program = as_type(Program, fields | {"operators": []}, "design.programs")
    return dataclasses.replace(bare, operators=tuple(map(_operator, operators)))


def _operator(fields: dict[str, Any]) -> Operator:
    kind = OPERATORS.get(as_type(str, fields.get("kind"), "kind"))
    if kind is None or fields.keys() - {"kind", *(each.name for each in dataclasses.fields(kind))}:
        raise ValueError(f"operator {fields['kind']} has parts that this release does not know")
    op: Operator = as_type(kind, fields, kind.__name__)
    return op
