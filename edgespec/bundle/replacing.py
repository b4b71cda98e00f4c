"""Which folder a new bundle or draft head may take the place of."""

from pathlib import Path

from edgespec.bundle import manifest as names
from edgespec.bundle.own_head import HEAD_FOLDER, came_with_model
from edgespec.errors import ExportError

OTHER_OUTPUT = "choose another --output"

_FILES = {
    "bundle": names.BUNDLE_FILES,
    "draft head": {names.MANIFEST_FILE, names.WEIGHTS_FILE},
    "embedding bundle": {names.MANIFEST_FILE, *names.EMBEDDING_FILES},
}


def check_replaceable(output: Path, kind: str) -> None:
    """Only an earlier one of its kind, even if damaged, is replaced. Nothing else is deleted."""
    if not output.exists():
        return
    if not output.is_dir():
        raise ExportError(f"{output} is a file, but {_a(kind)} is a folder; {OTHER_OUTPUT}.")
    if output.is_mount() or output == Path.cwd():
        raise ExportError(
            f"{output} is the current folder or a mount point, which cannot be replaced in one "
            f"step; give a folder inside it, such as {output / kind.split()[-1]}."
        )
    earlier = kind_of(output)
    if earlier not in (None, kind):
        raise ExportError(f"{output} is {_a(str(earlier))}, which would be lost; {OTHER_OUTPUT}.")
    found = {path.name for path in output.iterdir()}
    if earlier == "bundle" and kind_of(output / HEAD_FOLDER) == "draft head":
        if not came_with_model(output / HEAD_FOLDER):
            raise ExportError(
                f"{output / HEAD_FOLDER} is a draft head that this export would not make again; "
                f"move it away and then back, or {OTHER_OUTPUT}."
            )
        check_replaceable(output / HEAD_FOLDER, "draft head")
        found.remove(HEAD_FOLDER)
    if foreign := found - _FILES[kind] if earlier else found:
        raise ExportError(
            f"{output} holds {min(foreign)}, which is no part of {_a(kind)} and would be lost; "
            f"move it away or {OTHER_OUTPUT}."
        )


def _a(kind: str) -> str:
    return f"an {kind}" if kind[0] in "aeiou" else f"a {kind}"


def kind_of(folder: Path) -> str | None:
    """What edgespec wrote there, if anything, by the first bytes of its files."""
    for name in (names.MANIFEST_FILE, names.GRAPH_FILE):
        if (folder / name).is_file():
            with (folder / name).open("rb") as file:
                start = file.read(64)
            if names.EMBEDDING_FORMAT.encode() in start:
                return "embedding bundle"
            if b"edgespec" in start:
                return "draft head" if names.HEAD_FORMAT.encode() in start else "bundle"
    return None
