"""Each family and each way of pooling against transformers, and what export refuses."""

import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch

import edgespec
from edgespec_export import export_embedding_bundle
from edgespec_export.embeddings import export
from tests.support.checkpoints import edit_json
from tests.support.commands import assert_one_sentence
from tests.support.embeddings import TEXTS, WIDTH, mean_vectors, rows_of, save_model
from tests.support.marks import exhaustive_only


def vectors_of(folder, texts=TEXTS):
    export_embedding_bundle(str(folder), folder.with_name("bundle"), "fp32")
    with edgespec.load_embedder(folder.with_name("bundle")) as embedder:
        return embedder.embed(texts, truncate=True)


@pytest.mark.parametrize(
    "family", ["bert", "xlm-roberta", "distilbert", *map(exhaustive_only, ["roberta", "camembert"])]
)
def test_a_family_equals_transformers(tmp_path, family):
    folder, texts = save_model(tmp_path / "model", family), [*TEXTS, "long " * 30]
    np.testing.assert_allclose(vectors_of(folder, texts), mean_vectors(folder, texts), atol=1e-5)


def test_every_pooling_mode_in_the_order_of_the_old_keys(tmp_path):
    keys = ["lasttoken", "weightedmean_tokens", "mean_sqrt_len_tokens", "mean_tokens"]
    pooling = {f"pooling_mode_{key}": True for key in [*keys, "max_tokens", "cls_token"]}
    folder, expected = save_model(tmp_path / "model", pooling=pooling, normalise=False), []
    for x in rows_of(folder, TEXTS):
        ramp = torch.arange(1.0, len(x) + 1)
        sums = x.sum(0) / len(x) ** 0.5, ramp @ x / ramp.sum()
        expected.append(torch.cat([x[0], x.amax(0), x.mean(0), *sums, x[-1]]))
    np.testing.assert_allclose(vectors_of(folder), torch.stack(expected), atol=1e-4)


def test_a_dense_layer_a_default_prompt_and_fewer_dimensions(tmp_path):
    settings = {"prompts": {"a": "is: "}, "default_prompt_name": "a", "truncate_dim": 8}
    pooling = {"pooling_mode": ["mean", "cls"]}
    folder = save_model(tmp_path / "model", "bert", pooling, 2 * WIDTH, False, **settings)
    rows = rows_of(folder, [f"is: {text}" for text in TEXTS])
    pooled = torch.stack([torch.cat([x.mean(0), x[0]]) for x in rows])
    dense = safetensors.torch.load_file(folder / "2_Dense/model.safetensors")
    expected = (pooled @ dense["linear.weight"].T + dense["linear.bias"]).tanh()[:, :8]
    np.testing.assert_allclose(vectors_of(folder), expected, atol=1e-5)


@pytest.mark.parametrize(("bar", "weights"), [(0.9, "int8"), (0.9999999, "fp16")])
def test_the_default_is_int8_only_if_it_keeps_the_vectors(
    source, tmp_path, monkeypatch, bar, weights
):
    monkeypatch.setattr(export, "_DEFAULT_COSINE", bar)
    assert export_embedding_bundle(str(source), tmp_path / "b").weights == weights
    assert json.loads((tmp_path / "b/encoder.json").read_text())["weights"] == weights


@pytest.mark.parametrize(
    ("file", "changes", "words"),
    [
        ("config.json", {"model_type": "nomic_bert"}, "of type nomic_bert"),
        ("config.json", {"position_embedding_type": "alibi"}, "position_embedding_type"),
        ("config.json", {"is_decoder": True}, "is_decoder"),
        ("config.json", {"hidden_act": "mish"}, "activation is mish"),
        ("config.json", {"num_hidden_layers": 3}, "lacks the tensor encoder.layer.2"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "pooling_mode"),
        ("1_Pooling/config.json", {"include_prompt": False}, "include_prompt"),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "SparseEncoder"),
        ("config_sentence_transformers.json", {"default_prompt_name": "b"}, "default prompt"),
        ("sentence_bert_config.json", {"max_seq_length": "many"}, "max_seq_length"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(source, tmp_path, file, changes, words):
    folder = shutil.copytree(source, tmp_path / "model")
    edit_json(folder / file, **changes)
    with pytest.raises(edgespec.ExportError, match=words):
        export_embedding_bundle(str(folder), tmp_path / "bundle")
    assert not (tmp_path / "bundle").exists()


@pytest.mark.parametrize(
    ("changes", "words"),
    [({"type": "own_code.Pooling"}, "custom own_code.Pooling"), ({"path": "../x"}, "outside")],
)
def test_a_foreign_module_is_refused(source, tmp_path, changes, words):
    folder = shutil.copytree(source, tmp_path / "model")
    modules = json.loads((folder / "modules.json").read_text())
    modules[1] |= changes
    (folder / "modules.json").write_text(json.dumps(modules))
    with pytest.raises(edgespec.ExportError, match=words):
        export_embedding_bundle(str(folder), tmp_path / "bundle")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_editors_save_them(source, tmp_path, encoding):
    folder = shutil.copytree(source, tmp_path / "model")
    for name in ("modules.json", "1_Pooling/config.json", "sentence_bert_config.json"):
        text = json.dumps(json.loads((folder / name).read_text()), indent=1)
        (folder / name).write_text(text, encoding, newline="\r\n")
    np.testing.assert_allclose(vectors_of(folder), mean_vectors(source, TEXTS), atol=1e-5)


def test_the_commands_know_an_embedding_bundle(command, source, bundle, fresh_home):
    output = fresh_home / "vectors"
    assert "32 dimensions, up to 38 tokens" in command("export", source, "-o", output).stdout
    assert "32 dimensions, by mean, normalised" in command("info", output).stdout
    report = json.loads(command("info", output, "--json").stdout)
    assert (report["prompts"], report["default_prompt"]) == ({"query": "where: "}, None)
    assert "reproduces" in command("build", output).stdout
    assert source.name in command("cache", "list").stdout
    assert command("cache", "clean", output).returncode == 0
    assert not list((fresh_home / "cache/edgespec/builds").iterdir())

    assert_one_sentence(command("run", output, "Hi"), "is an embedding bundle")
    assert_one_sentence(command("run", source, "Hi"), "is an embedding model")
    assert_one_sentence(command("info", output, "--context=64"), "--context")
    assert_one_sentence(command("export", source, "-o", output, "--weights=int4"), "int4")
    assert_one_sentence(command("export", source, "-o", output, "--long-context"), "--long-")
    assert_one_sentence(command("export", source, "-o", bundle), "is a bundle, which would be lost")


def test_a_checkpoint_is_exported_once_and_again_when_its_pooling_changes(
    command, source, fresh_home
):
    folder = shutil.copytree(source, fresh_home / "model")
    first = edgespec.load_embedder(folder).embed("exit")
    (manifest,) = fresh_home.glob("cache/edgespec/bundles/*/manifest.json")
    written = manifest.stat().st_mtime_ns
    with pytest.raises(edgespec.BundleError, match="is an embedding bundle"):
        edgespec.load(folder)
    assert command("cache", "clean").returncode == 0
    assert np.array_equal(edgespec.load_embedder(folder).embed("exit"), first)
    assert manifest.stat().st_mtime_ns == written
    edit_json(folder / "1_Pooling/config.json", pooling_mode="cls")
    assert not np.allclose(edgespec.load_embedder(folder).embed("exit"), first, atol=0.01)
