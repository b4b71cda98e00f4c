import os
import signal
from pathlib import Path

import pytest
import torch

from edgespec.native import binding
from edgespec_export import export_bundle
from tests.support import checkpoints, deco, sharing, targets
from tests.support.marks import exhaustive_only

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def pytest_addoption(parser):
    parser.addoption("--native-library", type=Path, help="Use this build of libedgespec.so.")
    parser.addoption("--exhaustive", action="store_true", help="Every variant, not a sample.")
    parser.addoption("--fuzz-rounds", type=int, default=60, help="Mutations per fuzzed input.")


def pytest_configure(config):
    # Each worker has one core. Threads that spin for a second one slow all workers down.
    if hasattr(config, "workerinput"):
        os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"
        torch.set_num_threads(1)
    # Hundreds of child processes would each compile the same modules.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    if path := config.getoption("native_library"):
        binding.library_path = path.resolve
        binding._library.cache_clear()


def pytest_collection_modifyitems(config, items):
    if not config.getoption("exhaustive"):
        config.hook.pytest_deselected(
            items=[i for i in items if i.get_closest_marker("exhaustive")]
        )
        items[:] = [item for item in items if not item.get_closest_marker("exhaustive")]


@pytest.fixture(scope="session")
def exhaustive(pytestconfig):
    return pytestconfig.getoption("exhaustive")


@pytest.fixture(scope="session", autouse=True)
def _private_folders(tmp_path_factory):
    """Tests never touch the user's cache or records, but do share their downloaded models."""
    from huggingface_hub import constants

    os.environ["HF_HOME"] = constants.HF_HOME
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))
    os.environ.pop("EDGESPEC_CPU_ISA", None)
    # Outside tests/gpu, the backend `auto` must mean the CPU on every machine.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture(scope="session", autouse=True)
def _interruptible_children():
    """A background job ignores SIGINT, and the commands under test would inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def fresh_home(tmp_path, monkeypatch):
    """An empty cache and no records."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return tmp_path


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """A tiny random Llama."""
    return checkpoints.save(tmp_path_factory.mktemp("checkpoints") / "tiny")


@pytest.fixture(scope="session")
def bundles(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundles")
    for weights in ("int8", "int4", "fp16", "fp32"):
        export_bundle(str(checkpoint), folder / weights, weights)
    return {path.name: path for path in folder.iterdir()}


@pytest.fixture(scope="session")
def bundle(bundles):
    return bundles["int8"]


@pytest.fixture(scope="session")
def sparse_bundles(tmp_path_factory):
    """int8, with each kind of routing."""
    folder = tmp_path_factory.mktemp("sparse")
    sources = {
        "deco": deco.save(folder / "a"),
        "granitemoe": checkpoints.save(folder / "b", checkpoints.random_model("granitemoe")),
    }
    for family, source in sources.items():
        export_bundle(str(source), folder / family)
    return {family: folder / family for family in sources}


@pytest.fixture(scope="session")
def smol_fp32(tmp_path_factory):
    path = sharing.run_folder(tmp_path_factory) / "smol-fp32"
    return sharing.made_once(path, lambda output: export_bundle(SMOL, output, "fp32"))


@pytest.fixture(params=[*targets.NAMES, exhaustive_only("portable-on-arm")])
def isa(request, monkeypatch, tmp_path):
    """Runs the test on each instruction set, emulated where this CPU lacks it."""
    return targets.activate(request.param, monkeypatch, tmp_path)
