import pytest

from edgespec.errors import OptionError, SetupError
from edgespec.service import health_check
from edgespec.service.health_check import HealthCheck
from edgespec.service.installer import Installer
from edgespec.service.layout import Layout
from tests.support.server import Server
from tests.support.systemd import StandIn


@pytest.fixture(scope="module")
def served(bundle, tmp_path_factory):
    """A server, and a configuration that names it."""
    folder = tmp_path_factory.mktemp("checked")
    with Server(folder, bundle, "--drafter=none", env={"EDGESPEC_API_KEY": "key"}) as server:
        port = server.url.rpartition(":")[2]
        (folder / "a.toml").write_text(f'host = "0.0.0.0"\nport = {port}\napi_key = "key"\n')
        yield server, folder / "a.toml"


def test_the_command_can_reach_the_service(served, tmp_path):
    server, config = served
    HealthCheck(f'echo "$OPENAI_BASE_URL $OPENAI_API_KEY" >{tmp_path}/seen').run(config)
    assert (tmp_path / "seen").read_text() == f"{server.url}/v1 key\n"


def test_each_failure_is_named(served, tmp_path, monkeypatch):
    server, config = served
    monkeypatch.setattr(health_check, "_COMMAND_S", 0.1)
    for command, reason in [("exit 3", "exited with 3"), ("sleep 600", "took over")]:
        with pytest.raises(SetupError, match=reason):
            HealthCheck(command).run(config)
    server.order("fail once")
    with pytest.raises(SetupError, match="500, model_failed"):
        HealthCheck().run(config)
    with pytest.raises(SetupError, match="cannot be read"):
        HealthCheck().run(tmp_path / "b.toml")
    (tmp_path / "b.toml").write_text(f'socket = "{tmp_path}/nobody"')
    with pytest.raises(SetupError, match="does not answer"):
        HealthCheck().run(tmp_path / "b.toml")


def test_a_degraded_service_passes_only_if_allowed(bundle, tmp_path, monkeypatch):
    monkeypatch.setattr(health_check, "_PATIENCE_S", 0)
    (config := tmp_path / "a.toml").write_text(f'socket = "{tmp_path}/api"\ndrafter = "none"')
    (tmp_path / "edgespec/runs.jsonl").mkdir(parents=True)
    with Server(tmp_path, bundle, "--config", config):
        HealthCheck(allows_degraded=True).run(config)
        with pytest.raises(SetupError, match=r"degraded.*not recorded"):
            HealthCheck().run(config)


def test_an_install_is_kept_only_if_it_passes(served, bundles, tmp_path):
    layout = Layout(tmp_path / "root")
    installer = Installer(layout, systemd := StandIn(layout))
    installer.install(bundles["int8"])
    before = systemd.serving, layout.unit.read_text(), layout.config.read_text()
    with pytest.raises(SetupError, match="health check"):
        installer.install(bundles["int4"], served[1], check=HealthCheck("false"))
    assert (systemd.serving, layout.unit.read_text(), layout.config.read_text()) == before
    installer.install(bundles["int4"], served[1], check=HealthCheck("true"))
    assert layout.installed().previous == before[0] != systemd.serving
    with pytest.raises(OptionError, match="no running service"):
        Installer(layout, None).install(bundles["int4"], check=HealthCheck())
