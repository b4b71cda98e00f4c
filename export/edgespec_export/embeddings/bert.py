"""BERT and its relatives, as transformers loads them."""

from dataclasses import dataclass
from typing import Any

import torch
import transformers

from edgespec.bundle.embedding_bundle import EMBEDDINGS, MASK
from edgespec.errors import ExportError, first_line
from edgespec_export.encoders.builder import EncoderBuilder
from edgespec_export.hub import CONFIG, Folder
from edgespec_export.json_files import read_json
from edgespec_export.refusals import damaged_file, refusal, require_count
from edgespec_export.tensor_files import read_tensors


@dataclass(frozen=True)
class _Family:
    layers: str = "encoder.layer"
    #: Within a layer: queries, keys, values, their output and its norm; up, down and its norm.
    modules: tuple[str, ...] = (
        *(f"attention.self.{name}" for name in ("query", "key", "value")),
        *("attention.output.dense", "attention.output.LayerNorm"),
        *("intermediate.dense", "output.dense", "output.LayerNorm"),
    )
    activation: str = "hidden_act"
    #: Whether positions are counted from the one after the padding's id.
    skips_positions: bool = False


_ROBERTA = _Family(skips_positions=True)
_FAMILIES = {
    "bert": _Family(),
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "camembert": _ROBERTA,
    "distilbert": _Family(
        "transformer.layer",
        (
            *(f"attention.{name}_lin" for name in ("q", "k", "v", "out")),
            *("sa_layer_norm", "ffn.lin1", "ffn.lin2", "output_layer_norm"),
        ),
        "activation",
    ),
}
_USUAL = {"position_embedding_type": "absolute", "is_decoder": False, "quantization_config": None}


def read_config(folder: Folder) -> Any:
    fields = read_json(folder.path / CONFIG)
    if str(kind := fields.get("model_type")) not in _FAMILIES:
        raise ExportError(
            f"{folder.name} is an embedding model of type {kind}, which edgespec does not "
            f"implement; choose one of type {', '.join(_FAMILIES)}."
        )
    for key, usual in _USUAL.items():
        if fields.get(key) not in (None, usual):
            raise refusal(key, fields[key])
    if "AutoModel" in str(fields.get("auto_map")):
        raise refusal("auto_map", fields["auto_map"], "a checkpoint's own code is never run")
    try:
        config = transformers.AutoConfig.for_model(**fields)
    except Exception as error:  # transformers raises no common type
        raise damaged_file(folder.path / CONFIG, first_line(error)) from error
    for key in ("hidden_size", "num_hidden_layers", "max_position_embeddings", "vocab_size"):
        require_count(key, getattr(config, key))
    return config


def most_tokens(config: Any) -> int:
    return int(config.max_position_embeddings - _first_position(config))


def load_original(folder: Folder, config: Any) -> Any:
    read_tensors(folder)  # downloads them, and refuses a file that is damaged or holds code
    try:
        model, found = transformers.AutoModel.from_pretrained(
            folder.path,
            config=config,
            dtype=torch.float32,
            local_files_only=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    except Exception as error:  # transformers raises no common type
        raise damaged_file(folder.path, first_line(error)) from error
    if missing := [name for name in found["missing_keys"] if not name.startswith("pooler.")]:
        raise damaged_file(folder.path, f"it lacks the tensor {min(missing)}")
    return model.eval().requires_grad_(False)


def position_rows(model: Any, count: int) -> torch.Tensor:
    """What is added to each token's embedding. Every token is of the first type."""
    first, tables = _first_position(model.config), model.embeddings
    rows = tables.position_embeddings.weight[first : first + count]
    types = getattr(tables, "token_type_embeddings", None)
    return rows if types is None else rows + types.weight[0]


def describe_layers(model: Any, b: EncoderBuilder) -> str:
    """Returns the last layer's rows."""
    config = model.config
    family = _FAMILIES[config.model_type]

    def linear(module: Any, x: str) -> str:
        return b.linear(x, module.weight, module.bias)

    def norm(module: Any, x: str) -> str:
        return b.layer_norm(x, module.weight, module.bias, module.eps)

    x = norm(model.embeddings.LayerNorm, b.input(EMBEDDINGS, config.hidden_size))
    mask = b.input(MASK, 1)
    for layer in model.get_submodule(family.layers):
        *qkv, out, first_norm, up, down, last_norm = map(layer.get_submodule, family.modules)
        q, k, v = (linear(module, x) for module in qkv)
        mixed = b.attention(q, k, v, config.num_attention_heads, mask=mask)
        x = norm(first_norm, b.add(x, linear(out, mixed)))
        hidden = b.activation(linear(up, x), getattr(config, family.activation))
        x = norm(last_norm, b.add(x, linear(down, hidden)))
    return x


def _first_position(config: Any) -> int:
    return (config.pad_token_id or 0) + 1 if _FAMILIES[config.model_type].skips_positions else 0
