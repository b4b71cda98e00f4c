"""Whatever keeps a GPU from working gets a cause and a remedy, and leaves the cache sound."""

import os
import sys
import types

import numpy as np
import pytest

import edgespec
from edgespec.backends import select
from edgespec.backends.cuda import build, compiler, driver, packing
from edgespec.backends.tensorrt import build as tensorrt_build
from edgespec.cli.app import run_command
from edgespec.device import host
from edgespec.errors import BackendError, ResourceError
from edgespec.files import cache_home
from tests.support import commands, engines

pytestmark = [pytest.mark.kernels, pytest.mark.usefixtures("emulator", "fresh_home")]


@pytest.fixture
def machine_with_gpu(monkeypatch):
    monkeypatch.setattr(select, "has_nvidia_gpu", lambda: True)


def answer(bundle, **options):
    with edgespec.load(bundle, drafter="none", context=200, **options) as model:
        result = model.generate("Hello", max_tokens=4, temperature=0)
    return result.backend, result.token_ids


def cached_files():
    paths = cache_home().glob("builds/**/*")
    return {path: path.read_bytes() for path in paths if path.is_file()}


@pytest.mark.skipif(host.has_nvidia_gpu(), reason="needs a machine with no NVIDIA driver")
@pytest.mark.parametrize("backend", ["cuda", "tensorrt"])
def test_no_driver(bundle, backend):
    done = commands.edgespec("run", bundle, "Hi", "--backend", backend)
    commands.assert_one_sentence(done, "no usable NVIDIA driver", "install it")


@pytest.mark.usefixtures("machine_with_gpu")
@pytest.mark.parametrize(
    ("setting", "value", "message"),
    [
        ("driver_version", 12060, r"CUDA 12\.6, which is too old .*'cuda-bindings==12\.\*'"),
        ("init_status", 100, r"CUDA_ERROR_NO_DEVICE\); .* video and render"),
        ("capability", 72, r"is sm_72, and the kernels need sm_80"),
    ],
)
def test_a_gpu_that_cannot_be_used_never_means_the_cpu(bundle, emulator, setting, value, message):
    emulator[setting] = value
    with pytest.raises(BackendError, match=f"{message}.*pass --backend cpu"):
        answer(bundle)
    assert cached_files() == {}


def test_missing_bindings(bundle, monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)
    with pytest.raises(BackendError, match=r"need cuda-bindings .*pip install '\.\[cuda\]'"):
        answer(bundle, backend="cuda")


def test_a_compiler_that_is_newer_than_the_driver(bundle, monkeypatch):
    monkeypatch.setattr(compiler, "nvrtc_version", lambda: "14.0")
    with pytest.raises(BackendError, match=r"too old for NVRTC 14\.0; upgrade the driver"):
        answer(bundle, backend="cuda")


@pytest.mark.usefixtures("machine_with_gpu")
@pytest.mark.parametrize(
    ("version", "message"),
    [
        (None, r"TensorRT does not load \(.+\); run `"),
        ("8.6.2", r"TensorRT 8\.6\.2 is not supported; install 10\.3"),
        ("10.2.0", "is not supported"),
        ("12.0.0", "is not supported"),
    ],
)
def test_a_missing_or_unsupported_tensorrt(bundle, version, message, monkeypatch, caplog):
    module = version and types.SimpleNamespace(__version__=version)
    monkeypatch.setitem(sys.modules, "tensorrt", module)
    with pytest.raises(BackendError, match=message):
        answer(bundle, backend="tensorrt")
    assert select.choose_builder("auto", 1).name == "cuda"
    assert "Using the cuda backend. TensorRT" in caplog.text


@pytest.mark.parametrize("integrated", [0, 1])
def test_memory_is_checked_before_building(bundle, emulator, integrated, monkeypatch):
    emulator["integrated"] = integrated
    if integrated:
        monkeypatch.setattr(host, "available_memory", lambda: 50_000_000)
    else:
        emulator["memory_bytes"] = emulator["allocated_bytes"] + 50_000_000
    monkeypatch.setattr(build.CudaBuilder, "write", lambda *_: pytest.fail("it was built"))
    with pytest.raises(ResourceError, match=r"only 50 MB is (free|available); .*lower --context"):
        answer(bundle, backend="cuda")


