import contextlib
import functools
import os
import pickle

import pytest

from edgespec.backends import cache, select
from edgespec.backends.builder import Sharing
from edgespec.backends.cuda import compiler
from edgespec.backends.cuda.build import CudaBuilder
from edgespec.bundle.graph import NO_TAPS
from edgespec.decoding import row_costs
from tests.support import builds, encoder_engines, engines, gpu, sharing

_VISIBLE_DEVICES = os.environ.get("CUDA_VISIBLE_DEVICES", "0")


@pytest.fixture(autouse=True)
def _visible_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", _VISIBLE_DEVICES)


@pytest.fixture(autouse=True)
def _cold_clocks(monkeypatch):
    monkeypatch.setattr(row_costs, "_WARM_UP_S", 0)


@pytest.fixture(scope="session", autouse=True)
def _compile_once(tmp_path_factory):
    compile_kernel = compiler._compile.__wrapped__
    folder = sharing.run_folder(tmp_path_factory) / "cubins"
    folder.mkdir(exist_ok=True)

    @functools.cache
    @functools.wraps(compile_kernel)
    def shared(kernel, architecture):
        def write(path):
            path.write_bytes(pickle.dumps(compile_kernel(kernel, architecture)))

        path = sharing.made_once(folder / f"{kernel}-{architecture}", write)
        return pickle.loads(path.read_bytes())

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiler, "_compile", shared)
        yield


@pytest.fixture(autouse=True)
def _no_code_for_the_emulator(request, exhaustive, _compile_once, monkeypatch):
    """It runs its own copy of each kernel, and takes only the name from a cubin."""
    if gpu.IS_EMULATED and not (exhaustive or request.node.get_closest_marker("compilation")):
        monkeypatch.setattr(compiler, "_compile", gpu.cubin_without_code)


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
    encoder_engines.interpret_encoders(monkeypatch)


@pytest.fixture
def machine_with_gpu(monkeypatch):
    monkeypatch.setattr(select, "has_nvidia_gpu", lambda: True)


@pytest.fixture
def cuda_build(bundle, emulator, fresh_home, tmp_path_factory):
    """A new cache that holds the bundle's build, for the emulator's default settings."""
    builds.copy_cuda_build(bundle, sharing.run_folder(tmp_path_factory))


@pytest.fixture
def unchecked_builds(exhaustive, monkeypatch):
    """Checking the reference logits takes most of a tiny build's time."""
    if not exhaustive:
        monkeypatch.setattr(cache, "check_build", lambda *_: None)


@pytest.fixture
def builder(request, monkeypatch):
    """For a test that is parametrised indirectly with backends' names."""
    monkeypatch.setenv("EDGESPEC_ORT_PROVIDER", "cpu")
    for fixture in {"cuda": ["cuda"], "tensorrt": ["interpreted_engines"]}.get(request.param, []):
        request.getfixturevalue(fixture)
    return select.choose_builder(request.param, 1)


@pytest.fixture
def opened(builder):
    """Opens random models and programs with that builder, and closes them in reverse order."""
    with contextlib.ExitStack() as stack:

        def open_model(model, taps=NO_TAPS, target=None, caches=(), context=700):
            chosen = builder.with_taps(taps)
            chosen = chosen.with_sharing(Sharing(target, tuple(caches))) if target else chosen
            return stack.enter_context(contextlib.closing(model.open(chosen, context)))

        yield open_model
