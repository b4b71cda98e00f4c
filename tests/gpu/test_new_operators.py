"""On a GPU, a new operator needs its launches and a row of the table, and nothing else."""

import pytest

from edgespec.backends.cuda.build import CudaBuilder
from edgespec.backends.cuda.linear_launches import linear_launch
from edgespec.backends.cuda.memory import MemoryPlan
from edgespec.backends.cuda.operators import GPU_OPERATORS, GpuOperator
from edgespec.backends.cuda.packing import plan_of
from edgespec.backends.cuda.tuning import Tuning
from edgespec.backends.tensorrt.build import TensorRtBuilder
from edgespec.backends.tensorrt.engine_graph import engine_graph
from edgespec.errors import BackendError
from edgespec.selftest.compare import compare
from tests.support.kernel_variants import ORIN
from tests.support.new_operators import Blend, Project, with_blend, with_project


def project_launches(here):
    yield from here.prepare_rows()
    results = {"output": here.at.output, "consumer": here.consumer()}
    yield linear_launch(here, "table", here.records(), **results)


@pytest.mark.usefixtures("cuda", "trt")
@pytest.mark.parametrize("builder", [CudaBuilder, TensorRtBuilder])
def test_a_backend_refuses_it_by_name(builder, tmp_path, monkeypatch):
    with pytest.raises(BackendError, match=f"The {builder.name} backend lacks the operator Blend"):
        with_blend(tmp_path, monkeypatch).open(builder(1), 8)


def test_with_a_row_of_the_table_it_runs(cuda, tmp_path, monkeypatch):
    monkeypatch.setitem(GPU_OPERATORS, Project, GpuOperator(project_launches, intake=("table",)))
    model = with_project(tmp_path, monkeypatch)
    assert compare(cuda(model), model, (1, 9)).worst < 3e-3


def test_its_cache_gets_memory_and_a_tensorrt_input(tmp_path, monkeypatch):
    entry = GpuOperator(lambda here: iter(()), cache_bytes=lambda op, *_: 4 * op.taps * 45)
    monkeypatch.setitem(GPU_OPERATORS, Blend, entry)
    plan = plan_of(with_blend(tmp_path, monkeypatch).graph)
    needs = MemoryPlan.of(plan, ORIN, 8, [Tuning.default(ORIN, has_experts=False)])
    assert needs.cache_bytes[1:] == [540]
    node, gain = engine_graph(plan).graph.node[-2], f"weights_at_{plan.operators[-2].gain.offset}"
    assert node.op_type == "Blend"
    assert node.input == ["value_0", "value_3", "cache_1", "step", "scratch", gain]
