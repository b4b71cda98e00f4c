"""DECO against its definition, and Granite and the top-k mixtures against transformers."""

import shutil

import numpy as np
import pytest
import torch

import edgespec
from edgespec.bundle.ops import SparseExperts
from edgespec.bundle.reader import Bundle
from edgespec.bundle.reference import run_graph
from edgespec.errors import ExportError
from edgespec_export import export_bundle
from edgespec_export.finding import find_model
from edgespec_export.lazy_model import widening_bytes
from tests.support import checkpoints, deco
from tests.support.graphs import relative_error

TOKENS = np.random.default_rng(0).integers(3, 400, 40).tolist()


def exported_logits(folder, weights="fp32"):
    export_bundle(str(folder), folder.with_name(weights), weights)
    bundle = Bundle(folder.with_name(weights))
    return run_graph(bundle.read_graph(), bundle.weights, TOKENS)


def transformers_logits(model):
    with torch.no_grad():
        return model(torch.tensor([TOKENS])).logits[0].numpy()


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("granite", {"tie_word_embeddings": True}),
        ("granite", {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.5}),
        ("granitemoe", {"tie_word_embeddings": True}),
        ("granitemoe", {"num_experts_per_tok": 7}),
        ("mixtral", {}),
        ("mixtral", {"num_experts_per_tok": 1, "router_jitter_noise": 0.1}),
        ("qwen3_moe", {"norm_topk_prob": True, "mlp_only_layers": [1]}),
        ("qwen3_moe", {"norm_topk_prob": False, "decoder_sparse_step": 2}),
    ],
    ids=str,
)
@pytest.mark.parametrize("as_published", [True, False])
def test_top_k_mixtures_and_granite_match_transformers(family, fields, as_published, tmp_path):
    model = checkpoints.random_model(family, **fields)
    folder = checkpoints.save(tmp_path / "model", model, save_original_format=as_published)
    assert relative_error(exported_logits(folder), transformers_logits(model)) < 2e-5


@pytest.mark.parametrize(
    "changes",
    [
        {},
        deco.V1,
        {"router_norm_type": "null", "expert_act_func": "norm_silu_nomean"},
        {"router_norm_scalar": True, "expert_act_func": "norm_silu_norms"},
        {"router_norm_fixed": True, "router_norm_init_var": 0.7, "norm_epsilon": 0.01},
        {"expert_not_gated": False, "moe_layer_freq": [1, 0, 1]},
        {"moe_shared_expert_intermediate_size": None},
    ],
    ids=str,
)
def test_deco_matches_its_definition(changes, tmp_path):
    folder = deco.save(tmp_path / "model", **changes)
    assert relative_error(exported_logits(folder), deco.logits(folder, TOKENS)) < 2e-5


@pytest.fixture(scope="module")
def saved_deco(tmp_path_factory):
    return deco.save(tmp_path_factory.mktemp("deco") / "model")


@pytest.fixture
def deco_copy(saved_deco, tmp_path):
    return shutil.copytree(saved_deco, tmp_path / "model")


def test_the_template_and_its_code_are_ignored(deco_copy):
    (deco_copy / "modeling_minicpm.py").write_text("raise SystemExit('the code ran')")
    template = {
        "model_type": "minicpm",
        "architectures": ["MiniCPMForCausalLM"],
        "auto_map": {"AutoModelForCausalLM": "modeling_minicpm.MiniCPMForCausalLM"},
        "num_hidden_layers": 32,
        "intermediate_size": 16384,
        "kv_channels": 12,
        "scale_emb": 12,
        "scale_depth": 1.4,
        "dim_model_base": 256,
    }
    checkpoints.edit_json(deco_copy / "config.json", **template)
    assert relative_error(exported_logits(deco_copy), deco.logits(deco_copy, TOKENS)) < 2e-5
    assert Bundle(deco_copy.with_name("fp32")).manifest.source.family == "deco"


@pytest.mark.parametrize(("weights", "limit"), [("fp16", 0.002), ("int8", 0.02), ("int4", 0.2)])
def test_quantised_deco_keeps_its_router_and_a_consistent_mean(deco_copy, weights, limit):
    assert (
        relative_error(exported_logits(deco_copy, weights), deco.logits(deco_copy, TOKENS)) < limit
    )
    bundle = Bundle(deco_copy.with_name(weights))
    op = next(op for op in bundle.read_graph().operators if isinstance(op, SparseExperts))
    assert op.router.bits == 32
    router, up = map(bundle.weights.dequantise, (op.router, op.up))
    np.testing.assert_allclose(router[-1], up.mean(axis=0), atol=1e-7)


