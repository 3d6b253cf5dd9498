"""Muon, orthogonalising in FP32.

`torch.optim.Muon` always works in BF16, which a CPU without BF16 instructions emulates: there its step
costs more than a small model's forward and backward together. The update is otherwise the same as
torch's with `adjust_lr_fn="match_rms_adamw"`.
"""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_QUINTIC = (3.4445, -4.7750, 2.0315)
_ADAMW_RMS = 0.2


def orthogonalize(matrix: Tensor, steps: int) -> Tensor:
    """Newton-Schulz iteration: pushes every singular value towards 1."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalize(matrix.T, steps).T
    a, b, c = _QUINTIC
    x = matrix / matrix.norm().clamp_min(1e-7)
    for _ in range(steps):
        gram = x @ x.T
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x


class Muon(torch.optim.Optimizer):
    def __init__(self, groups: Iterable[dict[str, Any]], momentum: float, weight_decay: float, steps: int) -> None:
        super().__init__(groups, {"momentum": momentum, "weight_decay": weight_decay, "steps": steps})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                average = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
                average.lerp_(weight.grad, 1 - group["momentum"])
                update = orthogonalize(weight.grad.lerp(average, group["momentum"]), group["steps"])
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(update, alpha=group["lr"] * _ADAMW_RMS * math.sqrt(max(weight.shape)))
