"""With fp32 weights, a bundle computes what transformers does."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import edgespec
import edgespec_export
from edgespec.bundle.reader import Bundle
from edgespec.bundle.reference import run_graph
from edgespec_export import export_bundle
from edgespec_export.builder import Builder
from edgespec_export.config import read_config
from tests.conftest import SMOL
from tests.support import checkpoints
from tests.support.marks import exhaustive_only

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 4.0,
    "original_max_position_embeddings": 256,
}


def longrope(pairs, trained):
    factors = {"short_factor": np.linspace(1, 2, pairs), "long_factor": np.linspace(1.5, 9, pairs)}
    tables = {name: values.tolist() for name, values in factors.items()}
    return {
        "rope_parameters": {"rope_type": "longrope", "rope_theta": 1e4, **tables},
        "original_max_position_embeddings": trained,
    }


PHI_4_MINI = {"hidden_size": 96, "partial_rotary_factor": 0.75, "tie_word_embeddings": True}
VARIANTS = {
    "llama": ("llama", {}),
    "llama-tied-with-biases": (
        "llama",
        {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    ),
    "llama-3": ("llama", {"rope_parameters": LLAMA3 | {"rope_theta": 500.0}, "head_dim": 32}),
    "llama-linear-rope": (
        "llama",
        {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}},
    ),
    "mistral": ("mistral", {"head_dim": 16, "sliding_window": None, "rms_norm_eps": 0.01}),
    "mistral-with-window": ("mistral", {"sliding_window": 140}),
    "qwen3-with-some-windows": (
        "qwen3",
        {"use_sliding_window": True, "sliding_window": 50, "max_window_layers": 1},
    ),
    "qwen2": ("qwen2", {"num_key_value_heads": 6}),
    "qwen3": ("qwen3", {"tie_word_embeddings": True, "num_key_value_heads": 1}),
    "qwen3-yarn": ("qwen3", {"rope_parameters": YARN}),
    "qwen2-yarn-with-settings": (
        "qwen2",
        {
            "rope_parameters": YARN
            | {"beta_fast": 8, "mscale": 2.0, "mscale_all_dim": 0.5, "truncate": False}
        },
    ),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2}),
    "granite-4": ("granitemoehybrid", {"tie_word_embeddings": True}),
    "granite-4-without-rope": ("granitemoehybrid", {"position_embedding_type": "nope"}),
    "phi-3": ("phi3", {"sliding_window": 63}),
    "phi-3.5": ("phi3", longrope(6, trained=320)),
    "phi-4-mini": ("phi3", PHI_4_MINI | longrope(6, trained=320)),
}
TOKENS = np.random.default_rng(0).integers(checkpoints.VOCAB_SIZE, size=300).tolist()


def logits_of(bundle, tokens=TOKENS):
    backend = edgespec.load(bundle, drafter="none")._decoder.backend
    rows = []
    for start in range(0, len(tokens), 15):
        chunk = tokens[start : start + 15]
        backend.prefill(chunk, 0)
        rows += [backend.logits(row) for row in range(len(chunk))]
        backend.keep(range(len(chunk)))
    return np.stack(rows)


def original_logits(model, tokens=TOKENS):
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].numpy()


def assert_exports_as(folder, model, tmp_path):
    export_bundle(str(folder), tmp_path / "bundle", "fp32")
    expected = original_logits(model)
    assert np.abs(logits_of(tmp_path / "bundle") - expected).max() < 1e-3
    bundle = Bundle(tmp_path / "bundle")
    assert np.abs(run_graph(bundle.read_graph(), bundle.weights, TOKENS) - expected).max() < 1e-3


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_match_transformers(variant, tmp_path):
    family, fields = VARIANTS[variant]
    model = checkpoints.random_model(family, **fields)
    assert_exports_as(checkpoints.save(tmp_path / "model", model), model, tmp_path)


def test_yarn_extends_the_context(tmp_path):
    folder = checkpoints.save(tmp_path / "model", checkpoints.random_model(rope_parameters=YARN))
    assert export_bundle(str(folder), tmp_path / "bundle", "fp32").sizes.max_context == 4 * 256


@pytest.mark.parametrize(
    ("family", "rope", "nulls"),
    [("mixtral", YARN, {}), ("llama", LLAMA3, {"partial_rotary_factor": None})],
)
def test_scaled_rope_with_null_fields(family, rope, nulls, tmp_path):
    rope = rope | {"rope_theta": 1e4}
    model = checkpoints.random_model(family, head_dim=12, rope_parameters=dict(rope))
    folder = checkpoints.save(tmp_path / "model", model)
    checkpoints.edit_json(folder / "config.json", head_dim=None, rope_parameters=rope | nulls)
    assert_exports_as(folder, model, tmp_path)


def test_a_trained_length_at_the_top_level(checkpoint, tmp_path, caplog):
    """As in Phi checkpoints that were converted to Llama's layout."""
    folder = shutil.copytree(checkpoint, tmp_path / "model")
    checkpoints.edit_json(folder / "config.json", **longrope(6, trained=64))
    family, config = read_config(folder)
    assert family.blueprint(config, config.vocab_size).max_context == 64
    assert not [record for record in caplog.records if record.name.startswith("edgespec")]


