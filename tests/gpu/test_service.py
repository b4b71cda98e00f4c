"""`service install` on a GPU, against a stand-in for systemd."""

import logging

import pytest

import edgespec
from edgespec.bundle.reader import Bundle
from edgespec.cli import service
from edgespec.device import host
from edgespec.errors import TooLittleMemoryError
from edgespec.service import installer
from edgespec.service.installer import Installer
from edgespec.service.layout import Layout
from edgespec.tuner.run import tuning_path
from edgespec.tuner.search import Search
from tests.support import engines, tuning
from tests.support.commands import in_process
from tests.support.systemd import StandIn

pytestmark = [
    pytest.mark.kernels,
    pytest.mark.usefixtures("emulator", "machine_with_gpu", "unchecked_builds"),
]


@pytest.fixture
def machine(tmp_path, monkeypatch):
    layout = Layout(tmp_path / "root")
    systemd = StandIn(layout)
    monkeypatch.setattr(service, "_installer", lambda _: Installer(layout, systemd))
    return layout, systemd


@pytest.fixture
def install(machine, tmp_path, monkeypatch):
    """Afterwards the cache is the service's."""

    def run(bundle, backend, *flags):
        config = tmp_path / "edgespec.toml"
        config.write_text(f'backend = "{backend}"\ndrafter = "none"\ncontext = 132')
        done = in_process("service", "install", bundle, "--config", config, *flags)
        assert done.returncode == 0, done.stderr
        monkeypatch.setenv("XDG_CACHE_HOME", str(machine[0].caches / Bundle(bundle).id))
        return done.stderr

    return run


def start(bundle, backend, caplog):
    """As the service would, which must find all that it needs."""
    with (
        caplog.at_level(logging.INFO, "edgespec"),
        edgespec.load(bundle, backend=backend, drafter="none", context=132) as model,
    ):
        assert "Building" not in caplog.text
        return model._target.backend


def test_an_upgrade_fails_if_the_sandbox_hides_the_gpu(machine, install, bundles):
    layout, systemd = machine
    install(bundles["int8"], "cuda")
    old, systemd.fell_back_to = systemd.serving, "cpu"
    done = in_process("service", "install", bundles["int4"])
    assert (done.returncode, "only on cpu in the service's sandbox" in done.stderr) == (1, True)
    assert systemd.serving == layout.installed().bundle == old


def test_a_tuning_is_offered_and_then_kept(machine, install, bundles, monkeypatch, caplog):
    (layout, systemd), bundle = machine, bundles["int8"]
    tuning.script_the_tuner(monkeypatch, ("spin_s", 1))
    monkeypatch.setattr(Search, "gains", lambda *_: [])
    copy = layout.bundles / Bundle(bundle).id
    assert f" -m edgespec service install {copy} --tune`" in install(bundle, "cuda")
    assert not start(bundle, "cuda", caplog).is_tuned

    def in_little_memory(*arguments):
        if systemd.serving:
            raise TooLittleMemoryError("Too little memory; close something.")
        return tune_bundle(*arguments)

    tune_bundle = installer.tune_bundle
    monkeypatch.setattr(installer, "tune_bundle", in_little_memory)
    assert "--tune" not in install(copy, "cuda", "--tune")
    assert (systemd.stops, start(bundle, "cuda", caplog).tuning.spin_s) == (1, 0.003)

    # Root does not load what the service could have written.
    tuning_path(Bundle(bundle)).write_text("{}")
    assert "tun" not in install(bundle, "cuda").replace(str(layout.root), "")
    assert start(bundle, "cuda", caplog).is_tuned
    install(bundles["int4"], "cpu")
    install(bundle, "cuda")
    assert start(bundle, "cuda", caplog).is_tuned
    assert in_process("service", "uninstall").returncode == 0
    assert list(layout.tunings.iterdir()) == []


@pytest.mark.usefixtures("interpreted_engines")
def test_only_an_install_tries_a_failed_builder_again(
    install, bundle, tmp_path, monkeypatch, caplog
):
    with monkeypatch.context() as patch:
        runs = engines.replace_builder(patch, tmp_path, "echo 'failure: no tactic'; exit 1")
        assert "Using the cuda backend" in install(bundle, "auto")
        assert (start(bundle, "auto", caplog).name, runs()) == ("cuda", 1)
    install(bundle, "auto")
    assert start(bundle, "auto", caplog).name == "tensorrt"


@pytest.mark.usefixtures("interpreted_engines")
def test_the_service_makes_room_for_tensorrts_builder(
    machine, install, bundle, monkeypatch, caplog
):
    systemd = machine[1]
    install(bundle, "cpu")
    monkeypatch.setattr(host, "available_memory", lambda: 1 << (30 if systemd.serving else 34))
    assert "Stopping the service, to make room" in install(bundle, "auto")
    assert start(bundle, "auto", caplog).name == "tensorrt"
