"""One line of JSON per answer. A record holds figures, never a user's text or its token ids."""

import dataclasses
import errno
import fcntl
import itertools
import json
import logging
import os
import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from edgespec.device.monitor import Conditions
from edgespec.errors import ResourceError
from edgespec.storage.paths import state_home
from edgespec.typed_json import as_type, parse_json

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
#: The file is renamed at this size, and only so many earlier ones are kept.
ROTATION_BYTES, EARLIER_FILES = 4 << 20, 3


@dataclass(frozen=True)
class RunRecord(Conditions):
    time: str
    device: str
    backend: str
    isa: str
    threads: int
    model: str
    weights: str
    drafter: str
    finish_reason: str
    prompt_tokens: int
    cached_tokens: int
    new_tokens: int
    steps: int
    mean_accepted: float
    ttft_s: float | None
    decode_tokens_per_s: float | None
    expert_share: float | None = None
    l4t: str | None = None
    memory_bytes: int | None = None


@dataclass(frozen=True)
class Summary:
    """Runs that are comparable. Times and speeds are medians; mean_accepted is over all steps."""

    device: str
    backend: str
    isa: str
    threads: int
    model: str
    weights: str
    drafter: str
    power_mode: str | None
    runs: int
    prompt_tokens: int
    new_tokens: int
    ttft_s: float | None
    decode_tokens_per_s: float | None
    mean_accepted: float | None
    #: Of the runs that were long enough to measure.
    watts: float | None
    joules_per_token: float | None
    throttled_runs: int | None


def records_path() -> Path:
    return state_home() / "runs.jsonl"


class Recorder:
    """An answer matters more than its record, so a failure is only a warning, given once."""

    def __init__(self) -> None:
        self.is_failing = False

    def append(self, record: RunRecord) -> None:
        line = json.dumps({"format_version": FORMAT_VERSION, **dataclasses.asdict(record)}) + "\n"
        path = records_path()
        try:
            _append(path, line.encode())
        except OSError as error:
            if not self.is_failing:
                logger.warning(
                    "Runs are not recorded in %s (%s); free some space, or set XDG_STATE_HOME to "
                    "a writable folder.",
                    path,
                    error.strerror,
                )
            self.is_failing = True
        else:
            self.is_failing = False


def _append(path: Path, line: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+b", buffering=0) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        status = os.fstat(file.fileno())
        # A power cut may have left half a line, which must not spoil this one.
        if status.st_size and os.pread(file.fileno(), 1, status.st_size - 1) != b"\n":
            line = b"\n" + line
        if file.write(line) != len(line):
            file.truncate(status.st_size)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        # Another process may have renamed the file while we waited for it.
        if (
            status.st_size >= ROTATION_BYTES
            and path.exists()
            and os.path.samestat(status, path.stat())
        ):
            for older, newer in itertools.pairwise(_oldest_first(path)):
                if newer.exists():
                    newer.replace(older)


def _oldest_first(path: Path) -> list[Path]:
    return [*(path.with_name(f"{path.name}.{n}") for n in range(EARLIER_FILES, 0, -1)), path]


def read_records(path: Path) -> tuple[list[RunRecord], int]:
    """The records, and the number of lines that are damaged or from a newer release."""
    lines = []
    for file in _oldest_first(path):
        try:
            lines += file.read_bytes().decode("utf-8-sig", "replace").splitlines()
        except FileNotFoundError:
            continue
        except OSError as error:
            raise ResourceError(
                f"Cannot read {file} ({error.strerror}); check its permissions."
            ) from error
    parsed = [_parse(line) for line in lines if line.strip()]
    records = [record for record in parsed if record is not None]
    return records, len(parsed) - len(records)


def summarise(records: Iterable[RunRecord]) -> list[Summary]:
    groups: dict[tuple[str, str, str, int, str, str, str, str | None], list[RunRecord]]
    groups = defaultdict(list)
    for r in records:
        key = r.device, r.backend, r.isa, r.threads, r.model, r.weights, r.drafter, r.power_mode
        groups[key].append(r)
    summaries = []
    for key, runs in sorted(groups.items(), key=lambda group: (*group[0][:-1], group[0][-1] or "")):
        measured = [run for run in runs if run.energy_reliable]
        throttled = [run.throttled for run in runs if run.throttled is not None]
        steps = sum(run.steps for run in runs)
        accepted = sum(run.mean_accepted * run.steps for run in runs)
        summaries.append(
            Summary(
                *key,
                runs=len(runs),
                prompt_tokens=sum(run.prompt_tokens for run in runs),
                new_tokens=sum(run.new_tokens for run in runs),
                ttft_s=_median(run.ttft_s for run in runs),
                decode_tokens_per_s=_median(run.decode_tokens_per_s for run in runs),
                mean_accepted=accepted / steps if steps else None,
                watts=_median(run.watts for run in measured),
                joules_per_token=_median(run.joules_per_token for run in measured),
                throttled_runs=sum(throttled) if throttled else None,
            )
        )
    return summaries


def _median(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.median(known) if known else None


def _parse(line: str) -> RunRecord | None:
    try:
        stored = parse_json(line)
        record: RunRecord = as_type(RunRecord, stored)
    except ValueError:
        return None
    return record if stored.get("format_version") == FORMAT_VERSION else None
