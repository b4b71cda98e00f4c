"""The ways to name a model on the Hugging Face Hub."""

import re
from dataclasses import dataclass
from pathlib import Path

_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:/(.+\.gguf)|:([\w.-]+))?")


@dataclass(frozen=True)
class HubName:
    """owner/repo, owner/repo/model.gguf, or as in llama.cpp owner/repo:Q4_K_M."""

    repository: str
    file: str | None = None
    tag: str | None = None

    @property
    def is_gguf(self) -> bool:
        return bool(self.file or self.tag)


def hub_name(name: str) -> HubName | None:
    """None for a path. If there is a folder `models`, then models/a/b.gguf is a mistyped one."""
    match = _NAME.fullmatch(name)
    if not match or Path(name).exists() or match[1].endswith(".gguf"):
        return None
    return None if match[2] and Path(name.split("/")[0]).exists() else HubName(*match.groups())
