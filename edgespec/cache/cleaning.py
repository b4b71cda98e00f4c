"""Choosing what to delete from the cache, and deleting it."""

import contextlib
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from edgespec.backends.cache import builds_folder
from edgespec.bundle.origin import origin_path
from edgespec.bundle.reader import stamp_path
from edgespec.cache.contents import Entry, Part, files_of, id_at, read_cache
from edgespec.errors import OptionError, ResourceError
from edgespec.export_cache import export_stamp
from edgespec.storage.paths import user_path

#: So many characters of an id are shown, and name it too.
SHORT_ID = 8

_ANY_ID = "[0-9a-f]" * 20


@dataclass(frozen=True)
class Cleaning:
    """Entries that are cut down to the parts concerned."""

    removed: list[Entry]
    #: Tunings that would have gone, had they been asked for.
    spared: list[Entry]
    #: Those that a process is writing.
    busy: list[Entry]


def plan_cleaning(
    cache: Path, names: Sequence[str], *, everything: bool, tunings: bool
) -> Cleaning:
    """With neither `names` nor `everything`, only what is stale goes."""
    entries, plan = read_cache(cache), Cleaning([], [], [])
    named = [entry for name in names for entry in _named(name, entries)]
    for entry in [entry for entry in entries if entry in named or not names]:
        chosen = [part for part in entry.parts if names or everything or part.stale]
        if entry.id and any(part.is_busy for part in entry.parts):
            # A process of an earlier release does not lock the cache, and needs the other parts.
            plan.busy.append(entry)
            continue
        spared = [part for part in chosen if part.kind == "tuning" and not tunings]
        busy = [part for part in chosen if part.is_busy]
        removed = [part for part in chosen if part not in spared + busy]
        for listed, parts in ((plan.removed, removed), (plan.spared, spared), (plan.busy, busy)):
            listed += [replace(entry, parts=parts)] if parts else []
    return plan


def remove(cache: Path, entries: Sequence[Entry]) -> None:
    """The caller is alone in the cache."""
    for part in (part for entry in entries for part in entry.parts):
        try:
            _remove_part(part)
        except OSError as error:
            raise ResourceError(
                f"Cannot delete {part.path} ({error.strerror}); check its owner and permissions."
            ) from error
    remaining = {entry.id for entry in read_cache(cache)}
    for notes in (origin_path(cache, _ANY_ID), stamp_path(cache, _ANY_ID)):
        for path in notes.parent.glob(notes.name):
            if path.stem not in remaining:
                path.unlink()
    for folder in builds_folder(cache=cache).glob(_ANY_ID):
        with contextlib.suppress(OSError):  # it is not empty
            folder.rmdir()


def _remove_part(part: Part) -> None:
    if part.kind == "export":
        for file in (*files_of(part.kind, part.path), export_stamp(part.path)):
            file.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            part.path.rmdir()
    elif part.path.is_dir():
        shutil.rmtree(part.path)
    else:
        part.path.unlink(missing_ok=True)


def _named(name: str, entries: list[Entry]) -> list[Entry]:
    """By an id or a bundle's folder, else by the model's whole name, else by its last part."""
    keys = {name, id_at(user_path(name))} if name else set()
    if found := [entry for entry in entries if entry.id and keys & {entry.id, entry.id[:SHORT_ID]}]:
        return found
    models, wanted = {e.origin.model for e in entries if e.origin}, name.rstrip("/").casefold()
    matches = [model for model in models if model.casefold() == wanted] or sorted(
        model for model in models if model.rpartition("/")[2].casefold() == wanted
    )
    if not matches:
        raise OptionError(
            f"Nothing is cached for {name!r}; give a name or an id from `edgespec cache list`."
        )
    if len({model.casefold() for model in matches}) > 1:
        raise OptionError(f"{name!r} could be {' or '.join(matches)}; give the whole name.")
    return [entry for entry in entries if entry.origin and entry.origin.model in matches]
