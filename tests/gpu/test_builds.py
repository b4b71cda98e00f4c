"""What the cuda and tensorrt backends cache, and what `auto` does when TensorRT fails."""

import contextlib
import logging
import re

import pytest

from edgespec.backends.cache import builds_folder, open_backend
from edgespec.backends.cuda.build import CudaBuilder
from edgespec.backends.tensorrt.library import import_tensorrt, tensorrt_logger
from edgespec.bundle.reader import Bundle
from edgespec.cli.app import run_command
from edgespec.device import host
from edgespec.errors import BackendError
from edgespec.tree import Tree
from tests.support import boards, editing, engines
from tests.support.builds import answer, cached_files
from tests.support.graphs import RandomModel, all_logits

pytestmark = [
    pytest.mark.kernels,
    pytest.mark.usefixtures("emulator", "fresh_home", "interpreted_engines", "machine_with_gpu"),
    pytest.mark.usefixtures("unchecked_builds"),
]

NO_TACTIC = "echo 'failure: no tactic'; exit 1"


@pytest.fixture
def packings(monkeypatch):
    return editing.count_packings(monkeypatch, "cuda")


def test_both_backends_share_one_packed_file_and_one_context(bundle, emulator, packings):
    with emulator.counting() as counted:
        (first, tokens), second = answer(bundle), answer(bundle, backend="cuda")
    assert (first, second) == ("tensorrt", ("cuda", tokens))
    assert len(packings) == len(list(builds_folder().rglob("packed.bin"))) == 1
    assert counted["context_resets"] == 0


def test_a_failing_builder_runs_once_until_it_is_forced(
    bundle, packings, tmp_path, monkeypatch, caplog
):
    with monkeypatch.context() as patch:
        runs = engines.replace_builder(patch, tmp_path, NO_TACTIC)
        with pytest.raises(BackendError, match=r"could not build the engine \(no tactic\); pass"):
            answer(bundle, backend="tensorrt")
        assert packings == []
        assert [answer(bundle)[0] for _ in range(2)] == ["cuda", "cuda"]
        assert (runs(), len(packings)) == (1, 1)
    warning = r"Using the cuda backend\. .*\(no tactic\).*remembered.*--force"
    assert len(re.findall(warning, caplog.text)) == 2
    with pytest.raises(BackendError, match="remembered"):
        answer(bundle, backend="tensorrt")
    assert not run_command(["build", str(bundle), "--force", "--context=8"])
    assert answer(bundle)[0] == "tensorrt"
    assert list(builds_folder().rglob("*failure*")) == []


@pytest.mark.usefixtures("cuda_build")
def test_a_failure_is_forgotten_after_an_upgrade_and_a_signal_is_none(
    bundle, trt, tmp_path, monkeypatch
):
    runs = engines.replace_builder(monkeypatch, tmp_path, "kill -TERM $$")
    for _ in range(2):
        with pytest.raises(BackendError, match="was stopped; start it again"):
            answer(bundle, backend="tensorrt")
    engines.replace_builder(monkeypatch, tmp_path, NO_TACTIC)
    for version in ("10.3.0", "10.3.0", "10.13.3"):
        monkeypatch.setattr(trt, "__version__", version)
        with pytest.raises(BackendError, match="no tactic"):
            answer(bundle, backend="tensorrt")
    assert runs() == 4


def _lack_memory(monkeypatch):
    monkeypatch.setattr(host, "available_memory", lambda: 1 << 30)
    return "TensorRT's builder and its libraries need 1.57 GB"


def _fail_to_start(monkeypatch):
    monkeypatch.setattr(engines, "runtime_of", lambda _: engines.failing_factory("error 35"))
    return "TensorRT did not start (error 35)"


def _fail_to_load(monkeypatch):
    def refuse(*_):
        for reason in ("Version tag does not match.", "Serialization assertion failed."):
            tensorrt_logger().log(import_tensorrt().ILogger.Severity.ERROR, reason)

    monkeypatch.setattr(engines._Runtime, "deserialize_cuda_engine", refuse)
    return "load its engine (Version tag does not match, then Serialization assertion failed)"


def _change_a_signature(monkeypatch):
    monkeypatch.setattr(engines._Context, "set_device_memory", lambda self: None)
    return "TensorRT failed with TypeError"


def _copy_the_scratch_memory(monkeypatch):
    bind = engines._Context.set_tensor_address
    monkeypatch.setattr(
        engines._Context,
        "set_tensor_address",
        lambda self, name, address: bind(self, name, address + 256 * (name == "scratch")),
    )
    return "gave Embed a copy of its scratch"


