import os

import psutil
import pytest

from edgespec.device import host


def tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


V2 = {"proc/self/cgroup": "0::/slice/unit\n"}
V1 = {"proc/self/cgroup": "3:cpu,cpuacct:/unit\n2:memory:/unit\n"}


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({}, 12),
        (V2 | {"sys/fs/cgroup/slice/unit/cpu.max": "max 100000"}, 12),
        (V2 | {"sys/fs/cgroup/slice/unit/cpu.max": "250000 100000"}, 2),
        (V2 | {"sys/fs/cgroup/slice/cpu.max": "50000 100000"}, 1),
        (
            V1
            | {
                "sys/fs/cgroup/cpu,cpuacct/unit/cpu.cfs_quota_us": "300000",
                "sys/fs/cgroup/cpu,cpuacct/unit/cpu.cfs_period_us": "100000",
            },
            3,
        ),
    ],
)
def test_threads_follow_affinity_and_quota(files, threads, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(12)))
    assert host.default_threads(tree(tmp_path, files)) == threads


def test_page_cache_counts_as_available(tmp_path, monkeypatch):
    memory = psutil.virtual_memory()._replace(free=10, available=9000)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    assert host.available_memory(tmp_path) == 9000
    limit = {
        "sys/fs/cgroup/slice/memory.max": "5000",
        "sys/fs/cgroup/slice/memory.stat": "anon 1000\nfile 3900\n",
    }
    assert host.available_memory(tree(tmp_path, V2 | limit)) == 4000


def test_a_board_is_named_by_its_device_tree(tmp_path):
    assert host.device_name(tree(tmp_path, {"proc/cpuinfo": "model name\t: A CPU\n"})) == "A CPU"
    files = {"proc/device-tree/model": "NVIDIA Jetson AGX Thor Developer Kit\0"}
    assert host.device_name(tree(tmp_path, files)) == "NVIDIA Jetson AGX Thor Developer Kit"


@pytest.mark.parametrize("sign", ["dev/nvidiactl", "etc/nv_tegra_release"])
def test_a_gpu_counts_unless_it_is_hidden(sign, tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert not host.has_nvidia_gpu(tmp_path)
    (tmp_path / sign).parent.mkdir()
    (tmp_path / sign).touch()
    assert host.has_nvidia_gpu(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert not host.has_nvidia_gpu(tmp_path)
