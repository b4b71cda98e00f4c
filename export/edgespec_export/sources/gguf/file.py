"""A GGUF file's header: its metadata, and where its tensors lie."""

import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from edgespec.errors import ExportError, first_line
from edgespec_export.refusals import damaged_file

_MAGIC = b"GGUF"
_SPLIT_NAME = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")
_REQUIRED = object()


@dataclass(frozen=True)
class StoredTensor:
    kind: gguf.GGMLQuantizationType
    #: Outputs first, as in torch.
    shape: tuple[int, ...]
    #: Which of a split model's files holds it.
    file: int
    offset: int
    nbytes: int

    def rows(self, start: int, stop: int) -> "StoredTensor":
        size, count = self.nbytes // self.shape[0], min(stop, self.shape[0]) - start
        shape = (count, *self.shape[1:])
        return replace(self, shape=shape, offset=self.offset + start * size, nbytes=count * size)


class Header:
    """Of a whole model, whose first file has the metadata. `name` is for messages."""

    def __init__(self, name: str, paths: Sequence[Path]) -> None:
        self.name = name
        self.tensors: dict[str, StoredTensor] = {}
        self._unread: set[str] = set()
        for index, path in enumerate(paths):
            fields, tensors = _read(path, name if len(paths) == 1 else path.name, index)
            self.tensors |= tensors
            if index == 0:
                self._fields, self._unread = fields, set(fields)
        expected = self.get("split.tensors.count", int, len(self.tensors))
        if expected != len(self.tensors):
            raise ExportError(
                f"{name} is split, and {len(self.tensors)} of its {expected} tensors were found; "
                "keep all its files in one folder, with names that end like -00001-of-00003.gguf."
            )

    def get(self, key: str, kind: type, default: Any = _REQUIRED) -> Any:
        self._unread.discard(key)
        value = self._fields.get(key, default)
        if value is _REQUIRED:
            raise self.damaged(f"it has no {key}")
        if key not in self._fields:
            return value
        # Some settings may be given for each layer.
        if kind is int and isinstance(value, list) and len(set(value)) == 1:
            value = value[0]
        if kind is int and isinstance(value, list):
            raise self.refusal(key, value)
        if type(value) is not kind:
            raise self.damaged(f"{key} is {value!r:.40}")
        # The shortest decimal that gives this float32 is what the original config said.
        return float(str(np.float32(value))) if isinstance(value, float) else value

    def get_list(self, key: str, kind: type, length: int | None = None) -> list[Any]:
        items: list[Any] = self.get(key, list)
        if not items or type(items[0]) is not kind or length not in (None, len(items)):
            raise self.damaged(f"{key} has {len(items)} items of the wrong kind or number")
        return items

    def is_list(self, key: str) -> bool:
        return isinstance(self._fields.get(key), list)

    def unread(self, prefix: str) -> dict[str, Any]:
        return {k: v for k, v in self._fields.items() if k in self._unread and k.startswith(prefix)}

    def damaged(self, reason: str) -> ExportError:
        return damaged_file(Path(self.name), reason)

    def refusal(self, key: str, value: object, implemented: Sequence[str] = ()) -> ExportError:
        only = f" (only {', '.join(implemented)})" if implemented else ""
        return ExportError(
            f"{self.name} sets {key} to {value!r:.80}, which edgespec does not implement{only}; "
            "choose another model, or export its original checkpoint."
        )


def split_names(name: str) -> list[str]:
    """All files of the model that the file `name` belongs to."""
    if not (match := _SPLIT_NAME.fullmatch(name)):
        return [name]
    numbers = range(1, max(int(match[2]), 1) + 1)
    return [f"{match[1]}-{number:05}-of-{match[2]}.gguf" for number in numbers]


def without_split_suffix(name: str) -> str:
    match = _SPLIT_NAME.fullmatch(name)
    return match[1] if match else name.removesuffix(".gguf")


class _Reader(gguf.GGUFReader):
    """The library makes arrays of each token, which costs Llama 3 ten seconds and 700 MB."""

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != gguf.GGUFValueType.ARRAY or self.byte_order != "I":
            return super()._get_field_parts(orig_offs, raw_type)
        data = self.data.data
        number, count = struct.unpack_from("<IQ", data, orig_offs)
        item, at = gguf.GGUFValueType(number), orig_offs + 12
        parts: list[Any] = []
        if count > len(data) - at:
            raise EOFError
        if item == gguf.GGUFValueType.STRING:
            for _ in range(count):
                (length,) = struct.unpack_from("<Q", data, at)
                at += 8 + length
                parts.append(data[at - length : at])
        else:
            parts.append(self._get(at, self.gguf_scalar_to_np[item], count))
            at += parts[0].nbytes
        types = [gguf.GGUFValueType.ARRAY, item]
        return at - orig_offs, parts, list(range(len(parts))), types

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        if int(offset) + int(count) * np.dtype(dtype).itemsize > len(self.data):
            raise EOFError
        return super()._get(offset, dtype, count, override_order)


def _read(path: Path, name: str, index: int) -> tuple[dict[str, Any], dict[str, StoredTensor]]:
    try:
        with path.open("rb") as file:
            start = file.read(len(_MAGIC))
        if not _MAGIC.startswith(start):
            raise ExportError(
                f"{name} is not a GGUF file; give one, or the folder that holds config.json."
            )
        if start != _MAGIC:
            raise EOFError
        reader = _Reader(path)
        fields = {key: field.contents() for key, field in reader.fields.items()}
    except OSError as error:
        raise ExportError(
            f"{name} cannot be read ({error.strerror}); check the path, and that a split model "
            "has all its files."
        ) from error
    except (EOFError, struct.error) as error:
        raise ExportError(f"{name} is truncated; download or copy it again.") from error
    except (ValueError, LookupError, OverflowError) as error:
        if unknown := re.search(r"(\d+)\)? is not a valid GGMLQuantizationType", str(error)):
            raise ExportError(
                f"{name} has tensors of type {unknown[1]}, which the gguf package does not know; "
                "upgrade that package, or choose another quantisation."
            ) from error
        raise damaged_file(Path(name), first_line(error)) from error
    if reader.byte_order != "I":
        raise ExportError(f"{name} is big-endian; convert it with gguf-convert-endian.")
    return fields, {
        t.name: StoredTensor(
            t.tensor_type, tuple(t.shape.tolist()[::-1]), index, t.data_offset, int(t.n_bytes)
        )
        for t in reader.tensors
    }
