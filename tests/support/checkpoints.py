"""Tiny checkpoints with random weights, in the forms that real ones have."""

import copy
import functools
import io
import json
from pathlib import Path

import sentencepiece
import tokenizers
import torch
import transformers

import edgespec_export
from edgespec.bundle.manifest import checksum_of

TEXT = (Path(edgespec_export.__file__).parent / "texts/calibration.txt").read_text("utf-8")
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
INST = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% else %}{{ m.content + eos_token }}{% endif %}{% endfor %}"
)
VOCAB_SIZE = 403
SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 700,
    "initializer_range": 0.15,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
}
_MULTIPLIERS = {
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.22,
    "attention_multiplier": 0.1,
    "logits_scaling": 0.7,
}
_SLIDING, _FULL, _DELTA = "sliding_attention", "full_attention", "linear_attention"
_QWEN3_5 = {
    "num_hidden_layers": 4,
    "layer_types": [_DELTA, _FULL, _DELTA, _FULL],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.25,
        "mrope_section": [2, 1, 1],
        "mrope_interleaved": True,
    },
}
_GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": [_SLIDING, _FULL, _SLIDING, _FULL],
    "sliding_window": 40,
    "head_dim": 16,
    "global_head_dim": 32,
    "final_logit_softcapping": 6.0,
    "pad_token_id": 0,
}
#: For `random_model("gemma4_text", **GEMMA4_26B)`. Without them it is like E2B.
GEMMA4_26B = _GEMMA4 | {
    "hidden_size_per_layer_input": 0,
    "num_kv_shared_layers": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "enable_moe_block": True,
    "num_experts": 9,
    "top_k_experts": 2,
    "moe_intermediate_size": 21,
}
_FIELDS_OF_FAMILIES = {
    "gemma3_text": {
        "num_hidden_layers": 3,
        "layer_types": [_SLIDING, _FULL, _SLIDING],
        "sliding_window": 40,
        "head_dim": 16,
        "query_pre_attn_scalar": 9,
        "rope_parameters": {
            _SLIDING: {"rope_type": "default", "rope_theta": 1e3},
            _FULL: {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e5},
        },
    },
    "gemma4_text": _GEMMA4
    | {
        "num_hidden_layers": 6,
        "layer_types": [_SLIDING, _FULL, _SLIDING, _FULL, _SLIDING, _FULL],
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 24,
        "vocab_size_per_layer_input": VOCAB_SIZE,
    },
    "gemma4_unified_text": _GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "lfm2": {
        "num_hidden_layers": 3,
        "layer_types": ["conv", _FULL, "conv"],
        "intermediate_size": 140,
        "block_multiple_of": 20,
    },
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5
    | {
        "num_experts": 9,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 21,
        "shared_expert_intermediate_size": 40,
    },
    "granite": _MULTIPLIERS,
    "granitemoe": _MULTIPLIERS | {"num_local_experts": 7, "num_experts_per_tok": 3},
    "granitemoehybrid": _MULTIPLIERS
    | {
        "layer_types": ["attention"] * 2,
        "num_local_experts": 0,
        "shared_intermediate_size": 90,
        "position_embedding_type": "rope",
        "mamba_n_heads": 2,
    },
    "mixtral": {"num_local_experts": 4},
    "qwen3": {"head_dim": 20},
    "qwen3_moe": {
        "head_dim": 20,
        "num_experts": 9,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 21,
    },
}


@functools.cache
def _byte_level_definition():
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([TEXT], trainer)
    return tokenizer.to_str()


def encode(text):
    return tokenizers.Tokenizer.from_str(_byte_level_definition()).encode(text).ids


def save_byte_level_tokenizer(folder, template=CHATML):
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(_byte_level_definition()),
        eos_token="<|im_end|>",
        chat_template=template,
    )
    tokenizer.save_pretrained(folder)


def save_sentencepiece_tokenizer(folder, template=INST):
    """As Llama 2 came: tokenizer.model alone, and the template inside tokenizer_config.json."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(line for line in TEXT.splitlines() if line.isascii()),
        model_writer=model,
        model_type="bpe",
        vocab_size=VOCAB_SIZE,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    config = {
        "tokenizer_class": "LlamaTokenizer",
        "add_bos_token": True,
        "bos_token": "<s>",
        "eos_token": "</s>",
        "unk_token": "<unk>",
        "chat_template": template,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def config_of(family, **fields):
    extra = _FIELDS_OF_FAMILIES.get(family, {})
    return transformers.AutoConfig.for_model(family, **copy.deepcopy(SIZES | extra | fields))


def random_model(family="llama", **fields):
    torch.manual_seed(0)
    config = config_of(family, **fields)
    model = transformers.AutoModelForCausalLM.from_config(
        config, dtype=torch.float32, experts_implementation="eager"
    ).eval()
    randomise_vectors(model)
    # So that answers seldom end by chance.
    model.lm_head.weight.data[config.eos_token_id] *= 0.01
    return model


@torch.no_grad()
def randomise_vectors(model):
    """transformers starts norms at one and biases at zero, which would hide a mix-up."""
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1:
            parameter += 0.3 * torch.randn_like(parameter)
        # Gemma 4 does not scale its scores, and would amplify every rounding without this.
        if name.endswith("k_norm.weight") and model.config.model_type.startswith("gemma4"):
            parameter *= 0.2
        # So that DeltaNet's state lasts for tens to hundreds of tokens.
        if name.endswith("A_log"):
            parameter.uniform_(-6, -2)
        if name.endswith(("conv1d.weight", "conv.conv.weight")):
            parameter.normal_(0, 0.5)
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.5, 1.2)


def save(folder, model=None, tokenizer=save_byte_level_tokenizer, **options):
    (model or random_model()).save_pretrained(folder, **options)
    tokenizer(folder)
    return folder


def edit_json(path, remove=(), **changes):
    fields = json.loads(path.read_text())
    path.write_text(json.dumps({k: v for k, v in fields.items() if k not in remove} | changes))


def edit_manifest(bundle, **changes):
    """As if export had written it so."""
    path = bundle / "manifest.json"
    edit_json(path, **changes)
    edit_json(path, checksum=checksum_of(json.loads(path.read_text())))
