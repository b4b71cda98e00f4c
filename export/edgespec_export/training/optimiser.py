"""Muon for the matrices and AdamW for the rest, with their schedule."""

from collections.abc import Iterable
from typing import Any

import torch

_WARM_UP = 0.03
_MOMENTUM, _WEIGHT_DECAY = 0.9, 0.1
# Of the quintic iteration that Muon's authors tuned.
_NEWTON_SCHULZ, _ITERATIONS = (3.4445, -4.7750, 2.0315), 5


class Optimiser:
    """torch's own Muon always computes in bfloat16, which most CPUs emulate very slowly."""

    def __init__(self, parameters: Iterable[torch.Tensor], rate: float, dtype: torch.dtype) -> None:
        self.parameters = [p for p in parameters if p.requires_grad]
        self._rate, self._dtype = rate, dtype
        self._matrices = [p for p in self.parameters if p.ndim == 2]
        self._momenta = [torch.zeros_like(p) for p in self._matrices]
        vectors = [p for p in self.parameters if p.ndim < 2]
        self._adam = torch.optim.AdamW(vectors, betas=(0.9, 0.95), weight_decay=0, fused=True)

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def step(self, progress: float) -> bool:
        """`progress` runs from 0 to 1. False, with nothing changed, if a gradient is not finite."""
        rate = self._rate * min(0.1 + progress / _WARM_UP, 1, (1 - progress) / 0.7)
        if not torch.nn.utils.clip_grad_norm_(self.parameters, 1.0).isfinite():
            return False
        self._adam.param_groups[0]["lr"] = rate
        self._adam.step()
        for matrix, momentum in zip(self._matrices, self._momenta, strict=True):
            momentum.lerp_(matrix.grad, 1 - _MOMENTUM)
            update = _orthogonalised(matrix.grad.lerp_(momentum, _MOMENTUM).to(self._dtype))
            # Scaled to the size of an update by AdamW, so that both take one rate.
            size = 0.2 * max(matrix.shape) ** 0.5
            matrix.mul_(1 - rate * _WEIGHT_DECAY).add_(update, alpha=-rate * size)
        for parameter in self.parameters:
            parameter.grad = None
        return True

    def state_dict(self) -> dict[str, Any]:
        return {"momenta": self._momenta, "adam": self._adam.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._adam.load_state_dict(state["adam"])
        for momentum, saved in zip(self._momenta, state["momenta"], strict=True):
            momentum.copy_(saved)


def _orthogonalised(matrix: torch.Tensor) -> torch.Tensor:
    if len(matrix) > matrix.shape[1]:
        return _orthogonalised(matrix.T.contiguous()).T
    a, b, c = _NEWTON_SCHULZ
    matrix = matrix / (matrix.norm() + 1e-12)
    for _ in range(_ITERATIONS):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=b, alpha=c), matrix, beta=a)
    return matrix
