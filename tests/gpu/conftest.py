import os

import pytest

from edgespec.backends.cuda.build import CudaBuilder
from tests.support import engines, gpu

_VISIBLE_DEVICES = os.environ.get("CUDA_VISIBLE_DEVICES", "0")


@pytest.fixture(autouse=True)
def _visible_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", _VISIBLE_DEVICES)


@pytest.fixture
def emulator():
    """Its settings are restored afterwards. A fault that the test did not take fails it."""
    with gpu.emulator().restoring_settings() as machine:
        yield machine
    assert machine.take_fault() == ""


@pytest.fixture
def cuda(request):
    """Opens a random model on the cuda backend, on a real GPU if there is one."""
    if gpu.IS_EMULATED:
        request.getfixturevalue("emulator")
    opened = []

    def open_model(model, context=700, dense_experts=False):
        builder = CudaBuilder(1)
        builder.dense_experts = dense_experts
        opened.append(model.open(builder, context))
        return opened[-1]

    yield open_model
    for backend in opened:
        backend.close()


@pytest.fixture
def trt(monkeypatch, tmp_path):
    return engines.use_tensorrt_rtx(monkeypatch, tmp_path / "libraries")


@pytest.fixture
def interpreted_engines(cuda, trt, monkeypatch):
    engines.interpret_engines(monkeypatch)
