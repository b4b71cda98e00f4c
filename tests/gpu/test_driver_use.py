"""How the backend uses the driver, and the rules that the emulator holds it to."""

import ctypes
import gc
import os
import signal
import threading

import numpy as np
import pytest

import edgespec
from edgespec.backends.cuda import compiler, driver
from edgespec.backends.cuda.bandwidth import read_launch
from edgespec.backends.cuda.device import Device
from edgespec.errors import BackendError
from edgespec.tree import Tree
from tests.support import guarantee
from tests.support.graphs import RandomModel, all_logits

pytestmark = pytest.mark.kernels


def test_memory_is_taken_at_the_start_and_all_given_back(emulator, bundle):
    gc.collect()
    idle = emulator["allocated_bytes"]
    with edgespec.load(bundle, backend="cuda", tree_size=4) as model:
        loaded = emulator["allocated_bytes"]
        model.generate("Hi", max_tokens=5, temperature=0.7)
        assert emulator["allocated_bytes"] == loaded > idle
    assert emulator["allocated_bytes"] == idle
    edgespec.load(bundle, backend="cuda", tree_size=4)
    gc.collect()
    assert emulator["allocated_bytes"] == idle


def test_an_orin_where_kernels_do_not_overlap(cuda, emulator, tmp_path):
    emulator["capability"], emulator["multiprocessors"], emulator["integrated"] = 87, 16, 1
    model = guarantee.two_layers(tmp_path, 4)
    assert cuda(model).isa == "sm_87"
    guarantee.assert_trees_equal_plain_decoding(cuda(model), cuda(model), seed=0)


def test_any_thread_may_run_a_step(cuda, tmp_path):
    backend, results = cuda(RandomModel(tmp_path, 8).add_attention().finish()), []
    thread = threading.Thread(target=lambda: results.append(all_logits(backend, Tree.chain([1]))))
    thread.start()
    thread.join()
    assert results[0].tobytes() == all_logits(backend, Tree.chain([1])).tobytes()


@pytest.mark.parametrize("saves", [False, True], ids=["step", "save"])
@pytest.mark.parametrize("has_run", [False, True])
@pytest.mark.parametrize("call", ["replay", "wait"])
def test_a_path_is_moved_once_whenever_an_interrupt_comes(
    cuda, call, has_run, saves, tmp_path, monkeypatch
):
    model = RandomModel(tmp_path, 8).add_attention().finish()
    backend, plain, real = cuda(model), cuda(model), getattr(Device, call)
    backend.verify(Tree([1, 2, 3, 4], [-1, 0, 0, 2]))
    backend.keep([0, 2, 3])

    def interrupted(*arguments):
        if has_run:
            real(*arguments)
        signal.raise_signal(signal.SIGINT)

    saved = np.empty(backend.kv_block_bytes(), np.uint8)
    with monkeypatch.context() as patch:
        patch.setattr(Device, call, interrupted)
        with pytest.raises(KeyboardInterrupt):
            backend.save_kv_block(0, saved) if saves else backend.verify(Tree.chain([9]))
    plain.append([1, 3, 4])
    following = Tree.chain([5])
    assert all_logits(backend, following).tobytes() == all_logits(plain, following).tobytes()


def test_wrong_arguments_never_reach_the_gpu(cuda, tmp_path):
    backend = cuda(RandomModel(tmp_path, 8).add_attention().finish(), context=10)
    for tree, reason in [
        (Tree.chain([0] * 65), "1 to 64 rows"),
        (Tree.chain([2**32 + 1]), "outside the vocabulary"),
        (Tree([0, 0], [-1, 1]), "parents come before"),
        (Tree.chain([0] * 11), "beyond the context"),
    ]:
        with pytest.raises(ValueError, match=reason):
            backend.verify(tree)
    backend.verify(Tree([1, 2, 3], [-1, 0, 0]))
    with pytest.raises(ValueError, match="not one of the last step"):
        backend.keep([0, 1, 2])
    with pytest.raises(ValueError, match="no logits"):
        backend.logits(3)
    backend.close()
    for call in (lambda: backend.verify(Tree.chain([1])), lambda: backend.keep([0])):
        with pytest.raises(BackendError, match="closed"):
            call()


@pytest.fixture
def device(emulator):
    device = Device(driver.find_gpu())
    (cubin,) = compiler.compile_kernels(["read_memory"], device.gpu.architecture).values()
    with device.current():
        device.load_kernel("read_memory", cubin.symbol, cubin.image)
        yield device
    device.close()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_the_host_cannot_touch_device_memory(device):
    address = device.allocate(16)
    if (child := os.fork()) == 0:
        signal.signal(signal.SIGSEGV, signal.SIG_DFL)
        ctypes.string_at(address, 1)
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) in (-signal.SIGSEGV, -signal.SIGBUS)


@pytest.mark.parametrize(
    ("offset", "size", "fault"), [(0, 272, "outside every allocation"), (4, 16, "misaligned")]
)
def test_a_bad_access_stops_the_gpu(device, emulator, offset, size, fault):
    address = device.allocate(256)
    device.launch(read_launch(address + offset, size, address))
    with pytest.raises(BackendError, match=r"CUDA_ERROR_ILLEGAL_ADDRESS; restart the program"):
        device.wait()
    assert fault in emulator.take_fault()


def test_a_capture_refuses_allocations_waits_and_pageable_memory(device):
    address = device.allocate(16)
    for call in (
        lambda: device.allocate(1),
        device.wait,
        lambda: device.upload(address, np.zeros(4, np.uint8)),
    ):
        with pytest.raises(BackendError, match="CAPTURE_UNSUPPORTED"):
            device.capture(call)


def test_a_capture_freezes_arguments_and_runs_nothing(device):
    words, results = np.zeros(4 * 513, np.uint32), np.zeros(2, np.uint32)
    words[0] = 0x9E3779B9  # what makes read_memory write to its sink
    data, sinks = device.allocate(words.nbytes), device.allocate(results.nbytes)
    device.upload(data, words)
    launch = read_launch(data, words.nbytes, sinks)
    graph = device.capture(lambda: device.launch(launch))
    launch.arguments.sink = sinks + 4
    for expected in ([0, 0], [0x9E3779B9, 0]):
        device.download(results, sinks)
        device.wait()
        assert results.tolist() == expected
        device.replay(graph)
