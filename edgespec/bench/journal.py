"""Every measurement of a run, on disk as soon as it is made. All reports derive from it."""

import dataclasses
import fcntl
import json
import os
import time
from pathlib import Path
from typing import Any

from edgespec.bench.turn import Turn
from edgespec.errors import DataError, ResourceError
from edgespec.typed_json import as_type, parse_json

FILE = "journal.ndjson"
FORMAT, FORMAT_VERSION = "edgespec-bench", 1

#: By method.
Answers = dict[str, list[Turn]]


class Journal:
    """A header with the settings, and then a line per question and repeat."""

    def __init__(self, folder: Path, settings: dict[str, Any]) -> None:
        self.answers: dict[tuple[int, int], Answers] = {}
        self.times: dict[int, float] = {}
        #: The reasons, by question and by method.
        self.skipped: dict[int, str] = {}
        self.failed: dict[str, str] = {}
        self._path = path = folder / FILE
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if not path.exists() and any(folder.iterdir()):
                raise DataError(f"{folder} holds other files; choose an empty or new --output.")
            self._file = path.open("a+b")
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise ResourceError(f"Another run is using {folder}; wait for it to end.") from error
        except OSError as error:
            raise ResourceError(
                f"Cannot write to {folder} ({error.strerror}); choose another --output."
            ) from error
        # A power cut may have left half a line.
        *lines, partial = path.read_bytes().split(b"\n")
        self._file.truncate(path.stat().st_size - len(partial))
        if lines:
            self._read(lines, settings)
        else:
            self._write({"format": FORMAT, "format_version": FORMAT_VERSION, "settings": settings})

    def close(self) -> None:
        self._file.close()

    def add_answers(self, repeat: int, question_id: int, answers: Answers) -> None:
        turns = {
            name: [dataclasses.asdict(turn) for turn in some] for name, some in answers.items()
        }
        self._add(
            {"repeat": repeat, "question_id": question_id, "time": time.time(), "answers": turns}
        )

    def add_skip(self, question_id: int, reason: str) -> None:
        self._add({"question_id": question_id, "skipped": reason})

    def add_failure(self, method: str, reason: str) -> None:
        self._add({"method": method, "failed": reason})

    def _add(self, entry: dict[str, Any]) -> None:
        self._write(entry)
        self._take(entry)

    def _write(self, entry: dict[str, Any]) -> None:
        self._file.write(json.dumps(entry).encode() + b"\n")
        self._file.flush()
        os.fsync(self._file.fileno())

    def _take(self, entry: dict[str, Any]) -> None:
        if "failed" in entry:
            self.failed[entry["method"]] = entry["failed"]
        elif "skipped" in entry:
            self.skipped[entry["question_id"]] = entry["skipped"]
        else:
            answers = as_type(Answers, entry["answers"])
            self.answers[entry["repeat"], entry["question_id"]] = answers
            self.times[entry["question_id"]] = entry["time"]

    def _read(self, lines: list[bytes], settings: dict[str, Any]) -> None:
        remedy = "choose another --output, or delete the folder to start again"
        try:
            header, *entries = map(parse_json, lines)
            if (header["format"], header["format_version"]) != (FORMAT, FORMAT_VERSION):
                raise DataError(f"{self._path} is from another release; {remedy}.")
            if changed := [key for key in settings if header["settings"].get(key) != settings[key]]:
                earlier = header["settings"].get(changed[0])
                difference = _difference(changed[0], earlier, settings[changed[0]])
                raise DataError(
                    f"{self._path.parent} holds a run with {difference}; repeat that "
                    f"run's command to resume it, {remedy}."
                )
            for entry in entries:
                self._take(entry)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise DataError(f"{self._path} is damaged; {remedy}.") from error


def _difference(setting: str, earlier: object, now: object) -> str:
    if setting.endswith("_sha256"):
        return f"other {setting.removesuffix('_sha256').replace('_', ' ')}"
    return f"{setting} {json.dumps(earlier)}, and not {json.dumps(now)}"
