"""The files that drafters learn from. docs/drafters.md describes their formats."""

import os
import zipfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from edgespec.drafters.datastore import SEPARATOR, Datastore
from edgespec.drafters.transcript import Transcript
from edgespec.errors import DataError, first_line
from edgespec.storage.atomic import replacing_file
from edgespec.tree import TOP_K, Predictions

FORMAT_VERSION = 1
STATE, DATASTORE = "edgespec-drafter-state", "edgespec-datastore"
LEARNING = "edgespec-learning"
_COMMANDS = {STATE: "edgespec warm", DATASTORE: "edgespec datastore"}

Arrays = Mapping[str, NDArray[Any]]
Content = TypeVar("Content")


def write_state(path: Path, tokenizer: str, transcripts: Sequence[Transcript]) -> None:
    _write(path, STATE, tokenizer, _as_arrays(transcripts))


def read_state(path: Path, tokenizer: str, vocab_size: int) -> list[Transcript]:
    return _read(path, STATE, tokenizer, lambda arrays: _transcripts(arrays, vocab_size))


def write_learning(path: Path, tokenizer: str, kept: Mapping[str, Sequence[Transcript]]) -> None:
    """The path is ours, so even a damaged file is replaced. It holds visitors' words."""
    callers = np.array([caller for caller, own in kept.items() for _ in own])
    arrays = {**_as_arrays([each for own in kept.values() for each in own]), "callers": callers}
    with replacing_file(path, "turn keep_learning off") as file:
        os.fchmod(file.fileno(), 0o600)
        _save(file, LEARNING, tokenizer, arrays)


def read_learning(path: Path, tokenizer: str, vocab_size: int) -> dict[str, list[Transcript]]:
    def parse(arrays: Arrays) -> dict[str, list[Transcript]]:
        kept: dict[str, list[Transcript]] = {}
        callers = arrays["callers"].tolist()
        for caller, transcript in zip(callers, _transcripts(arrays, vocab_size), strict=True):
            kept.setdefault(str(caller), []).append(transcript)
        return kept

    return _read(path, LEARNING, tokenizer, parse)


def _as_arrays(transcripts: Sequence[Transcript]) -> Arrays:
    return {
        "lengths": np.array([(len(t.tokens), t.prompt_tokens) for t in transcripts], np.int32),
        "tokens": np.array([token for t in transcripts for token in t.tokens], np.int32),
        "ids": np.concatenate([t.predictions.ids for t in transcripts]),
        "probabilities": np.concatenate([t.predictions.probabilities for t in transcripts]),
    }


def _transcripts(arrays: Arrays, vocab_size: int) -> list[Transcript]:
    tokens, ids = (_ids(arrays[name], 0, vocab_size) for name in ("tokens", "ids"))
    every = Predictions(ids, np.ascontiguousarray(arrays["probabilities"], np.float32))
    transcripts, start = [], 0
    for length, prompt in arrays["lengths"].tolist():
        if not 0 < prompt <= length:
            raise ValueError("a length is impossible")
        stop = start + length
        transcripts.append(Transcript(tokens[start:stop].tolist(), prompt, every.rows(start, stop)))
        start = stop
    if not (*tokens.shape, TOP_K) == ids.shape == every.probabilities.shape == (start, TOP_K):
        raise ValueError("its arrays do not fit together")
    return transcripts


def write_datastore(path: Path, tokenizer: str, datastore: Datastore) -> None:
    _write(path, DATASTORE, tokenizer, vars(datastore))


def read_datastore(path: Path, tokenizer: str, vocab_size: int) -> Datastore:
    def parse(arrays: Arrays) -> Datastore:
        tokens = _ids(arrays["tokens"], SEPARATOR, vocab_size)
        suffixes = _ids(arrays["suffixes"], 0, len(tokens))
        if tokens.ndim != 1 or suffixes.shape != tokens.shape or tokens[-1] != SEPARATOR:
            raise ValueError("its arrays do not fit together")
        return Datastore(tokens, suffixes)

    return _read(path, DATASTORE, tokenizer, parse)


def check_replaceable(path: Path, kind: str) -> None:
    """Only an earlier file of the same kind is."""
    if not os.access(path.parent, os.W_OK):
        raise DataError(f"{path} cannot be written; check its folder, or choose another --output.")
    if not path.exists():
        return
    try:
        with np.load(path) as arrays:
            if arrays["format"] == kind:
                return
    except Exception:  # whatever it is, it is not ours
        pass
    raise DataError(
        f"{path} exists and is not from `{_COMMANDS[kind]}`, so it would be lost; "
        "choose another --output."
    )


def _ids(array: NDArray[Any], lowest: int, end: int) -> NDArray[np.int32]:
    if array.dtype != np.int32 or array.min() < lowest or array.max() >= end:
        raise ValueError("a number is out of range")
    return np.ascontiguousarray(array)


def _write(path: Path, kind: str, tokenizer: str, arrays: Arrays) -> None:
    check_replaceable(path, kind)
    with replacing_file(path) as file:
        _save(file, kind, tokenizer, arrays)


def _save(file: IO[bytes], kind: str, tokenizer: str, arrays: Arrays) -> None:
    content: dict[str, Any] = {
        "format": kind,
        "format_version": FORMAT_VERSION,
        "tokenizer": tokenizer,
        **arrays,
    }
    np.savez_compressed(file, **content)


def _read(path: Path, kind: str, tokenizer: str, parse: Callable[[Arrays], Content]) -> Content:
    command = _COMMANDS.get(kind)
    remedy = f"make it with `{command}` for this model" if command else "let it be replaced"
    try:
        with path.open("rb") as file:
            if not zipfile.is_zipfile(file):
                raise ValueError("it is cut short, or another kind of file")
        with np.load(path) as arrays:
            if arrays["format"] != kind:
                raise ValueError(f"it is an {arrays['format']}")
            if (version := int(arrays["format_version"])) > FORMAT_VERSION:
                raise DataError(
                    f"{path} has format version {version}, but this edgespec reads up to version "
                    f"{FORMAT_VERSION}; upgrade edgespec, or {remedy}."
                )
            if arrays["tokenizer"] != tokenizer:
                raise DataError(f"{path} was made with another tokenizer; {remedy}.")
            return parse(arrays)
    except OSError as error:
        raise DataError(
            f"Cannot read {path} ({error.strerror}); check the path, or {remedy}."
        ) from error
    except DataError:
        raise
    except Exception as error:  # zipfile, zlib and NumPy each fail in many ways
        raise DataError(f"{path} cannot be used ({first_line(error)}); {remedy}.") from error
