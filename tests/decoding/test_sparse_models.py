"""Whole sparse models: the same tokens however they are computed, and the share of experts."""

import json

import pytest

import edgespec
from edgespec.backends.cpu.backend import CpuBackend
from edgespec.decoding import row_costs
from edgespec.device import records
from edgespec.storage.paths import cache_home
from edgespec_export import export_bundle
from tests.support import deco, experts


@pytest.mark.other_isas_only_with(family=["deco"])
@pytest.mark.parametrize("family", ["deco", "granitemoe"])
def test_sparse_equals_dense_and_speculative_equals_plain(sparse_bundles, family, isa):
    experts.assert_all_ways_give_the_same_tokens(sparse_bundles[family], "cpu")


@pytest.mark.parametrize("backend", ["cpu", "onnxruntime"])
@pytest.mark.parametrize("changes", [{}, deco.V1], ids=["deco", "v1"])
def test_greedy_tokens_are_those_of_the_definition(backend, changes, tmp_path):
    folder = deco.save(tmp_path / "model", **changes)
    export_bundle(str(folder), tmp_path / "bundle", "fp32")
    with edgespec.load(tmp_path / "bundle", backend=backend, tree_size=6) as model:
        result = model.generate("The robot", raw=True, max_tokens=24, temperature=0)
        history = model._decoder.current.history
    expected = deco.logits(folder, history).argmax(axis=1)[result.prompt_tokens - 1 : -1]
    assert result.token_ids == expected.tolist()
    assert result.new_tokens == 24


@pytest.mark.usefixtures("fresh_home")
def test_the_share_is_printed_and_recorded(command, sparse_bundles, bundle):
    def share(path, *flags):
        done = command("run", path, "Hi", "--json", "--max-tokens", 9, *flags)
        return json.loads(done.stdout)["expert_share"]

    shares = [
        share(sparse_bundles["granitemoe"], "--drafter", "none"),
        share(sparse_bundles["granitemoe"], "--dense-experts"),
        share(bundle, "--dense-experts"),
    ]
    assert shares == [pytest.approx(3 / 7), 1, None]
    stored, skipped = records.read_records(records.records_path())
    assert ([record.expert_share for record in stored], skipped) == (shares, 0)


def test_taking_the_cache_back_does_not_count_as_reading_experts(sparse_bundles):
    with edgespec.load(sparse_bundles["granitemoe"], drafter="none") as model:
        stream = model.stream("one two three four", raw=True, max_tokens=6)
        next(stream)
        model.generate("Another question", raw=True, max_tokens=1)
        assert list(stream)[-1].result.expert_share == pytest.approx(3 / 7)


def test_dense_experts_takes_only_a_truth_value(bundle):
    with pytest.raises(edgespec.OptionError, match="give True or False"):
        edgespec.load(bundle, dense_experts="no")


@pytest.mark.usefixtures("fresh_home")
def test_row_costs_follow_the_experts_that_real_rows_choose(sparse_bundles, monkeypatch):
    def experts_as_time(backend, tree):
        CpuBackend.verify(backend, tree)
        return float(backend.experts_read())

    monkeypatch.setattr(row_costs, "time_step", experts_as_time)
    stored = {}
    for dense in (True, False):
        edgespec.load(sparse_bundles["granitemoe"], dense_experts=dense).close()
        stored |= {path: json.loads(path.read_text()) for path in cache_home().rglob("measured-*")}
    dense, sparse = stored.values()
    assert set(dense) == {1}
    assert sparse == sorted(sparse)
    assert 1 == sparse[0] < sparse[1] < sparse[-1] <= 7 / 3


@pytest.mark.parametrize("context", [2, 3, 9])
def test_rows_are_measured_within_a_tiny_context(sparse_bundles, context, fresh_home):
    with edgespec.load(sparse_bundles["deco"], context=context) as model:
        assert model.context == context
