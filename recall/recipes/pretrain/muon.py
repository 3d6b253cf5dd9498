"""Muon, orthogonalising in FP32.

`torch.optim.Muon` always works in BF16, which a CPU without BF16 instructions emulates: there its step
costs more than a small model's forward and backward together. The update is otherwise the same as
torch's with `adjust_lr_fn="match_rms_adamw"`.
"""

import math
from collections.abc import Iterable
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim.adamw import adamw

QkvScale = Literal["joint"] | float  # what Q, K and V, orthogonalised apart, are scaled to: the joint norm, or by this
_QUINTIC = (3.4445, -4.7750, 2.0315)
_ADAMW_RMS, _ADAMW_EPS = 0.2, 1e-8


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


def _apart(qkv: Tensor, steps: int) -> Tensor:
    return torch.cat([orthogonalize(part, steps) for part in qkv.chunk(3)])


class Muon(torch.optim.Optimizer):
    """A group of stacked Q, K and V may have a `split`. After `hand_over` steps, a fresh AdamW with `betas` takes
    over at the same rate and decay, which suit it because Muon's update has AdamW's size."""

    def __init__(
        self,
        groups: Iterable[dict[str, Any]],
        momentum: float,
        weight_decay: float,
        steps: int,
        hand_over: int | None = None,
        betas: tuple[float, float] | None = None,
    ) -> None:
        options = {"momentum": momentum, "weight_decay": weight_decay, "steps": steps}
        super().__init__(groups, options | {"split": None, "hand_over": hand_over, "betas": betas})

    def _direction(self, weight: Tensor, group: dict[str, Any]) -> Tensor:
        assert weight.grad is not None
        return weight.grad.lerp(self.state[weight]["momentum"], group["momentum"])

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                state = self.state[weight]
                if group["hand_over"] is None:
                    self._muon(weight, group)
                elif "exp_avg" not in state and state.setdefault("step", torch.tensor(0.0)) < group["hand_over"]:
                    state["step"] += 1
                    self._muon(weight, group)
                else:
                    self._adamw(weight, group)

    def _muon(self, weight: Tensor, group: dict[str, Any]) -> None:
        self.state[weight].setdefault("momentum", torch.zeros_like(weight)).lerp_(weight.grad, 1 - group["momentum"])
        direction, steps, split = self._direction(weight, group), group["steps"], group["split"]
        update = orthogonalize(direction, steps) if split is None else _apart(direction, steps)
        if split == "joint":
            update *= orthogonalize(direction, steps).norm() / update.norm().clamp_min(1e-7)
        elif split is not None:
            update *= split
        weight.mul_(1 - group["lr"] * group["weight_decay"])
        weight.sub_(update, alpha=group["lr"] * _ADAMW_RMS * math.sqrt(max(weight.shape)))

    def _adamw(self, weight: Any, group: dict[str, Any]) -> None:
        if "exp_avg" not in self.state[weight]:
            moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
            self.state[weight] = {"step": torch.tensor(0.0), **moments}
        state, (beta1, beta2) = self.state[weight], group["betas"]
        tensors = [weight], [weight.grad], [state["exp_avg"]], [state["exp_avg_sq"]]
        options = {"lr": group["lr"], "weight_decay": group["weight_decay"], "eps": _ADAMW_EPS}
        adamw(*tensors, [], [state["step"]], amsgrad=False, beta1=beta1, beta2=beta2, maximize=False, **options)

    @torch.no_grad()
    def diagnose(self, name: str) -> dict[str, float]:
        """Of the step just taken in that group, averaged over its matrices: the split update against the joint."""
        (group,) = (group for group in self.param_groups if group["name"] == name)
        rows = []
        for weight in group["params"]:
            if weight.grad is not None and "momentum" in self.state.get(weight, ()):
                direction = self._direction(weight, group)
                joint, split = (f(direction, group["steps"]).flatten() for f in (orthogonalize, _apart))
                rows.append(torch.stack([joint.norm(), split.norm(), F.cosine_similarity(joint, split, dim=0)]))
        names = (f"{name}_joint_norm", f"{name}_split_norm", f"{name}_cosine")
        return dict(zip(names, torch.stack(rows).mean(0).tolist(), strict=True)) if rows else {}
