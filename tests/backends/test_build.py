"""The build cache and the check of a build."""

import concurrent.futures
import json
import logging
import shutil

import numpy as np
import pytest

import edgespec
from edgespec.backends.cpu import build, packing
from edgespec.backends.cpu.backend import CpuBackend
from edgespec.bundle.reader import Bundle
from edgespec.device import host
from edgespec.storage.paths import cache_home
from edgespec_export import export_bundle
from tests.support import checkpoints, commands, editing

pytestmark = pytest.mark.usefixtures("fresh_home")


def answer(bundle, **options):
    with edgespec.load(bundle, **options) as model:
        return model.generate("Hello", max_tokens=12).token_ids


def build_folders():
    """The build's own, and then that of its weights."""
    return sorted(cache_home().glob("builds/*/*"))


def test_a_build_is_made_once_and_leaves_the_bundle_alone(bundle, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "edgespec")
    before = {path: path.stat().st_mtime_ns for path in [bundle, *bundle.iterdir()]}
    first = answer(bundle)
    monkeypatch.setattr(build.CpuBuilder, "pack", lambda *_, **__: pytest.fail("built again"))
    assert answer(bundle, context=100, threads=1) == first
    assert {path: path.stat().st_mtime_ns for path in [bundle, *bundle.iterdir()]} == before
    assert caplog.text.count(f"Building {Bundle(bundle).manifest.source.model} for cpu") == 1


@pytest.mark.parametrize("name", ["packed.bin", "plan.bin", "build.json"])
@pytest.mark.parametrize("damage", ["flip", "cut", "empty", "delete"])
def test_a_damaged_build_is_rebuilt(bundle, name, damage, caplog):
    expected = answer(bundle)
    path = build_folders()[name != "build.json"] / name
    data = bytearray(path.read_bytes())
    data[-5] ^= 1
    path.write_bytes({"flip": data, "cut": data[: len(data) // 2]}.get(damage, b""))
    if damage == "delete":
        path.unlink()
    assert answer(bundle) == expected
    assert "damaged; rebuilding" in caplog.text


@pytest.mark.parametrize("text", ["", "[1.0]", '{"a": 1}', "[1.0, -2.0]", "[1.0, NaN]"])
def test_damaged_measurements_are_taken_again(bundle, text):
    expected = answer(bundle)
    (path,) = build_folders()[0].glob("measured-*")
    path.write_text(text)
    assert answer(bundle) == expected
    assert path.read_text() != text


@pytest.mark.parametrize(
    ("function", "reason"), [("device_name", "device"), ("sha256_of", "native library")]
)
def test_a_stale_build_is_replaced(bundle, function, reason, monkeypatch, caplog):
    expected = answer(bundle)
    monkeypatch.setattr(build, function, lambda *_: "another")
    assert answer(bundle) == expected
    assert f"stale (its {reason} changed)" in caplog.text
    assert len(build_folders()) == 2


@pytest.mark.parametrize("backend", ["cpu", "onnxruntime"])
def test_an_edit_to_the_packing_rebuilds(bundle, backend, tmp_path, monkeypatch, caplog):
    packings = editing.count_packings(monkeypatch, backend)
    with editing.edited_code(tmp_path, monkeypatch) as edit:
        expected = answer(bundle, backend=backend, drafter="none")
        edit({"cpu": "cpu/packing.py", "onnxruntime": "onnxruntime/lowering.py"}[backend])
        assert answer(bundle, backend=backend, drafter="none") == expected
    assert "stale (its code changed)" in caplog.text
    assert len(packings) == 2


def test_builds_that_hold_their_own_weights_are_cleared_away(bundle):
    """As earlier releases wrote them, for any backend."""
    expected, (own, weights) = answer(bundle), build_folders()
    shutil.rmtree(own)
    weights.rename(own)
    description = json.loads((own / "build.json").read_text())
    (own / "build.json").write_text(json.dumps(description | {"key": {"layout": "3"}}))
    shutil.copytree(own, own.with_name("tensorrt-sm_87"))
    assert answer(bundle) == expected
    assert build_folders() == [own, weights]
    assert list(cache_home().rglob("packed.bin")) == [weights / "packed.bin"]


@pytest.mark.parametrize("weights", ["int8", "int4", "fp16", "fp32"])
def test_a_build_that_computes_nonsense_is_refused(bundles, weights, monkeypatch):
    blocks = packing._blocks
    monkeypatch.setattr(packing, "_blocks", lambda *a: np.roll(blocks(*a), 1, axis=2))
    with pytest.raises(edgespec.BackendError, match="does not reproduce the reference logits"):
        edgespec.load(bundles[weights])
    assert [folder.name.split("-")[0] for folder in build_folders()] == ["weights"]


@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_a_model_that_amplifies_rounding_is_not_mistaken_for_nonsense(weights, tmp_path):
    model = checkpoints.random_model(initializer_range=1.0, num_hidden_layers=4)
    folder = checkpoints.save(tmp_path / "model", model)
    manifest = export_bundle(str(folder), tmp_path / "bundle", weights)
    assert manifest.known_answer.rounding_error > 0.05
    assert answer(tmp_path / "bundle")


def test_a_build_that_keeps_the_wrong_rows_is_refused(bundle, monkeypatch):
    keep = CpuBackend.keep

    def keep_another_branch(self, path):
        keep(self, [0, 2, 4, 6] if list(path)[:3] == [0, 2, 5] else path)

    monkeypatch.setattr(CpuBackend, "keep", keep_another_branch)
    with pytest.raises(edgespec.BackendError, match="other logits for a tree"):
        edgespec.load(bundle)


def test_processes_that_build_at_once_all_succeed(bundle):
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        runs = [pool.submit(commands.edgespec, "build", bundle, "--force") for _ in range(4)]
    assert [run.result().returncode for run in runs] == [0] * 4
    assert len(build_folders()) == 2


def test_too_little_memory(bundle, monkeypatch):
    monkeypatch.setattr(host, "available_memory", lambda: 3_000_000)
    with pytest.raises(edgespec.ResourceError, match=r"only 3 MB is available.*lower --context"):
        edgespec.load(bundle)


def test_too_little_disk(bundle, monkeypatch):
    usage = shutil.disk_usage(bundle)._replace(free=2000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(edgespec.ResourceError, match=r"2 kB free.*XDG_CACHE_HOME"):
        edgespec.load(bundle)
    assert build_folders() == []
