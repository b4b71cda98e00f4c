"""A tiny language model inside its multimodal class, with the smallest towers."""

import torch
import transformers

_TOWER = {"hidden_size": 16, "intermediate_size": 16}
_VISION = {
    "qwen3_5": _TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 72, "patch_size": 2},
    "gemma3": _TOWER
    | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32, "patch_size": 2},
    "gemma4": _TOWER
    | {
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "patch_size": 2,
        "position_embedding_size": 8,
    },
    "gemma4_unified": {
        "mm_embed_dim": 16,
        "output_proj_dims": 16,
        "patch_size": 2,
        "mm_posemb_size": 8,
    },
}


def multimodal_form(model):
    kind = model.config.model_type.removesuffix("_text")
    config = transformers.AutoConfig.for_model(
        kind,
        text_config=model.config.to_dict() | {"architectures": None},
        vision_config=dict(_VISION[kind.removesuffix("_moe")]),
        tie_word_embeddings=model.config.tie_word_embeddings,
    )
    whole = transformers.AutoModelForImageTextToText.from_config(
        config, dtype=torch.float32, experts_implementation="eager"
    )
    whole.model.language_model.load_state_dict(model.model.state_dict())
    whole.lm_head.load_state_dict(model.lm_head.state_dict())
    return whole.eval()
