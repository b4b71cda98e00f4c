"""Whatever keeps a GPU from working gets a cause and a remedy, and leaves the cache sound."""

import sys
import types

import numpy as np
import pytest

from edgespec.backends import select
from edgespec.backends.cuda import build, compiler, packing
from edgespec.cli.app import run_command
from edgespec.device import host
from edgespec.errors import BackendError, ResourceError
from tests.support import boards, commands
from tests.support.builds import answer, cached_files
from tests.support.marks import exhaustive_only

pytestmark = [pytest.mark.kernels, pytest.mark.usefixtures("emulator", "fresh_home")]


@pytest.mark.skipif(host.has_nvidia_gpu(), reason="needs a machine with no NVIDIA driver")
@pytest.mark.parametrize("backend", ["cuda", exhaustive_only("tensorrt")])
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


@pytest.mark.parametrize(
    ("board", "error", "remedy"),
    [
        ("agx-orin", "No module", "install python3-libnvinfer nvidia-l4t-dla-compiler`, make"),
        ("thor", "No module", "install python3-libnvinfer`, make .*`pip install -U pip`"),
        ("agx-orin", "libnvdla_compiler.so: no such file", "install nvidia-l4t-dla-compiler`.$"),
    ],
)
def test_each_jetpack_is_told_its_own_packages(board, error, remedy, tmp_path, monkeypatch):
    (tmp_path / "tensorrt.py").write_text(f"raise ImportError({error!r})")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "tensorrt", raising=False)
    monkeypatch.setenv("EDGESPEC_SYSROOT", str(boards.make_tree(tmp_path / "board", board)))
    with pytest.raises(BackendError, match=f"{error}.*; run `sudo apt {remedy}"):
        select.choose_builder("tensorrt", 1)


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


@pytest.mark.parametrize("weights", ["int8", *map(exhaustive_only, ["int4", "fp16", "fp32"])])
def test_kernels_that_compute_nonsense_are_refused(bundles, weights, monkeypatch):
    order = packing._lane_order
    monkeypatch.setattr(packing, "_lane_order", lambda *sizes: np.roll(order(*sizes), 1))
    with pytest.raises(BackendError, match="does not reproduce the reference logits"):
        answer(bundles[weights], backend="cuda")
    assert {path.parent.name for path in cached_files()} == {"weights-gpu"}


@pytest.mark.usefixtures("interpreted_engines", "machine_with_gpu")
def test_export_builds_the_engine(checkpoint, tmp_path, capsys, monkeypatch):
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
