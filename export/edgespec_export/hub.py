"""A folder, or one commit of a Hub repository, whose files are fetched when they are needed."""

import contextlib
import errno
import glob
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import GatedRepoError, RemoteEntryNotFoundError, RevisionNotFoundError

from edgespec.errors import ExportError, ResourceError, first_line

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
#: Only a sentence-transformers model has this.
MODULES = "modules.json"
_SMALL_FILES = [
    MODULES,
    CONFIG,
    ADAPTER_CONFIG,
    "generation_config.json",
    "quantize_config.json",
    "quant_config.json",
    "hf_quant_config.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
    "preprocessor_config.json",
    "processor_config.json",
    "additional_chat_templates/*.jinja",
]
_CANNOT_WRITE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Folder:
    revision: str | None = None

    def __init__(self, path: Path) -> None:
        self.path = path
        self.name = path.resolve().name

    def file_names(self) -> list[str]:
        return sorted(path.name for path in self.path.glob("*"))

    def fetch(self, names: Sequence[str]) -> None:
        """Afterwards, those of the files that exist are under `path`."""

    def start_of(self, name: str, count: int, scratch: Path) -> Path:
        """A file as long as `name`, of which at least the first `count` bytes are right."""
        return self.path / name

    def read(self, name: str, offset: int, count: int) -> bytes:
        with (self.path / name).open("rb") as file:
            file.seek(offset)
            return file.read(count)


class Repository(Folder):
    """Its small files are there from the start. Code is never downloaded."""

    def __init__(self, name: str, revision: str | None, has_config: bool = True) -> None:
        self.name, self.revision = name, revision
        # As in transformers, the commit that served the config serves all files.
        with self._explaining_failures(), contextlib.suppress(RemoteEntryNotFoundError):
            if has_config:
                known = huggingface_hub.try_to_load_from_cache(name, ADAPTER_CONFIG, None, revision)
                config = ADAPTER_CONFIG if isinstance(known, str) else CONFIG
                found = huggingface_hub.hf_hub_download(name, config, revision=revision)
                self.revision = Path(found).parent.name
        self.path = self._download(_SMALL_FILES)
        self.revision = self.path.name

    def file_names(self) -> list[str]:
        try:
            with self._explaining_failures():
                files = huggingface_hub.model_info(self.name, revision=self.revision).siblings
                return sorted(file.rfilename for file in files)
        except ExportError:
            # Without a network, what was downloaded before will do.
            if cached := [str(path.relative_to(self.path)) for path in self.path.rglob("*")]:
                return sorted(cached)
            raise

    def fetch(self, names: Sequence[str]) -> None:
        self._download([glob.escape(name) for name in names])

    def start_of(self, name: str, count: int, scratch: Path) -> Path:
        if (self.path / name).exists():
            return self.path / name
        copy = scratch / Path(name).name
        with self._explaining_failures(), self._open(name) as remote:
            copy.write_bytes(remote.read(count))
            os.truncate(copy, remote.size)
        return copy

    def read(self, name: str, offset: int, count: int) -> bytes:
        if (self.path / name).exists():
            return super().read(name, offset, count)
        with self._explaining_failures(), self._open(name) as remote:
            remote.seek(offset)
            return bytes(remote.read(count))

    def _open(self, name: str) -> Any:
        files = huggingface_hub.HfFileSystem()
        return files.open(f"{self.name}/{name}", revision=self.revision, cache_type="none")

    def _download(self, patterns: list[str]) -> Path:
        # Every repository has this file, and the client warns if nothing matches.
        patterns = [*patterns, ".gitattributes"]
        with self._explaining_failures():
            return Path(
                huggingface_hub.snapshot_download(
                    self.name, revision=self.revision, allow_patterns=patterns
                )
            )

    @contextlib.contextmanager
    def _explaining_failures(self) -> Iterator[None]:
        try:
            yield
        except RevisionNotFoundError as error:
            raise ExportError(
                f"{self.name} has no revision {self.revision}; give a branch, a tag or a commit."
            ) from error
        except GatedRepoError as error:
            raise ExportError(
                f"{self.name} is gated; accept its licence on the Hub and run `hf auth login`."
            ) from error
        except Exception as error:  # the client passes on those of its HTTP library too
            if isinstance(error, OSError) and (error.filename or error.errno in _CANNOT_WRITE):
                raise ResourceError(
                    f"Cannot store {self.name} ({error.strerror}); "
                    "free some disk space, or set HF_HOME to another folder."
                ) from error
            raise ExportError(
                f"{self.name} is not a folder and cannot be downloaded ({first_line(error)}); "
                "check the name and the network, and run `hf auth login` if it is private."
            ) from error
