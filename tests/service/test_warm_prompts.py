"""The kit and the installer carry warm prompts, and check them before a start depends on them."""

import json
import re

import pytest

from edgespec.errors import OptionError
from edgespec.service import kit
from edgespec.service.installer import Installer
from edgespec.service.layout import Layout
from tests.support.commands import in_process
from tests.support.systemd import StandIn

# Longer than the context in which an image's bundle is otherwise checked.
PROMPTS = [{"system": "Größe " + "q " * 100}]
CONFIG = 'warm_prompts = "/etc/edgespec/warm.json"\n'


def served_prompts(layout):
    flag = re.search(r" --warm-prompts /(\S+) ", layout.unit.read_text())
    return flag and json.loads((layout.root / flag[1]).read_text(encoding="utf-8"))


@pytest.fixture
def _no_wheels(monkeypatch):
    monkeypatch.setattr(kit, "_cross_compile", lambda _, to: to / "edgespec.whl")
    monkeypatch.setattr(kit, "_download", lambda *_: None)


@pytest.mark.usefixtures("_no_wheels")
def test_a_kit_installs_them_and_a_rollback_brings_them_back(bundle, tmp_path):
    file, layout = tmp_path / "warm.json", Layout(tmp_path / "root")
    file.write_text(json.dumps(PROMPTS, ensure_ascii=False), encoding="utf-16")
    made = in_process("kit", bundle, "-o", tmp_path / "kit", "--jetpack=7", "--warm-prompts", file)
    assert made.returncode == 0
    assert "bundle/warm-prompts/prompts.json" in (tmp_path / "kit/SHA256SUMS").read_text()

    def service(*arguments):
        assert in_process("service", *arguments, "--root", layout.root).returncode == 0
        return served_prompts(layout)

    assert service("install", tmp_path / "kit/bundle") == PROMPTS
    file.write_text('{"system": "Drive."}')
    assert service("install", bundle, "--warm-prompts", file) == {"system": "Drive."}
    assert service("rollback") == PROMPTS
    assert service("install", bundle) is None


@pytest.mark.usefixtures("_no_wheels")
def test_a_kit_refuses_a_faulty_file_and_names_one_that_it_lacks(bundle, tmp_path, caplog):
    (file := tmp_path / "warm.json").write_text('{"sytem": "a"}')
    with pytest.raises(OptionError, match="'sytem'"):
        kit.make_kit(bundle, tmp_path / "kit", "7", None, None, warm_prompts=file)
    (config := tmp_path / "config.toml").write_text(CONFIG)
    kit.make_kit(bundle, tmp_path / "kit", "7", None, config)
    assert "does not hold /etc/edgespec/warm.json" in caplog.text


@pytest.mark.parametrize("is_image", [True, False])
def test_the_configurations_file_is_checked_where_the_service_reads_it(bundle, tmp_path, is_image):
    layout = Layout(tmp_path / "root")
    installer = Installer(layout, None if is_image else StandIn(layout))
    (config := tmp_path / "config.toml").write_text(CONFIG + "context = 400")
    file = layout.config.with_name("warm.json")
    file.parent.mkdir(parents=True)
    with pytest.raises(OptionError, match="warm_prompts: Cannot read"):
        installer.install(bundle, config)
    file.write_text(json.dumps({"system": "q " * 250}))
    with pytest.raises(OptionError, match=r"prompt 1 of .*context of 400"):
        installer.install(bundle, config)
    assert not layout.unit.exists()
    file.write_text(json.dumps(PROMPTS))
    installer.install(bundle, config)
    assert layout.unit.exists()
