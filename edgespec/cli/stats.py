import dataclasses
import json
from typing import Annotated

import typer

from edgespec.cli.output import emit, note, table
from edgespec.device.records import Summary, read_records, records_path, summarise
from edgespec.plural import counted


def stats(
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
) -> None:
    """Summarise the records of past runs."""
    path = records_path()
    records, unreadable = read_records(path)
    if unreadable:
        note(f"Skipped {counted(unreadable, 'damaged or newer line')} of {path}.")
    summaries = summarise(records)
    if as_json:
        groups = [dataclasses.asdict(summary) for summary in summaries]
        emit(json.dumps({"runs": len(records), "groups": groups}))
    elif not summaries:
        emit(f"No runs are recorded in {path} yet; `edgespec run` adds one per answer.")
    else:
        for device in sorted({summary.device for summary in summaries}):
            emit(f"{device}\n{_table([s for s in summaries if s.device == device])}")


def _table(summaries: list[Summary]) -> str:
    rows = [["model", "backend", "drafter", "power mode", "runs", "tokens", "first token"]]
    rows[0] += ["tokens/s", "per step", "watts", "J/token", "throttled"]
    rows += [
        [
            f"{s.model} {s.weights}",
            f"{s.backend} {s.isa} x{s.threads}",
            s.drafter,
            s.power_mode or "-",
            str(s.runs),
            str(s.new_tokens),
            _figure(s.ttft_s, "{:.2f} s"),
            _figure(s.decode_tokens_per_s, "{:.1f}"),
            _figure(s.mean_accepted, "{:.2f}"),
            _figure(s.watts, "{:.1f}"),
            _figure(s.joules_per_token, "{:.3f}"),
            _figure(s.throttled_runs, "{}"),
        ]
        for s in summaries
    ]
    return table(rows, "<<<<>>>>>>>>")


def _figure(value: float | None, pattern: str) -> str:
    return "-" if value is None else pattern.format(value)
