"""Encoders on our kernels and as TensorRT engines, against torch and the NumPy definitions."""

import contextlib
import logging

import numpy as np
import pytest
import torch

import edgespec
from edgespec.backends.cuda import driver
from edgespec.backends.encoders import lowering
from edgespec.backends.encoders.opening import open_encoder
from edgespec.backends.select import choose_builder
from edgespec.bundle.encoder.graph import relative_error, run_encoder
from edgespec.errors import BackendError
from edgespec_export.encoders.builder import EncoderBuilder
from tests.support import embeddings, engines, gpu
from tests.support.encoders import (
    Folder,
    in_torch,
    random_inputs,
    write_attention,
    write_encoder,
)
from tests.support.marks import exhaustive_only

pytestmark = pytest.mark.kernels


@pytest.fixture
def encoder_in(builder, tmp_path):
    """Opens the encoder that a test has written to `tmp_path`."""
    with contextlib.ExitStack() as stack:
        folder = Folder(tmp_path, tmp_path / "cache")
        yield lambda: stack.enter_context(contextlib.closing(open_encoder(builder, folder)))


def on(*backends):
    return pytest.mark.parametrize("builder", backends, indirect=True)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


@pytest.mark.parametrize(
    ("builder", "weights", "limit"),
    [
        ("cuda", "fp32", 1e-5),
        ("cuda", "int8", 3e-3),
        ("tensorrt", "int8", 3e-3),
        exhaustive_only("cuda", "fp16", 3e-3),
        exhaustive_only("tensorrt", "fp32", 1e-5),
        exhaustive_only("tensorrt", "fp16", 3e-3),
    ],
    indirect=["builder"],
)
def test_every_operation(builder, encoder_in, tmp_path, weights, limit):
    stored, encoder = write_encoder(tmp_path, weights), encoder_in()
    assert encoder.name == builder.name
    for size in [(1, 6), (3, 18), (2, 132)]:
        inputs = random_inputs(*size)
        found = encoder.run_batch(inputs)
        assert relative_error(run_encoder(stored.graph, stored.weights, inputs), found) < limit
        assert weights == "int8" or relative_error(in_torch(inputs), found) < limit


@on("cuda")
@pytest.mark.parametrize(("weights", "limit"), [("fp16", 2e-3), ("fp32", 1e-5)])
@pytest.mark.parametrize("size", [7, 64, 72, 128])
def test_attention_at_each_size_of_a_head(encoder_in, tmp_path, weights, limit, size):
    stored, encoder = write_attention(tmp_path, weights, size), encoder_in()
    for rows in (1, 63, 129):
        inputs = {name: normal(1, rows, 2 * size) * (n + 1) for n, name in enumerate("qkv")}
        inputs |= {name: np.roll(inputs[name], n + 1, 2) for n, name in enumerate("kv")}
        expected = run_encoder(stored.graph, stored.weights, inputs)
        assert relative_error(expected, encoder.run_batch(inputs)) < limit


@on("cuda")
def test_a_larger_head_is_refused_by_name(encoder_in, tmp_path):
    write_attention(tmp_path, "fp16", 130)
    with pytest.raises(BackendError, match=r"heads have 130 channels.* up to 128"):
        encoder_in()


@on("cuda")
@pytest.mark.parametrize(("weights", "limit"), [("fp16", 1e-3), ("fp32", 1e-5)])
def test_a_matrix_of_several_tiles_and_rows_beyond_fp16(encoder_in, tmp_path, weights, limit):
    weight, b = normal(261, 135), EncoderBuilder(tmp_path, weights)
    y = b.linear(b.input("x", 135), torch.tensor(weight))
    b.finish({"y": y}, [{"x": normal(1, 135)}], most_rows=131)
    x = normal(131, 135) * np.geomspace(1e-2, 1e9, 131, dtype=np.float32)[:, None]
    errors = encoder_in().run({"x": x})["y"] - x @ weight.T
    assert (np.linalg.norm(errors, axis=1) < limit * np.linalg.norm(x @ weight.T, axis=1)).all()


@on("cuda")
def test_a_sequences_bits_depend_on_no_other(encoder_in, tmp_path):
    write_encoder(tmp_path, "fp16")
    encoder, inputs = encoder_in(), random_inputs(3, 66)
    together, alone = encoder.run_batch(inputs), encoder.run({n: x[2] for n, x in inputs.items()})
    assert all(np.array_equal(together[name][2], y) for name, y in alone.items())


@on("cuda")
def test_a_batch_takes_the_launches_of_one_sequence_and_no_allocation(
    encoder_in, emulator, tmp_path
):
    write_encoder(tmp_path, "fp16")
    encoder, costs = encoder_in(), []
    for sequences in (1, 4):
        with emulator.counting() as gained:
            encoder.run_batch(random_inputs(sequences, 6))
        with encoder.device.current():
            costs.append((gained["direct_launches"], driver.call("cuMemGetInfo")[0]))
        assert gained["spinning_waits"] == 0
    assert costs[0] == costs[1]


@on("cuda", exhaustive_only("tensorrt"))
def test_embeddings_equal_transformers(builder, fresh_home, tmp_path_factory):
    expected = embeddings.mean_vectors(embeddings.shared_model(tmp_path_factory), embeddings.TEXTS)
    bundle = embeddings.shared_bundle(tmp_path_factory)
    for _ in ("built", "cached"):
        with edgespec.load_embedder(bundle, backend=builder.name) as embedder:
            assert embedder.backend == builder.name
            assert embeddings.cosines(embedder.embed(embeddings.TEXTS), expected).min() > 0.999


@pytest.mark.exhaustive
@on("cuda", "tensorrt")
def test_a_published_embedding_model(builder, fresh_home, tmp_path_factory):
    model, text = "sentence-transformers/all-MiniLM-L6-v2", "Where is the lift?"
    bundle = embeddings.shared_bundle(tmp_path_factory, model, "all-MiniLM-L6-v2", None)
    with edgespec.load_embedder(bundle, backend=builder.name) as embedder:
        assert embedder.embed(text) @ embeddings.mean_vectors(model, [text])[0] > 0.999


@pytest.mark.usefixtures("interpreted_engines", "machine_with_gpu")
def test_an_engine_that_is_silently_wrong_gives_way_to_our_kernels(tmp_path, monkeypatch, caplog):
    if not gpu.IS_EMULATED:
        pytest.skip("needs the emulator")
    write_attention(tmp_path, "fp16", 8)
    folder = Folder(tmp_path, tmp_path / "cache")
    monkeypatch.setattr(lowering.Lowering, "attention", lambda _, op, q, k, v: v)

    def backend():
        caplog.clear()
        with contextlib.closing(open_encoder(choose_builder("auto", 1), folder)) as encoder:
            return encoder.name

    with caplog.at_level(logging.WARNING, "edgespec"):
        assert backend() == "cuda"
        assert "does not reproduce the reference values" in caplog.text
        builds = engines.replace_builder(monkeypatch, tmp_path, "exit 1")
        assert (backend(), builds()) == ("cuda", 0)
        assert "does not reproduce the reference values" in caplog.text
