"""Families that mix kinds of layer: Qwen3.5, Gemma 3 and 4, and LFM2."""

import dataclasses
import json
import re

import numpy as np
import pytest
import safetensors.torch
import torch

import edgespec
from edgespec.bundle.ops import MappedEmbed, TreeDeltaNet
from edgespec.bundle.reader import Bundle
from edgespec.bundle.reference import run_graph
from edgespec.opening import open_tokenizer
from edgespec.text.prompt import PromptEncoder
from edgespec_export import export_bundle, outline_bundle
from edgespec_export.builder import Builder
from edgespec_export.lazy_model import PER_LAYER_TABLE
from edgespec_export.quantise import FLOAT32
from tests.export.test_families import TOKENS, YARN, logits_of, original_logits
from tests.support import checkpoints
from tests.support.marks import exhaustive_only
from tests.support.multimodal import multimodal_form

VARIANTS = {
    "qwen3.5": ("qwen3_5_text", {"tie_word_embeddings": True}),
    "qwen3.5-moe": ("qwen3_5_moe_text", {}),
    "qwen3.5-yarn-with-biases": (
        "qwen3_5_text",
        {"rope_parameters": YARN | {"partial_rotary_factor": 0.5}, "attention_bias": True},
    ),
    "gemma-3": ("gemma3_text", {}),
    # An epsilon that shows whether the projection for the per-layer embeddings was scaled.
    "gemma-4-e2b": ("gemma4_text", {"rms_norm_eps": 0.02}),
    "gemma-4-26b": ("gemma4_text", checkpoints.GEMMA4_26B),
    "gemma-4-12b": ("gemma4_unified_text", {}),
    "lfm2": ("lfm2", {"norm_eps": 0.01}),
    "lfm2-with-biases": (
        "lfm2",
        {"conv_bias": True, "conv_L_cache": 4, "block_auto_adjust_ff_dim": False},
    ),
}


EVERY_EXPERT = {"qwen3.5-moe": {"num_experts_per_tok": 9}, "gemma-4-26b": {"top_k_experts": 9}}


def model_of(variant, **changes):
    family, fields = VARIANTS[variant]
    return checkpoints.random_model(family, **(fields | changes))


def reference_logits(path):
    bundle = Bundle(path)
    return run_graph(bundle.read_graph(), bundle.weights, TOKENS)


def assert_exports_as(folder, model, tmp_path, **options):
    export_bundle(str(folder), tmp_path / "bundle", "fp32", **options)
    assert np.abs(reference_logits(tmp_path / "bundle") - original_logits(model)).max() < 1e-3


def edit_tensors(folder, change):
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in safetensors.torch.load_file(path).items()}
    safetensors.torch.save_file(change(tensors), path)


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_match_transformers(variant, tmp_path):
    model = model_of(variant)
    assert_exports_as(checkpoints.save(tmp_path / "model", model), model, tmp_path)
    assert np.abs(logits_of(tmp_path / "bundle") - original_logits(model)).max() < 1e-3
    manifest = json.loads((tmp_path / "bundle/manifest.json").read_text())
    assert manifest["format_version"] == 3
    assert manifest["sizes"]["max_context"] >= 700


@pytest.mark.parametrize(
    "variant",
    ["qwen3.5", "gemma-3", "gemma-4-e2b", *map(exhaustive_only, ["qwen3.5-moe", "gemma-4-12b"])],
)
def test_a_multimodal_checkpoint_gives_its_language_model(variant, tmp_path):
    whole = multimodal_form(model_of(variant))
    assert_exports_as(checkpoints.save(tmp_path / "model", whole), whole, tmp_path)


_AS_PUBLISHED = {
    "gemma-3": (
        ["rope_parameters", "layer_types", "_sliding_window_pattern"],
        {
            "rope_theta": 1e5,
            "rope_local_base_freq": 1e3,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
            "sliding_window_pattern": 2,
            "cache_implementation": "hybrid",
        },
    ),
    "gemma-4-26b": (
        ["per_layer_config"],
        {
            "global_head_dim": 32,
            "num_global_key_value_heads": 1,
            "use_bidirectional_attention": "vision",
        },
    ),
    "lfm2": (
        ["layer_types", "intermediate_size", "tie_word_embeddings", "rope_parameters"],
        {"full_attn_idxs": [1], "block_ff_dim": 140, "tie_embedding": True, "rope_theta": 1e6}
        | {"block_dim": 72, "conv_dim": 72, "block_use_swiglu": True, "use_pos_enc": True},
    ),
    "qwen3.5": (
        ["layer_types"],
        {"full_attention_interval": 2, "attn_output_gate": True, "output_gate_type": "swish"}
        | {"mlp_only_layers": [], "mamba_ssm_dtype": "float32", "mtp_num_hidden_layers": 1},
    ),
}


