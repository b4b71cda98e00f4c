import pytest

from tests.support import boards
from tests.support.server import Server


@pytest.fixture(scope="session")
def shared_server(bundle, tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    env = {"EDGESPEC_SYSROOT": boards.make_tree(folder / "orin", "agx-orin")}
    flags = ["--max-queue=8", "--tree-size=4", "--allow-origin=http://kiosk.example"]
    with Server(folder, bundle, *flags, env=env) as server:
        yield server


@pytest.fixture
def server(shared_server):
    """On an AGX Orin's sensors."""
    yield shared_server
    assert shared_server.process.poll() is None
    shared_server.settle()
