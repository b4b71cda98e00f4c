"""What `edgespec info` expects of a GPU, against what the backend allocates and reads."""

import pytest

import edgespec
from edgespec.backends.cuda import allocation, build
from edgespec.bundle.reader import Bundle
from edgespec.sampling import GREEDY
from edgespec.selftest.random_model import ExpertShape
from edgespec.sizing.boards import GpuEstimate
from edgespec.sizing.report import report_on_bundle
from edgespec.tree import Tree
from tests.support.graphs import RandomModel

pytestmark = pytest.mark.kernels


@pytest.mark.usefixtures("cuda_build", "machine_with_gpu")
def test_the_memory_is_what_the_backend_allocates(bundle, monkeypatch):
    sizes, allocate = [], allocation.allocate

    def counting(gpu, size, on_close):
        sizes.append(size)
        return allocate(gpu, size, on_close)

    monkeypatch.setattr(allocation, "allocate", counting)
    monkeypatch.setattr(build, "_WORKING_BYTES", 0)
    report = report_on_bundle(Bundle(bundle), 600, None)
    assert report.backend in ("cuda", "tensorrt")
    assert not sizes
    edgespec.load(bundle, backend="cuda", context=600, drafter="none").close()
    memory = report.memory
    assert memory.weights_bytes in sizes
    # The step, its results and the sampler's lists are among the working bytes.
    assert 0 < sum(sizes) - (memory.memory_bytes - memory.process_bytes) < 64 << 10


@pytest.mark.parametrize("experts", [None, ExpertShape(16, 128, top_k=2)], ids=["dense", "sparse"])
def test_a_greedy_step_reads_at_least_the_bytes_of_the_bound(cuda, emulator, experts, tmp_path):
    hidden, vocab_size = 256, 4096
    model = RandomModel(tmp_path, 8, hidden=hidden, vocab_size=vocab_size)
    model = model.add_experts(experts) if experts else model.add_mlp(512)
    backend = cuda(model.finish(model.matrix(vocab_size, hidden, spread=4 * hidden**-0.5)))
    start = backend.memory.weights
    emulator["watched_start"], emulator["watched_end"] = start, start + backend.memory.weight_bytes
    with emulator.counting() as counts:
        backend.verify(Tree.chain([1]), GREEDY)
    assert 1 <= counts["watched_bytes"] / GpuEstimate(model.graph, 700, 0).step_bytes < 1.25
