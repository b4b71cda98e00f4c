"""Quantises a tiny random Llama with each format's own library, and records that library's logits.

    python -m tests.support.quantisers FOLDER [NAME...]

It needs LIBRARIES on the path. tests/export/vectors holds what it wrote with them.
"""

import contextlib
import functools
import importlib
import importlib.machinery
import json
import sys
import tempfile
import types
from pathlib import Path

import safetensors.torch
import torch

from tests.support import checkpoints

#: Installed without their dependencies, which would replace torch.
LIBRARIES = [
    "auto-gptq==0.7.1",
    "autoawq==0.2.7.post3",
    "compressed-tensors==0.21.0",
    "loguru==0.8.0",
    "nvidia-modelopt==0.49.0",
    "omegaconf==2.4.0",
    "pulp==3.3.2",
]
TOKENS = [3, 17, 9, 30, 4, 4, 21, 12, 27, 8, 1, 19]
LOGITS = "the library's logits"


def tiny_model(**fields):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    model = checkpoints.random_model(vocab_size=32, num_hidden_layers=1, **sizes | fields)
    return model.requires_grad_(False)


def linears(model):
    layers = model.model.layers.named_modules(prefix="model.layers")
    return [(name, module) for name, module in layers if isinstance(module, torch.nn.Linear)]


def logits_of(model):
    with torch.no_grad():
        return model(torch.tensor([TOKENS])).logits[0].float().contiguous()


def import_alone(name):
    """These packages' __init__ need a transformers of their own time."""
    parts = name.split(".")
    folder = Path(importlib.machinery.PathFinder.find_spec(parts[0]).origin).parent
    for depth in range(1, len(parts)):
        package = sys.modules.setdefault(".".join(parts[:depth]), types.ModuleType(name))
        package.__path__ = [str(folder.joinpath(*parts[1:depth]))]
    return importlib.import_module(name)


def grids(weight, groups, bits, symmetric):
    """Scales in fp16 and zero points, of [outputs, groups], that no weight is clipped by."""
    grouped = weight[:, groups.argsort(stable=True)].unflatten(1, (int(groups.max()) + 1, -1))
    low, high = grouped.amin(-1), grouped.amax(-1)
    if symmetric:
        scales = (torch.maximum(-low, high) / (2 ** (bits - 1) - 0.6)).half().float()
        return scales, torch.full_like(scales, 2 ** (bits - 1))
    scales = ((high - low) / (2**bits - 2)).half().float()
    return scales, (-low / scales).ceil()


def awq(group_size, **fields):
    gemm, model = import_alone("awq.modules.linear.gemm"), tiny_model(**fields)
    tensors = dict(model.state_dict())
    for name, linear in linears(model):
        groups = torch.arange(linear.in_features) // group_size
        scales, zeros = (x.T.contiguous() for x in grids(linear.weight, groups, 4, False))
        packed = gemm.WQLinear_GEMM.from_linear(linear, 4, group_size, False, scales, zeros)
        del tensors[f"{name}.weight"]
        tensors |= {
            f"{name}.{part}": getattr(packed, part) for part in ("qweight", "qzeros", "scales")
        }
        wide = packed.scales.float()
        linear.weight.data = gemm.dequantize_gemm(
            packed.qweight, packed.qzeros, wide, 4, group_size
        ).T
    settings = {"bits": 4, "group_size": group_size, "version": "gemm", "zero_point": True}
    return model, tensors, {"quant_method": "awq", **settings}, logits_of(model)


def gptq(bits, group_size, symmetric, act_order=False, **fields):
    layers, model = import_alone("auto_gptq.nn_modules.qlinear.qlinear_cuda"), tiny_model(**fields)
    for name, linear in linears(model):
        inputs, outputs = linear.in_features, linear.out_features
        groups = torch.arange(inputs) // (inputs if group_size == -1 else group_size)
        groups = groups[torch.randperm(inputs)] if act_order else groups
        packed = layers.QuantLinear(
            bits, group_size, inputs, outputs, True, weight_dtype=torch.float32
        )
        packed.pack(linear, *grids(linear.weight, groups, bits, symmetric), groups.int())
        model.set_submodule(name, packed)
    tensors = {n: t.half() if n.endswith("scales") else t for n, t in model.state_dict().items()}
    settings = {"bits": bits, "group_size": group_size, "sym": symmetric, "desc_act": act_order}
    return model, tensors, {"quant_method": "gptq", **settings}, logits_of(model)


