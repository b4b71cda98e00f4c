"""Llama's layers under their published names, for packed batches and unrolled steps."""

from dataclasses import dataclass

import torch
from torch.nn import Linear, RMSNorm, functional

from edgespec_export.training.batches import Batch

ROPE_THETA = 100_000.0

#: Keys and values, each [rows, heads, head_dim]: of the prompts, and then of each step's answers.
Past = list[tuple[torch.Tensor, torch.Tensor]]


@dataclass(frozen=True)
class Shape:
    layers: int
    vocab_size: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp: int
    epsilon: float
    max_context: int

    def norm(self) -> RMSNorm:
        return RMSNorm(self.hidden, self.epsilon)

    def normalised(self, states: torch.Tensor) -> torch.Tensor:
        return functional.rms_norm(states, [self.hidden], eps=self.epsilon)

    def llama_config(self) -> dict[str, object]:
        return {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "vocab_size": self.vocab_size,
            "hidden_size": self.hidden,
            "intermediate_size": self.mlp,
            "num_hidden_layers": 1,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_dim,
            "hidden_act": "silu",
            "rms_norm_eps": self.epsilon,
            "rope_theta": ROPE_THETA,
            "max_position_embeddings": self.max_context,
            "tie_word_embeddings": False,
        }


class Mlp(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.gate_proj = Linear(shape.hidden, shape.mlp, bias=False)
        self.up_proj = Linear(shape.hidden, shape.mlp, bias=False)
        self.down_proj = Linear(shape.mlp, shape.hidden, bias=False)

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        return self.down_proj(functional.silu(self.gate_proj(rows)) * self.up_proj(rows))


class Attention(torch.nn.Module):  # type: ignore[misc]
    """At step s, an answer row is a draft whose root is s rows before it.

    So it sees the first step's keys up to that root, and one key of each later step.
    """

    def __init__(self, shape: Shape, inputs: int) -> None:
        super().__init__()
        self._dim = shape.head_dim
        self.q_proj = Linear(inputs, shape.heads * self._dim, bias=False)
        self.k_proj = Linear(inputs, shape.kv_heads * self._dim, bias=False)
        self.v_proj = Linear(inputs, shape.kv_heads * self._dim, bias=False)
        self.o_proj = Linear(shape.heads * self._dim, shape.hidden, bias=False)
        # With queries equal to keys, a row starts by attending to itself. In EAGLE-3 that is the
        # only way in for its token.
        with torch.no_grad():
            keys = self.k_proj.weight.mul_(3**0.5).unflatten(0, (shape.kv_heads, self._dim))
            queries = keys.repeat_interleave(shape.heads // shape.kv_heads, dim=0)
            self.q_proj.weight.copy_(queries.flatten(0, 1))

    def begin(self, prompts: torch.Tensor, batch: Batch) -> Past:
        """A prompt's rows have no loss, and so need no more than their keys and values."""
        return [self._keys_and_values(prompts, self._turns(batch.parted(batch.positions)[0]))]

    def forward(self, answers: torch.Tensor, batch: Batch, past: Past) -> torch.Tensor:
        """One step, which is added to `past`."""
        turns = self._turns(batch.parted(batch.positions)[1])
        past.append(self._keys_and_values(answers, turns))
        queries = _rotated(self.q_proj(answers).unflatten(1, (-1, self._dim)), turns)
        sizes = [batch.prompt_rows] + [batch.answer_rows] * (len(past) - 1)
        keys, values = (
            zip(*(rows.split(size) for rows, size in zip(side, sizes, strict=True)), strict=True)
            for side in zip(*past, strict=True)
        )
        mixed = [
            _attend(q, torch.cat(k), torch.cat(v), _mask(len(k[0]), len(q), len(k) - 2, q.device))
            for q, k, v in zip(queries.split(batch.answer_rows), keys, values, strict=True)
        ]
        return self.o_proj(torch.cat(mixed))

    def _keys_and_values(
        self, rows: torch.Tensor, turns: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        keys, values = (p(rows).unflatten(1, (-1, self._dim)) for p in (self.k_proj, self.v_proj))
        return _rotated(keys, turns), values

    def _turns(self, positions: torch.Tensor) -> torch.Tensor:
        exponents = torch.arange(0, self._dim, 2, device=positions.device) / self._dim
        angles = positions[:, None, None] * ROPE_THETA**-exponents
        return torch.stack([angles.cos(), angles.sin()])


def _rotated(rows: torch.Tensor, turns: torch.Tensor) -> torch.Tensor:
    (cos, sin), (first, second) = turns.to(rows.dtype), rows.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def _attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """In bfloat16 on a CPU, this takes half the time of torch's fused attention."""
    rows, heads, dim = q.shape
    by_kv_head = (q * dim**-0.5).transpose(0, 1).reshape(k.shape[1], -1, dim)
    scores = (by_kv_head @ k.permute(1, 2, 0)).view(heads, rows, -1)
    weights = (scores + torch.where(mask, 0, -torch.inf).to(scores.dtype)).softmax(-1)
    mixed = weights.view(k.shape[1], -1, len(k)) @ v.transpose(0, 1)
    return mixed.view(heads, rows, dim).transpose(0, 1).flatten(1)


def _mask(prompt: int, answer: int, step: int, device: torch.device) -> torch.Tensor:
    rows = torch.arange(answer, device=device)
    behind = rows[:, None] - rows
    later = [behind == step - earlier for earlier in range(1, step + 1)]
    return torch.cat([behind.new_ones(answer, prompt, dtype=torch.bool), behind >= step, *later], 1)
