"""What we rely on in the libraries that find, read and write our files."""

import dataclasses
import resource
from pathlib import Path

import pytest

from edgespec.bundle.manifest import Manifest
from edgespec.errors import ResourceError
from edgespec.storage.atomic import replacing_file
from edgespec.storage.paths import cache_home
from edgespec.storage.text import decode_text
from edgespec.typed_json import as_type

DATA = Path(__file__).parent / "data"


@pytest.mark.parametrize("value", ["", "relative"])
def test_only_an_absolute_xdg_folder_counts(value, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", value)
    assert cache_home() == Path.home() / ".cache/edgespec"


@pytest.mark.parametrize(
    ("mark", "encoding"),
    [("", "utf-8"), ("\ufeff", "utf-8"), ("\ufeff", "utf-16-le"), ("\ufeff", "utf-16-be")],
)
def test_text_in_each_encoding(mark, encoding):
    data = f"{mark}Grüße\r\n🔧".encode(encoding)
    assert decode_text(data) == "Grüße\n🔧"
    with pytest.raises(ValueError, match="in line 2"):
        decode_text(data[:-1])


def test_a_full_disk_keeps_the_old_file_and_leaves_no_other(tmp_path):
    (target := tmp_path / "state").write_text("old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10, limits[1]))
    try:
        with pytest.raises(ResourceError, match="Cannot write"), replacing_file(target) as file:
            file.write(bytes(100))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {path: path.read_text() for path in tmp_path.iterdir()} == {target: "old"}


@pytest.mark.parametrize(
    ("sizes", "fault"),
    [
        ({"layers": "2"}, "is missing or has the wrong type"),
        ({"layers": True}, "is missing or has the wrong type"),
        ({}, "is missing or has the wrong type"),
        ({"layers": 2**64}, "has an impossible value"),
    ],
)
def test_a_fault_in_stored_json_names_its_key(sizes, fault):
    fields = dataclasses.asdict(Manifest.from_json((DATA / "bundle-v1/manifest.json").read_bytes()))
    del fields["sizes"]["layers"]
    fields["sizes"] |= sizes
    with pytest.raises(ValueError, match=f"'sizes.layers' {fault}"):
        as_type(Manifest, fields)
