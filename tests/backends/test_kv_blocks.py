import pytest

from edgespec.backends.select import choose_builder
from tests.support import guarantee


@pytest.mark.parametrize("bits", [8, 32])
@pytest.mark.parametrize("backend", ["cpu", "onnxruntime"])
def test_saved_kv_blocks_come_back_exactly(backend, bits, tmp_path):
    opened = guarantee.two_layers(tmp_path, bits).open(choose_builder(backend, 2), 200)
    guarantee.assert_saved_kv_blocks_come_back_exactly(opened)
