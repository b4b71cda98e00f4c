"""Opening a bundle or a draft head, and checking that it is whole."""

import hashlib
import shutil
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Generic, Protocol, TypeVar

from edgespec.bundle.graph import Graph
from edgespec.bundle.manifest import (
    EMBEDDING_FORMAT,
    ENCODER_WEIGHTS_FILE,
    FORMAT_VERSION,
    GRAPH_FILE,
    MANIFEST_FILE,
    TEMPLATE_FILE,
    TOKENIZER_FILE,
    TOOL_TEMPLATE_FILE,
    WEIGHTS_FILE,
    FileRecord,
    Manifest,
    NewerFormatError,
    OtherFormatError,
)
from edgespec.bundle.tensors import WeightFile
from edgespec.errors import BundleError, first_line
from edgespec.storage.atomic import read_cached_json, write_cached_json
from edgespec.storage.disk import sha256_of
from edgespec.storage.paths import cache_home

_LARGE_FILES = (WEIGHTS_FILE, ENCODER_WEIGHTS_FILE)
_IS_FOR_EMBEDDINGS = (
    "is an embedding bundle and writes no text; give it as embedding_bundle beside a language "
    "model, or open it with `edgespec.load_embedder`"
)


def bundle_id(manifest: bytes) -> str:
    return hashlib.sha256(manifest).hexdigest()[:20]


def stamp_path(cache: Path, bundle_id: str) -> Path:
    """Of the note that spares hashing the weights again."""
    return cache / "verified" / f"{bundle_id}.json"


class _Listing(Protocol):
    @property
    def files(self) -> dict[str, FileRecord]: ...


Listing = TypeVar("Listing", bound=_Listing)


class CheckedFolder(ABC, Generic[Listing]):
    """A folder whose files match its manifest."""

    kind: str
    newest_version: int
    #: The commands that write one.
    writers: str
    #: For a folder of the other kind.
    mix_up: str
    #: A folder that has this file has only lost its manifest.
    telltale: str

    def __init__(
        self,
        path: Path,
        *,
        recheck: bool = False,
        cache: Path | None = None,
        reads_weights: bool = True,
    ) -> None:
        """The weights are hashed only if they are new or have changed, or with `recheck`.

        Without `reads_weights`, only their size is checked.
        """
        self.path, self._remedy = path, f"copy the {self.kind} again, or export it again"
        #: The folder that holds its builds.
        self.cache = cache or cache_home()
        try:
            text = (path / MANIFEST_FILE).read_bytes()
            self.id = bundle_id(text)
            self.manifest: Listing = self._parse_manifest(text)
            for name in self.manifest.files:
                self._check_file(name, recheck, is_read=reads_weights or name not in _LARGE_FILES)
        except (FileNotFoundError, NotADirectoryError) as error:
            raise self._missing(Path(error.filename).name) from error
        except OSError as error:
            raise BundleError(
                f"Cannot read {error.filename or path} ({error.strerror}); "
                f"check its permissions, or {self._remedy}."
            ) from error
        self.weights = WeightFile(path / WEIGHTS_FILE)

    @abstractmethod
    def _from_json(self, text: bytes) -> Listing: ...

    def copy_files(self, folder: Path) -> None:
        for name in (MANIFEST_FILE, *self.manifest.files):
            shutil.copyfile(self.path / name, folder / name)

    def is_copied_at(self, folder: Path) -> bool:
        try:
            return type(self)(folder, recheck=True, cache=self.cache).id == self.id
        except BundleError:
            return False

    def damaged(self, name: str, reason: str) -> BundleError:
        return BundleError(f"{self.path / name} is damaged ({reason}); {self._remedy}.")

    def _missing(self, name: str) -> BundleError:
        if self.path.is_dir() and (name != MANIFEST_FILE or (self.path / self.telltale).exists()):
            return BundleError(f"{self.path / name} is missing; {self._remedy}.")
        problem = f"has no {MANIFEST_FILE}" if self.path.is_dir() else "is not a folder"
        return BundleError(
            f"{self.path} {problem if self.path.exists() else 'does not exist'}; "
            f"give the folder that {self.writers} wrote."
        )

    def _parse_manifest(self, text: bytes) -> Listing:
        try:
            return self._from_json(text)
        except OtherFormatError as error:
            problem = _IS_FOR_EMBEDDINGS if error.args == (EMBEDDING_FORMAT,) else self.mix_up
            raise BundleError(f"{self.path} {problem}.") from error
        except NewerFormatError as error:
            raise BundleError(
                f"{self.path} has {self.kind} format version {error}, but this edgespec reads "
                f"up to version {self.newest_version}; upgrade edgespec, or export again with this "
                "release."
            ) from error
        except ValueError as error:
            raise self.damaged(MANIFEST_FILE, first_line(error)) from error

    def _check_file(self, name: str, recheck: bool, is_read: bool) -> None:
        path, record = self.path / name, self.manifest.files[name]
        status = path.stat()
        if status.st_size != record.bytes:
            raise self.damaged(name, f"it has {status.st_size} bytes instead of {record.bytes}")
        if not is_read:
            return
        # No program can write to a file and keep its ctime.
        stamp = [status.st_ino, status.st_mtime_ns, status.st_ctime_ns]
        stamped = stamp_path(self.cache, self.id)
        stamps = read_cached_json(stamped) if name in _LARGE_FILES else None
        stamps = stamps if isinstance(stamps, dict) else {}
        if not recheck and stamps.get(name) == stamp:
            return
        if sha256_of(path) != record.sha256:
            raise self.damaged(name, "its checksum does not match")
        if name in _LARGE_FILES:
            write_cached_json(stamped, stamps | {name: stamp})


class Bundle(CheckedFolder[Manifest]):
    kind = "bundle"
    newest_version = FORMAT_VERSION
    writers = "`edgespec export MODEL -o BUNDLE`"
    mix_up = "is a draft head and no bundle; give its target's bundle, and pass it as --draft-head"
    telltale = GRAPH_FILE

    def _from_json(self, text: bytes) -> Manifest:
        return Manifest.from_json(text)

    def read_graph(self) -> Graph:
        # Only a build needs onnx, which takes a fifth of a second to import.
        from edgespec.bundle.onnx_graph import read_graph

        try:
            graph = read_graph(self.path / GRAPH_FILE)
        except (OSError, ValueError) as error:
            raise self.damaged(GRAPH_FILE, first_line(error)) from error
        if graph.vocab_size != self.manifest.sizes.vocab_size:
            raise self.damaged(MANIFEST_FILE, "its vocab_size is not the graph's")
        return graph

    def read_tokenizer(self) -> str:
        return self._read_text(TOKENIZER_FILE)

    def read_chat_template(self) -> str | None:
        return self._read_text(TEMPLATE_FILE) if TEMPLATE_FILE in self.manifest.files else None

    def read_tool_template(self) -> str | None:
        is_there = TOOL_TEMPLATE_FILE in self.manifest.files
        return self._read_text(TOOL_TEMPLATE_FILE) if is_there else None

    def _read_text(self, name: str) -> str:
        try:
            return (self.path / name).read_text("utf-8")
        except UnicodeDecodeError as error:
            raise self.damaged(name, "it is not UTF-8 text") from error
