"""The encoder's operations against torch, and ONNX Runtime against them."""

import contextlib

import pytest

from edgespec.backends.encoders.opening import open_encoder
from edgespec.backends.select import choose_builder
from edgespec.bundle.encoder.graph import relative_error, run_encoder
from tests.support.encoders import Folder, in_torch, random_inputs, write_encoder

SIZES = [(1, 6), (3, 18), (1, 132)]


@pytest.mark.parametrize(("sequences", "rows"), SIZES)
def test_the_definitions_equal_torch(tmp_path, sequences, rows):
    stored, inputs = write_encoder(tmp_path), random_inputs(sequences, rows)
    found = run_encoder(stored.graph, stored.weights, inputs)
    assert relative_error(in_torch(inputs), found) < 1e-5


@pytest.mark.parametrize("backend", ["cpu", "onnxruntime"])
@pytest.mark.parametrize(("weights", "limit"), [("fp32", 1e-5), ("fp16", 2e-3), ("int8", 0.04)])
def test_a_backend_equals_torch(tmp_path, backend, weights, limit):
    write_encoder(tmp_path / "bundle", weights)
    folder = Folder(tmp_path / "bundle", tmp_path / "cache")
    with contextlib.closing(open_encoder(choose_builder(backend, 1), folder)) as encoder:
        for size in SIZES:
            inputs = random_inputs(*size)
            assert relative_error(in_torch(inputs), encoder.run_batch(inputs)) < limit
