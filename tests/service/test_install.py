import contextlib
import json
import logging
import os
import re
import shutil
import subprocess
import sys

import pytest

from edgespec.bundle.reader import Bundle
from edgespec.errors import (
    BackendError,
    EdgespecError,
    OptionError,
    SetupError,
    TooLittleMemoryError,
)
from edgespec.service import installer
from edgespec.service.installer import Installer
from edgespec.service.layout import Installed, Layout
from edgespec.service.unit import as_drop_in, unit_text, with_next_config
from tests.support import checkpoints
from tests.support.commands import assert_one_sentence, edgespec
from tests.support.systemd import StandIn, command_of


def files_of(root):
    return {
        str(path.relative_to(root)): path.readlink() if path.is_symlink() else path.read_bytes()
        for path in root.rglob("*")
        if not path.is_dir()
    }


def analyse(*arguments, **variables):
    if not shutil.which("systemd-analyze"):
        pytest.skip("needs the package systemd")
    command = ["systemd-analyze", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)


@pytest.fixture
def machine(tmp_path):
    layout = Layout(tmp_path / "root")
    return layout, (systemd := StandIn(layout)), Installer(layout, systemd)


@pytest.fixture
def wrong_answer(bundle, tmp_path):
    copy = shutil.copytree(bundle, tmp_path / "wrong")
    known = json.loads((copy / "manifest.json").read_text())["known_answer"]
    checkpoints.edit_manifest(copy, known_answer=known | {"prompt": known["prompt"][::-1]})
    return copy


def test_an_image_from_install_to_uninstall(command, bundles, fresh_home):
    root = fresh_home / "image"

    def service(*arguments):
        return command("service", *arguments, "--root", root)

    assert service("status").returncode == 3
    assert service("install", bundles["int8"]).returncode == 0
    layout, first = Layout(root), files_of(root)
    assert [path.name for path in fresh_home.iterdir()] == ["image"]
    assert layout.enabled.resolve() == layout.unit
    assert layout.config.stat().st_mode & 0o777 == 0o640
    verified = analyse("verify", layout.unit)
    assert (verified.returncode, verified.stderr) == (0, "")
    score = re.search(
        r"exposure level.*: ([\d.]+)", analyse("security", "--offline=true", layout.unit).stdout
    )
    assert float(score[1]) < 3
    # Outside the sandbox, and harmless where the program is missing.
    assert "\nExecStartPre=-+/usr/bin/nvidia-modprobe -u -c 0\n" in layout.unit.read_text()
    assert subprocess.run(["systemd-sysusers", "--dry-run", "--root", root]).returncode == 0

    assert service("install", bundles["int8"]).returncode == 0
    assert files_of(root) == first
    layout.config.write_text("port = 9000\n")
    assert service("install", bundles["int4"]).returncode == service("rollback").returncode == 0
    status = json.loads(service("status", "--json").stdout)
    assert (status["bundle"], status["previous_bundle"]) == tuple(
        Bundle(bundles[w]).id for w in ("int8", "int4")
    )
    assert (status["model"], status["enabled"]) == ("tiny", True)

    assert service("uninstall").returncode == 0
    assert files_of(root) == {"etc/edgespec/edgespec.toml": b"port = 9000\n"}
    (root / "etc/systemd/system/edgespec.service.d").mkdir()
    (root / "etc/systemd/system/edgespec.service.d/override.conf").write_text("[Service]\n")
    assert service("uninstall", "--purge").returncode == 0
    assert (files_of(root), list(root.rglob("*edgespec*"))) == ({}, [])
    assert_one_sentence(service("rollback"), "No earlier bundle")


@pytest.mark.parametrize(
    "fault", ["damaged", "wrong answer", "configuration", "relative path", "hidden path", "start"]
)
def test_a_failed_upgrade_leaves_the_old_one_serving(
    machine, bundles, wrong_answer, tmp_path, fault
):
    layout, systemd, service = machine
    service.install(bundles["int8"])
    before, old = files_of(layout.root), systemd.serving
    new, config = shutil.copytree(bundles["int4"], tmp_path / "new"), tmp_path / "new.toml"
    texts = {"configuration": "context = 9999", "relative path": 'socket = "api"'}
    texts["hidden path"] = 'socket = "/tmp/api"'
    config.write_text(texts.get(fault, "port = 1"))
    if fault == "damaged":
        (new / "weights.bin").write_bytes((new / "weights.bin").read_bytes()[::-1])
    systemd.refused = Bundle(bundles["int4"]).id
    with pytest.raises(EdgespecError):
        service.install(wrong_answer if fault == "wrong answer" else new, config)
    assert (files_of(layout.root), systemd.serving) == (before, old)
    assert systemd.stops == (fault == "start")