@pytest.mark.parametrize("variant", _AS_PUBLISHED)
def test_configs_as_they_are_published(variant, tmp_path, caplog):
    model = model_of(variant)
    folder = checkpoints.save(tmp_path / "model", model)
    removed, added = _AS_PUBLISHED[variant]
    checkpoints.edit_json(folder / "config.json", removed, **added)
    assert_exports_as(folder, model, tmp_path)
    assert not [record for record in caplog.records if record.name.startswith("edgespec")]


@pytest.mark.parametrize(("variant", "count"), [("gemma-4-12b", 1), ("lfm2", 0)])
def test_gemma_gets_the_bos_that_its_tokenizer_leaves_to_the_template(variant, count, tmp_path):
    template = "{{ bos_token }}" + checkpoints.CHATML

    def save_tokenizer(folder):
        checkpoints.save_byte_level_tokenizer(folder, template)
        checkpoints.edit_json(folder / "tokenizer_config.json", bos_token="<|endoftext|>")

    folder = checkpoints.save(tmp_path / "model", model_of(variant), save_tokenizer)
    manifest = export_bundle(str(folder), tmp_path / "bundle", "fp32")
    assert manifest.known_answer.prompt.count(0) == count
    tokenizer = open_tokenizer(Bundle(tmp_path / "bundle"))
    assert tokenizer.encode("Hi") == [0] * count + checkpoints.encode("Hi")
    encoder = PromptEncoder(
        tokenizer, (folder / "chat_template.jinja").read_text(), manifest.special_tokens, 99
    )
    assert encoder.encode("Hi").count(0) == 1


def test_shared_layers_may_store_keys_and_values(tmp_path):
    model = model_of("gemma-4-e2b")
    folder = checkpoints.save(tmp_path / "model", model)
    unused = {f"model.layers.5.self_attn.{n}.weight": torch.ones(3) for n in ("k_proj", "k_norm")}
    edit_tensors(folder, lambda tensors: tensors | unused)
    assert_exports_as(folder, model, tmp_path)


@pytest.mark.parametrize("variant", ["gemma-4-26b", "qwen3.5-moe"])
def test_experts_stacked_or_one_by_one(variant, tmp_path):
    model = model_of(variant)
    if variant == "gemma-4-26b":
        # The router's weights are divided by this gain.
        model.model.layers[0].pre_feedforward_layernorm_2.weight.data[:9] = 0
    folder = checkpoints.save(tmp_path / "model", model)
    stacked = {name: t for name, t in model.state_dict().items() if ".experts." in name}
    apart = {}
    for name, tensor in stacked.items():
        start, _, kind = name.rpartition(".")
        modules = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
        for expert, rows in enumerate(tensor):
            for module, part in zip(modules, rows.chunk(len(modules)), strict=True):
                apart[f"{start}.{expert}.{module}.weight"] = part.clone()
    for form in (stacked, apart):
        edit_tensors(folder, lambda t, f=form: {n: t[n] for n in t if ".experts." not in n} | f)
        assert_exports_as(folder, model, tmp_path)


@pytest.mark.parametrize(
    "variant",
    ["qwen3.5-moe", "gemma-4-26b", "lfm2-with-biases", exhaustive_only("gemma-3")],
)
def test_smoothing_keeps_the_function(variant, tmp_path, monkeypatch):
    """With weights that are smoothed as for int8, and not rounded."""
    monkeypatch.setattr("edgespec_export.quantise.INT8", FLOAT32)
    model = model_of(variant)
    folder = checkpoints.save(tmp_path / "model", model)
    export_bundle(str(folder), tmp_path / "bundle", "int8")
    bundle = Bundle(tmp_path / "bundle")
    graph = dataclasses.replace(bundle.read_graph(), cache_bits=32)
    assert np.abs(run_graph(graph, bundle.weights, TOKENS) - original_logits(model)).max() < 1e-3
    gain = bundle.weights.read(graph.operators[graph.layer_starts[-2]].norm)
    monkeypatch.setattr(Builder, "smooth", lambda *_: None)
    export_bundle(str(folder), tmp_path / "bundle", "int8")
    assert not np.allclose(gain, bundle.weights.read(graph.operators[graph.layer_starts[-2]].norm))


