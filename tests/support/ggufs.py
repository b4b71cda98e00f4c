"""Writes a model of transformers as a GGUF file, with llama.cpp's names, order and metadata."""

import json
import re
import tempfile
from pathlib import Path

import gguf
import numpy as np
import sentencepiece
import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tests.support import checkpoints
from tests.support import hybrid_ggufs as hybrids

Kind = gguf.GGMLQuantizationType
_ARCHITECTURES = {
    "mixtral": "llama",
    "qwen3_moe": "qwen3moe",
    "granitemoehybrid": "granite",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "gemma4_unified_text": "gemma4",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
}
_KEYS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "block_count": "num_hidden_layers",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.key_length": "head_dim",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
}
_FUSIONS = [
    ("attn_qkv_gate", "attn_qkv", "attn_gate"),
    ("ssm_beta_alpha", "ssm_beta", "ssm_alpha"),
    ("attn_qkv", "attn_q", "attn_k", "attn_v"),
    ("ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps"),
]


def byte_level_vocabulary():
    model = json.loads(checkpoints._byte_level_definition())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [3] * 3 + [1] * (len(tokens) - 3),
        "tokenizer.ggml.merges": [" ".join(pair) for pair in model["merges"]],
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.chat_template": checkpoints.CHATML,
    }


def sentencepiece_vocabulary():
    """With the library's own tokenizer."""
    with tempfile.TemporaryDirectory() as folder:
        checkpoints.save_sentencepiece_tokenizer(Path(folder))
        own = sentencepiece.SentencePieceProcessor(f"{folder}/tokenizer.model")
    ids = range(own.vocab_size())
    types = [
        2 if own.is_unknown(i) else 3 if own.is_control(i) else 1 + 5 * own.is_byte(i) for i in ids
    ]
    return own, {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": [own.id_to_piece(i) for i in ids],
        "tokenizer.ggml.scores": [own.get_score(i) for i in ids],
        "tokenizer.ggml.token_type": types,
        "tokenizer.ggml.bos_token_id": own.bos_id(),
        "tokenizer.ggml.eos_token_id": own.eos_id(),
        "tokenizer.chat_template": checkpoints.INST,
    }


def random_blocks(shape, kind, random):
    """For the types that only llama.cpp can round to. No weight is far from a trained one."""
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    needed, found = int(np.prod(shape)) // weights, np.zeros((0, size), np.uint8)
    while len(found) < needed:
        blocks = random.integers(256, size=(4096, size), dtype=np.uint8)
        with np.errstate(all="ignore"):
            largest = np.abs(gguf.dequantize(blocks, kind)).max(-1)
        found = np.concatenate([found, blocks[(largest > 0.02) & (largest < 0.3)]])
    return found[:needed].reshape(*shape[:-1], -1)


def write(
    path, model, kind=lambda _: Kind.F32, fields=(), extra=(), split_after=0, mtp=None, fused=False
):
    """Leaves in `model` what the library makes of the stored tensors. None removes a field."""
    config, random = model.config, np.random.default_rng(0)
    architecture = _ARCHITECTURES.get(config.model_type, config.model_type)
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=split_after)
    own_fields, tables = _settings(model, architecture)
    if mtp:
        own_fields[f"{architecture}.block_count"] += 1
        own_fields[f"{architecture}.nextn_predict_layers"] = 1
    for key, value in (own_fields | byte_level_vocabulary() | dict(fields)).items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    stored = {name: (values, None) for name, values in (tables | dict(extra)).items()}
    for name, tensor in _tensors(model, architecture, mtp):
        order = _order(model, architecture, name, tensor.shape)
        if tensor.ndim == 1 or re.search(r"gate_inp|conv1d|conv\.conv", name):
            stored[name] = hybrids.vector(architecture, name, tensor.numpy()[order]), None
            continue
        try:
            data = gguf.quantize(tensor.numpy()[order], kind(name))
        except NotImplementedError:
            data = random_blocks(tensor.shape, kind(name), random)
        tensor.numpy()[order] = gguf.dequantize(data, kind(name))
        stored[name] = data, kind(name)
    for name, (data, stored_as) in (_fused(stored) if fused else stored).items():
        writer.add_tensor(name, data, raw_dtype=stored_as)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _order(model, architecture, name, shape):
    """An index that gives the tensor as it is stored."""
    rows = np.arange(shape[0])
    is_llama = architecture in ("llama", "granite", "granitemoe", "smollm3")
    if is_llama and re.search(r"attn_[qk]\.", name):
        half = model.model.layers[0].self_attn.head_dim // 2
        return rows.reshape(-1, 2, half).swapaxes(1, 2).ravel()
    if architecture.startswith("qwen35"):
        return hybrids.value_heads_in_turn(model.config, name, shape)
    return rows


