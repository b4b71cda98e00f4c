"""What is fetched from a repository, and what a failure says."""

import errno
import shutil

import huggingface_hub
import pytest
from huggingface_hub.utils import filter_repo_objects

from edgespec import ResourceError
from edgespec_export.finding import find_model


@pytest.fixture
def repository(checkpoint, tmp_path, monkeypatch):
    remote, local = shutil.copytree(checkpoint, tmp_path / "remote"), tmp_path / "commit"
    local.mkdir()

    def snapshot(*_, allow_patterns, **__):
        names = (path.name for path in remote.iterdir())
        for name in filter_repo_objects(names, allow_patterns=allow_patterns):
            shutil.copy(remote / name, local)
        return local

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda _, name, **__: local / name)
    return remote


def test_shards_are_those_that_the_index_names(repository):
    (repository / "model.safetensors").rename(repository / "part[1].safetensors")
    (repository / "model-old.safetensors").write_text("left over")
    index = '{"weight_map": {"a": "part[1].safetensors"}}'
    (repository / "model.safetensors.index.json").write_text(index)
    assert "model.embed_tokens.weight" in find_model("owner/name").open_weights(None).shapes
    fetched = repository.with_name("commit").glob("*.safetensors")
    assert [path.name for path in fetched] == ["part[1].safetensors"]


@pytest.mark.usefixtures("repository")
def test_a_full_disk_is_not_blamed_on_the_network(monkeypatch):
    def write(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", write)
    with pytest.raises(ResourceError, match=r"No space left on device.; free some disk space"):
        find_model("owner/name")
