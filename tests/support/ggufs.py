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

Kind = gguf.GGMLQuantizationType
_ARCHITECTURES = {"mixtral": "llama", "qwen3_moe": "qwen3moe", "granitemoehybrid": "granite"}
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


def write(path, model, kind=lambda _: Kind.F32, fields=(), extra=(), split_after=0):
    """Leaves in `model` what the library makes of the stored tensors. None removes a field."""
    config, random = model.config, np.random.default_rng(0)
    architecture = _ARCHITECTURES.get(config.model_type, config.model_type)
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=split_after)
    own_fields, tables = _settings(model, architecture)
    for key, value in (own_fields | byte_level_vocabulary() | dict(fields)).items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, values in (tables | dict(extra)).items():
        writer.add_tensor(name, values)
    for name, tensor in _tensors(model, architecture):
        rows = np.arange(len(tensor))
        if architecture in ("llama", "granite", "granitemoe", "smollm3") and re.search(
            r"attn_[qk]\.", name
        ):
            half = model.model.layers[0].self_attn.head_dim // 2
            rows = rows.reshape(-1, 2, half).swapaxes(1, 2).ravel()
        stored_as = kind(name) if tensor.ndim > 1 and "gate_inp" not in name else Kind.F32
        try:
            data = gguf.quantize(tensor.numpy()[rows], stored_as)
        except NotImplementedError:
            data = random_blocks(tensor.shape, stored_as, random)
        tensor[rows] = torch.tensor(gguf.dequantize(data, stored_as))
        writer.add_tensor(name, data, raw_dtype=stored_as)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _tensors(model, architecture):
    """The names are the gguf package's. Gate and up are apart, but for Phi."""
    arch = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(arch, model.config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        tensor, layer = parameter.data, re.sub(r"model\.layers\.(\d+)\..*", r"blk.\1", name)
        suffix = "_exps.weight" if tensor.ndim == 3 else ".weight"
        if re.search(r"experts\.gate_up_proj|input_linear", name):
            for half, rows in zip(("gate", "up"), tensor.chunk(2, -2), strict=True):
                yield f"{layer}.ffn_{half}{suffix}", rows
        elif re.search(r"experts\.down_proj|output_linear", name):
            yield f"{layer}.ffn_down{suffix}", tensor
        elif re.search(r"router|mlp\.gate\.", name):
            yield f"{layer}.ffn_gate_inp.weight", tensor
        else:
            yield names.get_name(name, try_suffixes=(".weight", ".bias")), tensor


def _settings(model, architecture):
    config, tables = model.config, {}
    fields = {key: getattr(config, name, None) for key, name in _KEYS.items()}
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
    return {f"{architecture}.{key}": value for key, value in fields.items()}, tables