def _fused(stored):
    """As the converter joins the matrices that read one input."""
    for layer in {name.rsplit(".", 2)[0] for name in stored}:
        for whole, *parts in _FUSIONS:
            names = [f"{layer}.{part}.weight" for part in parts]
            if all(name in stored for name in names):
                data, kinds = zip(*map(stored.pop, names), strict=True)
                stored[f"{layer}.{whole}.weight"] = np.concatenate(data, -2), kinds[0]
    return stored


def _tensors(model, architecture, mtp):
    """The names are the gguf package's. Gate and up are apart, but for Phi."""
    arch = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(arch, model.config.num_hidden_layers + 1)
    for name, tensor in hybrids.named_tensors(model, mtp):
        layer = re.sub(r"model\.layers\.(\d+)\..*", r"blk.\1", name)
        suffix = "_exps.weight" if tensor.ndim == 3 else ".weight"
        if re.search(r"experts\.gate_up_proj|input_linear", name):
            for half, rows in zip(("gate", "up"), tensor.chunk(2, -2), strict=True):
                yield f"{layer}.ffn_{half}{suffix}", rows
        elif re.search(r"experts\.down_proj|output_linear", name):
            yield f"{layer}.ffn_down{suffix}", tensor
        elif name.endswith("scale"):
            yield f"{layer}.ffn_{'down_exps' if 'expert' in name else 'gate_inp'}.scale", tensor
        elif re.search(r"router|mlp\.gate\.", name):
            yield f"{layer}.ffn_gate_inp.weight", tensor
        else:
            yield names.get_name(name, try_suffixes=(".weight", ".bias")) or name, tensor


def _settings(model, architecture):
    config, tables, own = model.config, {}, hybrids.settings(model, architecture)
    fields = {key: getattr(config, name, None) for key, name in _KEYS.items() if key not in own}
    if architecture == "gemma4":
        tables["rope_freqs.weight"] = hybrids.proportional_divisors(model)
    if not architecture.startswith("gemma"):
        _add_rope_and_particulars(model, architecture, fields, tables)
    return {f"{architecture}.{key}": value for key, value in (fields | own).items()}, tables


def _add_rope_and_particulars(model, architecture, fields, tables):
    config = model.config
    rope, turning = config.rope_parameters, model.model.rotary_emb
    pairs = len(turning.inv_freq)
    fields |= {"rope.freq_base": float(rope["rope_theta"]), "rope.dimension_count": 2 * pairs}
    if architecture == "smollm3":
        fields["attention.rope_pattern"] = [bool(turns) for turns in config.no_rope_layers]
    if config.model_type == "granitemoehybrid":
        fields["attention.head_count_kv"] = [config.num_key_value_heads] * config.num_hidden_layers
        fields |= {"feed_forward_length": config.shared_intermediate_size, "ssm.state_size": 256}
        fields |= {"rope.scaling.finetuned": True, "expert_used_count": 0}
    if rope["rope_type"] == "llama3":
        plain = rope["rope_theta"] ** -(torch.arange(pairs) / pairs)
        tables["rope_freqs.weight"] = (plain / ROPE_INIT_FUNCTIONS["llama3"](config)[0]).numpy()
    elif rope["rope_type"] != "default":
        fields["rope.scaling.original_context_length"] = rope.get(
            "original_max_position_embeddings"
        )
        if rope["rope_type"] == "longrope":
            fields["rope.scaling.attn_factor"] = turning.attention_scaling
            for length in ("short", "long"):
                tables[f"rope_factors_{length}.weight"] = np.float32(rope[f"{length}_factor"])
        else:
            fields |= {
                "rope.scaling.type": rope["rope_type"],
                "rope.scaling.factor": rope["factor"],
            }