def test_memory_that_runs_out_after_the_check_is_given_back(bundle, emulator, monkeypatch):
    answer(bundle, backend="cuda")
    before, idle = cached_files(), emulator["allocated_bytes"]
    emulator["memory_bytes"] = idle + 300_000
    monkeypatch.setattr(driver.Device, "free_memory", lambda _: 1 << 40)
    with pytest.raises(ResourceError, match="memory ran out; close other programs"):
        answer(bundle, backend="cuda")
    assert (cached_files(), emulator["allocated_bytes"]) == (before, idle)


@pytest.mark.parametrize("weights", ["int8", "int4", "fp16", "fp32"])
def test_kernels_that_compute_nonsense_are_refused(bundles, weights, monkeypatch):
    order = packing._lane_order
    monkeypatch.setattr(packing, "_lane_order", lambda *sizes: np.roll(order(*sizes), 1))
    with pytest.raises(BackendError, match="misses the bundle's known answer"):
        answer(bundles[weights], backend="cuda")
    assert cached_files() == {}


@pytest.mark.usefixtures("interpreted_engines")
class TestEngines:
    @pytest.mark.parametrize(
        ("script", "message"),
        [
            (
                "echo corrupted size; kill -ABRT $$",
                r"crashed with Aborted \(corrupted size\); pass",
            ),
            ("kill -KILL $$", "killed, most likely for lack of memory; close other programs"),
        ],
    )
    def test_a_crash_of_the_builder_keeps_the_last_build(
        self, bundle, script, message, tmp_path, monkeypatch
    ):
        answer(bundle, backend="tensorrt")
        before, python = cached_files(), tmp_path / "python"
        python.write_text(f"#!/bin/sh\nulimit -c 0\n{script}\n")
        python.chmod(0o755)
        monkeypatch.setattr(sys, "executable", os.fspath(python))
        with pytest.raises(BackendError, match=message):
            run_command(["build", str(bundle), "--backend", "tensorrt", "--force"])
        assert cached_files() == before

    def test_a_damaged_or_stale_engine_is_rebuilt(self, bundle, emulator, trt, monkeypatch, caplog):
        expected = answer(bundle, backend="tensorrt")

        def assert_rebuilt(reason):
            caplog.clear()
            assert answer(bundle, backend="tensorrt") == expected
            assert f"{reason}; rebuilding" in caplog.text

        for name in (tensorrt_build.ENGINE_FILE, "packed.bin", "kernels.json"):
            (path,) = cache_home().glob(f"builds/*/*/{name}")
            path.write_bytes(path.read_bytes()[:-1] + b"?")
            assert_rebuilt("damaged")
        monkeypatch.setattr(trt, "__version__", "11.0.0")
        assert_rebuilt("(its TensorRT version changed)")
        emulator["driver_version"] += 10
        assert_rebuilt("(its CUDA driver changed)")
        emulator["multiprocessors"] += 1
        assert_rebuilt("(its GPU changed)")

    def test_an_engine_that_tensorrt_cannot_load(self, bundle, monkeypatch):
        monkeypatch.setattr(engines._Runtime, "deserialize_cuda_engine", lambda *_: None)
        with pytest.raises(BackendError, match=r"cannot load its engine: .*another --backend"):
            answer(bundle, backend="tensorrt")
        assert cached_files() == {}

    @pytest.mark.usefixtures("machine_with_gpu")
    def test_export_builds_the_engine(self, checkpoint, tmp_path, capsys, monkeypatch):
        run_command(["export", str(checkpoint), "-o", str(tmp_path / "plain"), "--no-build"])
        assert cached_files() == {}
        run_command(["export", str(checkpoint), "-o", str(tmp_path / "built")])
        assert "Built for tensorrt (Emulated GPU)" in capsys.readouterr().out
        monkeypatch.setattr(build.CudaBuilder, "write", lambda *_: pytest.fail("built again"))
        assert answer(tmp_path / "built")[0] == "tensorrt"


@pytest.mark.usefixtures("machine_with_gpu")
def test_an_export_outlives_a_failed_build(checkpoint, emulator, tmp_path, capsys):
    emulator["init_status"] = 100
    assert not run_command(["export", str(checkpoint), "-o", str(tmp_path / "bundle")])
    assert "complete, but was not built for this machine's GPU. CUDA" in capsys.readouterr().err
    assert answer(tmp_path / "bundle", backend="cpu")[0] == "cpu"
