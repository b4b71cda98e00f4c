import pytest

from edgespec_export import export_bundle
from tests.support import checkpoints, sharing
from tests.support.training import ruled_model, ticking


@pytest.fixture(scope="session")
def ruled(tmp_path_factory):
    source = checkpoints.save(tmp_path_factory.mktemp("ruled"), ruled_model())
    return sharing.made_once(
        sharing.run_folder(tmp_path_factory) / "ruled-bundle",
        lambda output: export_bundle(str(source), output, "int8"),
    )


@pytest.fixture
def clock():
    with ticking():
        yield
