"""LoRA adapters, against PEFT's model with the adapter unmerged."""

import copy

import peft
import pytest
import safetensors.torch
import torch
import transformers

from edgespec.opening import open_bundle
from tests.support import checkpoints, ggufs
from tests.support.imports import assert_refused, export

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TIED = {"tie_word_embeddings": True}
BIASES = {"attention_bias": True, "mlp_bias": True}
TABLES = ["embed_tokens", "lm_head"]
PATTERNS = {
    "rank_pattern": {"down_proj": 2, r"layers\.1\..*_proj": 6},
    "alpha_pattern": {"^model.layers.0.mlp.up_proj": 40, "proj": 99},
}
#: The base's fields, and the adapter's.
VARIANTS = {
    "plain": ({}, {}),
    "rslora-and-patterns": ({}, {"use_rslora": True, **PATTERNS}),
    "dora": (BIASES, {"use_dora": True, "target_modules": ["q_proj", "down_proj", *TABLES]}),
    "biases": (BIASES, {"lora_bias": True}),
    "trained-biases": (BIASES, {"bias": "all"}),
    "saved-norms": ({}, {"modules_to_save": ["input_layernorm", "norm"]}),
    "tied-embedding": (TIED, {"target_modules": ["embed_tokens", "v_proj"]}),
    "tied-head": (TIED, {"target_modules": ["lm_head"]}),
    "tied-saved-embedding": (TIED, {"modules_to_save": ["embed_tokens"]}),
    "tied-saved-head": (TIED, {"modules_to_save": ["lm_head"]}),
    "kept-tied": (TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "kept-tied-saved": (TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "phi-3": ({"family": "phi3"}, {}),
    "granite": ({"family": "granite", **TIED}, {"target_modules": ["embed_tokens", "o_proj"]}),
    "mixtral": ({"family": "mixtral"}, {"target_modules": ["q_proj", "v_proj"]}),
}


def train(model, folder, base=None, **settings):
    """Returns PEFT's model."""
    config = peft.LoraConfig(**{"r": 4, "target_modules": "all-linear"} | settings)
    adapted = peft.get_peft_model(copy.deepcopy(model), config).eval()
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    adapted.save_pretrained(folder)
    checkpoints.edit_json(
        folder / "adapter_config.json", base_model_name_or_path=base and str(base)
    )
    return adapted


@pytest.fixture
def adapter(checkpoint, tmp_path):
    train(checkpoints.random_model(), tmp_path / "adapter", checkpoint)
    return tmp_path / "adapter"


@pytest.mark.parametrize("name", VARIANTS)
def test_logits_match_peft(name, tmp_path):
    fields, settings = VARIANTS[name]
    model = checkpoints.random_model(**fields)
    base = checkpoints.save(tmp_path / "base", model)
    adapted = train(model, tmp_path / "tuned", **settings)
    exported = export(base, tmp_path, "fp32", adapter=str(tmp_path / "tuned"))
    assert exported.error(adapted) < 1e-4
    assert exported.error(model) > 0.05
    assert exported.bundle.manifest.source.model == "base+tuned"


@pytest.mark.parametrize("fields", [{}, TIED], ids=["untied", "tied"])
def test_an_adapter_finds_its_base_and_brings_new_tokens(fields, tmp_path):
    model, folder = checkpoints.random_model(**fields), tmp_path / "adapter"
    base = checkpoints.save(tmp_path / "base", model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(["<go>", "<halt>"])
    tokenizer.chat_template = "<go>{{ messages[0].content }}"
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    adapted = train(model, folder, base)
    adapted.save_pretrained(folder, save_embedding_layers=True)
    checkpoints.edit_json(folder / "adapter_config.json", base_model_name_or_path=str(base))
    tokenizer.save_pretrained(folder)
    exported = export(folder, tmp_path, "fp32")
    assert exported.error(adapted, tokenizer.encode("<go>Stop here<halt>")) < 1e-4
    assert exported.bundle.read_chat_template() == tokenizer.chat_template


def test_a_quantised_base_keeps_the_matrices_that_do_not_change(tmp_path):
    model = checkpoints.random_model(hidden_size=64, intermediate_size=96, num_attention_heads=4)
    base = ggufs.write(tmp_path / "m.gguf", model, lambda _: ggufs.Kind.Q4_0)
    adapted = train(model, tmp_path / "adapter", target_modules=["q_proj"])
    exported = export(base, tmp_path, adapter=str(tmp_path / "adapter"))
    assert exported.results["qkv"] == "int8 requantised"
    assert exported.results["gate_up"] == "int4 exact"
    assert exported.error(adapted) < exported.error(model) / 10


@pytest.mark.usefixtures("fresh_home")
def test_load_follows_an_adapter_and_its_base(tmp_path):
    model = checkpoints.random_model()
    base = checkpoints.save(tmp_path / "base", model)
    train(model, tmp_path / "adapter", base)
    first = open_bundle(tmp_path / "adapter").id
    assert open_bundle(tmp_path / "adapter").id == first
    checkpoints.save(base, checkpoints.random_model(initializer_range=0.1))
    assert open_bundle(tmp_path / "adapter").id != first


def test_the_command_takes_an_adapter(checkpoint, adapter, command, tmp_path):
    options = "-o", tmp_path / "bundle", "--prior-seconds", 0
    assert (
        "tiny+adapter, int8" in command("export", checkpoint, "--adapter", adapter, *options).stdout
    )


@pytest.mark.parametrize(
    ("settings", "pattern"),
    [
        ({"peft_type": "IA3"}, "peft_type.*IA3"),
        ({"task_type": "SEQ_CLS"}, "task_type"),
        ({"init_lora_weights": "pissa_niter_4"}, "init_lora_weights.*pissa"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
        ({"layer_replication": [[0, 1], [0, 2]]}, "layer_replication"),
        ({"target_parameters": ["experts.down_proj"]}, "target_parameters"),
        ({"a_future_variant": True}, "a_future_variant"),
        ({"r": 5}, "its rank is not 5"),
        ({"r": 0}, "damaged .a rank is below 1"),
        ({"lora_alpha": "big"}, "damaged .*lora_alpha"),
        ({"rank_pattern": {"(": 2}}, "not a regular expression"),
        ({"use_dora": True}, "use_dora calls for"),
        ({"base_model_name_or_path": "/gone"}, "'/gone'.*export BASE --adapter"),
    ],
    ids=str,
)
def test_settings_are_refused_by_name(settings, pattern, adapter, tmp_path):
    checkpoints.edit_json(adapter / "adapter_config.json", **settings)
    assert_refused(adapter, tmp_path, pattern)


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("model.layers.0.mlp.up_proj.lora_E", "tensor .*lora_E that edgespec cannot merge"),
        ("model.layers.5.mlp.up_proj.lora_A.weight", "tensor .*lora_A.weight that"),
        ("model.layers.0.mlp.up_proj.lora_magnitude_vector", "lora_magnitude_vector"),
        ("model.layers.0.mlp.up_proj.lora_B.bias", "up_proj.bias.*has no such tensor"),
        ("score.weight", "changes score.weight"),
    ],
)
def test_no_tensor_is_ignored(name, pattern, adapter, tmp_path):
    path = adapter / "adapter_model.safetensors"
    tensors = safetensors.torch.load(path.read_bytes())
    safetensors.torch.save_file(tensors | {f"base_model.model.{name}": torch.ones(100)}, path)
    assert_refused(adapter, tmp_path, pattern)


def test_a_refused_base_is_named_with_the_way_to_another(adapter, tmp_path):
    base = checkpoints.save(tmp_path / "bnb", checkpoints.random_model())
    checkpoints.edit_json(
        base / "config.json", quantization_config={"quant_method": "bitsandbytes"}
    )
    checkpoints.edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(base))
    assert_refused(adapter, tmp_path, "bitsandbytes.*the base .*bnb, .*export BASE --adapter")


def test_the_wrong_base_or_adapter_is_explained(checkpoint, adapter, tmp_path):
    other = checkpoints.save(tmp_path / "other", checkpoints.random_model(intermediate_size=64))
    assert_refused(other, tmp_path, "trained on", adapter=str(adapter))
    assert_refused(checkpoint, tmp_path, "has no adapter_config.json", adapter=str(other))
    assert_refused(adapter, tmp_path, "an adapter, and no base", adapter=str(adapter))
    path = adapter / "adapter_model.safetensors"
    path.write_bytes(path.read_bytes()[:-9])
    assert_refused(adapter, tmp_path, "adapter_model.safetensors is damaged")
