"""One line of JSON per answer. A record holds figures, never a user's text or its token ids."""

import dataclasses
import json
import logging
import math
import os
import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgespec.errors import ResourceError
from edgespec.files import state_home

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1


@dataclass(frozen=True)
class RunRecord:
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
    runs: int
    prompt_tokens: int
    new_tokens: int
    ttft_s: float | None
    decode_tokens_per_s: float | None
    mean_accepted: float | None


def records_path() -> Path:
    return state_home() / "runs.jsonl"


def append_record(record: RunRecord) -> None:
    """An answer matters more than its record, so a failure here is only a warning."""
    line = json.dumps({"format_version": FORMAT_VERSION, **dataclasses.asdict(record)}) + "\n"
    path = records_path()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a+b", buffering=0) as file:
            # A power cut may have left half a line, which must not spoil this one.
            if file.tell() and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n":
                line = "\n" + line
            file.write(line.encode())
    except OSError as error:
        logger.warning(
            "The run was not recorded in %s (%s); set XDG_STATE_HOME to a writable folder.",
            path,
            error.strerror,
        )


def read_records(path: Path) -> tuple[list[RunRecord], int]:
    """The records, and the number of lines that are damaged or from a newer release."""
    try:
        lines = path.read_bytes().decode("utf-8-sig", "replace").splitlines()
    except FileNotFoundError:
        return [], 0
    except OSError as error:
        raise ResourceError(
            f"Cannot read {path} ({error.strerror}); check its permissions."
        ) from error
    parsed = [_parse(line) for line in lines if line.strip()]
    records = [record for record in parsed if record is not None]
    return records, len(parsed) - len(records)


def summarise(records: Iterable[RunRecord]) -> list[Summary]:
    groups: dict[tuple[str, str, str, int, str, str, str], list[RunRecord]] = defaultdict(list)
    for r in records:
        groups[r.device, r.backend, r.isa, r.threads, r.model, r.weights, r.drafter].append(r)
    summaries = []
    for key, runs in sorted(groups.items()):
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
            )
        )
    return summaries


def _median(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.median(known) if known else None


def _parse(line: str) -> RunRecord | None:
    try:
        stored = {"expert_share": None} | json.loads(line)
        if stored["format_version"] != FORMAT_VERSION:
            return None
        fields = dataclasses.fields(RunRecord)
        if all(_is_a(stored[field.name], field.type) for field in fields):
            return RunRecord(**{field.name: stored[field.name] for field in fields})
    except (ValueError, KeyError, TypeError):
        pass
    return None


def _is_a(value: object, kind: Any) -> bool:
    if isinstance(value, float) and not math.isfinite(value):
        return False
    # JSON tools write 1.0 as 1.
    return isinstance(value, kind) or (isinstance(value, int) and isinstance(0.0, kind))
