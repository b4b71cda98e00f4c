"""On a Jetson, an allocation can fail although enough memory is available."""

import contextlib
import os
from pathlib import Path

import numpy as np
import pytest

from edgespec.backends.cuda import allocation, build, driver
from edgespec.backends.cuda.device import Device
from edgespec.device import host
from edgespec.errors import TooLittleMemoryError
from tests.support.builds import answer, cached_files

pytestmark = [pytest.mark.kernels, pytest.mark.usefixtures("emulator", "fresh_home")]

SIZE = 1_000_000


@pytest.fixture
def reclaimed(monkeypatch):
    sizes, reclaim = [], allocation.reclaim_page_cache
    monkeypatch.setattr(allocation, "reclaim_page_cache", lambda n: reclaim(n) or sizes.append(n))
    return sizes


@contextlib.contextmanager
def device_of(emulator, *, integrated):
    emulator["integrated"], idle = integrated, emulator["allocated_bytes"]
    with contextlib.closing(Device(driver.find_gpu())) as device, device.current():
        yield device
    assert emulator["allocated_bytes"] == idle


def assert_is_memory(device, address):
    written, read = np.arange(SIZE // 4, dtype=np.uint32), np.zeros(SIZE // 4, np.uint32)
    device.upload(address, written)
    device.download(read, address)
    device.wait()
    assert np.array_equal(read, written)


def test_a_jetson_reclaims_and_tries_again(emulator, reclaimed):
    with device_of(emulator, integrated=True) as device:
        emulator["failing_allocations"], idle = 1, emulator["allocated_bytes"]
        assert_is_memory(device, device.allocate(SIZE))
        assert (reclaimed, emulator["allocated_bytes"] - idle) == ([SIZE], SIZE)


@pytest.mark.parametrize(
    ("setting", "value"), [("largest_allocation", SIZE // 5), ("failing_allocations", 3)]
)
def test_a_jetson_then_takes_pieces_and_no_more_than_it_needs(emulator, setting, value):
    with device_of(emulator, integrated=True) as device:
        emulator[setting], idle = value, emulator["allocated_bytes"]
        assert_is_memory(device, device.allocate(SIZE))
        assert SIZE < emulator["allocated_bytes"] - idle < SIZE + (64 << 10)


@pytest.mark.parametrize("integrated", [False, True])
def test_the_error_says_what_to_free(emulator, integrated, reclaimed):
    with device_of(emulator, integrated=integrated) as device:
        idle = emulator["allocated_bytes"]
        emulator["memory_bytes"] = idle + SIZE // 2
        with pytest.raises(TooLittleMemoryError, match="1 MB still to allocate; close") as caught:
            device.allocate(SIZE)
        assert emulator["allocated_bytes"] == idle
    assert "lower --context" in str(caught.value)
    assert ("drop_caches" in str(caught.value)) == bool(reclaimed) == integrated


def test_a_model_runs_in_pieces_and_leaves_no_page_cached(bundle, emulator, monkeypatch):
    emulator["integrated"], dropped = 1, set()
    expected = answer(bundle, backend="cuda")

    def advise(file, start, length, advice):
        path = Path(f"/proc/self/fd/{file}").readlink()
        if (start, advice) == (0, os.POSIX_FADV_DONTNEED) and length in (0, path.stat().st_size):
            dropped.add(path.name)

    monkeypatch.setattr(os, "posix_fadvise", advise)
    emulator["largest_allocation"] = 64 << 10
    assert answer(bundle, backend="cuda") == expected
    assert dropped == {"weights.bin", "packed.bin"}


@pytest.mark.usefixtures("cuda_build")
def test_memory_that_runs_out_after_the_check_is_given_back(bundle, emulator, monkeypatch):
    before, idle = cached_files(), emulator["allocated_bytes"]
    emulator["memory_bytes"] = idle + 300_000
    monkeypatch.setattr(Device, "free_memory", lambda _: 1 << 40)
    with pytest.raises(TooLittleMemoryError, match=r"memory ran out, .*; close other programs"):
        answer(bundle, backend="cuda")
    assert (cached_files(), emulator["allocated_bytes"]) == (before, idle)


def test_thor_tries_what_its_memory_could_hold(emulator, monkeypatch, caplog):
    monkeypatch.setattr(host, "available_memory", lambda: 50_000_000)
    emulator["capability"] = 110
    with device_of(emulator, integrated=True) as device:
        build._require_memory(device, 100_000_000, 8)
        assert "only 50 MB is available. Thor does not count" in caplog.text
        assert "drop_caches" in caplog.text
        with pytest.raises(TooLittleMemoryError, match="only 50 MB is available; close"):
            build._require_memory(device, host.total_memory() + 1, 8)
