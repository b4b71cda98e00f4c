"""The keys of a GGUF file that begin with its architecture's name."""

from collections.abc import Callable
from typing import Any

from edgespec.errors import ExportError
from edgespec_export.config import MOST_LAYERS
from edgespec_export.sources.gguf.file import Header

Fields = dict[str, Any]


class Settings:
    def __init__(self, header: Header, read_vector: Callable[[str], list[float]]) -> None:
        self.header, self.tensors, self.read_vector = header, header.tensors, read_vector
        self.architecture: str = header.get("general.architecture", str)

    def get(self, key: str, kind: type, *default: Any) -> Any:
        return self.header.get(f"{self.architecture}.{key}", kind, *default)

    def require(self, key: str, only: object) -> None:
        if (value := self.get(key, type(only), only)) != only:
            raise self.refusal(key, value)

    def refusal(self, key: str, value: object) -> ExportError:
        return self.header.refusal(f"{self.architecture}.{key}", value)

    def layers(self) -> range:
        """Without those of an MTP head, which follow them."""
        count = self.get("block_count", int) - self.get("nextn_predict_layers", int, 0)
        if not 0 < count <= MOST_LAYERS:
            raise self.header.damaged(f"it has {count} layers")
        return range(count)

    def has(self, layer: int, name: str) -> bool:
        return f"blk.{layer}.{name}" in self.tensors

    def is_list(self, key: str) -> bool:
        return self.header.is_list(f"{self.architecture}.{key}")

    def per_layer(self, key: str, kind: type) -> list[Any]:
        """A file may give one value for all."""
        if self.is_list(key):
            return self.header.get_list(f"{self.architecture}.{key}", kind, len(self.layers()))
        return [self.get(key, kind)] * len(self.layers())