@pytest.mark.parametrize("starts", [True, False])
def test_a_power_cut_at_any_moment_leaves_one_whole_service(
    machine, bundles, starts, tmp_path, monkeypatch
):
    layout, systemd, service = machine
    service.install(bundles["int8"])
    (tmp_path / "new.toml").write_text("port = 1")
    old, new = command_of(layout), (Bundle(bundles["int4"]).id, b"port = 1")
    systemd.refused, write, disks = None if starts else new[0], installer._write_file, []

    def write_and_cut(*arguments, **options):
        write(*arguments, **options)
        disks.append(Layout(tmp_path / f"cut-{len(disks)}"))
        shutil.copytree(layout.root, disks[-1].root, True, shutil.ignore_patterns("run", "var"))

    with monkeypatch.context() as patch, contextlib.suppress(SetupError):
        patch.setattr(installer, "_write_file", write_and_cut)
        service.install(bundles["int4"], tmp_path / "new.toml")
    assert {command_of(disk) for disk in disks} == ({old, new} if starts else {old})
    for disk in disks:
        bundle, config = command_of(disk)
        assert Bundle(disk.bundles / bundle, recheck=True).id == bundle
        Installer(disk, None).install(disk.bundles / bundle)
        assert (disk.config.read_bytes(), disk.next_config.exists()) == (config, False)
    assert not layout.trial.exists()


def test_the_trial_of_a_killed_installer_is_ended_by_the_next(machine, bundles, wrong_answer):
    layout, systemd, service = machine
    service.install(bundles["int8"])
    old, unit = systemd.serving, unit_text("a", Installed("bb", None), None)
    layout.trial.parent.mkdir(parents=True)
    layout.trial.write_text(as_drop_in(with_next_config(unit)))
    layout.next_config.write_text("port = 1")
    systemd.serving = "bb"
    with pytest.raises(BackendError, match="reference logits"):
        service.install(wrong_answer)
    assert (systemd.serving, layout.trial.exists()) == (old, False)


def test_only_the_service_is_in_the_group_that_reads_the_key(bundle, tmp_path):
    if os.geteuid() != 0 or not shutil.which("systemd-sysusers"):
        pytest.skip("needs root, and the package systemd")
    layout = Layout(tmp_path)
    Installer(layout, None).install(bundle)
    subprocess.run(["systemd-sysusers", "--root", tmp_path], check=True)
    subprocess.run(["systemd-tmpfiles", "--create", "--root", tmp_path], check=True)
    groups, status = (tmp_path / "etc/group").read_text(), layout.config.stat()
    assert f"edgespec-config:x:{status.st_gid}:edgespec\n" in groups
    assert (status.st_uid, status.st_mode & 0o777) == (0, 0o640)


def test_the_unit_follows_the_driver_and_holds_up_no_target(tmp_path):
    (tmp_path / "edgespec.service").write_text(unit_text("a", Installed("aa", None), None))
    (tmp_path / "screen.target").write_text("[Unit]\nWants=edgespec.service\n")
    units = tmp_path / "screen.target", tmp_path / "edgespec.service"
    dump = analyse("verify", *units, SYSTEMD_LOG_LEVEL="debug").stdout
    assert "Wants: edgespec.service" in dump
    assert "After: edgespec.service" not in dump
    for line in ("After: nv-load-display-modules", "After: basic", "Conflicts: shutdown"):
        assert line in dump


def test_the_sandbox_shows_every_link_on_the_way_to_python(tmp_path, monkeypatch):
    monkeypatch.setattr("edgespec.service.unit.HIDDEN", (str(tmp_path),))
    links = {"venv/bin/python": "../../local/python3", "local/python3": tmp_path / "3/bin/python"}
    for folder in ("venv/bin", "local", "3.11/bin"):
        (tmp_path / folder).mkdir(parents=True)
    for name, target in (links | {"3": "3.11"}).items():
        (tmp_path / name).symlink_to(target)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "venv/bin/python"))
    (shown,) = re.findall("BindReadOnlyPaths=(.*)", unit_text("a", Installed("aa", None), None))
    folders = ("3/bin", "3.11/bin", "local", "venv/bin")
    assert shown == " ".join(f'"{tmp_path / folder}"' for folder in folders)


def test_a_stop_while_the_server_is_imported_is_no_failure(tmp_path):
    (tmp_path / "typer.py").write_text("import signal; signal.raise_signal(signal.SIGTERM)")
    for name, status in [("serve", 0), ("export", 143)]:
        done = edgespec(name, env=os.environ | {"PYTHONPATH": str(tmp_path)})
        assert (done.returncode, done.stderr) == (status, "")


def test_systemd_takes_the_trial_in_place_of_the_installed_unit(tmp_path):
    old, new = (unit_text("a", Installed(bundle, None), None) for bundle in ("aa", "bb"))
    (tmp_path / "edgespec.service").write_text(old)
    (tmp_path / "edgespec.service.d").mkdir()
    (tmp_path / "edgespec.service.d/00-trial.conf").write_text(as_drop_in(with_next_config(new)))
    verified = analyse("verify", tmp_path / "edgespec.service")
    assert (verified.returncode, verified.stderr) == (0, "")
    dump = analyse("verify", tmp_path / "edgespec.service", SYSTEMD_LOG_LEVEL="debug").stdout
    (command,) = re.findall(r"Command Line: .* serve (.*)", dump)
    assert command == "/opt/edgespec/bundles/bb --config /etc/edgespec/.next.toml"
    assert "edgespec/aa" not in dump


