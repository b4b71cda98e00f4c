import fcntl
import functools
import os
import pickle

import pytest

from edgespec.backends.cuda import compiler
from edgespec.backends.cuda.build import CudaBuilder
from tests.support import engines, gpu

_VISIBLE_DEVICES = os.environ.get("CUDA_VISIBLE_DEVICES", "0")


@pytest.fixture(autouse=True)
def _visible_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", _VISIBLE_DEVICES)


@pytest.fixture(scope="session", autouse=True)
def _compile_once(tmp_path_factory, worker_id):
    """For all of this run's processes."""
    own, compile_kernel = tmp_path_factory.getbasetemp(), compiler._compile.__wrapped__
    folder = (own if worker_id == "master" else own.parent) / "cubins"
    folder.mkdir(exist_ok=True)

    @functools.cache
    @functools.wraps(compile_kernel)
    def shared(kernel, architecture):
        path = folder / f"{kernel}-{architecture}"
        with path.open("a+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if not path.stat().st_size:
                pickle.dump(compile_kernel(kernel, architecture), file)
            file.seek(0)
            return pickle.load(file)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiler, "_compile", shared)
        yield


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
