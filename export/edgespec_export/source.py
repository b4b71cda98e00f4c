"""Where a checkpoint is: a folder, or a Hub repository. Code is never downloaded."""

import contextlib
import errno
import glob
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import GatedRepoError, RemoteEntryNotFoundError

from edgespec.errors import ExportError, ResourceError, first_line
from edgespec.storage.paths import is_hub_id, user_path
from edgespec.typed_json import parse_json
from edgespec_export.refusals import damaged_file, missing_file

_CONFIG, _ADAPTER_CONFIG = "config.json", "adapter_config.json"
_SMALL_FILES = [
    _CONFIG,
    _ADAPTER_CONFIG,
    "generation_config.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
]
# Many repositories hold the weights twice, so the second kind is fetched only if need be.
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_CANNOT_WRITE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class ModelSource:
    def __init__(self, model: str) -> None:
        self.on_hub = is_hub_id(model)
        self.revision: str | None = None
        if self.on_hub:
            self.name = model
            # As in transformers, the commit that served config.json serves all files.
            with self._explaining_failures():
                self.revision = Path(huggingface_hub.hf_hub_download(model, _CONFIG)).parent.name
            self.folder = self._download(_SMALL_FILES)
        else:
            self.folder = user_path(model)
            self.name = self.folder.resolve().name
            if not self.folder.is_dir():
                raise ExportError(
                    f"{model} is neither a folder nor a Hub id; give the folder that holds "
                    "config.json, or an id such as HuggingFaceTB/SmolLM2-360M-Instruct."
                )
        if (self.folder / _ADAPTER_CONFIG).exists():
            raise ExportError(
                f"{model} holds an adapter ({_ADAPTER_CONFIG}), which edgespec would leave out; "
                "merge it with PEFT's merge_and_unload(), and save that to a new folder."
            )

    def fetch_weights(self) -> None:
        """Apart from the rest, so that an unsupported model is refused before gigabytes arrive."""
        for name in WEIGHT_FILES if self.on_hub else ():
            index = self._download([name, f"{name}.index.json"]) / f"{name}.index.json"
            if index.with_name(name).exists():
                return
            if index.exists():
                self._download([glob.escape(shard) for shard in shard_names(index)])
                return

    def _download(self, patterns: list[str]) -> Path:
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
        except RemoteEntryNotFoundError as error:
            raise missing_file(Path(self.name, _CONFIG)) from error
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


def shard_names(index: Path) -> list[str]:
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict):
        raise damaged_file(index, "it has no weight_map")
    return sorted(set(map(str, shards.values())))


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = parse_json(path.read_bytes())
    except FileNotFoundError as error:
        raise missing_file(path) from error
    except (OSError, ValueError) as error:
        raise damaged_file(path, first_line(error)) from error
    if not isinstance(value, dict):
        raise damaged_file(path, "it is not a JSON object")
    return value
