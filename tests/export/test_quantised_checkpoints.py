"""AWQ, GPTQ, compressed-tensors and ModelOpt, against what their own libraries compute."""

import json
import shutil
import subprocess
import sys

import pytest
import torch

from edgespec import ExportError
from edgespec_export import export_bundle
from tests.support import checkpoints, quantisers, sharing, versions
from tests.support.imports import VECTORS, assert_refused, export, read_vector, save_checkpoint
from tests.support.marks import exhaustive_only
from tests.support.targets import REPOSITORY

MATRICES = ("qkv", "out", "gate_up", "down")
DOWN = "model.layers.0.mlp.down_proj"
RESULTS = {
    **{
        name: ["int4 exact"] * 4
        for name in ("gptq", "gptq-2-bit", "gptq-3-bit", "compressed-w4a16")
    },
    **{name: ["int8 exact"] * 4 for name in ("gptq-8-bit", "compressed-w8a16", "compressed-w8a8")},
    "awq": ["int4 rounded"] * 4,
    # Its scales are bf16, which leaves room for most zeros.
    "compressed-w4a16-asymmetric": ["int4 rounded", "int4 exact", "int4 rounded", "int4 rounded"],
    "gptq-act-order": [*["int8 requantised"] * 3, "int4 rounded"],
    "modelopt-awq": ["int4 rounded", "int8 requantised", "int4 rounded", "int4 rounded"],
    "modelopt-int8": ["int8 rounded", "int8 requantised", "int8 rounded", "int8 rounded"],
}


def assert_matches_its_library(name, tmp_path, vectors=VECTORS):
    config, tensors, logits = read_vector(name, vectors)
    folder = save_checkpoint(tmp_path / "model", config, tensors)
    assert export(folder, tmp_path, "fp32").error(logits) < 1e-4
    exported = export(folder, tmp_path)
    expected = RESULTS.get(name, ["int8 requantised"] * 4)
    assert [exported.results[kind] for kind in MATRICES] == expected
    # The embedding and the head are floats that become int8. A second rounding to int4 gives 0.9.
    assert exported.error(logits) < 0.15
    is_int4 = expected[2].startswith("int4")
    assert exported.bundle.manifest.weights == ("int4" if is_int4 else "int8")


@pytest.mark.parametrize("name", quantisers.VARIANTS)
def test_logits_match_the_formats_own_library(name, tmp_path):
    assert_matches_its_library(name, tmp_path)


@pytest.mark.exhaustive
def test_the_libraries_themselves(tmp_path):
    def install(folder):
        pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--upgrade", "--target"]
        subprocess.run([*pip, folder.with_suffix(".partial"), *quantisers.LIBRARIES], check=True)
        # One of them installs its own tests, which would hide ours.
        shutil.rmtree(folder.with_suffix(".partial") / "tests")
        folder.with_suffix(".partial").rename(folder)

    libraries = sharing.made_once(REPOSITORY / "build" / "quantisers", install)
    for name in versions.run_module("tests.support.quantisers", libraries, [], tmp_path):
        assert_matches_its_library(name, tmp_path, vectors=tmp_path)


def edited(name, tmp_path, change=lambda tensors: None, **settings):
    config, tensors, logits = read_vector(name)
    config["quantization_config"] |= settings
    change(tensors)
    return save_checkpoint(tmp_path / "model", config, tensors), logits


def add_one_to_each_zero(tensors):
    for name in tensors:
        if name.endswith("qzeros"):
            tensors[name] += 0x11111111


def test_gptq_v2_stores_the_zero_itself(tmp_path):
    folder, logits = edited("gptq", tmp_path, add_one_to_each_zero, checkpoint_format="gptq_v2")
    assert export(folder, tmp_path, "fp32").error(logits) < 1e-4


def test_autogptq_gives_the_weights_a_name_of_its_own(tmp_path):
    folder, logits = edited("gptq", tmp_path)
    (folder / "model.safetensors").rename(folder / "gptq_model-4bit-64g.safetensors")
    assert export(folder, tmp_path, "fp32").error(logits) < 1e-4


def test_act_order_without_its_order_is_refused(tmp_path):
    def forget(tensors):
        del tensors["model.layers.0.mlp.down_proj.g_idx"]

    folder, _ = edited("gptq", tmp_path, forget, desc_act=True)
    with pytest.raises(ExportError, match="no g_idx"):
        export(folder, tmp_path, "fp32")


def test_an_adapter_for_the_float_model_is_not_merged_into_awq(tmp_path):
    folder, _ = edited("awq", tmp_path)
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "base_model_name_or_path": "a/float"}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    with pytest.raises(ExportError, match="trained on a/float, and does not fit"):
        export_bundle(str(folder), tmp_path / "bundle", adapter=str(tmp_path))


def test_an_ambiguous_zero_is_mentioned_once(tmp_path, caplog):
    def change(tensors):
        for name in (DOWN, "model.layers.0.mlp.up_proj"):
            tensors[f"{name}.qzeros"][0, 0] |= 15

    export(edited("gptq-act-order", tmp_path, change)[0], tmp_path)
    assert caplog.text.count("has a zero point of 0") == 1