@pytest.mark.parametrize("weights", ["int8", "int4", "fp16"])
@pytest.mark.parametrize("family", ["granitemoe", "mixtral", "qwen3_moe"])
def test_a_near_tie_between_experts_is_not_mistaken_for_nonsense(family, weights, tmp_path):
    folder = checkpoints.save(tmp_path / "model", checkpoints.random_model(family))
    manifest = export_bundle(str(folder), tmp_path / "bundle", weights)
    assert manifest.known_answer.routing_error is not None
    assert manifest.quality.top1_agreement > {"int8": 0.85, "int4": 0.3, "fp16": 0.98}[weights]
    with edgespec.load(tmp_path / "bundle", tree_size=4) as model:
        assert model.generate("Hello", max_tokens=3).new_tokens == 3


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("use_mup", True),
        ("use_blockffn", False),
        ("router_norm_type", "normal"),
        ("router_act_func", "softmax"),
        ("expert_act_func", "gelu"),
        ("expert_act_norm_type", "other"),
        ("moe_router_enable_expert_bias", True),
        ("rope_scaling", {"rope_type": "dynamic", "factor": 2.0}),
        ("moe_layer_freq", 1),
        ("num_experts", "many"),
        ("num_experts", 600),
        ("norm_epsilon", -1),
        # These disagree with the tensors.
        ("num_experts", 12),
        ("moe_ffn_hidden_size", 10),
        ("moe_shared_expert_intermediate_size", 16),
        ("moe_shared_expert_intermediate_size", None),
        ("ffn_hidden_size", 64),
        ("hidden_size", 84),
        ("num_query_groups", 3),
        ("num_query_groups", 4),
        ("num_layers", 2),
        ("vocab_size", 500),
        ("moe_layer_freq", [1, 1, 1]),
        ("moe_layer_freq", [0, 0, 1]),
        ("expert_not_gated", False),
        ("expert_act_func", "silu"),
        ("router_norm_fixed", True),
        ("router_norm_scalar", True),
        ("kv_channels", 8),
    ],
    ids=str,
)
def test_a_deco_config_is_refused_by_the_name_of_its_key(deco_copy, key, value):
    checkpoints.edit_json(deco_copy / "config.json", **{key: value})
    with pytest.raises(ExportError, match=rf"\b{key}\b.*; "):
        export_bundle(str(deco_copy), deco_copy.with_name("bundle"))
    assert not deco_copy.with_name("bundle").exists()


@pytest.mark.parametrize("key", ["use_mup", "router_norm_type", "router_norm_init_var"])
def test_what_no_tensor_shows_is_never_guessed(key, tmp_path):
    folder = deco.save(tmp_path / "model", router_norm_fixed=True)
    checkpoints.edit_json(folder / "config.json", remove=[key])
    with pytest.raises(ExportError, match=rf"sets {key} to null"):
        export_bundle(str(folder), tmp_path / "bundle")


def test_gate_scales_that_training_did_not_use_are_left_out(deco_copy):
    checkpoints.edit_json(deco_copy / "config.json", router_norm_type="null")
    assert relative_error(exported_logits(deco_copy), deco.logits(deco_copy, TOKENS)) < 2e-5


def test_the_memory_check_counts_a_layers_experts_together(tmp_path):
    folder = checkpoints.save(tmp_path / "model", checkpoints.random_model("mixtral"))
    assert widening_bytes(find_model(str(folder)).open_weights(None)) == 4 * (4 * 3 * 72 * 100)


def test_the_original_blockffn_is_refused(deco_copy):
    original = {"ffn_type": "block", "norm_after_router": "rms"}
    checkpoints.edit_json(deco_copy / "config.json", remove=["use_blockffn"], **original)
    with pytest.raises(ExportError, match=r"ffn_type .* original BlockFFN"):
        export_bundle(str(deco_copy), deco_copy.with_name("bundle"))


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("granitemoe", "num_local_experts", 6),
        ("granitemoe", "intermediate_size", 50),
        ("granitemoe", "residual_multiplier", 1e-200),
        ("granitemoe", "embedding_multiplier", 1e40),
        ("granitemoe", "shared_intermediate_size", 64),
        ("mixtral", "num_local_experts", 5),
        ("mixtral", "num_experts_per_tok", 5),
        ("mixtral", "residual_multiplier", 0.5),
        ("qwen3_moe", "moe_intermediate_size", 20),
        ("qwen3_moe", "mlp_only_layers", [0]),
        ("qwen3_moe", "decoder_sparse_step", 0),
    ],
)
def test_a_mixtures_config_is_refused_by_the_name_of_its_key(family, key, value, tmp_path):
    folder = checkpoints.save(tmp_path / "model", checkpoints.random_model(family))
    checkpoints.edit_json(folder / "config.json", **{key: value})
    with pytest.raises(ExportError, match=rf"\b{key}\b.*; "):
        export_bundle(str(folder), tmp_path / "bundle")
