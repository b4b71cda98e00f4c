import json

import pytest

from edgespec.backends import select
from edgespec.device.host import has_nvidia_card, has_nvidia_gpu
from edgespec.doctor.report import as_text, examine
from tests.support import boards
from tests.support.commands import assert_one_sentence, edgespec

JETPACK = {
    "usr/lib/aarch64-linux-gnu/nvidia/libcuda.so.1": "",
    "usr/local/cuda-12.6/lib64/libnvrtc.so.12": "",
    "usr/lib/python3.10/dist-packages/tensorrt/__init__.py": "",
    "usr/lib/aarch64-linux-gnu/nvidia/libnvdla_compiler.so": "",
}


@pytest.mark.parametrize("name", boards.BOARDS)
def test_a_sound_board(command, name, tmp_path):
    boards.write(boards.make_tree(tmp_path, name), JETPACK)
    report = json.loads(command("doctor", "--json", "--sysroot", tmp_path).stdout)
    assert (report["device"], report["problems"]) == (boards.BOARDS[name]["model"], [])
    assert report["memory_available_bytes"] == 6_144_000_000
    assert report["sensors"]["celsius"] == {"tj-thermal": 48.5}
    assert f"{report['sensors']['watts']:.2f} W" in as_text(report)


def test_the_service_user_cannot_open_nvmap(tmp_path):
    accounts = {
        "etc/passwd": "edgespec:x:998:998::/var/lib/edgespec:/usr/sbin/nologin",
        "etc/group": "video:x:44:ubuntu\nrender:x:104:ubuntu,edgespec",
    }
    devices = {"dev/nvmap": "", "dev/dri/renderD128": ""}
    boards.write(boards.make_tree(tmp_path, "agx-orin"), JETPACK | accounts | devices)
    (problem,) = examine(tmp_path)["problems"]
    assert "/dev/nvmap" in problem["what"]
    assert problem["fix"] == "sudo usermod -aG video edgespec"


def test_an_unknown_board_and_release_without_tensorrt(command, tmp_path):
    changes = {
        "proc/device-tree/compatible": "x",
        "etc/nv_tegra_release": "# R99 (release), REVISION: 1.0",
    }
    boards.write(boards.make_tree(tmp_path, "thor"), dict(list(JETPACK.items())[:2]) | changes)
    done = command("doctor", "--sysroot", tmp_path)
    assert done.returncode == 0
    for words in ("board is not known", "(99.1.0)", "Fix: sudo apt install python3-libnvinfer"):
        assert words in done.stdout


@pytest.mark.parametrize(
    ("name", "fixes"), [("agx-orin", ["sudo apt install nvidia-l4t-dla-compiler"]), ("thor", [])]
)
def test_only_jetpack_6_needs_the_dla_compiler(name, fixes, tmp_path):
    boards.write(boards.make_tree(tmp_path, name), dict(list(JETPACK.items())[:3]))
    assert [problem["fix"] for problem in examine(tmp_path)["problems"]] == fixes


def test_this_machine():
    backends = json.loads(edgespec("doctor", "--json").stdout)["backends"]
    assert (backends["cpu"]["works"], backends["cuda"]["works"]) == (True, False)
    assert backends["cuda"]["fix"]
    assert_one_sentence(edgespec("doctor", "--sysroot", "/no/such/tree"), "--sysroot")


def test_a_card_whose_driver_is_gone_is_noticed(tmp_path, monkeypatch, caplog):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    card = "sys/bus/pci/devices/0000:01:00.0"
    boards.write(tmp_path, {f"{card}/vendor": "0x10de", f"{card}/class": "0x030000"})
    monkeypatch.setattr(select, "has_nvidia_gpu", lambda: has_nvidia_gpu(tmp_path))
    monkeypatch.setattr(select, "has_nvidia_card", lambda: has_nvidia_card(tmp_path))
    assert select.choose_builder("auto", 1).name == "cpu"
    assert "NOT USED" in caplog.text
