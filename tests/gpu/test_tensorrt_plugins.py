"""The tensorrt backend, with each plugin's `enqueue` driven in graph order."""

import contextlib

import numpy as np
import pytest

import edgespec
from edgespec.backends.cuda.device import Device
from edgespec.backends.tensorrt.build import TensorRtBuilder
from tests.support import engines, experts, guarantee
from tests.support.graphs import all_logits, random_tokens, random_tree
from tests.support.marks import exhaustive_only

# A failed build is remembered, so each test has its own cache.
pytestmark = [
    pytest.mark.tensorrt_plugins,
    pytest.mark.usefixtures("interpreted_engines", "fresh_home"),
]


@pytest.mark.parametrize("weights", ["int8", *map(exhaustive_only, ["int4", "fp16", "fp32"])])
def test_the_plugins_give_the_known_answer_and_the_cuda_backends_tokens(bundles, weights):
    tokens = {}
    for backend in ("tensorrt", "cuda"):
        # A build that misses the reference logits raises here.
        with edgespec.load(bundles[weights], backend=backend, tree_size=9) as model:
            result = model.generate("Hello", max_tokens=12, temperature=0)
        tokens[result.backend] = result.token_ids
    assert tokens["tensorrt"] == tokens["cuda"]


def test_the_logits_equal_the_cuda_backends_bit_for_bit(cuda, tmp_path):
    model, random = guarantee.two_layers(tmp_path, 8), np.random.default_rng(0)
    context, tree = random_tokens(random, 120), random_tree(random, 20)
    with contextlib.closing(model.open(TensorRtBuilder(1), 300)) as backend:
        other = cuda(model)
        backend.append(context)
        other.append(context)
        assert all_logits(backend, tree).tobytes() == all_logits(other, tree).tobytes()


def test_no_plugin_runs_inside_a_step(bundle, monkeypatch):
    from edgespec.backends.tensorrt.plugins import Plugin

    with edgespec.load(bundle, backend="tensorrt", tree_size=9) as model:
        monkeypatch.setattr(Plugin, "enqueue", lambda *_: pytest.fail("Python ran"))
        assert model.generate("Hello", max_tokens=8, temperature=0).new_tokens == 8


def test_a_plugin_that_binds_the_wrong_tensor_misses_the_known_answer(bundle, monkeypatch):
    from edgespec.backends.tensorrt import plugins

    launches = plugins.OperatorLaunches
    monkeypatch.setattr(
        plugins, "OperatorLaunches", lambda op, at, *rest: launches(op, at | {"residual": 0}, *rest)
    )
    with pytest.raises(edgespec.BackendError, match=r"tensorrt build .* does not reproduce the"):
        edgespec.load(bundle, backend="tensorrt")


def test_an_error_inside_a_plugin_reaches_the_caller(bundle, monkeypatch):
    launch = Device.launch

    def fail_in_plugins(self, what, stream=None):
        if stream is not None:
            raise edgespec.BackendError("from the plugin")
        launch(self, what)

    monkeypatch.setattr(Device, "launch", fail_in_plugins)
    with pytest.raises(edgespec.BackendError, match="from the plugin"):
        edgespec.load(bundle, backend="tensorrt")


def test_a_copy_of_the_cache_is_never_written(bundle, monkeypatch):
    from edgespec.backends.tensorrt.plugins import Plugin

    enqueue = Plugin.enqueue

    def move_the_cache(self, input_descs, output_descs, inputs, *rest):
        if self.plugin_name == "TreeAttention":
            inputs = [inputs[0], inputs[0], *inputs[2:]]
        enqueue(self, input_descs, output_descs, inputs, *rest)

    monkeypatch.setattr(Plugin, "enqueue", move_the_cache)
    with pytest.raises(edgespec.BackendError, match="gave TreeAttention a copy of its cache"):
        edgespec.load(bundle, backend="tensorrt")


def test_operators_that_run_out_of_turn_are_refused(bundle, monkeypatch):
    execute = engines._Context.execute_async_v3

    def with_the_layers_swapped(self, stream):
        # Both have the same shapes.
        self._plugins[1], self._plugins[6] = self._plugins[6], self._plugins[1]
        return execute(self, stream)

    monkeypatch.setattr(engines._Context, "execute_async_v3", with_the_layers_swapped)
    with pytest.raises(edgespec.BackendError, match="ran Linear out of turn"):
        edgespec.load(bundle, backend="tensorrt")


@pytest.mark.parametrize("variant", ["output", exhaustive_only("output_blockffn_v1")])
def test_the_experts_plugin_gives_the_layer_vector(variant, tmp_path):
    model = experts.layer_vector_model(tmp_path, variant)
    with contextlib.closing(model.open(TensorRtBuilder(1), 16)) as backend:
        experts.assert_gives_the_layer_vector(backend, variant)


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["deco", "granitemoe"])
def test_sparse_models_give_the_known_answer_and_the_same_tokens(sparse_bundles, family):
    experts.assert_all_ways_give_the_same_tokens(sparse_bundles[family], "tensorrt")
