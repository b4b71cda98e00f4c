"""A small random encoder that has every operation, and the same in torch."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional

from edgespec_export.encoders.builder import EncoderBuilder

WIDTH, HEADS, HEAD, PATCH = 48, 2, 24, 20
MOST_ROWS = 512


@dataclass
class Folder:
    """Stands for a bundle that has nothing but an encoder."""

    path: Path
    cache: Path
    id: str = "0" * 20


def random_inputs(sequences, rows, seed=0):
    random = np.random.default_rng(seed)
    angles = random.uniform(0, 6, (sequences, rows, HEAD // 2))
    lengths = np.r_[rows, random.integers(1, rows + 1, sequences - 1)]
    inputs = {
        "patches": random.standard_normal((sequences, rows, PATCH)),
        "cos": np.cos(angles),
        "sin": np.sin(angles),
        "mask": (np.arange(rows) < lengths[:, None])[..., None],
    }
    return {name: x.astype(np.float32) for name, x in inputs.items()}


def _tensors():
    generator = torch.Generator().manual_seed(0)
    shapes = dict.fromkeys(["q", "k", "v", "o"], (WIDTH, WIDTH))
    shapes |= {"patch": (WIDTH, PATCH), "gate": (70, WIDTH), "up": (70, WIDTH)}
    shapes |= {"down": (WIDTH, 70), "joined": (33, 2 * WIDTH), "table": (10, 40)}
    shapes |= {"gain": (WIDTH,), "bias": (WIDTH,), "head_gain": (HEAD,)}
    return {
        name: torch.randn(shape, generator=generator) / (shape[-1] ** 0.5 if shape[1:] else 1)
        for name, shape in shapes.items()
    }


def write_encoder(folder, weights="fp32"):
    folder.mkdir(parents=True, exist_ok=True)
    t, b = _tensors(), EncoderBuilder(folder, weights)
    b.table("positions", t["table"], exact=False)
    x = b.linear(b.input("patches", PATCH), t["patch"], t["bias"])
    cos, sin, mask = b.input("cos", HEAD // 2), b.input("sin", HEAD // 2), b.input("mask", 1)
    h = b.layer_norm(x, t["gain"], t["bias"], 1e-2)
    q = b.rope(b.rms_norm(b.linear(h, t["q"]), t["head_gain"], 1e-2, HEAD), cos, sin)
    k = b.rope(b.linear(h, t["k"], t["bias"]), cos, sin, span=HEAD // 2)
    v = b.clip(b.linear(h, t["v"]), -1.5, float("inf"))
    x = b.add(x, b.linear(b.attention(q, k, v, HEADS, mask=mask), t["o"]))
    h = b.rms_norm(x, None, 1e-2)
    gated = b.multiply(b.activation(b.linear(h, t["gate"]), "gelu_new"), b.linear(h, t["up"]))
    x = b.add(x, b.linear(gated, t["down"]))
    x = b.add(x, b.attention(x, b.activation(x, "silu"), b.activation(x, "relu"), 3, scale=0.1))
    outputs = {
        "joined": b.activation(b.linear(b.join(x, 2), t["joined"]), "gelu"),
        "mean": b.layer_norm(b.affine(b.mean(x, 3), t["gain"], t["bias"]), None, None, 1e-6),
    }
    samples = [{name: x[0] for name, x in random_inputs(1, 72, seed).items()} for seed in (8, 9)]
    return b.finish(outputs, samples, MOST_ROWS, most_sequences=4)


def write_attention(folder, weights, size):
    """Two heads of that size, between the inputs q, k and v and the output y."""
    b, random = EncoderBuilder(folder, weights), np.random.default_rng(0)
    y = b.attention(*(b.input(name, 2 * size) for name in "qkv"), heads=2)
    sample = {name: random.standard_normal((5, 2 * size), np.float32) for name in "qkv"}
    return b.finish({"y": y}, [sample], MOST_ROWS)


def in_torch(inputs):
    t, f = _tensors(), functional
    patches, cos, sin, mask = (torch.tensor(inputs[n]) for n in ("patches", "cos", "sin", "mask"))

    def turn(x, spans):
        """As complex numbers."""
        pairs = torch.complex(*x.unflatten(-1, (HEADS, spans, 2, -1)).unbind(-2))
        turned = pairs * torch.complex(cos, sin).unflatten(-1, (1, spans, -1))
        return torch.stack([turned.real, turned.imag], -2).flatten(2)

    def attend(q, k, v, heads, **options):
        q, k, v = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in (q, k, v))
        return f.scaled_dot_product_attention(q, k, v, **options).transpose(1, 2).flatten(2)

    x = f.linear(patches, t["patch"], t["bias"])
    h = f.layer_norm(x, [WIDTH], t["gain"], t["bias"], 1e-2)
    q = f.rms_norm(f.linear(h, t["q"]).unflatten(-1, (HEADS, HEAD)), [HEAD], t["head_gain"], 1e-2)
    q, k = turn(q.flatten(2), 1), turn(f.linear(h, t["k"], t["bias"]), 2)
    v = f.linear(h, t["v"]).clamp(min=-1.5)
    x = x + f.linear(attend(q, k, v, HEADS, attn_mask=mask.bool().mT[:, None]), t["o"])
    h = f.rms_norm(x, [WIDTH], None, 1e-2)
    gated = f.gelu(f.linear(h, t["gate"]), approximate="tanh") * f.linear(h, t["up"])
    x = x + f.linear(gated, t["down"])
    x = x + attend(x, f.silu(x), f.relu(x), 3, scale=0.1)
    mean = x.unflatten(1, (-1, 3)).mean(2) * t["gain"] + t["bias"]
    return {
        "joined": f.gelu(f.linear(x.unflatten(1, (-1, 2)).flatten(2), t["joined"])).numpy(),
        "mean": f.layer_norm(mean, [WIDTH], eps=1e-6).numpy(),
    }
