"""The files of a build. Each is checked as it is read, so that none is read twice."""

import collections
import os
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

_PIECE = 8 << 20
# Small enough to be checksummed while it is still in the core's own cache.
_READ = 256 << 10
_MOST_THREADS = 4

#: Gives the memory for a piece, from its offset and its length.
Destination = Callable[[int, int], memoryview]


class DamagedBuildError(Exception):
    """A cached build is not what was written."""


def _new_memory(_: int, length: int) -> memoryview:
    return memoryview(bytearray(length))


@dataclass(frozen=True)
class BuildFiles:
    checksums: dict[Path, int]

    @staticmethod
    def of(folder: Path) -> "BuildFiles":
        """The files that were just written to `folder`."""
        return BuildFiles({path: _checksum(path) for path in sorted(folder.iterdir())})

    @staticmethod
    def listed(folder: Path, by_name: dict[str, int]) -> "BuildFiles":
        return BuildFiles({folder / name: checksum for name, checksum in by_name.items()})

    def __or__(self, other: "BuildFiles") -> "BuildFiles":
        return BuildFiles(self.checksums | other.checksums)

    @property
    def by_name(self) -> dict[str, int]:
        return {path.name: checksum for path, checksum in self.checksums.items()}

    def path(self, name: str) -> Path:
        for path in self.checksums:
            if path.name == name:
                return path
        raise DamagedBuildError(f"{name} is not listed")

    def size(self, name: str) -> int:
        return self.path(name).stat().st_size

    def check(self) -> None:
        for path in self.checksums:
            self.checked_path(path.name)

    def read(self, name: str) -> bytes:
        return b"".join(piece for _, piece in self.stream(name))

    def checked_path(self, name: str) -> Path:
        """For a library that reads the file by itself."""
        collections.deque(self.stream(name), maxlen=0)
        return self.path(name)

    def stream(
        self, name: str, destination: Destination = _new_memory
    ) -> Iterator[tuple[int, memoryview]]:
        """Yields (offset, piece) in order. Damage is known, and raised, only after the last."""
        checksum = 0
        for offset, piece, of_piece in _pieces(self.path(name), destination):
            checksum = _extend(checksum, of_piece)
            yield offset, piece
        if checksum != self.by_name[name]:
            raise DamagedBuildError(f"{name} is not what was written")


def _checksum(path: Path) -> int:
    checksum = 0
    for _, _, of_piece in _pieces(path, _new_memory):
        checksum = _extend(checksum, of_piece)
    return checksum


def _extend(checksum: int, of_piece: int) -> int:
    return zlib.crc32(of_piece.to_bytes(4, "little"), checksum)


def _pieces(path: Path, destination: Destination) -> Iterator[tuple[int, memoryview, int]]:
    """Reads only a few pieces ahead, so that a file of any size takes little memory."""
    threads = min(len(os.sched_getaffinity(0)), _MOST_THREADS)
    with path.open("rb") as file, ThreadPoolExecutor(threads) as pool:
        size = os.fstat(file.fileno()).st_size

        def read(offset: int) -> tuple[int, memoryview, int]:
            piece, checksum = destination(offset, min(_PIECE, size - offset)), 0
            for start in range(0, len(piece), _READ):
                part = piece[start : start + _READ]
                os.preadv(file.fileno(), [part], offset + start)
                checksum = zlib.crc32(part, checksum)
            return offset, piece, checksum

        ahead: collections.deque[Future[tuple[int, memoryview, int]]] = collections.deque()
        for offset in range(0, size, _PIECE):
            ahead.append(pool.submit(read, offset))
            if len(ahead) > threads:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
