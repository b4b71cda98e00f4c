"""The installer and the kit carry the second bundle."""

import shutil

import pytest

from edgespec.bundle.embedding_bundle import EmbeddingBundle
from edgespec.errors import BundleError
from edgespec.service import kit
from edgespec.service.installer import Installer
from edgespec.service.layout import Layout
from tests.support.systemd import StandIn


def test_a_kit_installs_it_and_a_rollback_brings_it_back(
    bundle, embedding_bundle, tmp_path, monkeypatch
):
    monkeypatch.setattr(kit, "_cross_compile", lambda _, to: to / "edgespec.whl")
    monkeypatch.setattr(kit, "_download", lambda *_: None)
    kit.make_kit(bundle, tmp_path / "kit", "7", None, None, None, embedding_bundle)
    assert "bundle/embedding-bundle/encoder.bin" in (tmp_path / "kit/SHA256SUMS").read_text()

    layout = Layout(tmp_path / "root")
    installer = Installer(layout, StandIn(layout))
    installer.install(tmp_path / "kit/bundle")
    release, own_id = layout.installed().bundle, EmbeddingBundle(embedding_bundle).id
    flag = f" --embedding-bundle /opt/edgespec/bundles/{release}/embedding-bundle "
    assert flag in layout.unit.read_text()
    assert EmbeddingBundle(layout.bundles / release / "embedding-bundle").id == own_id
    assert list((layout.caches / release / "edgespec/builds" / own_id).glob("*/build.json"))

    installer.install(bundle)
    assert "--embedding-bundle" not in layout.unit.read_text()
    installer.roll_back()
    assert flag in layout.unit.read_text()

    damaged = shutil.copytree(embedding_bundle, tmp_path / "damaged")
    (damaged / "encoder.bin").write_bytes(bytes((damaged / "encoder.bin").stat().st_size))
    with pytest.raises(BundleError, match="checksum"):
        installer.install(bundle, embedding_bundle=damaged)
    assert flag in layout.unit.read_text()
