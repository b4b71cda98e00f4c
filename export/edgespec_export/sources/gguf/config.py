"""A GGUF file's metadata, as the fields of config.json and generation_config.json."""

from collections.abc import Callable

from edgespec.errors import ExportError
from edgespec_export.sources.gguf.families import FAMILIES
from edgespec_export.sources.gguf.file import Header
from edgespec_export.sources.gguf.rope import rope_fields
from edgespec_export.sources.gguf.settings import Fields, Settings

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
    kind = header.get("general.type", str, "model")
    if kind == "mmproj" or header.get("general.architecture", str) == "clip":
        raise ExportError(
            f"{header.name} is an encoder of images or sound (mmproj), which edgespec does not "
            "read from GGUF; give the language model's file."
        )
    # Such weights are rotated, and nothing but these keys tells.
    for key, value in header.unread("prism.hadamard.").items():
        raise header.refusal(key, value)
    if kind == "adapter":
        raise ExportError(
            f"{header.name} is an adapter in GGUF, which edgespec does not read; "
            "give its PEFT folder to --adapter."
        )
    return _translated(Settings(header, read_vector))


def sampling_fields(header: Header) -> Fields:
    fields = {
        name: header.get(f"general.sampling.{key}", kind, None)
        for name, (key, kind) in _SAMPLING.items()
    }
    suppressed = header.get("tokenizer.ggml.suppress_tokens", list, None)
    return fields | {"do_sample": bool(fields["temperature"]), "suppress_tokens": suppressed}


def _translated(settings: Settings) -> Fields:
    header, get = settings.header, settings.get
    if settings.architecture not in FAMILIES:
        raise header.refusal("general.architecture", settings.architecture, list(FAMILIES))
    common = _common_fields(settings)
    fields = common | FAMILIES[settings.architecture](settings, common)
    # A family gives these itself where its layers differ in them.
    if "intermediate_size" not in fields:
        fields["intermediate_size"] = get("feed_forward_length", int)
    if "num_key_value_heads" not in fields:
        heads = fields["num_attention_heads"]
        fields["num_key_value_heads"] = get("attention.head_count_kv", int, heads)
    if "rope_parameters" not in fields:
        fields["rope_parameters"] = rope_fields(settings, fields["head_dim"])
    prefix = f"{settings.architecture}."
    for key, value in header.unread(prefix).items():
        if value and not key.removeprefix(prefix).startswith(_NOT_ARITHMETIC):
            raise header.refusal(key, value)
    return fields


def _common_fields(settings: Settings) -> Fields:
    tensors, get = settings.tensors, settings.get
    if "token_embd.weight" not in tensors:
        raise settings.header.damaged("it has no tensor token_embd.weight")
    hidden, heads = get("embedding_length", int), get("attention.head_count", int)
    head_dim = get("attention.key_length", int, hidden // max(heads, 1))
    settings.require("attention.value_length", head_dim)
    settings.require("attention.causal", True)
    fields = {
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "hidden_size": hidden,
        "num_hidden_layers": len(settings.layers()),
        "num_attention_heads": heads,
        "head_dim": head_dim,
        "max_position_embeddings": get("context_length", int),
        "rms_norm_eps": get("attention.layer_norm_rms_epsilon", float),
        "tie_word_embeddings": "output.weight" not in tensors,
        "sliding_window": get("attention.sliding_window", int, 0) or None,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }
    has_bias = any(settings.has(0, f"attn_{x}.bias") for x in ("q", "qkv"))
    if has_bias and settings.architecture != "qwen2":
        fields["attention_bias"] = True
    if settings.has(0, "ffn_up.bias"):
        fields["mlp_bias"] = True
    return fields