@pytest.mark.usefixtures("cuda_build")
@pytest.mark.parametrize(
    "fault",
    [_lack_memory, _fail_to_start, _fail_to_load, _change_a_signature, _copy_the_scratch_memory],
)
def test_auto_falls_back_and_says_why(bundle, fault, emulator, packings, monkeypatch, caplog):
    expected, idle = answer(bundle, backend="cuda"), emulator["allocated_bytes"]
    reason = fault(monkeypatch)
    with emulator.counting() as counted:
        assert answer(bundle) == answer(bundle) == expected
    assert len(re.findall(f"Using the cuda backend.*{re.escape(reason)}", caplog.text)) == 2
    assert (packings, emulator["allocated_bytes"], counted["context_resets"]) == ([], idle, 0)


@pytest.mark.usefixtures("cuda_build")
def test_only_damage_or_a_new_key_rebuilds(bundle, emulator, trt, packings, monkeypatch, caplog):
    expected = answer(bundle, backend="tensorrt")
    before = cached_files()
    with monkeypatch.context() as patch, caplog.at_level(logging.INFO, "edgespec"):
        reason = _fail_to_load(patch)
        with pytest.raises(BackendError, match=re.escape(reason)):
            answer(bundle, backend="tensorrt")
        assert answer(bundle) == ("cuda", expected[1])
    assert "uilding" not in caplog.text
    assert cached_files() == before

    def assert_rebuilt(reason):
        caplog.clear()
        assert answer(bundle, backend="tensorrt") == expected
        assert f"{reason}; rebuilding" in caplog.text

    for name in ("tensorrt-*/engine.plan", "tensorrt-*/kernels.json", "weights-*/packed.bin"):
        (path,) = builds_folder().glob(f"*/{name}")
        path.write_bytes(path.read_bytes()[:-1] + b"?")
        assert_rebuilt("damaged")
    monkeypatch.setattr(trt, "__version__", "11.0.0")
    assert_rebuilt("(its TensorRT version changed)")
    emulator["driver_version"] += 10
    assert_rebuilt("(its CUDA driver changed)")
    emulator["multiprocessors"] += 1
    assert_rebuilt("(its GPU changed)")
    assert len(packings) == 1


@pytest.mark.usefixtures("cuda_build")
def test_a_crash_of_the_builder_keeps_the_last_build(bundle, tmp_path, monkeypatch):
    expected = answer(bundle, backend="tensorrt")
    before = cached_files()
    for script, message in [
        ("echo corrupted size; kill -ABRT $$", r"crashed with Aborted \(corrupted size\); pass"),
        ("kill -KILL $$", "killed, most likely for lack of memory; close other programs"),
    ]:
        engines.replace_builder(monkeypatch, tmp_path, script)
        with pytest.raises(BackendError, match=message):
            run_command(["build", str(bundle), "--backend", "tensorrt", "--force"])
    assert cached_files().items() > before.items()
    assert answer(bundle) == expected


@pytest.mark.usefixtures("cuda_build")
@pytest.mark.parametrize("backend", ["cuda", "tensorrt"])
def test_an_edit_to_the_packing_rebuilds(bundle, backend, packings, tmp_path, monkeypatch, caplog):
    with editing.edited_code(tmp_path, monkeypatch) as edit:
        expected = answer(bundle, backend=backend)
        assert packings == []
        edit("cuda/packing.py")
        assert answer(bundle, backend=backend) == expected
    assert "stale (its code changed)" in caplog.text
    assert len(packings) == 1


def test_a_power_mode_neither_rebuilds_nor_moves_bits(bundle, emulator, tmp_path, monkeypatch):
    board = boards.make_tree(tmp_path / "board", "agx-orin")
    monkeypatch.setenv("EDGESPEC_SYSROOT", str(board))
    wide = RandomModel(tmp_path, 8).add_attention().add_mlp(1300).finish()

    def bits():
        with contextlib.closing(wide.open(CudaBuilder(1), 64)) as backend:
            return all_logits(backend, Tree.chain(list(range(64)))).tobytes()

    def measurements():
        backend = open_backend(CudaBuilder(1), Bundle(bundle), context=16)
        backend.close()
        return backend.measurements_path

    emulator["multiprocessors"] = 2
    of_a_smaller_gpu = bits()
    emulator["integrated"], emulator["multiprocessors"] = 1, 16
    before = bits(), measurements(), cached_files()
    boards.write(board, {"var/lib/nvpmodel/status": "pmode:0001"})
    emulator["multiprocessors"] = 2
    assert bits() == before[0] != of_a_smaller_gpu
    monkeypatch.setattr(CudaBuilder, "write", lambda *_: pytest.fail("built again"))
    assert measurements() != before[1]
    assert cached_files() == before[2]
