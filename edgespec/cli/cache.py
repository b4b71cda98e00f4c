import contextlib
import json
from datetime import datetime, timezone
from typing import Annotated, Any

import typer

from edgespec.cache.cleaning import SHORT_ID, plan_cleaning, remove
from edgespec.cache.contents import Entry, read_cache
from edgespec.cli.output import emit, note, table
from edgespec.errors import OptionError
from edgespec.plural import counted
from edgespec.storage.cache_lock import alone_in_cache
from edgespec.storage.disk import format_bytes
from edgespec.storage.paths import cache_home

cache = typer.Typer(help="List or delete automatic exports and builds.", rich_markup_mode=None)


@cache.command("list")
def list_entries(
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
) -> None:
    """Show what is cached for each model, and its size."""
    folder = cache_home()
    entries = read_cache(folder)
    total, stale = sum(e.bytes for e in entries), sum(e.stale_bytes for e in entries)
    if as_json:
        listed = [_as_json(entry) for entry in entries]
        emit(
            json.dumps(
                {"path": str(folder), "bytes": total, "stale_bytes": stale, "entries": listed}
            )
        )
    elif not entries:
        emit(f"Nothing is cached in {folder}.")
    else:
        header = ["model", "weights", "id", "size", "stale", "last used", "holds"]
        emit(table([header, *map(_row, entries)], "<<<>><<"))
        advice = f" `edgespec cache clean` frees the {format_bytes(stale)} that are stale."
        emit(f"\nTotal: {format_bytes(total)} in {folder}.{advice if stale else ''}")


@cache.command()
def clean(
    models: Annotated[
        list[str] | None,
        typer.Argument(metavar="MODEL", help="A name or an id from `list`, or a bundle."),
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="Every model.")] = False,
    tunings: Annotated[
        bool, typer.Option("--tunings", help="Also their tunings, which take minutes to repeat.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
) -> None:
    """Delete what is stale, or all that is cached for a model. Your own bundles stay."""
    if models and everything:
        raise OptionError("There are both models and --all; give one or the other.")
    if tunings and not (models or everything):
        raise OptionError("--tunings does not say whose; add a model, or --all.")
    folder = cache_home()
    deletes = folder.is_dir() and not dry_run
    with alone_in_cache(folder) if deletes else contextlib.nullcontext():
        plan = plan_cleaning(folder, models or (), everything=everything, tunings=tunings)
        if deletes:
            remove(folder, plan.removed)
    for entry in plan.busy:
        note(f"Skipped {_title(entry)}, which another process is writing.")
    for entry in plan.spared:
        note(f"Kept the tuning of {_title(entry)}; --tunings deletes it too.")
    for entry in plan.removed:
        emit(f"{_title(entry)}: {_holds(entry)}; {format_bytes(entry.bytes)}")
    if plan.removed:
        freed = format_bytes(sum(entry.bytes for entry in plan.removed))
        emit(f"That would free {freed}." if dry_run else f"Freed {freed}.")
    elif models or everything:
        emit("Nothing to delete.")
    else:
        emit("Nothing stale to delete; to delete more, name a model or pass --all.")


def _name(entry: Entry) -> str:
    return entry.origin.model if entry.origin else "(unknown)"


def _title(entry: Entry) -> str:
    return f"{_name(entry)} {entry.id[:SHORT_ID]}" if entry.id else _name(entry)


def _holds(entry: Entry) -> str:
    """Packed weights belong to the builds beside them, so they are named only without one."""
    builds = [p.path.name for p in entry.parts if p.kind == "build" and p.path.suffix != ".json"]
    backends = [name for name in builds if not name.startswith("weights-") and "-head-" not in name]
    heads = len({name.split("-head-")[1].partition("-")[0] for name in builds if "-head-" in name})
    kinds = {part.kind for part in entry.parts}
    words = [
        *["export"] * ("export" in kinds),
        *(backends or ["packed weights" if builds else "failed build"] * ("build" in kinds)),
        *[counted(heads, "draft head")] * bool(heads),
        *["tuning"] * ("tuning" in kinds),
        *["training data"] * ("training" in kinds),
        *["unfinished files"] * ("leftover" in kinds),
    ]
    return ", ".join(words)


def _row(entry: Entry) -> list[str]:
    return [
        _name(entry),
        entry.origin.weights if entry.origin else "-",
        (entry.id or "-")[:SHORT_ID],
        format_bytes(entry.bytes),
        format_bytes(entry.stale_bytes) if entry.stale_bytes else "-",
        datetime.fromtimestamp(entry.last_used).date().isoformat(),
        _holds(entry),
    ]


def _as_json(entry: Entry) -> dict[str, Any]:
    origin, used = entry.origin, datetime.fromtimestamp(entry.last_used, timezone.utc)
    return {
        "id": entry.id,
        "model": origin and origin.model,
        "weights": origin and origin.weights,
        "bundle": origin and origin.path,
        "bytes": entry.bytes,
        "stale_bytes": entry.stale_bytes,
        "last_used": used.isoformat(timespec="seconds"),
        "parts": [
            {"kind": part.kind, "path": str(part.path), "bytes": part.bytes, "stale": part.stale}
            for part in entry.parts
        ],
    }
