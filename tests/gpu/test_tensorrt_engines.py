"""TensorRT-RTX parses our graphs and builds engines with our plugins, with no GPU."""

import io
import itertools
import logging

import numpy as np
import pytest
from onnx import TensorProto

from edgespec.backends.cuda.packing import GpuPacker
from edgespec.backends.mapped_table import with_table_as_input
from edgespec.backends.plan import make_plan
from edgespec.backends.tensorrt import build, builder_process
from edgespec.backends.tensorrt.engine_graph import engine_graph
from edgespec.backends.tensorrt.tensors import FIELD_NAMES
from edgespec.bundle.reader import Bundle
from edgespec.errors import BackendError
from edgespec_export import export_bundle
from edgespec_export.families import FAMILIES
from tests.support import checkpoints, deco, engines, vision
from tests.support.graphs import RandomModel
from tests.support.marks import exhaustive_only

pytestmark = [pytest.mark.tensorrt_engines, pytest.mark.usefixtures("trt")]

# Biases, and then QK norms with top-k experts. The plugins' tests build Llama and DECO.
SAMPLE = [("qwen2", "int8"), ("qwen3_moe", "int4")]


class Discard(io.RawIOBase):
    position = 0

    def write(self, data):
        self.position += memoryview(data).nbytes

    def tell(self):
        return self.position


def graph_of(graph, weights):
    return engine_graph(make_plan(with_table_as_input(graph), GpuPacker(weights, Discard())))


def engine_from(model, folder):
    (folder / "graph.onnx").write_bytes(model.SerializeToString())
    build.build_engine(folder / "graph.onnx", folder / "engine.plan")
    return (folder / "engine.plan").read_bytes()


def assert_builds(path, folder):
    bundle = Bundle(path)
    model = graph_of(bundle.read_graph(), bundle.weights)
    engine = engine_from(model, folder)
    assert len(model.graph.node) == len(bundle.read_graph().operators)
    assert not model.graph.initializer
    for node in model.graph.node:
        values = {attribute.name: np.int32(attribute.i).tobytes() for attribute in node.attribute}
        assert engines.is_stored({name: values[name] for name in FIELD_NAMES}, engine)
    return engine


@pytest.mark.parametrize(
    ("family", "weights"),
    [
        case if case in SAMPLE else exhaustive_only(*case)
        for case in itertools.product(FAMILIES, ["int8", "int4", "fp16", "fp32"])
    ],
)
def test_each_family_and_weight_format(family, weights, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(build, "_PROGRESS_INTERVAL_S", 0)
    checkpoint = tmp_path / "model"
    if family == "deco":
        deco.save(checkpoint)
    elif family == "qwen3_vl_text":  # transformers has it only with its encoder
        vision.FAMILIES["qwen3_vl"]().save(checkpoint)
    else:
        checkpoints.save(checkpoint, checkpoints.random_model(family))
    export_bundle(str(checkpoint), tmp_path / "bundle", weights)
    with caplog.at_level(logging.INFO, "edgespec"):
        assert_builds(tmp_path / "bundle", tmp_path)
    assert ", step 1 of " in caplog.text


@pytest.mark.exhaustive
def test_smollm2(smol_fp32, tmp_path):
    engine = assert_builds(smol_fp32, tmp_path)
    assert len(engine) < (smol_fp32 / "weights.bin").stat().st_size / 200


@pytest.mark.exhaustive
def test_an_engine_does_not_grow_with_the_weights(tmp_path):
    sizes = {}
    for hidden in (64, 2048):
        model = RandomModel(tmp_path, 8, hidden=hidden).add_attention().add_mlp(4 * hidden).finish()
        engine = engine_from(graph_of(model.graph, model.weights), tmp_path)
        sizes[hidden] = len(engine), model.writer.path.stat().st_size
    assert sizes[2048][1] > 100 * sizes[64][1]
    assert sizes[2048][0] < 1.05 * sizes[64][0]


def _weights_input(graph):
    return next(value for value in graph.input if value.name == graph.node[1].input[3]).type


def _shorten_a_matrix(graph):
    _weights_input(graph).tensor_type.shape.dim[0].dim_value -= 1


def _change_a_type(graph):
    _weights_input(graph).tensor_type.elem_type = TensorProto.FLOAT16


def _rename_an_operator(graph):
    graph.node[1].op_type = "Lineal"


def _mislabel_an_operator(graph):
    graph.node[1].op_type = "Embed"


def _drop_an_input(graph):
    graph.node[1].input.pop()


def _skip_an_operator(graph):
    graph.node[3].input[0] = graph.node[1].output[0]


@pytest.mark.parametrize(
    "damage",
    [
        _shorten_a_matrix,
        _rename_an_operator,
        *map(exhaustive_only, [_change_a_type, _mislabel_an_operator]),
        *map(exhaustive_only, [_drop_an_input, _skip_an_operator]),
    ],
)
def test_a_broken_graph_is_refused(damage, tmp_path):
    model = RandomModel(tmp_path, 8).add_attention().finish()
    graph = graph_of(model.graph, model.weights)
    damage(graph.graph)
    with pytest.raises(
        BackendError, match=r"could not build the engine \(.+\); pass --backend cuda"
    ):
        engine_from(graph, tmp_path)
    assert not (tmp_path / "engine.plan").exists()


def test_a_builder_that_cannot_be_created_gives_tensorrts_reason(
    trt, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(trt, "Builder", engines.failing_factory("CUDA initialization failure"))
    assert builder_process.main(str(tmp_path / "graph.onnx"), str(tmp_path / "engine.plan")) == 1
    assert capsys.readouterr().out == "failure: CUDA initialization failure\n"
