"""A head's config.json, in which each trainer keeps the same field in another place."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from edgespec_export.refusals import refusal, require_count, require_factor

_TARGET_FIELDS = ("base_model_name_or_path", "target_model_name_or_path")


class Settings:
    def __init__(self, fields: Mapping[str, Any]) -> None:
        self.top = fields
        own = self._part("transformer_layer_config") or self._part("text_config")
        self._places = [self._part("dflash_config"), self._part("eagle_config"), fields, own]
        #: The sizes of its layers.
        self.layer: Mapping[str, Any] = self._part("transformer_layer_config") or fields
        self.architectures = str(fields.get("architectures") or "")

    def get(self, name: str, default: Any = None) -> Any:
        given = (place[name] for place in self._places if place.get(name) is not None)
        return next(given, default)

    def switch(self, name: str, default: bool = False) -> bool:
        value = self.get(name, default)
        if not isinstance(value, bool):
            raise refusal(name, value, "it must be true or false")
        return value

    def count(self, name: str, default: int | None = None, most: int | None = None) -> int:
        return require_count(name, self.get(name, default), most)

    def factor(self, name: str) -> float:
        return require_factor(name, self.get(name, 1))

    def layer_ids(self, name: str) -> tuple[int, ...] | None:
        ids = self.get(name, [])
        if not isinstance(ids, list) or any(type(each) is not int for each in ids):
            raise refusal(name, ids, "it must list whole numbers")
        return tuple(ids) or None

    @property
    def target_name(self) -> str:
        verifier = self._part("speculators_config").get("verifier")
        names = [verifier.get("name_or_path") if isinstance(verifier, dict) else None]
        names += map(self.top.get, _TARGET_FIELDS)
        name = next((name for name in names if name and isinstance(name, str)), "another model")
        # A folder on its trainer's machine says little, apart from its last part.
        return Path(name).name if name.startswith(("/", ".")) else name

    def _part(self, name: str) -> Mapping[str, Any]:
        part = self.top.get(name) or {}
        if not isinstance(part, dict):
            raise refusal(name, part, "it must be an object")
        return part