def test_act_order_in_compressed_tensors(tmp_path):
    """Shuffling down's inputs and the rows that make them leaves the model as it was."""
    order = torch.randperm(128, generator=torch.Generator().manual_seed(0))

    def change(tensors):
        for part in ("weight_packed", "weight_scale"):
            for name in (f"model.layers.0.mlp.{kind}_proj.{part}" for kind in ("gate", "up")):
                tensors[name] = tensors[name][order]
        values = tensors[f"{DOWN}.weight_packed"].view(torch.uint8)
        tensors[f"{DOWN}.weight_packed"] = values[:, order].contiguous().view(torch.int32)
        tensors[f"{DOWN}.weight_g_idx"] = (order // 32).int()

    folder, logits = edited("compressed-w8a16", tmp_path, change)
    assert export(folder, tmp_path, "fp32").error(logits) < 1e-4
    assert export(folder, tmp_path).results["down"] == "int8 exact"


@pytest.mark.parametrize(
    ("name", "file", "settings"),
    [
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 64, "sym": True}),
        ("modelopt-awq", "hf_quant_config.json", {"quantization": {"quant_algo": "W4A16_AWQ"}}),
    ],
)
def test_settings_in_a_file_of_their_own(name, file, settings, tmp_path):
    folder, logits = edited(name, tmp_path)
    checkpoints.edit_json(folder / "config.json", remove=["quantization_config"])
    (folder / file).write_text(json.dumps(settings))
    assert export(folder, tmp_path, "fp32").error(logits) < 1e-4


@pytest.mark.parametrize(
    ("name", "weights", "result", "warns"),
    [
        ("awq", "int8", "int8 exact", False),
        ("awq", "int4", "int4 rounded", False),
        ("awq", "fp16", "fp16 rounded", False),
        ("gptq-8-bit", "int4", "int4 requantised", True),
    ],
)
def test_an_explicit_format_is_obeyed(name, weights, result, warns, tmp_path, caplog):
    exported = export(edited(name, tmp_path)[0], tmp_path, weights)
    assert exported.bundle.manifest.weights == weights
    assert {exported.results[kind] for kind in MATRICES} == {result}
    assert ("a second time" in caplog.text) == warns


def scheme(**weights):
    return {"config_groups": {"all": {"weights": {"num_bits": 4} | weights}}}


@pytest.mark.parametrize(
    ("name", "settings", "pattern"),
    [
        ("awq", {"quant_method": "bitsandbytes"}, "quant_method.*bitsandbytes"),
        ("awq", {"version": "gemv"}, "version.*gemv"),
        ("awq", {"bits": 3}, "bits to 3"),
        ("awq", {"zero_point": False}, "zero_point"),
        ("gptq", {"checkpoint_format": "marlin"}, "checkpoint_format.*marlin"),
        ("gptq", {"pack_dtype": "int16"}, "pack_dtype"),
        ("gptq", {"rotation": "hadamard"}, "rotation"),
        (
            "compressed-w4a16",
            {"transform_config": {"config_groups": {"u": {}}}},
            "transform_config",
        ),
        ("compressed-w4a16", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        ("compressed-w4a16", scheme() | {"format": "mxfp4-pack-quantized"}, "mxfp4"),
        ("compressed-w4a16", scheme(num_bits=1), "num_bits"),
        ("compressed-w4a16", {"config_groups": ["all"]}, "settings are malformed"),
        ("modelopt-awq", {"quant_algo": "W4A8_AWQ"}, "quant_algo.*W4A8_AWQ"),
    ],
    ids=str,
)
def test_variants_are_refused_by_name_before_the_weights_are_read(
    name, settings, pattern, tmp_path
):
    folder, _ = edited(name, tmp_path, **settings)
    (folder / "model.safetensors").unlink()
    assert_refused(folder, tmp_path, pattern)


@pytest.mark.parametrize(
    ("change", "pattern"),
    [
        (add_one_to_each_zero, "not those of a symmetric checkpoint in the format gptq"),
        (lambda t: t[f"{DOWN}.bias"].fill_(1), f"has a tensor {DOWN}.bias"),
        (lambda t: t.update({f"{DOWN}.outliers": torch.ones(3)}), f"has a tensor {DOWN}.outliers"),
        (lambda t: t.update({f"{DOWN}.weight": torch.ones(64, 128)}), "both quantised and as"),
        (lambda t: t[f"{DOWN}.g_idx"][:5].fill_(1), "g_idx does not give each group 64"),
        (lambda t: t[f"{DOWN}.scales"][0].fill_(torch.nan), f"{DOWN}.weight holds NaN"),
    ],
)
def test_tensors_that_contradict_the_settings(change, pattern, tmp_path):
    assert_refused(edited("gptq", tmp_path, change)[0], tmp_path, pattern)


@pytest.mark.parametrize(
    "name",
    [
        n if n.endswith(("awq", "order", "metric")) else exhaustive_only(n)
        for n in quantisers.VARIANTS
    ],
)
def test_any_damaged_tensor_is_named_or_harmless(name, tmp_path):
    config, tensors, logits = read_vector(name)
    damages = (None, lambda t: t.flatten()[:-1], lambda t: t.repeat(2, 1), lambda t: t.bool())
    for part in (key for key in tensors if key.startswith(DOWN)):
        for damage in damages:
            changed = {key: tensor for key, tensor in tensors.items() if key != part}
            if damage:
                changed[part] = damage(tensors[part]).clone()
            # Without these, the checkpoint is a valid one of another model.
            elif part.endswith(("g_idx", "pre_quant_scale")):
                continue
            folder = save_checkpoint(tmp_path / "model", config, changed)
            try:
                assert export(folder, tmp_path, "fp32").error(logits) < 1e-4, part
            except ExportError as error:
                assert DOWN in str(error)  # noqa: PT017
