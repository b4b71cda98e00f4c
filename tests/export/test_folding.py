"""An order or a scale of a matrix's inputs, moved into whatever makes those inputs."""

import re

import pytest
import safetensors.torch
import torch

from edgespec_export.json_files import read_json
from tests.support import checkpoints
from tests.support.imports import export, save_checkpoint

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "head_dim": 16}
MODELS = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "phi3": {},
    "granitemoehybrid": {"shared_intermediate_size": 96},
    "mixtral": {},
    "qwen3_moe": {"moe_intermediate_size": 32},
}
LINEAR = re.compile(r".*\.(\w+_proj|w\d|\w+_linear)\.weight")


def exported_with(family, tmp_path, extras, settings):
    """In int8. `extras` gives a matrix's groups and factors, and their tensors."""
    model = checkpoints.random_model(family, **SIZES | MODELS[family])
    folder = checkpoints.save(tmp_path / "floats", model)
    floats = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    tensors = dict(floats)
    for name in filter(LINEAR.fullmatch, sorted(floats)):
        rows, inputs = floats[name].shape
        values = torch.randint(-128, 128, (rows, inputs), dtype=torch.int8)
        groups, factors, parts = extras(name, inputs)
        scales = (0.001 + 0.002 * torch.rand(rows, int(groups.max()) + 1)).half()
        floats[name] = values * scales.float()[:, groups] * factors
        parts |= {"weight": values, "weight_scale": scales}
        tensors |= {name.removesuffix("weight") + part: t.clone() for part, t in parts.items()}
    safetensors.torch.save_file(floats, folder / "model.safetensors")
    config = read_json(folder / "config.json") | {"quantization_config": settings}
    exported = export(save_checkpoint(tmp_path / "model", config, tensors), tmp_path)
    original = type(model).from_pretrained(folder, experts_implementation="eager")
    assert export(tmp_path / "model", tmp_path / "wide", "fp32").error(original) < 1e-4
    # Export's own check runs on the weights before they are folded, over a longer text.
    assert exported.bundle.manifest.quality.kl_divergence < 0.01
    return {kind: result.split()[1] for kind, result in exported.results.items()}


@pytest.mark.parametrize("family", MODELS)
def test_downs_order_goes_into_gate_and_up(family, tmp_path):
    def extras(name, inputs):
        is_down = re.search("down_proj|w2|output_linear", name)
        groups = (torch.randperm(inputs) if is_down else torch.arange(inputs)) // 32
        return groups, 1, {"weight_g_idx": groups.int()}

    groups = {"all": {"weights": {"num_bits": 8, "group_size": 32}}}
    settings = {"quant_method": "compressed-tensors", "format": "int-quantized"}
    results = exported_with(family, tmp_path, extras, settings | {"config_groups": groups})
    assert {results[kind] for kind in results.keys() - {"embedding", "head"}} == {"exact"}


@pytest.mark.parametrize(
    ("family", "agree"), [*((family, True) for family in MODELS), ("llama", False)]
)
def test_scales_go_into_norms_values_and_up(family, agree, tmp_path):
    shared = 0.5 + torch.rand(96, generator=torch.Generator().manual_seed(0))

    def extras(name, inputs):
        factors = shared[:inputs] if agree else 0.5 + torch.rand(inputs)
        if agree and "o_proj" in name:
            factors = shared[:32].reshape(2, 1, 16).expand(2, 2, 16).flatten()
        return torch.zeros(inputs, dtype=torch.long), factors, {"pre_quant_scale": factors}

    settings = {"quant_method": "modelopt", "quant_algo": "W8A16"}
    results = exported_with(family, tmp_path, extras, settings)
    requantised = {kind for kind, result in results.items() if result == "requantised"}
    # A router reads the same norm as the experts, and wants no scales.
    left = {"qkv", "out", "gate_up"} if not agree else {"experts.up"} & results.keys()
    assert requantised == {"embedding", "head", *left}
