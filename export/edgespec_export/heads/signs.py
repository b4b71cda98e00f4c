"""Telling a head's checkpoint from a model's by its small files, before weights are fetched."""

import re
from collections.abc import Mapping
from typing import Any

from edgespec_export.hub import CONFIG, Folder
from edgespec_export.json_files import read_json
from edgespec_export.tokenizer import has_tokenizer

#: CATS's two adapters: our name for each, and the subfolders that it may have.
ADAPTER_FOLDERS = {"drafter": ("drafter", "draft"), "verifier": ("verifier", "shallow")}

#: For each kind of Gemma 4's assistant, the family of its layers.
ASSISTANTS = {"gemma4_assistant": "gemma4_text", "gemma4_unified_assistant": "gemma4_unified_text"}
#: An assistant's tokens, by cluster.
ORDERING = "masked_embedding.token_ordering"
#: Of the tensors of the head within Qwen3.5's checkpoint.
MTP_PREFIX = "mtp."

_FIELDS = {
    *("speculators_model_type", "eagle_config", "dflash_config", "draft_vocab_size"),
    *("medusa_num_heads", "num_target_layers", "exit_layer", "backbone_hidden_size"),
}
_ARCHITECTURES = re.compile("eagle|dflash|dspark|medusa|gemma4\\w*assistant", re.IGNORECASE)


def says_head(fields: Mapping[str, Any]) -> bool:
    is_named = _ARCHITECTURES.search(str(fields.get("architectures")))
    return bool(is_named or _FIELDS & fields.keys())


def states_mtp(fields: Mapping[str, Any]) -> bool:
    """Of a model's config. Fine-tunes often keep the field, and lose the tensors."""
    text = fields.get("text_config")
    count = (text if isinstance(text, dict) else fields).get("mtp_num_hidden_layers")
    is_qwen = str(fields.get("model_type")).startswith("qwen3_5")
    return is_qwen and bool(count) and not says_head(fields)


def looks_like_head(folder: Folder) -> bool:
    """EAGLE's and Kangaroo's config.json is that of a Llama with one layer."""
    if not (folder.path / CONFIG).exists():
        return any((folder.path / name / CONFIG).exists() for name in ADAPTER_FOLDERS["verifier"])
    fields = read_json(folder.path / CONFIG)
    is_one_layer = fields.get("num_hidden_layers") == 1
    return says_head(fields) or (is_one_layer and not has_tokenizer(folder.path))
