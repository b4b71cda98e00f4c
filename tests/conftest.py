import os
import signal
from pathlib import Path

import pytest
import torch

from edgespec import opening
from edgespec.native import binding
from edgespec.priming import dialogues, study
from edgespec_export import export_bundle
from tests.support import checkpoints, commands, deco, sharing, targets
from tests.support.marks import exhaustive_only, is_in_sample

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
        config.hook.pytest_deselected(items=[item for item in items if not is_in_sample(item)])
        items[:] = filter(is_in_sample, items)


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


@pytest.fixture(scope="session", autouse=True)
def _one_thread_by_default(exhaustive):
    """A tiny model's threads only wait for each other, and longest when the cores are busy."""
    if not exhaustive:
        opening.default_threads = study.default_threads = lambda: 1


@pytest.fixture(scope="session", autouse=True)
def _short_priors(exhaustive):
    if not exhaustive:
        dialogues._MOST_ANSWER_TOKENS = 1000


@pytest.fixture(scope="session")
def command(exhaustive):
    """Runs `edgespec`, for tests that need no signal, pipe or terminal."""
    return commands.edgespec if exhaustive else commands.in_process


@pytest.fixture
def fresh_home(tmp_path, monkeypatch):
    """An empty cache and no records."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return tmp_path


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """A tiny random Llama."""
    return sharing.made_once(sharing.run_folder(tmp_path_factory) / "tiny", checkpoints.save)


def _exported(source, path, weights="int8"):
    return sharing.made_once(path, lambda output: export_bundle(str(source), output, weights))


@pytest.fixture(scope="session")
def bundles(checkpoint, tmp_path_factory):
    folder = sharing.run_folder(tmp_path_factory)
    formats = "int8", "int4", "fp16", "fp32"
    return {weights: _exported(checkpoint, folder / weights, weights) for weights in formats}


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
    shared = sharing.run_folder(tmp_path_factory)
    return {family: _exported(source, shared / family) for family, source in sources.items()}


@pytest.fixture(scope="session")
def smol_fp32(tmp_path_factory):
    return _exported(SMOL, sharing.run_folder(tmp_path_factory) / "smol-fp32", "fp32")


@pytest.fixture(params=[*targets.NAMES, exhaustive_only("portable-on-arm")])
def isa(request, monkeypatch, tmp_path):
    """Runs the test on each instruction set, emulated where this CPU lacks it."""
    return targets.activate(request.param, monkeypatch, tmp_path)
