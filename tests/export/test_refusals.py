import os
import shutil

import pytest
import safetensors.torch
import torch

from edgespec import ExportError, ResourceError
from edgespec.device import host
from edgespec_export import export_bundle
from edgespec_export.builder import Builder
from tests.support.checkpoints import edit_json


@pytest.fixture
def folder(checkpoint, tmp_path):
    return shutil.copytree(checkpoint, tmp_path / "model")


def assert_refused(folder, pattern, weights="int8", error=ExportError):
    with pytest.raises(error, match=pattern) as caught:
        export_bundle(str(folder), folder.parent / "bundle", weights)
    assert "; " in str(caught.value)
    assert "\n" not in str(caught.value)
    assert [path.name for path in folder.parent.iterdir()] == [folder.name]


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "gpt2"}, "'gpt2' is not supported.*llama, mistral, mixtral, phi3, qwen2"),
        ({"model_type": None}, "model_type"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "architectures"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quant_method.*hqq"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"attn_logit_softcapping": 30.0}, "attn_logit_softcapping"),
        ({"no_rope_layers": [1, 0]}, "no_rope_layers"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "rope_scaling.*dynamic"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8.0}}, "freq_factor"),
        ({"rope_parameters": {"rope_theta": 1e4, "mrope_section": [2, 4]}}, "mrope_section"),
        ({"rope_parameters": {"rope_theta": -1}}, "rope_theta"),
        ({"rope_scaling": {"type": ["linear"]}}, "rope_type|not valid"),
        ({"layer_types": ["linear_attention"] * 2}, "layer_types"),
        ({"auto_map": {"AutoModelForCausalLM": "own.Model"}, "mup_width": 3}, "mup_width"),
        ({"num_key_value_heads": 4}, "num_key_value_heads"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"head_dim": 13}, "head_dim"),
        ({"hidden_size": "72"}, "hidden_size"),
        ({"rms_norm_eps": "small"}, "rms_norm_eps"),
        ({"intermediate_size": 128}, "intermediate_size"),
        ({"vocab_size": 500}, "vocab_size"),
        ({"num_hidden_layers": 3}, "no tensor model.layers.2"),
        ({"num_hidden_layers": 1}, "a tensor model.layers.1"),
        ({"attention_bias": True}, "q_proj.bias"),
    ],
    ids=str,
)
def test_config_fields_are_refused_by_name(folder, changes, named):
    edit_json(folder / "config.json", **changes)
    assert_refused(folder, named)


@pytest.mark.parametrize("setting", [{"temperature": float("inf")}, {"top_k": False}, {"top_p": 7}])
def test_impossible_sampling_defaults(folder, setting):
    edit_json(folder / "generation_config.json", do_sample=True, **setting)
    assert_refused(folder, next(iter(setting)))


def test_a_field_that_nothing_reads_is_mentioned(folder, caplog):
    edit_json(folder / "config.json", trained_on="a Tuesday", unsloth_version="1")
    export_bundle(str(folder), folder.parent / "bundle")
    assert "uses: trained_on." in caplog.text


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_missing_file_is_named(folder, name):
    (folder / name).unlink()
    assert_refused(folder, name)


@pytest.mark.parametrize(
    "name",
    [
        "config.json",
        "generation_config.json",
        "model.safetensors",
        "tokenizer.json",
        "tokenizer_config.json",
    ],
)
def test_a_damaged_file_is_named(folder, name):
    os.truncate(folder / name, (folder / name).stat().st_size // 2)
    assert_refused(folder, f"{name} is damaged")


def test_a_missing_shard_is_named(folder):
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "2.safetensors"}}')
    assert_refused(folder, "2.safetensors is missing")


def test_code_in_a_checkpoint_is_never_run(folder):
    marker = folder / "ran"

    class Code:
        def __reduce__(self):
            return os.mkdir, (str(marker),)

    (folder / "own.py").write_text(f"import os; os.mkdir({str(marker)!r})")
    edit_json(folder / "config.json", auto_map={"AutoModelForCausalLM": "own.Model"})
    edit_json(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": [None, "own.Text"]})
    export_bundle(str(folder), folder / "bundle")
    (folder / "model.safetensors").unlink()
    torch.save({"weight": Code()}, folder / "pytorch_model.bin")
    assert_refused(folder, "holds code")
    assert not marker.exists()


@pytest.mark.parametrize(
    ("change", "weights", "pattern"),
    [
        (lambda t: t.index_fill(0, torch.tensor(3), torch.nan), "int8", "NaN"),
        (lambda t: t.to(torch.int8), "int8", "already quantised"),
        (lambda t: t * 1e6, "fp16", "too large for fp16"),
        (lambda t: t * 1e9, "int8", "too large for int8"),
    ],
)
def test_impossible_weights_are_named(folder, change, weights, pattern):
    path, name = folder / "model.safetensors", "model.layers.1.mlp.up_proj.weight"
    tensors = {k: v.clone() for k, v in safetensors.torch.load_file(path).items()}
    safetensors.torch.save_file(tensors | {name: change(tensors[name])}, path)
    assert_refused(folder, f"{name}.*{pattern}", weights)


def test_a_misread_model_fails_the_comparison(folder, monkeypatch):
    constant = Builder.constant
    monkeypatch.setattr(Builder, "constant", lambda self, name, x: constant(self, name, x * 1.1))
    assert_refused(folder, "disagrees with transformers", "fp32")


def test_the_memory_check_counts_calibration(folder, monkeypatch):
    monkeypatch.setattr(host, "available_memory", lambda: 1_500_000)
    assert_refused(folder, "is available", "int4", ResourceError)
    export_bundle(str(folder), folder.parent / "bundle", "int8")


def test_too_little_memory_or_disk(folder, monkeypatch):
    usage = shutil.disk_usage(folder)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert_refused(folder, "1 kB free", error=ResourceError)
    monkeypatch.setattr(host, "available_memory", lambda: 1000)
    assert_refused(folder, "only 1 kB is available", error=ResourceError)
