"""A GGUF file's metadata, as the fields of config.json and generation_config.json."""

from collections.abc import Callable
from typing import Any

from edgespec.errors import ExportError
from edgespec_export.sources.gguf.file import Header

Fields = dict[str, Any]

#: Mistral is stored as a Llama, and Granite 4.0 without Mamba layers as a Granite.
_FAMILIES = {
    "llama": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3moe": "qwen3_moe",
    "granite": "granite",
    "granitemoe": "granitemoe",
    "smollm3": "smollm3",
    "phi3": "phi3",
}
_MULTIPLIERS = {
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}
_YARN = {
    "beta_fast": ("yarn_beta_fast", float),
    "beta_slow": ("yarn_beta_slow", float),
    "attention_factor": ("yarn_attn_factor", float),
    "truncate": ("yarn_truncate", bool),
}
_SAMPLING = {
    "temperature": ("temp", float),
    "top_k": ("top_k", int),
    "top_p": ("top_p", float),
    "min_p": ("min_p", float),
    "repetition_penalty": ("penalty_repeat", float),
    "mirostat": ("mirostat", int),
    "xtc_probability": ("xtc_probability", float),
}
# Any other key of the architecture is read, or must be zero. Granite 4.0 has these for no layer.
_NOT_ARITHMETIC = ("vocab_size", "ssm.", "expert_shared_feed_forward_length")


def config_fields(header: Header, read_vector: Callable[[str], list[float]]) -> Fields:
    if header.get("general.type", str, "model") == "adapter":
        raise ExportError(
            f"{header.name} is an adapter in GGUF, which edgespec does not read; "
            "give its PEFT folder to --adapter."
        )
    return _Translation(header, read_vector).fields()


def sampling_fields(header: Header) -> Fields:
    fields = {
        name: header.get(f"general.sampling.{key}", kind, None)
        for name, (key, kind) in _SAMPLING.items()
    }
    return fields | {"do_sample": bool(fields["temperature"])}


