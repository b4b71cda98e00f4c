"""The unit's text."""

import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import edgespec
from edgespec.bundle.own_head import HEAD_FOLDER
from edgespec.errors import OptionError
from edgespec.service.layout import BUNDLES, CONFIG, NEXT_CONFIG, Installed, template
from edgespec.service.release import EMBEDDING_FOLDER, WARM_FILE

# What the sandbox hides.
HIDDEN = ("/home", "/root", "/run/user", "/tmp", "/var/tmp")


def unit_text(
    model: str,
    bundles: Installed,
    python: str | None,
    *,
    has_head: bool = False,
    has_embeddings: bool = False,
    has_warm_prompts: bool = False,
) -> str:
    """Without `python`, the unit runs this installation."""
    folders = (
        {Path(python).parent.parent} if python and python != sys.executable else _own_folders()
    )
    hidden = sorted(
        folder
        for folder in folders
        if any(map(folder.is_relative_to, HIDDEN)) and folders.isdisjoint(folder.parents)
    )
    head = f"/{BUNDLES}/{bundles.bundle}/{HEAD_FOLDER}"
    embeddings = f"/{BUNDLES}/{bundles.bundle}/{EMBEDDING_FOLDER}"
    prompts = f"/{BUNDLES}/{bundles.bundle}/{WARM_FILE}"
    values = {
        "MODEL": re.sub(r"[^\w ./+-]", "_", model, flags=re.ASCII)[:100],
        "BUNDLE": bundles.bundle or "",
        "HEAD_FLAG": f" --draft-head {head}" if has_head else "",
        "EMBEDDING_FLAG": f" --embedding-bundle {embeddings}" if has_embeddings else "",
        "WARM_FLAG": f" --warm-prompts {prompts}" if has_warm_prompts else "",
        "PREVIOUS": bundles.previous or "",
        "PYTHON": _escaped(python or sys.executable),
        "HIDDEN_FOLDERS": " ".join(f'"{_escaped(str(folder))}"' for folder in hidden),
    }
    return re.sub(
        "@([A-Z_]+)@", lambda name: values[name[1]], template("edgespec.service").read_text()
    )


def with_next_config(unit: str) -> str:
    return unit.replace(f" --config /{CONFIG}\n", f" --config /{NEXT_CONFIG}\n")


def with_usual_config(unit: str) -> str:
    return unit.replace(f" --config /{NEXT_CONFIG}\n", f" --config /{CONFIG}\n")


def as_drop_in(unit: str) -> str:
    """Its [Service] section, to take the place of an installed unit's."""
    section = unit.partition("\n[Service]\n")[2].partition("\n[Install]\n")[0]
    # These would add to the installed unit's lists.
    emptied = "ExecStartPre", "ExecStart", "BindReadOnlyPaths", "CacheDirectory"
    return "\n".join(["[Service]", *(f"{key}=" for key in emptied), section])


def _own_folders() -> set[Path]:
    """Those of this installation, and those that hold a link on the way to it."""
    named = [Path(sys.prefix), Path(sys.base_prefix)]
    named += [Path(folder).parent for folder in edgespec.__path__]
    folders = {path for folder in named for path in _spellings(folder)}
    return folders | {path.parent for path in _spellings(Path(sys.executable))}


def _spellings(path: Path) -> Iterator[Path]:
    """The path, and what it becomes as each link in it is followed."""
    yield path
    if link := next(filter(os.path.islink, [*reversed(path.parents), path]), None):
        followed = link.parent / link.readlink() / path.relative_to(link)
        yield from _spellings(Path(os.path.normpath(followed)))


def _escaped(path: str) -> str:
    """systemd refuses some characters in a program's path, and gives others a meaning."""
    if not path.startswith("/") or not path.isprintable() or re.search(r"""["'\\$:]""", path):
        raise OptionError(
            f"systemd cannot run Python from {path!r}; use an absolute path without quotes, "
            "backslashes, colons, dollar signs or control characters."
        )
    return path.replace("%", "%%")
