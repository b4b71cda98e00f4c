"""The language model of Qwen3-VL and Cosmos-Reason2. In text, M-RoPE is plain RoPE."""

from edgespec_export.families.qwen3 import build
from edgespec_export.family import Family, Fields

_SECTIONS = ("mrope_section", "mrope_interleaved")


def _as_qwen3(fields: Fields) -> tuple[Fields, Fields]:
    """transformers has no class for it alone that computes logits."""
    ropes = {
        name: {key: value for key, value in fields[name].items() if key not in _SECTIONS}
        for name in ("rope_scaling", "rope_parameters")
        if isinstance(fields.get(name), dict)
    }
    return {**fields, **ropes, "model_type": "qwen3"}, {}


FAMILIES = [Family("qwen3_vl_text", build, wrappers=["qwen3_vl"], translate=_as_qwen3)]
