"""What follows from an operator's declaration alone."""

import dataclasses

import numpy as np
import onnx
import pytest

from edgespec.backends.cpu.build import CpuBuilder
from edgespec.backends.onnxruntime.build import OnnxRuntimeBuilder
from edgespec.backends.plan import Plan
from edgespec.bundle.onnx_graph import read_graph, write_graph
from edgespec.bundle.ops import OPERATORS, Linear
from edgespec.bundle.reference import run_operators
from edgespec.errors import BackendError
from tests.support.graphs import RandomModel
from tests.support.new_operators import Blend, Curve, with_blend


def every_option(model):
    numbers = {"share": 0.25, "curve": Curve.TANH, "negates": True}
    return numbers | {"mixer": model.matrix(45, 45), "shift": model.vector(45), "residual": "x0"}


def node_of(model, folder, index):
    write_graph(model.graph, folder / "model.onnx")
    return onnx.load(folder / "model.onnx", load_external_data=False).graph.node[index]


@pytest.mark.parametrize("options", [lambda model: {}, every_option])
def test_it_comes_back_from_onnx(options, tmp_path, monkeypatch):
    model = with_blend(tmp_path, monkeypatch, options)
    node_of(model, tmp_path, -2)
    onnx.checker.check_model(tmp_path / "model.onnx", full_check=True)
    found = read_graph(tmp_path / "model.onnx").operators[-2]
    assert found == model.graph.operators[-2]
    assert type(found.curve) is Curve


def test_its_node_leaves_out_what_is_at_its_default(tmp_path, monkeypatch):
    model = with_blend(tmp_path, monkeypatch)
    node, gain = node_of(model, tmp_path, -2), model.graph.operators[-2].gain.name
    assert node.input == ["x0", "x3", "parents", "past_taps.0", gain]
    assert node.output == ["y", "present_taps.0"]
    assert [a.name for a in node.attribute] == ["plugin_namespace", "plugin_version", "taps"]


def test_a_reader_without_it_names_it(tmp_path, monkeypatch):
    node_of(with_blend(tmp_path, monkeypatch), tmp_path, -2)
    monkeypatch.delitem(OPERATORS, "Blend")
    with pytest.raises(ValueError, match="operator Blend is unknown"):
        read_graph(tmp_path / "model.onnx")


def test_the_reference_runs_it(tmp_path, monkeypatch):
    model = with_blend(tmp_path, monkeypatch, every_option)
    values = dict(run_operators(model.graph, model.weights, [1, 2, 3]))
    gain = model.weights.read(model.graph.operators[-2].gain)
    np.testing.assert_array_equal(values["y"], np.tanh(values["x0"] * gain + values["x3"] / 4))


def test_its_record_has_every_field(tmp_path, monkeypatch):
    model = with_blend(tmp_path, monkeypatch, every_option)
    records, packed = model.packed()
    embed, _, _, before, op, head = Plan(records, 16).operators
    assert op.kind is Blend
    assert (op.taps, op.share, op.curve, op.negates) == (3, 0.25, Curve.TANH, True)
    values = op.left, op.right, op.residual, op.output
    sources = embed.output, before.output, embed.output, head.input
    assert [*map(bytes, values)] == [*map(bytes, sources)]
    assert len({value.buffer for value in values}) == 3
    assert (op.mixer.bits, op.mixer.outputs, op.mixer.inputs, op.mixer.count) == (8, 45, 45, 1)
    for name in ("gain", "shift"):
        place, tensor = getattr(op, name), getattr(model.graph.operators[-2], name)
        assert (
            packed[place.offset :][: place.bytes].tobytes() == model.weights.read(tensor).tobytes()
        )

    bare = Plan(with_blend(tmp_path, monkeypatch).packed()[0], 16).operators[-2]
    assert (bare.mixer, bare.shift, bare.residual, bare.share) == (None, None, None, 1)


@pytest.mark.parametrize("builder", [CpuBuilder, OnnxRuntimeBuilder])
def test_a_backend_refuses_it_by_name(builder, tmp_path, monkeypatch):
    with pytest.raises(BackendError, match=f"The {builder.name} backend lacks the operator Blend"):
        with_blend(tmp_path, monkeypatch).open(builder(1), 8)


def test_the_library_refuses_it_by_name(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="lacks the operator Blend"):
        with_blend(tmp_path, monkeypatch).backend("portable")


def test_a_new_option_changes_nothing_until_it_is_used(tmp_path, monkeypatch):
    model = RandomModel(tmp_path, 8).add_mlp().finish()
    expected = node_of(model, tmp_path, 1)
    later = dataclasses.make_dataclass(
        "Linear", [("cap", float, 0.0)], bases=(Linear,), frozen=True
    )
    monkeypatch.setitem(OPERATORS, "Linear", later)
    builder = CpuBuilder(1)
    monkeypatch.setattr(builder, "operators", OPERATORS.values)

    def with_cap(cap):
        model.operators[1:] = [later(**vars(op) | {"cap": cap}) for op in model.operators[1:]]
        return model.finish(model.graph.operators[-1].weight)

    assert node_of(with_cap(0.0), tmp_path, 1) == expected
    builder.require_operators(model.graph)
    node_of(with_cap(30.0), tmp_path, 1)
    assert read_graph(tmp_path / "model.onnx").operators[1].cap == 30
    with pytest.raises(BackendError, match="The cpu backend lacks the option cap of Linear"):
        builder.require_operators(model.graph)
    builder.options = {"Linear.cap"}
    builder.require_operators(model.graph)
