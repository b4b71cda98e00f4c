"""Writes a DECO checkpoint with random weights, in the format of its authors' converter.

python -m benchmarks.random_deco 0.5b FOLDER
"""

import argparse
import functools
import importlib.resources
import json
from pathlib import Path
from typing import Any

import torch
from sentencepiece import SentencePieceTrainer, sentencepiece_model_pb2

from edgespec.selftest.random_routing import shift_router
from edgespec_export.config import read_config
from edgespec_export.families.deco.torch_model import build_deco
from edgespec_export.lazy_model import feed_from
from edgespec_export.sources.floats import FloatSource

_TRAINED_PIECES = 400
_CALIBRATION_TOKENS = 256


def deco_fields(layers: int, hidden: int, heads: int, dense: int, experts: int) -> dict[str, Any]:
    return {
        "vocab_size": 73448,
        "max_position_embeddings": 4096,
        "rope_theta": 10000.0,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "num_layers": layers,
        "hidden_size": hidden,
        "ffn_hidden_size": dense,
        "num_attention_heads": heads,
        "num_query_groups": heads,
        "norm_epsilon": 1e-5,
        "use_mup": False,
        "use_blockffn": True,
        "num_experts": experts,
        "moe_ffn_hidden_size": 64,
        "moe_shared_expert_intermediate_size": 128,
        "moe_layer_freq": [0] + [1] * (layers - 1),
        "router_act_func": "relu",
        "router_norm_type": "simple",
        "router_norm_fixed": False,
        "router_norm_scalar": False,
        "router_norm_init_var": 0.1,
        "expert_not_gated": True,
        "expert_act_func": "norm_silu",
        "expert_act_norm_type": "normal",
        "moe_router_enable_expert_bias": False,
        "moe_expert_bias_apply_method": "rms",
        "router_type": "topk",
        "moe_router_topk": 2,
        "moe_router_topp": 0.5,
        "moe_router_pre_softmax": False,
        "moe_router_score_function": "softmax",
        "moe_router_topk_scaling_factor": None,
    }


SIZES = {
    "0.1b": deco_fields(16, 768, 6, 1920, 42),
    "0.2b": deco_fields(20, 1024, 8, 2560, 57),
    "0.5b": deco_fields(27, 1280, 10, 3360, 77),
    "1.2b": deco_fields(32, 1792, 14, 4480, 102),
    # Not the authors': its routed experts are 88% of the weights that a dense step reads.
    "mostly-experts": deco_fields(28, 1024, 8, 2560, 180)
    | {"moe_ffn_hidden_size": 128, "num_query_groups": 2},
}


def write_checkpoint(
    folder: Path, fields: dict[str, Any], share: float = 0.2, dtype: torch.dtype = torch.bfloat16
) -> Path:
    """About `share` of the experts are active, more for some tokens and fewer for others."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(fields, indent=1))
    _write_tokenizer(folder, fields["vocab_size"])
    (_, config), random = read_config(folder), torch.Generator().manual_seed(0)
    model = build_deco(config)
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    tensors = {name: _draw(name, shape, random).to(dtype) for name, shape in shapes.items()}

    def shift(stored: torch.Tensor, router: Any, inputs: tuple[torch.Tensor, ...]) -> None:
        rows = shift_router(stored.float().numpy(), inputs[0][0].numpy(), share)
        stored.copy_(torch.from_numpy(rows))

    # One pass shifts them all, each just before it runs.
    for name, module in model.named_modules():
        if name.endswith("moe_router"):
            module.register_forward_pre_hook(functools.partial(shift, tensors[f"{name}.weight"]))
    feed_from(FloatSource(tensors), model)
    tokens = torch.randint(config.vocab_size, (1, _CALIBRATION_TOKENS), generator=random)
    with torch.no_grad():
        model(tokens, use_cache=False, logits_to_keep=1)
    torch.save(tensors, folder / "pytorch_model.bin")
    return folder


def _draw(name: str, shape: torch.Size, random: torch.Generator) -> torch.Tensor:
    values = torch.randn(shape, generator=random)
    if name.endswith("embed_tokens.weight"):
        # The direction that all hidden states share.
        return values + torch.randn(shape[1], generator=random)
    if name.endswith("router_norm.weight"):
        return 0.3 + 0.3 * values
    if len(shape) == 1:
        return 1 + 0.2 * values
    # Small branches leave each token its own routing, in the last layers too.
    is_branch = name.endswith(("o_proj.weight", "down_proj.weight"))
    return values * (shape[1] ** -0.5 * (0.25 if is_branch else 1))


def _write_tokenizer(folder: Path, vocab_size: int) -> None:
    """SentencePiece, filled up to the vocabulary's size with pieces that no text has."""
    text = importlib.resources.files("edgespec_export").joinpath("texts/calibration.txt")
    path = folder / "tokenizer.model"
    with path.open("wb") as file:
        SentencePieceTrainer.train(
            sentence_iterator=filter(str.isascii, text.read_text("utf-8").splitlines()),
            model_writer=file,
            model_type="bpe",
            vocab_size=_TRAINED_PIECES,
            byte_fallback=True,
            normalization_rule_name="identity",
            minloglevel=2,
        )
    model = sentencepiece_model_pb2.ModelProto.FromString(path.read_bytes())
    for index in range(_TRAINED_PIECES, vocab_size):
        model.pieces.add(piece=f"▁#{index}", score=-1e6)
    path.write_bytes(model.SerializeToString())
    tokens = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    config = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, **tokens}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", choices=SIZES)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    if arguments.folder.exists() and any(arguments.folder.iterdir()):
        parser.error(f"{arguments.folder} is not empty; choose another folder")
    write_checkpoint(arguments.folder, SIZES[arguments.size])


if __name__ == "__main__":
    main()
