"""The operators of Gemma, LFM2 and Qwen3.5 on onnxruntime, against their definitions."""

import numpy as np
import onnx
import pytest

import edgespec
from edgespec.tree import Tree
from edgespec_export import export_bundle
from tests.backends.test_onnxruntime import (
    FLOAT32_ERROR,
    FP16_CACHE_ERROR,
    _cpu_provider,  # noqa: F401
    backend_of,
    worst_error,
    write_build,
)
from tests.support import checkpoints, guarantee, hybrids
from tests.support.graphs import all_logits, random_tokens, random_tree, relative_error
from tests.support.marks import exhaustive_only


@pytest.mark.parametrize("layer", hybrids.LAYERS)
def test_each_layer_matches_its_definition(layer, tmp_path):
    model = hybrids.one_layer(layer, tmp_path, 32)
    assert worst_error(model, 130, (1, 2, 7, 64, 140)) < FLOAT32_ERROR


@pytest.mark.parametrize(("bits", "limit"), [(8, FP16_CACHE_ERROR), (32, FLOAT32_ERROR)])
@pytest.mark.parametrize("name", hybrids.MODELS)
def test_side_paths_and_chunks_that_are_kept_or_not(name, bits, limit, tmp_path):
    model, random = hybrids.MODELS[name](tmp_path, bits), np.random.default_rng(2)
    backend, context = backend_of(model), []
    for rows in (1, 40, 2, 200, 64, 1, 9):
        backend.prefill(random_tokens(random, 3), 3)
        backend.keep([])
        if rows > 64:
            backend.prefill(chunk := random_tokens(random, rows), rows)
            backend.keep(range(rows))
            context += chunk
            continue
        tree = random_tree(random, rows)
        assert relative_error(all_logits(backend, tree), model.reference(context, tree)) < limit
        backend.keep(path := tree.path_to(rows - 1))
        context += [tree.tokens[row] for row in path]
    assert backend.rewind(0) == 0
    assert relative_error(all_logits(backend, tree), model.reference([], tree)) < limit


def test_a_token_that_repeats_costs_delta_net_no_digits(tmp_path):
    model, tree = hybrids.one_layer("DeltaNet", tmp_path, 32), Tree.chain([5] * 64)
    backend = backend_of(model)
    backend.append([5] * 128)
    expected = model.reference([5] * 128, tree)
    assert relative_error(all_logits(backend, tree), expected) < FLOAT32_ERROR


@pytest.mark.parametrize("name", hybrids.MODELS)
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_row_that_is_not_finite_spoils_only_its_descendants(name, poison, tmp_path):
    model = guarantee.poison_token_7(hybrids.MODELS[name](tmp_path, 32), poison)
    backend, tree = backend_of(model), Tree([1, 7, 2, 3, 4], [-1, 0, 0, 1, 2])
    is_spoilt = np.isnan(backend.verify(tree).probabilities[:, 0])
    assert is_spoilt.tolist() == [False, True, False, True, False]
    backend.keep([0, 2, 4])
    expected = model.reference([1, 2, 4], Tree.chain([5]))
    assert relative_error(all_logits(backend, Tree.chain([5])), expected) < FLOAT32_ERROR
    backend.append([7])
    assert np.isnan(backend.verify(Tree.chain([5])).probabilities[0, 0])


@pytest.mark.parametrize("name", hybrids.RECURRENT)
def test_snapshots(name, tmp_path):
    hybrids.assert_snapshots_come_back_exactly(backend_of(hybrids.MODELS[name](tmp_path, 8)))


def test_the_models_hold_only_valid_stock_operators(tmp_path):
    files = write_build(hybrids.like_qwen(tmp_path, 8))
    for name in ("pass.onnx", "advance.onnx"):
        onnx.checker.check_model(files.path(name), full_check=True)


@pytest.mark.parametrize(
    "family",
    [
        "qwen3_5_text",
        "gemma4_text",
        *map(exhaustive_only, ("lfm2", "qwen3_5_moe_text", "gemma3_text")),
    ],
)
def test_a_chat_goes_as_on_the_cpu_backend(family, tmp_path):
    checkpoints.save(tmp_path / "source", checkpoints.random_model(family))
    export_bundle(str(tmp_path / "source"), tmp_path / "bundle", weights="fp32")

    def chat(backend):
        messages = [{"role": "user", "content": "The robot carries the box to the door. " * 8}]
        options = {"backend": backend, "drafter": "racer", "tree_size": 8}
        with edgespec.load(tmp_path / "bundle", **options) as model:
            first = model.generate(messages, max_tokens=20, temperature=0)
            messages += [
                {"role": "assistant", "content": "Yes."},
                {"role": "user", "content": "So?"},
            ]
            second = model.generate(messages, max_tokens=20, temperature=0)
        return first.token_ids, second.token_ids, second.cached_tokens

    ours = chat("onnxruntime")
    assert ours == chat("cpu")
    assert ours[2] > 0