@pytest.mark.parametrize(
    "variant",
    [
        "gemma-4-e2b",
        *map(exhaustive_only, ["qwen3.5", "qwen3.5-moe", "gemma-3", "gemma-4-26b", "lfm2"]),
    ],
)
def test_fewer_bits_lose_more(variant, tmp_path):
    """A random router has near ties, and choosing another expert would outweigh the rounding."""
    model = model_of(variant, **EVERY_EXPERT.get(variant, {}))
    folder, losses = checkpoints.save(tmp_path / "model", model), []
    for weights, bits in [("fp16", None), ("int8", None), ("int4", 6), ("int4", None)]:
        manifest = export_bundle(str(folder), tmp_path / "bundle", weights, bits=bits)
        losses.append(manifest.quality.kl_divergence)
    assert losses == sorted(losses)
    assert losses[1] < 0.01
    graph = Bundle(tmp_path / "bundle").read_graph()
    assert outline_bundle(str(folder), "int4").graph.weight_bytes == graph.weight_bytes
    by_output = {op.output: op for op in graph.operators}
    for op in graph.operators:
        if isinstance(op, TreeDeltaNet):
            assert by_output[op.rates].weight.bits == 32
        if isinstance(op, MappedEmbed):
            assert op.weight.bits == 8


@pytest.mark.parametrize(
    "variant", ["gemma-3", "gemma-4-12b", "qwen3.5-moe", *map(exhaustive_only, ["lfm2", "qwen3.5"])]
)
def test_integers_with_input_scales_are_imported(variant, tmp_path):
    """In ModelOpt's form. The scales could go into a Llama's norms and values."""
    model, parts = model_of(variant), {}
    for name, module in model.model.layers.named_modules(prefix="model.layers"):
        if isinstance(module, torch.nn.Linear):
            weight = module.weight.data
            scales = (weight.abs().amax(1, keepdim=True) / 127).half().float()
            integers = (weight / scales).round()
            inputs = 2.0 ** (torch.arange(module.in_features) % 2)
            weight.copy_(integers * scales * inputs)
            parts[f"{name}.weight"] = integers.to(torch.int8)
            parts |= {f"{name}.weight_scale": scales[:, 0], f"{name}.pre_quant_scale": inputs}
    folder = checkpoints.save(tmp_path / "model", model)
    edit_tensors(folder, lambda tensors: tensors | parts)
    settings = {"quant_method": "modelopt", "quant_algo": "W8A8_SQ_PER_CHANNEL"}
    checkpoints.edit_json(folder / "config.json", quantization_config=settings)
    assert_exports_as(folder, model, tmp_path)
    reports = []
    quality = export_bundle(str(folder), tmp_path / "bundle", report=reports.append).quality
    assert quality.kl_divergence < 0.02
    assert re.search(r"down +int8 +int8 +exact", reports[0])


def test_the_per_layer_table_is_never_whole_as_float32(tmp_path, monkeypatch):
    model = checkpoints.random_model("gemma4_text", hidden_size_per_layer_input=128)
    folder = checkpoints.save(tmp_path / "model", model.to(torch.bfloat16))
    table = model.state_dict()[PER_LAYER_TABLE]
    reserved = []
    monkeypatch.setattr("edgespec_export.export.require_memory", lambda n, *_: reserved.append(n))
    widened, widen = [], torch.Tensor.float
    monkeypatch.setattr(torch.Tensor, "float", lambda t: widened.append(t.shape) or widen(t))
    monkeypatch.setattr("edgespec_export.float_weights._WEIGHTS_AT_A_TIME", 1 << 13)
    export_bundle(str(folder), tmp_path / "bundle")
    assert 1 < max(shape[0] for shape in widened if shape[1:] == table.shape[1:]) < len(table) / 2
    others = (folder / "model.safetensors").stat().st_size - table.nbytes
    assert others < reserved[0] < others + table.nbytes / 2