def test_a_bundle_has_one_of_longropes_tables(checkpoint, tmp_path, caplog):
    model = checkpoints.random_model("phi3", **PHI_4_MINI | longrope(6, trained=64))
    folder = checkpoints.save(tmp_path / "model", model)
    # As it is published.
    own_code = {"auto_map": {"AutoModelForCausalLM": "own.Model"}, "interpolate_factor": 1}
    checkpoints.edit_json(folder / "config.json", full_attn_mod=1, lm_head_bias=False, **own_code)
    for long_context, tokens, limit in [(False, TOKENS[:60], 64), (True, TOKENS, 700)]:
        manifest = export_bundle(
            str(folder), tmp_path / "bundle", "fp32", long_context=long_context
        )
        assert manifest.sizes.max_context == limit
        error = logits_of(tmp_path / "bundle", tokens) - original_logits(model, tokens)
        assert np.abs(error).max() < 1e-3
    assert caplog.text.count("of 64 tokens; for up to 700, export with --long-context") == 1
    with pytest.raises(edgespec.ExportError, match="LongRoPE, which this model does not use"):
        export_bundle(str(checkpoint), tmp_path / "bundle", long_context=True)


@pytest.mark.parametrize("variant", ["phi-4-mini", "granite-4"])
def test_smoothing_keeps_the_function_of_fused_matrices(variant, tmp_path, monkeypatch):
    family, fields = VARIANTS[variant]
    model = checkpoints.random_model(family, **fields)
    folder = checkpoints.save(tmp_path / "model", model)
    smoothed = export_bundle(str(folder), tmp_path / "bundle").quality
    monkeypatch.setattr(Builder, "smooth", lambda *_: None)
    plain = export_bundle(str(folder), tmp_path / "bundle").quality
    assert plain.kl_divergence != smoothed.kl_divergence < 1.5 * plain.kl_divergence


@pytest.mark.parametrize(
    ("variant", "changes", "named"),
    [
        ("granite-4", {"layer_types": ["mamba", "attention"]}, "Mamba layers"),
        ("granite-4", {"num_local_experts": 4}, "num_local_experts"),
        ("granite-4", {"shared_intermediate_size": 0}, "shared_intermediate_size"),
        ("granite-4", {"normalization_function": "layernorm"}, "normalization_function"),
        ("phi-3", {"lm_head_bias": True}, "lm_head_bias"),
        ("phi-3", {"rope_parameters": {"partial_rotary_factor": 0.3}}, "partial_rotary_factor"),
        ("phi-3.5", longrope(5, trained=320), "short_factor"),
        ("qwen3-yarn", {"rope_parameters": YARN | {"factor": -1}}, "factor"),
        ("qwen3-yarn", {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.1}}, "llama_4"),
        ("qwen3-yarn", {"rope_parameters": YARN | {"attention_factor": 1e300}}, "attention_factor"),
        ("qwen3-yarn", {"rope_parameters": YARN | {"partial_rotary_factor": 0}}, "partial_rotary"),
        ("qwen3-yarn", {"original_max_position_embeddings": 0}, "original_max_position"),
        ("phi-3", {"rope_parameters": {"partial_rotary_factor": 0}}, "partial_rotary_factor"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers"),
    ],
)
def test_a_variant_is_refused_by_name_without_its_weights(variant, changes, named, tmp_path):
    family, fields = VARIANTS[variant]
    checkpoints.random_model(family, **fields).config.save_pretrained(tmp_path)
    checkpoints.edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(edgespec.ExportError, match=f"{named}.*; "):
        export_bundle(str(tmp_path), tmp_path / "bundle")


def test_a_window_that_no_layer_uses(tmp_path):
    model = checkpoints.random_model("mistral", sliding_window=None)
    folder = checkpoints.save(tmp_path / "model", model)
    changes = {"sliding_window": 16, "layer_types": ["full_attention"] * 2, "return_dict": False}
    checkpoints.edit_json(folder / "config.json", **changes)
    assert_exports_as(folder, model, tmp_path)