class _Translation:
    def __init__(self, header: Header, read_vector: Callable[[str], list[float]]) -> None:
        self._header, self._read_vector = header, read_vector
        self._architecture = header.get("general.architecture", str)
        if self._architecture not in _FAMILIES:
            raise header.refusal("general.architecture", self._architecture, list(_FAMILIES))

    def fields(self) -> Fields:
        tensors, get = self._header.tensors, self._get
        if "token_embd.weight" not in tensors:
            raise self._header.damaged("it has no tensor token_embd.weight")
        hidden, heads = get("embedding_length", int), get("attention.head_count", int)
        head_dim = get("attention.key_length", int, hidden // max(heads, 1))
        self._require("attention.value_length", head_dim)
        self._require("attention.causal", True)
        fields = {
            "model_type": _FAMILIES[self._architecture],
            "vocab_size": tensors["token_embd.weight"].shape[0],
            "hidden_size": hidden,
            "intermediate_size": get("feed_forward_length", int),
            "num_hidden_layers": get("block_count", int),
            "num_attention_heads": heads,
            "num_key_value_heads": get("attention.head_count_kv", int, heads),
            "head_dim": head_dim,
            "max_position_embeddings": get("context_length", int),
            "rms_norm_eps": get("attention.layer_norm_rms_epsilon", float),
            "tie_word_embeddings": "output.weight" not in tensors,
            "sliding_window": get("attention.sliding_window", int, 0) or None,
            "rope_parameters": self._rope(head_dim),
            **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
        }
        if self._architecture != "qwen2" and "blk.0.attn_q.bias" in tensors:
            fields["attention_bias"] = True
        if "blk.0.ffn_up.bias" in tensors:
            fields["mlp_bias"] = True
        fields |= self._experts() | self._particulars(fields)
        prefix = f"{self._architecture}."
        for key, value in self._header.unread(prefix).items():
            if value and not key.removeprefix(prefix).startswith(_NOT_ARITHMETIC):
                raise self._header.refusal(key, value)
        return fields

    def _get(self, key: str, kind: type, *default: Any) -> Any:
        return self._header.get(f"{self._architecture}.{key}", kind, *default)

    def _require(self, key: str, only: object) -> None:
        if (value := self._get(key, type(only), only)) != only:
            raise self._header.refusal(f"{self._architecture}.{key}", value)

    def _experts(self) -> Fields:
        count = self._get("expert_count", int, 0)
        if not count or self._architecture not in ("llama", "qwen3moe", "granitemoe"):
            self._require("expert_count", 0)
            return {}
        fields = {"num_experts_per_tok": self._get("expert_used_count", int)}
        if self._architecture != "qwen3moe":
            family = "mixtral" if self._architecture == "llama" else "granitemoe"
            return fields | {"model_type": family, "num_local_experts": count}
        layers = range(min(self._get("block_count", int), len(self._header.tensors)))
        return fields | {
            "num_experts": count,
            "moe_intermediate_size": self._get("expert_feed_forward_length", int),
            "mlp_only_layers": [
                i for i in layers if f"blk.{i}.ffn_up.weight" in self._header.tensors
            ],
            # The file does not say, and llama.cpp always does it.
            "norm_topk_prob": True,
        }

    def _particulars(self, fields: Fields) -> Fields:
        if self._architecture.startswith("granite"):
            # For Granite, this is what switches RoPE on.
            self._require("rope.scaling.finetuned", True)
            scale = self._get("attention.scale", float, 0) or max(fields["head_dim"], 1) ** -0.5
            found = {name: self._get(key, float, 1.0) for name, key in _MULTIPLIERS.items()}
            return found | {"attention_multiplier": scale}
        if self._architecture == "smollm3":
            # Older files have no pattern. Then every fourth layer is without, as by default.
            pattern = self._get("attention.rope_pattern", list, [])
            return {"no_rope_layers": [int(bool(turns)) for turns in pattern] or None}
        if self._architecture == "phi3":
            return {"original_max_position_embeddings": self._trained_context()}
        return {}

    def _trained_context(self) -> Any:
        context = self._get("context_length", int)
        return self._get("rope.scaling.original_context_length", int, context)

    def _rope(self, head_dim: int) -> Fields:
        get, tensors = self._get, self._header.tensors
        rope = {"rope_type": "default", "rope_theta": get("rope.freq_base", float, 10000.0)}
        if self._architecture == "phi3":
            rope["partial_rotary_factor"] = get("rope.dimension_count", int, head_dim) / max(
                head_dim, 1
            )
        else:
            self._require("rope.dimension_count", head_dim)
        get("rope.scaling.finetuned", bool, None)
        factor = get("rope.scaling.factor", float, 0) or get("rope.scale_linear", float, 0) or 1.0
        kind = get("rope.scaling.type", str, "linear")
        kind = "none" if factor == 1 and kind == "linear" else kind
        trained = {"original_max_position_embeddings": self._trained_context()}
        tables = [f"rope_factors_{length}.weight" for length in ("short", "long")]
        if "rope_freqs.weight" in tensors:
            # Llama 3's scaling is stored as its result, which is what LongRoPE takes.
            tables = ["rope_freqs.weight"] * 2
        if any(name in tensors for name in tables):
            if kind not in ("none", "longrope"):
                raise self._header.refusal(f"{self._architecture}.rope.scaling.type", kind)
            return {
                **rope,
                **trained,
                "rope_type": "longrope",
                "short_factor": self._read_vector(tables[0]),
                "long_factor": self._read_vector(tables[1]),
                "attention_factor": get("rope.scaling.attn_factor", float, 1.0),
            }
        if kind == "none":
            return rope
        if kind == "linear":
            return rope | {"rope_type": kind, "factor": factor}
        if kind != "yarn":
            raise self._header.refusal(f"{self._architecture}.rope.scaling.type", kind)
        self._require("rope.scaling.yarn_ext_factor", 1.0)
        stated = {name: get(f"rope.scaling.{key}", t, None) for name, (key, t) in _YARN.items()}
        options = {name: value for name, value in stated.items() if value is not None}
        return rope | trained | options | {"rope_type": kind, "factor": factor}
