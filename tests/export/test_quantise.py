import numpy as np
import pytest
import torch

from edgespec.bundle.tensors import Matrix, WeightFile, WeightWriter
from edgespec_export.quantise import INT4, INT8, Scheme, nearest_int4, quantise, scheme_for


def round_trip(rows, scheme, folder, importance=None):
    writer = WeightWriter(folder / "weights.bin")
    if scheme.bits == 4:
        arrays = nearest_int4(torch.tensor(rows), scheme.group_size, importance).arrays()
    else:
        arrays = quantise(torch.tensor(rows), scheme)
    assert sum(array.nbytes for array in arrays) == scheme.bytes_for(*rows.shape)
    tensors = [writer.write("tensor", array) for array in arrays]
    matrix = Matrix(scheme.bits, scheme.group_size, rows.shape[1], *tensors)
    assert matrix.is_well_formed()
    return WeightFile(writer.path).dequantise(matrix)


@pytest.mark.parametrize("spread", [1e-5, 0.02, 500])
@pytest.mark.parametrize("inputs", [1, 31, 64, 200])
@pytest.mark.parametrize(("scheme", "error"), [(INT8, 0.007), (INT4, 0.09), (Scheme(4, 128), 0.1)])
def test_the_error_is_that_of_the_format(scheme, error, inputs, spread, tmp_path):
    rows = np.random.default_rng(0).normal(0, spread, (200, inputs)).astype(np.float32)
    assert (round_trip(rows, scheme, tmp_path) - rows).std() < error * spread


@pytest.mark.parametrize("scheme", [INT8, INT4])
@pytest.mark.parametrize("value", [0, 0.25, -3])
def test_constant_groups(scheme, value, tmp_path):
    rows = np.full((3, 128), value, np.float32)
    np.testing.assert_allclose(round_trip(rows, scheme, tmp_path), rows, rtol=1e-3)


def test_int4_spends_its_precision_on_the_inputs_that_matter(tmp_path):
    rows = np.random.default_rng(0).normal(0, 1, (500, 128)).astype(np.float32)
    importance = torch.ones(128).index_fill(0, torch.tensor([3, 100]), 1e4)
    blind, aware = (round_trip(rows, INT4, tmp_path, i) - rows for i in (None, importance))
    assert aware[:, [3, 100]].std() < 0.3 * blind[:, [3, 100]].std()
    assert aware.std() < 2 * blind.std()


@pytest.mark.parametrize(
    ("weights", "role", "inputs", "expected"),
    [
        ("int4", "gate and up", 2048, Scheme(4, 128)),
        ("int4", "gate and up", 960, INT4),
        ("int4", "gate and up", 2048 + 64, INT4),
        ("int4", "other", 2048, INT4),
        ("int4", "table", 2048, INT8),
        ("int8", "gate and up", 2048, INT8),
    ],
)
def test_only_a_wide_gate_and_up_take_larger_groups(weights, role, inputs, expected):
    assert scheme_for(weights, role, inputs) == expected
