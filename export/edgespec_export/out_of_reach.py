"""Architectures that users ask for, and what each has that edgespec lacks."""

import re

#: By `model_type`: that part, and the nearest model that loads.
_LACKING = {
    r"(falcon_)?mamba2?|nemotron_h.*|[jbz]amba2?|falcon_h1": ("Mamba layers", "Qwen3.5 or LFM2"),
    r"lfm2_moe": ("experts with sigmoid routing", "a dense LFM2"),
    r"lfm3.*": ("LFM3's layers", "LFM2 or LFM2.5"),
    r"qwen4.*": ("indexed attention and several residual streams", "Qwen3.5, 3.6 or 3.8"),
    r"qwen3_next": ("DeltaNet layers with interleaved projections", "Qwen3.5"),
    r"gemma3n.*": ("several residual streams (AltUp)", "Gemma 4 E2B or E4B"),
    r"gemma2": ("a soft cap on attention scores", "Gemma 3"),
    r"gpt_oss": ("attention sinks", "Qwen3.5 or Gemma 4"),
    r"ministral3": ("queries that are scaled by their position", "Mistral"),
}


def why_out_of_reach(model_type: object) -> str | None:
    for pattern, (part, instead) in _LACKING.items():
        if re.fullmatch(pattern, str(model_type)):
            return (
                f"The architecture (model_type) {model_type!r} has {part}, which edgespec does "
                f"not implement; choose another model, such as {instead}."
            )
    return None
