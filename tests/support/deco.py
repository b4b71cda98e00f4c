"""Small DECO checkpoints, and the model as its paper and training code define it."""

import json

import torch

from benchmarks import random_deco

FIELDS = random_deco.deco_fields(layers=3, hidden=72, heads=6, dense=100, experts=13) | {
    "vocab_size": 403,
    "max_position_embeddings": 700,
    "num_query_groups": 2,
    "moe_ffn_hidden_size": 20,
    "moe_shared_expert_intermediate_size": 24,
}
V1 = {"router_norm_type": "rms", "expert_act_func": "silu"}


def save(folder, **changes):
    return random_deco.write_checkpoint(folder, FIELDS | changes)


def logits(folder, tokens):
    """In float64, a token and an expert at a time, with no code of the exporter's."""
    c = json.loads((folder / "config.json").read_text())
    stored = torch.load(folder / "pytorch_model.bin")
    w = {name.removesuffix(".weight"): tensor.double() for name, tensor in stored.items()}
    h = w["model.embed_tokens"][tokens]
    for layer in range(c["num_layers"]):
        prefix = f"model.layers.{layer}."
        own = {name.removeprefix(prefix): t for name, t in w.items() if name.startswith(prefix)}
        h = h + _attention(c, own, _rms(c, h, own["input_layernorm"]))
        x = _rms(c, h, own["post_attention_layernorm"])
        if c["moe_layer_freq"][layer]:
            h = h + torch.stack([_sparse_ffn(c, own, row) for row in x])
        else:
            h = h + _swiglu(own, "mlp", x)
    return (_rms(c, h, w["model.norm"]) @ w["lm_head"].T).numpy()


def _rms(c, v, gain):
    return gain * v / (v.square().mean(-1, keepdim=True) + c["norm_epsilon"]).sqrt()


def _silu(z):
    return z / (1 + (-z).exp())


def _swiglu(w, name, x):
    gate, up, down = (w[f"{name}.{part}_proj"].T for part in ("gate", "up", "down"))
    return (_silu(x @ gate) * (x @ up)) @ down


def _attention(c, w, x):
    heads, size = c["num_attention_heads"], c["hidden_size"] // c["num_attention_heads"]
    q, k, v = ((x @ w[f"self_attn.{n}_proj"].T).reshape(len(x), -1, size) for n in "qkv")
    exponents = torch.arange(size // 2, dtype=torch.float64) / (size // 2)
    turns = torch.exp(1j * torch.arange(len(x))[:, None, None] * c["rope_theta"] ** -exponents)
    q, k = (torch.complex(*t.chunk(2, -1)) * turns for t in (q, k))
    future = torch.ones(len(x), len(x)).triu(1).bool()
    outputs = []
    for head in range(heads):
        group = head * c["num_query_groups"] // heads
        scores = (q[:, head] @ k[:, group].conj().T).real / size**0.5
        outputs.append(scores.masked_fill(future, -torch.inf).softmax(-1) @ v[:, group])
    return torch.cat(outputs, -1) @ w["self_attn.o_proj"].T


def _sparse_ffn(c, w, x):
    m, activation, kind = c["moe_ffn_hidden_size"], c["expert_act_func"], c["router_norm_type"]
    r = w["mlp.moe_router"] @ x
    alpha = 1 if kind == "null" else w.get("mlp.router_norm", c["router_norm_init_var"])
    g = _rms(c, r.clamp(min=0), alpha) if kind == "rms" else alpha * r.clamp(min=0)
    up = w["mlp.expert_up_proj"] @ x
    z = up if c["expert_not_gated"] else w["mlp.expert_gate_proj"] @ x
    mean = z.mean() if activation in ("norm_silu", "norm_silu_norms") else 0
    y = torch.zeros_like(x)
    for e in (r > 0).nonzero().flatten().tolist():
        own = slice(e * m, e * m + m)
        centred = z[own] - mean
        if activation in ("norm_silu", "norm_silu_nomean"):
            centred = _rms(c, centred, w["mlp.expert_act.rms_norm"])
        a = _silu(centred) * (1 if c["expert_not_gated"] else up[own])
        y += g[e] * w["mlp.expert_down_proj"][:, own] @ a
    has_shared = c["moe_shared_expert_intermediate_size"]
    return y + _swiglu(w, "mlp.shared_experts", x) if has_shared else y