def test_sampling_settings_in_an_old_config(checkpoint, tmp_path, caplog):
    folder = shutil.copytree(checkpoint, tmp_path / "model")
    (folder / "generation_config.json").unlink()
    settings = {"do_sample": True, "temperature": 0.7, "min_length": 5, "num_beams": 1}
    checkpoints.edit_json(folder / "config.json", **settings)
    sampling = export_bundle(str(folder), tmp_path / "bundle", drop_unsupported=True).sampling
    assert (sampling.temperature, sampling.top_k) == (0.7, 50)
    (warning,) = (r.getMessage() for r in caplog.records if r.name.startswith("edgespec"))
    assert "sets min_length, which" in warning


@pytest.mark.parametrize(
    ("family", "window", "context", "version"),
    [("mistral", 40, 700, 3), ("mistral", 700, 700, 1), ("llama", 40, 40, 1)],
)
def test_a_window_limits_the_context_only_where_transformers_ignores_it(
    family, window, context, version, tmp_path
):
    model, bundle = checkpoints.random_model(family, sliding_window=window), tmp_path / "bundle"
    export_bundle(str(checkpoints.save(tmp_path / "model", model)), bundle, "fp32")
    assert json.loads((bundle / "manifest.json").read_text())["format_version"] == version
    assert edgespec.load(bundle).context == context
    with pytest.raises(edgespec.OptionError, match=f"is more than this model's {context}"):
        edgespec.load(bundle, context=context + 1)


@pytest.mark.parametrize("type_key", ["rope_type", "type"])
def test_old_config_spellings(type_key, tmp_path):
    model = checkpoints.random_model("llama", **VARIANTS["llama-3"][1], num_key_value_heads=6)
    folder = checkpoints.save(tmp_path / "model", model)
    checkpoints.edit_json(
        folder / "config.json",
        remove=["rope_parameters", "dtype", "num_key_value_heads", "mlp_bias", "attention_bias"],
        rope_theta=500,
        rope_scaling={type_key if key == "rope_type" else key: v for key, v in LLAMA3.items()},
        torch_dtype="bfloat16",
    )
    assert_exports_as(folder, model, tmp_path)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sharded_safetensors_of_narrow_floats(dtype, tmp_path):
    model = checkpoints.random_model()
    frequencies = model.model.rotary_emb.inv_freq.clone()
    folder = checkpoints.save(tmp_path / "model", model.to(dtype), max_shard_size="60kB")
    assert len(list(folder.glob("*.safetensors"))) > 2
    model.float().model.rotary_emb.inv_freq = frequencies
    assert_exports_as(folder, model, tmp_path)


@pytest.mark.parametrize("form", ["single", "legacy", "sharded"])
def test_bin_files_with_a_sentencepiece_tokenizer(form, tmp_path):
    model = checkpoints.random_model(tie_word_embeddings=True)
    folder = checkpoints.save(tmp_path / "model", model, checkpoints.save_sentencepiece_tokenizer)
    (folder / "model.safetensors").unlink()
    tensors = model.state_dict() | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(6)}
    files = {
        name: f"pytorch_model-{index % 2}.bin" if form == "sharded" else "pytorch_model.bin"
        for index, name in enumerate(tensors)
    }
    for file in set(files.values()):
        shard = {name: tensor for name, tensor in tensors.items() if files[name] == file}
        torch.save(shard, folder / file, _use_new_zipfile_serialization=form != "legacy")
    if form == "sharded":
        (folder / "pytorch_model.bin.index.json").write_text("{}")
        checkpoints.edit_json(
            folder / "pytorch_model.bin.index.json", metadata={}, weight_map=files
        )
    assert_exports_as(folder, model, tmp_path)
    assert edgespec.load(tmp_path / "bundle").generate("Hi", max_tokens=3).prompt_tokens > 8


def test_activations_beyond_the_fp16_range(tmp_path):
    model = checkpoints.random_model()
    with torch.no_grad():
        model.model.layers[0].mlp.up_proj.weight *= 2e4
        model.model.layers[0].mlp.down_proj.weight *= 1e2
    hidden = model(torch.tensor([TOKENS]), output_hidden_states=True).hidden_states[1]
    assert hidden.abs().max() > 1e6
    folder, expected = checkpoints.save(tmp_path / "model", model), original_logits(model)
    for weights, tolerance in [("fp16", 0.005), ("int8", 0.1)]:
        export_bundle(str(folder), tmp_path / weights, weights)
        assert (logits_of(tmp_path / weights) - expected).std() < tolerance * expected.std()


