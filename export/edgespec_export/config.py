"""config.json. A field that changes the arithmetic is implemented, or refused by name."""

import json
import logging
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import transformers

from edgespec.errors import ExportError, first_line
from edgespec_export.families import FAMILIES
from edgespec_export.family import Family
from edgespec_export.json_files import read_json
from edgespec_export.multimodal import text_fields
from edgespec_export.out_of_reach import why_out_of_reach
from edgespec_export.refusals import Spelling, refusal, require_count

logger = logging.getLogger("edgespec.export")

# Fields that forks and neighbouring families use, with the values at which they change nothing.
_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "hidden_activation": ("silu", "swish"),
    "is_causal": (True,),
    **dict.fromkeys(
        (
            "partial_rotary_factor",
            "rotary_pct",
            "embedding_multiplier",
            "residual_multiplier",
            "logits_scaling",
            "logit_scale",
            "scale_emb",
        ),
        (1,),
    ),
    **dict.fromkeys(
        (
            "quantization_config",
            "quantization",
            "compression_config",
            "rope_interleaved",
            "rope_traditional",
            "use_mrope",
            "no_rope_layers",
            "alibi",
            "attention_multiplier",
            "attention_chunk_size",
            "attn_logit_softcapping",
            "final_logit_softcapping",
            "query_pre_attn_scalar",
            "dual_chunk_attention_config",
            "clip_qkv",
            "use_qk_norm",
            "qk_layer_norms",
            "use_resampler",
            "use_bidirectional_attention",
            "use_parallel_residual",
            "scale_depth",
            "num_experts",
            "num_local_experts",
            "shared_intermediate_size",
            "shared_expert_intermediate_size",
            "add_cross_attention",
            "is_encoder_decoder",
            "per_layer_config",
        ),
        (False, {}),
    ),
}
_NOT_ARITHMETIC = re.compile(
    r"_.*|.*_token_id|.*_version|.*dropout.*|unsloth.*|transformers\.js_config|auto_map"
    r"|is_llama_config|router_aux_loss_coef|max_window_layers|max_sequence_length|torch_dtype"
    r"|pretraining_tp|init_method|cache_implementation"
    # transformers 4 wrote these into a nested config, and SmolVLM's training the last three.
    r"|is_decoder|pruned_heads|tf_legacy_loss|tie_encoder_decoder|torchscript|use_bfloat16"
    r"|neftune_noise_alpha|perceiver_config|pixel_shuffle_factor"
)
# Read by us whether or not the family's own config has them.
_IMPLEMENTED = {
    *("rope_theta", "rope_scaling", "original_max_position_embeddings"),
    *("head_dim", "sliding_window", "layer_types"),
}
_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "max_position_embeddings",
    "sliding_window",
)
# Ten times those of real models. A blueprint's size grows with them.
MOST_LAYERS = 1024
_MOST = {"num_hidden_layers": MOST_LAYERS, "num_attention_heads": 1024}


def read_config(folder: Path) -> tuple[Family, Any]:
    return parse_config(read_json(folder / "config.json"))


def pop_quantisation(fields: dict[str, Any]) -> Any:
    """Its settings, if any. What is left describes the float model."""
    text = fields.get("text_config")
    places = [text, fields] if isinstance(text, dict) else [fields]
    names = "compression_config", "quantization_config"
    found = [place.pop(name, None) for place in places for name in names]
    return next(filter(None, found), None)


def parse_config(given: Mapping[str, Any]) -> tuple[Family, Any]:
    """With transformers' config object, which knows old spellings and each family's defaults."""
    family = _family_of(given)
    if given.get("model_type") in family.wrappers:
        _check_classes(given, "forcausallm", "forconditionalgeneration")
        given = text_fields(given, family.name)
    translated, attributes = family.translate(given)
    fields = json.loads(json.dumps(translated), object_hook=_special_float)
    _check_classes(fields, "forcausallm")
    config_class = transformers.CONFIG_MAPPING[fields["model_type"]]
    own_fields = {*config_class().to_dict(), *config_class.attribute_map, *family.fields}
    for name in _SIZES:
        value = fields.get(name)
        unused = name == "sliding_window" and fields.get("use_sliding_window") is False
        if value is not None and not unused:
            require_count(name, value, _MOST.get(name))
    epsilon = fields.get("rms_norm_eps", 0)
    if type(epsilon) not in (int, float) or not 0 <= epsilon < 1:
        name = Spelling(family.spellings)("rms_norm_eps")
        raise refusal(name, epsilon, "it must be a small number")
    neutral_values = _NEUTRAL_VALUES | {name: (value,) for name, value in family.neutral.items()}
    for name, neutral in neutral_values.items():
        if name not in family.fields and fields.get(name) not in (None, *neutral):
            raise refusal(name, fields[name])

    generation_fields = transformers.GenerationConfig().to_dict()
    _check_unknown(fields, {*own_fields, *generation_fields, *neutral_values, *_IMPLEMENTED})
    fields.pop("auto_map", None)
    try:
        config = config_class.from_dict(fields | {"return_dict": True})
    except Exception as error:  # its validators raise several types
        reason = first_line(error.__cause__ or error)
        raise ExportError(f"config.json is not valid ({reason}); correct that field.") from error
    # A window that no layer uses is none. Mistral's class would slide in every layer regardless.
    layer_types = getattr(config, "layer_types", None)
    has_full_layers = isinstance(layer_types, list) and "sliding_attention" not in layer_types
    if has_full_layers and not hasattr(config_class, "layer_types"):
        config.sliding_window = None
    # Mixtral leaves it null, which transformers' YaRN and LongRoPE cannot take.
    if vars(config).get("head_dim", 0) is None:
        config.head_dim = config.hidden_size // config.num_attention_heads
    config.update(attributes)
    return family, config


def _check_classes(fields: Mapping[str, Any], *endings: str) -> None:
    start, classes = fields["model_type"].removesuffix("_text"), fields.get("architectures")
    named = str(classes).lower().replace("_", "")
    if classes and not any(start.replace("_", "") + ending in named for ending in endings):
        raise refusal("architectures", classes)


def _special_float(value: dict[str, Any]) -> Any:
    """transformers saves infinity so."""
    return math.inf if value == {"__float__": "Infinity"} else value


def _family_of(fields: Mapping[str, Any]) -> Family:
    recognised = (family for family in FAMILIES.values() if family.recognises(fields))
    known = {name: f for f in FAMILIES.values() for name in (*f.wrappers, f.name)}
    model_type = fields.get("model_type")
    if family := next(recognised, None) or known.get(str(model_type)):
        return family
    raise ExportError(
        why_out_of_reach(model_type)
        or f"The architecture (model_type) {model_type!r} is not supported; "
        f"choose a model of one of these: {', '.join(known)}."
    )


def _check_unknown(fields: Mapping[str, Any], known: set[str]) -> None:
    unknown = [
        name
        for name, value in fields.items()
        if name not in known and value is not None and not _NOT_ARITHMETIC.fullmatch(name)
    ]
    if unknown and "AutoModel" in str(fields.get("auto_map")):
        raise refusal(
            unknown[0], fields[unknown[0]], "only the checkpoint's own code, never run, knows it"
        )
    if unknown:
        logger.warning(
            "config.json has fields that neither transformers nor edgespec uses: %s.",
            ", ".join(unknown),
        )