def compressed(preset, **changes):
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization import utils

    model, scheme = tiny_model(), quantization.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = weights = scheme.weights.model_copy(update=changes)
    config = quantization.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for _, linear in linears(model):
        rows, groups = linear.weight_scale.reshape(len(linear.weight_scale), -1).shape
        blocks = linear.weight.unflatten(1, (groups, -1)).unflatten(0, (rows, -1))
        low, high, overall = blocks.amin((1, 3)), blocks.amax((1, 3)), None
        if hasattr(linear, "weight_global_scale"):
            overall = linear.weight_global_scale.copy_(utils.generate_gparam(low.min(), high.max()))
        scales, zeros = utils.calculate_qparams(low, high, weights, overall)
        linear.weight_scale.copy_(scales.bfloat16().reshape(linear.weight_scale.shape))
        linear.weight_zero_point.copy_(zeros.reshape(linear.weight_zero_point.shape))
        for name in {"input_scale", "input_global_scale"} & set(dir(linear)):
            getattr(linear, name).fill_(1)
    # edgespec takes the weights, and rounds activations in its own way.
    activations, scheme.input_activations = scheme.input_activations, None
    for _, linear in linears(model):
        linear.quantization_scheme = scheme
    logits, scheme.input_activations = logits_of(model), activations
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    with tempfile.TemporaryDirectory() as folder:
        model.config.save_pretrained(folder)
        compressor.update_config(folder)
        settings = json.loads(Path(folder, "config.json").read_text())["quantization_config"]
    return model, model.state_dict(), settings, logits


def modelopt(recipe, **fields):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint, unified_export_hf

    model, config = tiny_model(**fields), getattr(mtq, recipe)
    model.config.architectures = ["LlamaForCausalLM"]
    mtq.quantize(model, config, lambda m: m(torch.randint(32, (4, 32))))
    # Export does this first, which changes the weights.
    unified_export_hf.requantize_resmooth_fused_llm_layers(model)
    with mtq.set_quantizer_by_cfg_context(
        model, [{"quantizer_name": "*input_quantizer", "enable": False}]
    ):
        logits = logits_of(model)
    with tempfile.TemporaryDirectory() as folder:
        export_hf_checkpoint(model, export_dir=folder)
        tensors = safetensors.torch.load(Path(folder, "model.safetensors").read_bytes())
        settings = json.loads(Path(folder, "config.json").read_text())["quantization_config"]
    return model, tensors, settings, logits


def modelopt_fp4():
    """Its simulation needs a GPU, so this takes the two functions that pack and unpack."""
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    model = tiny_model()
    tensors = dict(model.state_dict())
    for name, linear in linears(model):
        packed, scales, overall = NVFP4QTensor.quantize(linear.weight, 16)
        parts = {
            "weight": packed._quantized_data,
            "weight_scale": scales,
            "weight_scale_2": overall,
        }
        tensors |= {f"{name}.{part}": tensor for part, tensor in parts.items()}
        linear.weight.data = packed.dequantize(
            torch.float32, scale=scales, double_scale=overall, block_sizes={-1: 16}
        )
    return model, tensors, {"quant_method": "modelopt", "quant_algo": "NVFP4"}, logits_of(model)


make = functools.partial
BIASES = {"attention_bias": True, "mlp_bias": True}
VARIANTS = {
    "awq": make(awq, 32, attention_bias=True),
    "gptq": make(gptq, 4, 64, True),
    "gptq-act-order": make(gptq, 4, 32, False, act_order=True, **BIASES),
    "gptq-2-bit": make(gptq, 2, 32, False),
    "gptq-3-bit": make(gptq, 3, -1, True),
    "gptq-8-bit": make(gptq, 8, 64, True),
    "compressed-w4a16": make(compressed, "W4A16", group_size=64),
    "compressed-w4a16-asymmetric": make(compressed, "W4A16_ASYM", group_size=32),
    "compressed-w8a16": make(compressed, "W8A16", group_size=32),
    "compressed-w8a8": make(compressed, "W8A8"),
    "compressed-fp8": make(compressed, "FP8"),
    "compressed-fp8-blocks": make(compressed, "FP8_BLOCK", block_structure=[16, 32]),
    "compressed-nvfp4": make(compressed, "NVFP4"),
    "modelopt-awq": make(modelopt, "INT4_AWQ_CFG", hidden_size=128),
    "modelopt-int8": make(modelopt, "INT8_SMOOTHQUANT_CFG"),
    "modelopt-fp8": make(modelopt, "FP8_DEFAULT_CFG"),
    "modelopt-nvfp4": modelopt_fp4,
}


def main(folder, *names):
    """One file each, with config.json as its metadata."""
    for name in names or VARIANTS:
        with contextlib.redirect_stdout(sys.stderr):
            model, tensors, settings, logits = VARIANTS[name]()
        config = model.config.to_diff_dict() | {"quantization_config": settings}
        stored = {key: tensor.contiguous().clone() for key, tensor in tensors.items()}
        path = Path(folder, f"{name}.safetensors")
        safetensors.torch.save_file(stored | {LOGITS: logits}, path, {"config": json.dumps(config)})
    print(json.dumps(list(names or VARIANTS)))


if __name__ == "__main__":
    main(*sys.argv[1:])
