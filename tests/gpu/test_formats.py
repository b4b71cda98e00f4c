"""Weights as other quantisers write them, on the GPU backends."""

import contextlib

import pytest

from edgespec.backends.cuda.build import CudaBuilder
from edgespec.backends.tensorrt.build import TensorRtBuilder
from edgespec.sampling import GREEDY
from edgespec.selftest.compare import compare
from edgespec.tree import Tree
from tests.support import formats
from tests.support.formats import EXPERTS, INTEGER_FORMATS, ImportedModel
from tests.support.graphs import all_logits
from tests.support.marks import exhaustive_only

pytestmark = pytest.mark.kernels

# As for exported weights.
TOLERANCE = 3e-3


def assert_matches_reference(model, backend, rows):
    found = compare(backend, model, rows)
    assert found.worst < TOLERANCE, found.errors
    assert found.uneven == []


@pytest.mark.parametrize("routing", EXPERTS)
@pytest.mark.parametrize(("bits", "group_size"), INTEGER_FORMATS)
def test_each_format(cuda, bits, group_size, routing, exhaustive, tmp_path):
    model = formats.every_matrix(tmp_path, [(bits, group_size)], routing)
    assert_matches_reference(model, cuda(model), (1, 9, 17, 64, 70) if exhaustive else (1, 9))


@pytest.mark.parametrize("seed", [0, 1, *map(exhaustive_only, range(2, 12))])
def test_mixed_formats(cuda, seed, tmp_path):
    model = formats.mixed(tmp_path, seed)
    assert_matches_reference(model, cuda(model), (1, 9))


@pytest.mark.usefixtures("cuda")
@pytest.mark.parametrize("seed", [1, *map(exhaustive_only, (0, 2, 3))])
def test_a_mixed_model_passes_the_check_of_a_build(seed, tmp_path):
    formats.assert_passes_the_check_of_a_build(formats.mixed(tmp_path, seed), CudaBuilder(1))


def test_the_coarse_head_finds_the_best_token(cuda, tmp_path):
    model = ImportedModel(tmp_path, [(8, 32)], vocab_size=1500).add_shared_direction().finish()
    backend, tree = cuda(model), Tree.chain(list(range(16)))
    assert_matches_reference(model, backend, [3])
    best = all_logits(backend, tree).argmax(axis=1)
    assert backend.verify(tree, GREEDY).ids[:, 0].tolist() == best.tolist()
    with pytest.raises(ValueError, match="no logits"):
        backend.logits(0)


@pytest.mark.tensorrt_plugins
@pytest.mark.usefixtures("interpreted_engines")
@pytest.mark.parametrize("seed", [1, *map(exhaustive_only, (0, 2, 3))])
def test_tensorrt_gives_the_same_bits(cuda, seed, tmp_path):
    model, tree = formats.mixed(tmp_path, seed), Tree([1, 2, 3], [-1, 0, 0])
    with contextlib.closing(model.open(TensorRtBuilder(1), 16)) as backend:
        assert all_logits(backend, tree).tobytes() == all_logits(cuda(model), tree).tobytes()
