"""The encoder's operations against torch, and ONNX Runtime against them."""

import contextlib
import sys

import numpy as np
import pytest
import torch

from edgespec.backends.encoders.cpu_lowering import CpuLowering
from edgespec.backends.encoders.opening import open_encoder
from edgespec.backends.select import choose_builder
from edgespec.bundle.encoder.graph import relative_error, run_encoder
from edgespec.errors import BackendError
from edgespec_export.encoders import matrices
from edgespec_export.encoders.builder import EncoderBuilder
from edgespec_export.quantise import quantise
from tests.support.encoders import Folder, in_torch, random_inputs, write_encoder
from tests.test_fuzz import mutations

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


def opened(folder):
    return contextlib.closing(
        open_encoder(choose_builder("cpu", 1), Folder(folder, folder / "cache"))
    )


@pytest.mark.parametrize("leaves_room", [True, False])
def test_the_largest_int8_products_do_not_saturate(tmp_path, monkeypatch, leaves_room):
    if not leaves_room:
        monkeypatch.setattr(
            matrices, "quantise", lambda x, how: quantise(x * (torch.arange(129) < 128), how)
        )
    signs = np.float32([[1] * 128, [-1] * 128, [1, -1] * 64, [1, 1, -1, -1] * 32] * 8)
    b = EncoderBuilder(tmp_path, "int8")
    y = b.linear(b.input("x", 128), torch.tensor(np.tile(signs, (3, 1))))
    stored = b.finish({"y": y}, [{"x": signs}], len(signs))
    largest = stored.weights.read(stored.graph.operations[0].weight.values)[0].max()
    assert largest == (pytest.approx(64, abs=1) if leaves_room else 127)
    with opened(tmp_path) as encoder:
        for rows in (1, len(signs)):
            found = encoder.run({"x": signs[:rows]})["y"][:, : len(signs)]
            np.testing.assert_allclose(found, signs[:rows] @ signs.T, atol=1.5)


def test_a_build_that_computes_wrongly_is_refused_and_not_kept(tmp_path, monkeypatch):
    write_encoder(tmp_path, "int8")
    monkeypatch.setattr(CpuLowering, "rope", lambda _, op, x, cos, sin: x)
    with pytest.raises(BackendError, match=r"does not reproduce the reference values.*limit"):
        opened(tmp_path)
    assert not list(tmp_path.rglob("build.json"))


def test_a_damaged_build_never_changes_the_result(tmp_path, request):
    write_encoder(tmp_path, "int8")

    def result():
        with opened(tmp_path) as encoder:
            return encoder.run_batch(random_inputs(1, 6))["joined"].tobytes()

    expected, paths = result(), list(tmp_path.glob("cache/**/*-encoder/*"))
    assert len(paths) == 3
    for path in paths:
        for data in mutations(path.read_bytes(), request.config.getoption("fuzz_rounds") // 4):
            path.write_bytes(data)
            assert result() == expected


def test_without_onnxruntime_the_error_says_what_to_install(tmp_path, monkeypatch):
    write_encoder(tmp_path)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(BackendError, match=r"images and embeddings need .*'\.\[onnxruntime\]'"):
        opened(tmp_path)
