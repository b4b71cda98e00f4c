"""What is fetched from a repository, and what a failure says."""

import errno
import shutil

import huggingface_hub
import pytest

from edgespec import ResourceError, export_cache
from edgespec.opening import open_bundle
from edgespec.storage.hub_names import HubName, hub_name
from edgespec_export.finding import find_model
from edgespec_export.sources.gguf import model as gguf_model
from tests.export.test_gguf import LLAMA_3, tiny
from tests.export.test_lora import train
from tests.support import checkpoints, ggufs
from tests.support.ggufs import Kind
from tests.support.hub import Hub
from tests.support.imports import assert_refused, export

pytestmark = pytest.mark.usefixtures("fresh_home")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "downloads"))
    monkeypatch.setattr(gguf_model, "_HEADER_BYTES", 16_000)
    with Hub() as hub:
        yield hub


@pytest.fixture
def remote(tmp_path):
    (tmp_path / "remote").mkdir()
    return tmp_path / "remote"


def test_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    assert hub_name("a/b") == HubName("a/b")
    assert hub_name("a/b:Q4_K_M") == HubName("a/b", tag="Q4_K_M")
    assert hub_name("a/b/c/d.gguf") == HubName("a/b", file="c/d.gguf")
    for path in ("a", "a/b/c", "a/b.gguf", "./a/b", "/a/b/c.gguf", "models/b/c.gguf"):
        assert hub_name(path) is None


def test_shards_are_those_that_the_index_names(hub, checkpoint, remote):
    shutil.copytree(checkpoint, remote, dirs_exist_ok=True)
    (remote / "model.safetensors").rename(remote / "part[1].safetensors")
    (remote / "model-old.safetensors").write_text("left over")
    index = '{"weight_map": {"a": "part[1].safetensors"}}'
    (remote / "model.safetensors.index.json").write_text(index)
    hub.publish("owner/name", remote)
    assert "model.embed_tokens.weight" in find_model("owner/name").open_weights(None).shapes
    assert [name for name in hub.sent if name.endswith(".safetensors")] == ["part[1].safetensors"]


def test_a_full_disk_is_not_blamed_on_the_network(hub, checkpoint, monkeypatch):
    def write(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    hub.publish("owner/name", checkpoint)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", write)
    with pytest.raises(ResourceError, match=r"No space left on device.; free some disk space"):
        find_model("owner/name")


def test_a_revision_is_a_branch_or_a_commit(hub, checkpoint, remote, tmp_path):
    older = checkpoints.random_model(num_hidden_layers=1)
    commit = hub.publish("owner/name", checkpoints.save(remote, older), branch="v1")
    hub.publish("owner/name", checkpoint)
    assert_refused("owner/name", tmp_path, "has no revision v2", revision="v2")
    for revision in ("v1", commit):
        exported = export("owner/name", tmp_path, "fp32", revision=revision)
        assert exported.bundle.manifest.source.revision == commit
        assert exported.error(older) < 1e-4


@pytest.mark.parametrize("name", ["owner/name:q4_0", "owner/name/Q4_0/m-Q4_0-00002-of-00003.gguf"])
def test_only_the_chosen_gguf_model_is_fetched(name, hub, remote, tmp_path):
    (remote / "Q4_0").mkdir()
    model = tiny(**LLAMA_3)
    ggufs.write(remote / "Q4_0/m-Q4_0.gguf", model, lambda _: Kind.Q4_0, split_after=8)
    for other in ("m-Q8_0.gguf", "m-IQ4_0.gguf", "mmproj-Q4_0.gguf"):
        (remote / other).write_text("another")
    commit = hub.publish("owner/name", remote)
    exported = export(name, tmp_path)
    assert exported.error(model) < 1e-4
    assert (exported.bundle.manifest.source.model, exported.bundle.manifest.source.revision) == (
        name,
        commit,
    )
    assert all(name.startswith("Q4_0/") for name in hub.sent)
    hub.is_reachable = False
    assert export(name, tmp_path).error(model) < 1e-4


def test_a_gguf_file_is_refused_by_its_header(hub, remote, tmp_path):
    ggufs.write(remote / "m-F32.gguf", tiny(), fields={"tokenizer.ggml.pre": "falcon"})
    (remote / "config.json").write_text('{"model_type": "llama"}')
    hub.publish("owner/name", remote)
    assert_refused("owner/name:F32", tmp_path, "tokenizer.ggml.pre to 'falcon'")
    assert hub.sent["m-F32.gguf"] == 16_000
    assert_refused("owner/name:Q2_K", tmp_path, "no GGUF file Q2_K; choose from m-F32.gguf")
    assert_refused("owner/name", tmp_path, "such as owner/name/m-F32.gguf")


def test_load_follows_a_gguf_repository(hub, remote, monkeypatch):
    for kind, weights in [(Kind.Q4_0, "int4"), (Kind.Q8_0, "int8")]:
        ggufs.write(remote / "m.gguf", tiny(), lambda _, kind=kind: kind)
        hub.publish("owner/name", remote)
        assert open_bundle("owner/name/m.gguf").manifest.weights == weights
    monkeypatch.setattr(export_cache, "export", lambda *_, **__: pytest.fail("exported again"))
    for hub.is_reachable in (True, False):
        assert open_bundle("owner/name/m.gguf").manifest.weights == "int8"


def test_an_adapters_repository_finds_its_base(hub, checkpoint, remote, tmp_path, monkeypatch):
    adapted = train(checkpoints.random_model(), remote, "owner/base")
    checkpoints.edit_json(remote / "adapter_config.json", revision="v1")
    hub.publish("owner/base", checkpoint, branch="v1")
    commit = hub.publish("owner/tuned", remote)
    assert export("owner/tuned", tmp_path, "fp32").error(adapted) < 1e-4
    assert export(checkpoint, tmp_path, "fp32", adapter="owner/tuned").error(adapted) < 1e-4
    assert open_bundle("owner/tuned").manifest.source.revision == commit
    monkeypatch.setattr(export_cache, "export", lambda *_, **__: pytest.fail("exported again"))
    for hub.is_reachable in (True, False):
        assert open_bundle("owner/tuned").manifest.source.revision == commit


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("granitemoehybrid", {"layer_types": ["mamba", "attention"]}, "Mamba"),
        ("lfm2", {"model_type": "lfm2_moe"}, "sigmoid routing"),
        ("qwen3_5_text", {"linear_key_head_dim": 24}, "linear_key_head_dim"),
    ],
)
def test_a_variant_is_refused_before_its_weights_are_fetched(
    family, changes, named, hub, remote, tmp_path
):
    checkpoints.save(remote, checkpoints.random_model(family))
    checkpoints.edit_json(remote / "config.json", **changes)
    hub.publish("owner/name", remote)
    assert_refused("owner/name", tmp_path, named)
    assert "config.json" in hub.sent
    assert "model.safetensors" not in hub.sent
