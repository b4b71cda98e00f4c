"""DECO in PyTorch, since transformers lacks it and a checkpoint's own code is never run.

It computes every expert from the tensors as they are stored, and so shares no step with the export
that it checks.
"""

from typing import Any

import torch
import transformers
from torch.nn.functional import rms_norm, silu

from edgespec_export.families.deco.config import DecoSettings


def build_deco(config: Any) -> Any:
    """Its weights are yet to be assigned."""
    fields = {k: v for k, v in vars(config).items() if k != "deco"}
    llama = transformers.LlamaConfig.from_dict(fields | {"attn_implementation": "sdpa"})
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(llama)
        for layer in config.deco.sparse_layers:
            model.model.layers[layer].mlp = _Experts(config.deco, llama)
    model.model.rotary_emb = type(model.model.rotary_emb)(llama)
    return model.eval()


def _linear(inputs: int, outputs: int) -> Any:
    return torch.nn.Linear(inputs, outputs, bias=False)


class _Experts(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, settings: DecoSettings, llama: Any) -> None:
        super().__init__()
        self._settings, self._epsilon = settings, llama.rms_norm_eps
        hidden, all_widths = llama.hidden_size, settings.experts * settings.width
        self.moe_router = _linear(hidden, settings.experts)
        self.expert_up_proj = _linear(hidden, all_widths)
        self.expert_down_proj = _linear(all_widths, hidden)
        if settings.is_gated:
            self.expert_gate_proj = _linear(hidden, all_widths)
        if settings.stored_scales:
            self.router_norm = torch.nn.ParameterDict(
                {"weight": torch.empty(settings.stored_scales)}
            )
        if settings.normalises_activations:
            norm = torch.nn.RMSNorm(settings.width, self._epsilon)
            self.expert_act = torch.nn.ModuleDict({"rms_norm": norm})
        if width := settings.shared_width:
            sizes = {"gate": (hidden, width), "up": (hidden, width), "down": (width, hidden)}
            self.shared_experts = torch.nn.ModuleDict(
                {f"{name}_proj": _linear(*size) for name, size in sizes.items()}
            )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        s = self._settings
        gates = self.moe_router(x).relu()
        if s.normalises_gates:
            gates = rms_norm(gates, [s.experts], eps=self._epsilon)
        gates = gates * (self.router_norm.weight.float() if s.stored_scales else s.fixed_scale)

        z = (self.expert_gate_proj if s.is_gated else self.expert_up_proj)(x)
        if s.subtracts_mean:
            z = z - z.mean(-1, keepdim=True)
        z = z.unflatten(-1, (s.experts, s.width))
        if s.normalises_activations:
            z = self.expert_act.rms_norm(z)
        activated = (silu(z) * gates[..., None]).flatten(-2)
        y = self.expert_down_proj(activated * self.expert_up_proj(x) if s.is_gated else activated)
        if not s.shared_width:
            return y
        shared = self.shared_experts
        return y + shared.down_proj(silu(shared.gate_proj(x)) * shared.up_proj(x))
