"""Edits to edgespec's own code, as the build cache sees them."""

import contextlib
import shutil
from pathlib import Path

from edgespec.backends import builder
from edgespec.backends.select import choose_builder


@contextlib.contextmanager
def edited_code(folder, monkeypatch):
    """Yields a function that appends to a file below backends/, in a copy."""
    package = Path(builder.__file__).parents[1]
    copy = shutil.copytree(package, folder / "code", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(builder, "__file__", str(copy / "backends/builder.py"))

    def edit(name):
        path = copy / "backends" / name
        path.write_text(path.read_text() + "ALIGNMENT = 2\n")
        builder.code_digest.cache_clear()

    try:
        yield edit
    finally:
        builder.code_digest.cache_clear()


def count_packings(monkeypatch, backend):
    """A list that gains an entry for each."""
    kind, calls = type(choose_builder(backend, 1)), []
    pack = kind.pack
    monkeypatch.setattr(kind, "pack", lambda *given: calls.append(pack(*given)))
    return calls