@pytest.mark.parametrize("encoding", ["utf-16", "utf-8-sig"])
def test_a_configuration_saved_on_windows_is_put_back_as_it_was(machine, bundles, encoding):
    layout, systemd, service = machine
    service.install(bundles["int8"])
    layout.config.write_bytes("# Grüße\r\nport = 9000\r\n".encode(encoding))
    before, systemd.refused = files_of(layout.root), Bundle(bundles["int4"]).id
    with pytest.raises(SetupError, match="did not start"):
        service.install(bundles["int4"])
    assert files_of(layout.root) == before
    service.install(bundles["fp16"])
    assert installer.service_settings(layout.config).port == 9000


def test_a_first_install_that_does_not_start_leaves_no_unit(machine, bundle):
    layout, systemd, service = machine
    systemd.refused = Bundle(bundle).id
    with pytest.raises(SetupError):
        service.install(bundle)
    assert (layout.unit.exists(), layout.enabled.is_symlink()) == (False, False)


def test_root_builds_for_the_service_and_not_in_its_own_cache(machine, bundle, fresh_home):
    layout, _, service = machine
    service.install(bundle)
    assert not (fresh_home / "cache").exists()
    assert list(layout.caches.glob("*/edgespec/builds/*/*/packed.bin"))


def test_the_service_makes_room_only_if_both_do_not_fit(
    machine, bundles, wrong_answer, monkeypatch
):
    layout, systemd, service = machine
    service.install(bundles["int8"])
    old, load = systemd.serving, installer.load_checked

    def in_little_memory(*arguments):
        if systemd.serving:
            raise TooLittleMemoryError("Too little memory; close something.")
        return load(*arguments)

    monkeypatch.setattr(installer, "load_checked", in_little_memory)
    with pytest.raises(BackendError, match="reference logits"):
        service.install(wrong_answer)
    assert systemd.serving == old
    for weights in ("int4", "fp16"):
        service.install(bundles[weights])
    assert systemd.serving == Bundle(bundles["fp16"]).id
    assert (len(list(layout.bundles.iterdir())), len(list(layout.caches.iterdir()))) == (2, 1)


def test_names_and_paths_in_the_unit_stay_text(tmp_path):
    python = tmp_path / "100%n of @MODEL@ é/bin/python"
    python.parent.mkdir(parents=True)
    python.symlink_to(sys.executable)
    text = unit_text("a%n\nExecStartPre=/bin/false\\", Installed("ab", None), str(python))
    assert "\nExecStartPre=/bin/false" not in text
    (tmp_path / "edgespec.service").write_text(text)
    verified = analyse("verify", tmp_path / "edgespec.service")
    assert (verified.returncode, verified.stderr) == (0, "")
    for path in ("python3", "/a\nb/python", '/a"b/python', "/${HOME}/python"):
        with pytest.raises(OptionError, match="absolute path"):
            unit_text("a", Installed("ab", None), path)


def test_tuning_needs_the_gpu_itself(command, machine, bundle, tmp_path, caplog):
    done = command("service", "install", bundle, "--tune", "--root", tmp_path / "image")
    assert_one_sentence(done, "image cannot be tuned", "on the board")
    with pytest.raises(OptionError, match="cpu backend has nothing to tune"):
        machine[2].install(bundle, tuning_progress=print)
    assert list(tmp_path.iterdir()) == []
    with caplog.at_level(logging.INFO, "edgespec"):
        machine[2].install(bundle)
    assert "--tune" not in caplog.text


def test_a_link_that_leaves_the_image_is_refused(command, bundle, tmp_path):
    (tmp_path / "image").mkdir()
    (tmp_path / "outside").mkdir()
    (tmp_path / "image/etc").symlink_to(tmp_path / "outside")
    assert_one_sentence(command("service", "install", bundle, "--root", tmp_path / "image"), "link")
    assert files_of(tmp_path / "outside") == {}


def test_an_image_keeps_its_python_and_the_users_own_folders(bundles, tmp_path):
    layout = Layout(tmp_path)
    service = Installer(layout, None)
    with pytest.raises(SetupError, match="No service is installed"):
        service.uninstall(purge=False)
    assert list(tmp_path.iterdir()) == []
    mine = shutil.copytree(bundles["int8"], layout.bundles / "mine")
    service.install(mine, python="/opt/100%/bin/python")
    service.install(bundles["int4"])
    service.roll_back()
    assert 'ExecStart="/opt/100%%/bin/python" ' in layout.unit.read_text()
    service.uninstall(purge=True)
    assert list(layout.bundles.iterdir()) == [mine]
