"""Weights as other quantisers write them, on the CPU and in onnxruntime."""

import pytest

from edgespec.backends.cpu.build import CpuBuilder
from edgespec.backends.onnxruntime.build import OnnxRuntimeBuilder
from edgespec.selftest.compare import compare
from tests.support import formats
from tests.support.formats import EXPERTS, INTEGER_FORMATS

ROWS = (1, 7, 9)
# Activations rounded to int8 pass through five products or more.
CPU_ERROR = 0.04


@pytest.mark.other_isas_only_with(routing=["top-k"], group_size=[128])
@pytest.mark.parametrize("routing", EXPERTS)
@pytest.mark.parametrize(("bits", "group_size"), INTEGER_FORMATS)
def test_each_format_on_the_cpu(isa, bits, group_size, routing, tmp_path):
    model = formats.every_matrix(tmp_path, [(bits, group_size)], routing)
    found = compare(model.backend(isa, threads=2), model, ROWS)
    assert found.worst < CPU_ERROR, found.errors
    assert found.uneven == []


@pytest.mark.other_isas_only_with(seed=[0])
@pytest.mark.parametrize("seed", range(4))
def test_mixed_formats_on_the_cpu(isa, seed, tmp_path):
    model = formats.mixed(tmp_path, seed)
    found = compare(model.backend(isa, threads=2), model, ROWS, context_length=5)
    assert found.worst < CPU_ERROR, found.errors
    assert found.uneven == []


@pytest.mark.parametrize("routing", EXPERTS)
@pytest.mark.parametrize(("bits", "group_size"), INTEGER_FORMATS)
def test_each_format_in_onnxruntime(bits, group_size, routing, tmp_path):
    model = formats.every_matrix(tmp_path, [(bits, group_size)], routing)
    assert compare(model.open(OnnxRuntimeBuilder(1), 16), model, ROWS).worst < 1e-5


@pytest.mark.parametrize("builder", [CpuBuilder, OnnxRuntimeBuilder])
@pytest.mark.parametrize("seed", range(4))
def test_a_mixed_model_passes_the_check_of_a_build(builder, seed, tmp_path):
    formats.assert_passes_the_check_of_a_build(formats.mixed(tmp_path, seed), builder(1))