def test_an_adapter_for_a_multimodal_checkpoint(tmp_path):
    whole = multimodal_form(model_of("qwen3.5"))
    folder, adapter = checkpoints.save(tmp_path / "model", whole), tmp_path / "adapter"
    tensors, modules = {}, dict(whole.named_modules())
    for name in ("linear_attn.in_proj_qkv", "linear_attn.in_proj_a", "q_proj", "attn.qkv"):
        found = next(each for each in modules if each.endswith(name))
        weight = modules[found].weight.data
        a, b = 0.1 * torch.randn(2, weight.shape[1]), torch.randn(len(weight), 2)
        b *= "visual" not in found
        weight += b @ a
        tensors |= {f"base_model.model.{found}.lora_{n}.weight": t for n, t in [("A", a), ("B", b)]}
    adapter.mkdir()
    settings = {"peft_type": "LORA", "r": 2, "lora_alpha": 2}
    (adapter / "adapter_config.json").write_text(json.dumps(settings))
    safetensors.torch.save_file(tensors, adapter / "adapter_model.safetensors")
    assert_exports_as(folder, whole, tmp_path, adapter=str(adapter))
    b += 1
    safetensors.torch.save_file(tensors, adapter / "adapter_model.safetensors")
    with pytest.raises(edgespec.ExportError, match=r"visual.*cannot merge"):
        export_bundle(str(folder), tmp_path / "bundle", adapter=str(adapter))


@pytest.mark.parametrize(
    ("variant", "changes", "named"),
    [
        ("lfm2", {"model_type": "lfm2_moe"}, "'lfm2_moe' has experts with sigmoid routing"),
        ("lfm2", {"model_type": "lfm3"}, "'lfm3' has"),
        ("lfm2", {"model_type": "nemotron_h"}, "Mamba layers"),
        ("lfm2", {"layer_types": ["conv", "sliding_attention", "conv"]}, "layer_types"),
        ("lfm2", {"conv_L_cache": 1}, "conv_L_cache"),
        ("lfm2", {"norm_eps": -1.0}, "sets norm_eps"),
        ("lfm2", {"block_multiple_of": 0}, "block_multiple_of"),
        ("lfm2", {"block_use_swiglu": False}, "block_use_swiglu"),
        ("qwen3.5", {"model_type": "qwen4_exp"}, "indexed attention"),
        ("qwen3.5", {"model_type": "qwen3_5"}, "text_config"),
        ("qwen3.5", {"attn_output_gate": False}, "attn_output_gate"),
        ("qwen3.5", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("qwen3.5", {"linear_key_head_dim": 24}, "linear_key_head_dim"),
        ("qwen3.5", {"linear_value_head_dim": 256}, "linear_value_head_dim"),
        ("qwen3.5", {"linear_num_key_heads": 3}, "linear_num_key_heads"),
        ("qwen3.5", {"architectures": ["Qwen3_5ForTokenClassification"]}, "architectures"),
        ("qwen3.5-moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("qwen3.5-moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("gemma-3", {"model_type": "gemma3n"}, "AltUp"),
        ("gemma-3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma-3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma-3", {"hidden_activation": "silu"}, "hidden_activation"),
        ("gemma-3", {"query_pre_attn_scalar": 0}, "query_pre_attn_scalar"),
        ("gemma-3", {"final_logit_softcapping": 0.0}, "final_logit_softcapping"),
        ("gemma-4-e2b", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma-4-e2b", {"num_kv_shared_layers": 5}, "num_kv_shared_layers"),
        ("gemma-4-e2b", {"vocab_size_per_layer_input": 7}, "vocab_size_per_layer_input"),
        ("gemma-4-e2b", {"per_layer_config": {"1": {"head_dim": 32}}}, "per_layer_config"),
        ("gemma-4-e2b", {"per_layer_config": {"1": {"sliding_window": 9}}}, "per_layer_config"),
        ("gemma-4-e2b", {"rope_parameters": {"rope_theta": 1e4}}, "rope_parameters"),
        ("gemma-4-26b", {"top_k_experts": None}, "top_k_experts"),
        ("gemma-4-12b", {"enable_moe_block": True}, "enable_moe_block"),
    ],
)
def test_a_variant_is_refused_by_name_without_its_weights(variant, changes, named, tmp_path):
    family, fields = VARIANTS[variant]
    checkpoints.config_of(family, **fields).save_pretrained(tmp_path)
    checkpoints.edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(edgespec.ExportError, match=f"{named}.*; "):
        export_bundle(str(tmp_path), tmp_path / "bundle")
