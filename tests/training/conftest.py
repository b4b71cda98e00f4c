import pytest
import torch

from edgespec_export import export_bundle
from edgespec_export.training import team
from tests.support import checkpoints, sharing
from tests.support.training import ruled_model, ticking


@pytest.fixture(scope="session")
def ruled(tmp_path_factory):
    source = checkpoints.save(tmp_path_factory.mktemp("ruled"), ruled_model())
    return sharing.made_once(
        sharing.run_folder(tmp_path_factory) / "ruled-bundle",
        lambda output: export_bundle(str(source), output, "int8"),
    )


@pytest.fixture(autouse=True)
def _process_as_it_was(monkeypatch):
    """Other tests measure this process's memory."""
    monkeypatch.setattr(team, "_keep_freed_memory", lambda: None)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def clock():
    with ticking():
        yield
