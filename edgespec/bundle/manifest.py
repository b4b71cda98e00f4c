"""manifest.json: what a bundle is, and how to tell that it is whole."""

import dataclasses
import hashlib
import json
from dataclasses import dataclass
from typing import Any

from edgespec.bundle.tensors import WEIGHT_BITS
from edgespec.bundle.vision import Vision
from edgespec.typed_json import as_type, parse_json

FORMAT = "edgespec-bundle"
FORMAT_VERSION = 3
HEAD_FORMAT = "edgespec-head"
EMBEDDING_FORMAT = "edgespec-embedding"
_FORMATS = (FORMAT, HEAD_FORMAT, EMBEDDING_FORMAT)
#: There are reference logits for this many of the prompt's last rows.
KNOWN_ROWS = 8

MANIFEST_FILE = "manifest.json"
GRAPH_FILE = "model.onnx"
WEIGHTS_FILE = "weights.bin"
TOKENIZER_FILE = "tokenizer.json"
TEMPLATE_FILE = "chat_template.jinja"
TOOL_TEMPLATE_FILE = "tool_use_template.jinja"
PRIOR_FILE = "prior.bin"
ENCODER_GRAPH_FILE = "encoder.json"
ENCODER_WEIGHTS_FILE = "encoder.bin"
ENCODER_FILES = frozenset({ENCODER_GRAPH_FILE, ENCODER_WEIGHTS_FILE})
REQUIRED_FILES = frozenset({GRAPH_FILE, WEIGHTS_FILE, TOKENIZER_FILE})
BUNDLE_FILES = REQUIRED_FILES | {MANIFEST_FILE, TEMPLATE_FILE, TOOL_TEMPLATE_FILE, PRIOR_FILE}
BUNDLE_FILES |= ENCODER_FILES
EMBEDDING_FILES = ENCODER_FILES | {TOKENIZER_FILE}


class NewerFormatError(ValueError):
    """Its argument is the manifest's format version."""


class OtherFormatError(ValueError):
    """The manifest of another kind of folder. Its argument is that one's format."""


@dataclass(frozen=True)
class Source:
    model: str
    revision: str | None
    family: str


@dataclass(frozen=True)
class Sizes:
    parameters: int
    vocab_size: int
    hidden_size: int
    layers: int
    max_context: int


@dataclass(frozen=True)
class SamplingDefaults:
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0


@dataclass(frozen=True)
class AnswerDefaults:
    max_tokens: int | None
    stop: list[str]
    #: Tokens that are never chosen.
    suppressed: list[int]


@dataclass(frozen=True)
class FileRecord:
    bytes: int
    sha256: str


@dataclass(frozen=True)
class KnownAnswer:
    """For each of the prompt's last rows, some ids and the reference's logits for them."""

    prompt: list[int]
    ids: list[list[int]]
    logits: list[list[float]]
    #: The error that the reference itself makes if it rounds activations to int8.
    rounding_error: float
    #: The same if it takes the other expert at every near tie. None without top-k routing.
    routing_error: float | None = None


@dataclass(frozen=True)
class Quality:
    """The bundle's weights against transformers in float32, on a text that export carries."""

    tokens: int
    kl_divergence: float
    top1_agreement: float
    max_logit_error: float


@dataclass(frozen=True)
class Scales:
    """The factors that export has moved into the weights, and that a draft head must not see."""

    #: The model's residual stream over the graph's.
    stream: float
    #: The graph's embedding table over the checkpoint's.
    embedding: float
    #: The model's logits over those of its final norm and its head alone.
    logits: float


UNSCALED = Scales(1.0, 1.0, 1.0)


@dataclass(frozen=True)
class Manifest:
    exported_by: str
    source: Source
    weights: str
    sizes: Sizes
    end_ids: list[int]
    special_tokens: dict[str, str]
    sampling: SamplingDefaults
    quality: Quality
    known_answer: KnownAnswer
    files: dict[str, FileRecord]
    answer: AnswerDefaults | None = None
    #: None for a family without factors, and in a bundle that is older than this key.
    scales: Scales | None = None
    #: None for a model that takes no images.
    vision: Vision | None = None

    def to_json(self, graph_version: int = 1) -> str:
        # Without what a version added, earlier releases can open the bundle.
        has_new_files = self.files.keys() & {TOOL_TEMPLATE_FILE, PRIOR_FILE}
        version = max(graph_version, 2 if has_new_files else 1)
        version = 3 if self.files.keys() & ENCODER_FILES else version
        fields = {"format": FORMAT, "format_version": version, **dataclasses.asdict(self)}
        for name in ("scales", "vision"):
            if fields[name] is None:
                del fields[name]
        return checksummed_json(fields)

    @staticmethod
    def from_json(text: bytes) -> "Manifest":
        """Raises ValueError, with the key at fault."""
        manifest: Manifest = as_type(Manifest, checked_fields(text, FORMAT, FORMAT_VERSION))
        manifest._check()
        return manifest

    def _check(self) -> None:
        known = self.known_answer
        widths = {*map(len, known.ids), *map(len, known.logits)}
        ids = [*known.prompt, *(token for row in known.ids for token in row)]
        conditions = {
            "weights": self.weights in WEIGHT_BITS,
            "sizes": min(dataclasses.astuple(self.sizes)) > 0,
            "files": REQUIRED_FILES <= self.files.keys() <= BUNDLE_FILES
            and (ENCODER_GRAPH_FILE in self.files) == (ENCODER_WEIGHTS_FILE in self.files),
            "scales": min(dataclasses.astuple(self.scales or UNSCALED)) > 0,
            "vision": not self.vision
            or (
                self.vision.is_possible(self.sizes.vocab_size)
                and self.files.keys() >= ENCODER_FILES
            ),
            "answer": not self.answer
            or (
                (self.answer.max_tokens is None or self.answer.max_tokens > 0)
                and all(self.answer.stop)
                and all(0 <= token < self.sizes.vocab_size for token in self.answer.suppressed)
            ),
            "known_answer": 0 < len(known.ids) == len(known.logits) <= len(known.prompt)
            and len(known.ids) <= KNOWN_ROWS
            and len(widths) == 1
            and 0 not in widths
            and min(known.rounding_error, known.routing_error or 0) >= 0
            and all(0 <= token < self.sizes.vocab_size for token in ids),
        }
        for key, holds in conditions.items():
            if not holds:
                raise ValueError(f"'{key}' has an impossible value")


def checksummed_json(fields: dict[str, Any]) -> str:
    return json.dumps(fields | {"checksum": checksum_of(fields)}, indent=1, allow_nan=False) + "\n"


def checked_fields(text: bytes, format_: str, newest: int) -> dict[str, Any]:
    fields = parse_json(text)
    if not isinstance(fields, dict):
        raise ValueError("it is not a JSON object")
    if (found := fields.get("format")) != format_ and found in _FORMATS:
        raise OtherFormatError(found)
    version = as_type(int, fields.get("format_version"), "format_version")
    if version > newest:
        raise NewerFormatError(version)
    if fields.get("format") != format_ or version < 1:
        raise ValueError(f"it is not the manifest of an {format_.replace('-', ' ')}")
    if fields.get("checksum") != checksum_of(fields):
        raise ValueError("its checksum does not match")
    return fields


def checksum_of(fields: dict[str, Any]) -> str:
    """Of the content, not of the layout, so that changed line endings do no harm."""
    content = {key: value for key, value in fields.items() if key != "checksum"}
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