def test_smoothing_tames_outlier_channels_and_keeps_the_function(tmp_path, monkeypatch):
    model = checkpoints.random_model(mlp_bias=True)
    expected = original_logits(model)

    def error():
        export_bundle(str(checkpoints.save(tmp_path / "model", model)), tmp_path / "bundle", "int8")
        return (logits_of(tmp_path / "bundle") - expected).std()

    without_outliers = error()
    with torch.no_grad():
        for layer in model.model.layers:
            attention, mlp = layer.self_attn, layer.mlp
            for producers, consumers in [
                (
                    [layer.input_layernorm.weight],
                    [attention.q_proj, attention.k_proj, attention.v_proj],
                ),
                ([layer.post_attention_layernorm.weight], [mlp.gate_proj, mlp.up_proj]),
                ([mlp.up_proj.weight, mlp.up_proj.bias], [mlp.down_proj]),
            ]:
                for producer in producers:
                    producer[::16] *= 30
                for consumer in consumers:
                    consumer.weight[:, ::16] /= 30
    assert error() < 1.1 * without_outliers
    monkeypatch.setattr(Builder, "smooth", lambda *_: None)
    assert error() > 3 * without_outliers


def test_the_reported_cost_of_quantisation(checkpoint, bundles):
    quality = {name: Bundle(path).manifest.quality for name, path in bundles.items()}
    kl = [quality[name].kl_divergence for name in ("fp32", "fp16", "int8", "int4")]
    assert kl == sorted(kl)
    assert quality["fp32"].top1_agreement == 1 > quality["int4"].top1_agreement

    # The same figure, from the native kernels and the text after that which export compared.
    # Random tokens would not do, since int4 is fitted to text.
    text = (Path(edgespec_export.__file__).parent / "texts/comparison.txt").read_text("utf-8")
    tokens = checkpoints.encode(text)[quality["int4"].tokens :][:300]
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint)
    both = original_logits(model, tokens), logits_of(bundles["int4"], tokens)
    p, q = (torch.tensor(x).log_softmax(-1) for x in both)
    assert float((p.exp() * (p - q)).sum(-1).mean()) == pytest.approx(kl[-1], rel=0.3)


def test_sampling_defaults_and_end_ids_come_from_the_generation_config(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint, tmp_path / "model")
    settings = {"temperature": 0.6, "top_p": 0.95, "top_k": 20, "repetition_penalty": 1.1}
    path = folder / "generation_config.json"
    checkpoints.edit_json(path, do_sample=True, eos_token_id=[0, 9], **settings)
    assert export_bundle(str(folder), tmp_path / "bundle").end_ids == [0, 2, 9]
    model = edgespec.load(tmp_path / "bundle")
    by_default, stated = (model.generate("Hi", seed=1, max_tokens=30, **s) for s in ({}, settings))
    assert by_default.text == stated.text != model.generate("Hi", temperature=0, max_tokens=30).text


@pytest.mark.parametrize(
    ("prompt", "options"),
    [
        exhaustive_only("Explain what a servo motor does.", {}),
        ("What is the capital of France?", {}),
        exhaustive_only(
            "Count from one to twenty in German: eins, zwei", {"repetition_penalty": 1.3}
        ),
    ],
)
def test_greedy_text_equals_transformers_on_a_real_model(smol_fp32, prompt, options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    original = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    messages = [{"role": "user", "content": prompt}]
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    output = original.generate(**inputs, max_new_tokens=100, do_sample=False, **options)
    expected = output[0, inputs["input_ids"].shape[1] :].tolist()
    for drafter in ("none", "racer"):
        with edgespec.load(smol_fp32, drafter=drafter, tree_size=8) as model:
            result = model.generate(prompt, max_tokens=100, **options)
        assert result.text == tokenizer.decode(expected, skip_special_tokens=True)
        assert result.token_ids + [2] * (result.finish_reason == "stop") == expected


@pytest.mark.exhaustive
def test_granite_4_answers_and_calls_tools_as_in_transformers(tmp_path):
    name = "ibm-granite/granite-4.0-350m"
    export_bundle(name, tmp_path / "bundle", "fp32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    original = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    weather = {"name": "get_weather", "description": "The weather now.", "parameters": city}
    for prompt, tools in [
        ("Explain what a servo motor does.", None),
        ("What is the weather in Oslo?", [{"type": "function", "function": weather}]),
    ]:
        messages = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(
            messages, tools=tools, add_generation_prompt=True, return_tensors="pt"
        )
        output = original.generate(**inputs, max_new_tokens=60, do_sample=False)
        expected = output[0, inputs["input_ids"].shape[1] :].tolist()
        with edgespec.load(tmp_path / "bundle", tree_size=4) as model:
            result = model.generate(messages, tools=tools, max_tokens=60)
        assert result.prompt_tokens == inputs["input_ids"].shape[1]
        assert result.token_ids == [token for token in expected if token != tokenizer.eos_token_id]
    assert [(c.name, json.loads(c.arguments)) for c in result.tool_calls] == [
        ("get_weather", {"city": "Oslo"})
    ]
