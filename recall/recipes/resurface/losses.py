"""The adapter's loss terms on prose: distillation from the teacher, and the closure of its routers."""

import torch
import torch.nn.functional as F
from torch import Tensor

from recall.kernels.linear.distillation import losses
from recall.models.head import Head
from recall.objectives.head import Terms


def distillation(targets: Tensor, teacher_hidden: Tensor, head: Head) -> Terms:
    """Returns the terms `prose_ce` and `kl`, which is KL(teacher || student) at temperature 1."""

    def terms(logits: Tensor, rows: slice) -> dict[str, Tensor]:
        prose_ce, kl = losses(logits, head(teacher_hidden[rows]), targets[rows])
        return {"prose_ce": prose_ce, "kl": kl}

    return terms


def closure(gate_logits: list[Tensor], budget: float, excess_weight: float) -> Tensor:
    """Returns the penalty that keeps the adapter's routers shut on prose."""
    logits = torch.stack(gate_logits).flatten(1)  # [layers, tokens]
    excess = F.relu(logits.sigmoid().mean(1) - budget)
    return (F.softplus(logits).mean(1) + excess_weight * excess).mean()


def openness(name: str, gate_logits: list[Tensor]) -> dict[str, Tensor]:
    """Returns the mean gate as a term to log. A plug-in may have no gate."""
    return {name: torch.stack(gate_logits).detach().sigmoid().mean()} if gate_logits else {}
