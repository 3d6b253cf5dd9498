"""Losses over the output head, with logits for only a few tokens in memory at a time."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from recall.models.head import Head

Terms = Callable[[Tensor, slice], dict[str, Tensor]]  # (FP32 logits, their rows) -> each term's sum


class Loss(NamedTuple):
    total: Tensor  # what is differentiated
    terms: dict[str, Tensor]  # what is logged: unweighted means
    tokens: int = 0  # how many the model read for it
    targets: int = 0
    stream: str | None = None  # the kind of data, if the journal is to count it apart

    def shared_by(self, count: float) -> "Loss":
        """This loss as one of `count` that an update averages."""
        return self._replace(total=self.total / count, terms={name: x / count for name, x in self.terms.items()})


class _Known(torch.autograd.Function):
    """A value whose gradients, times `scale`, have been computed already."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, scale: float, gradients: list[Tensor], *inputs: Tensor) -> Tensor:
        ctx.scale, ctx.gradients = scale, gradients
        return value.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *(gradient * (upstream / ctx.scale) for gradient in ctx.gradients)


def over_head(
    hidden: Tensor,
    head: Head,
    terms: Terms,
    weights: Mapping[str, float],
    chunk: int,
    scale: float = 1.0,
) -> Loss:
    """Returns the weighted sum of the terms' means over `hidden` [rows, d_model].

    Each chunk is differentiated at once and its logits dropped. `scale` is the loss scale that backward
    will apply: it has to be applied here already, or small gradients would vanish in an FP16 head.
    A term without a weight is only logged.
    """
    means: dict[str, Tensor] = {}
    chunk = head.rows_at_once(chunk)
    weight, bias = head.weight, head.bias
    matrix = weight.detach().requires_grad_(weight.requires_grad)
    offsets = None if bias is None else bias.detach().requires_grad_(bias.requires_grad)
    hidden_gradient = hidden.new_empty(hidden.shape if hidden.requires_grad else 0)
    for start in range(0, len(hidden), chunk):
        rows = slice(start, start + chunk)
        piece = hidden[rows].detach().requires_grad_(hidden.requires_grad)
        sums = terms(head._replace(weight=matrix, bias=offsets)(piece), rows)
        if hidden.requires_grad:
            factor = scale / len(hidden)
            torch.stack([sums[name] * (share * factor) for name, share in weights.items()]).sum().backward()
            hidden_gradient[rows] = piece.grad  # type: ignore[assignment]
        for name, value in sums.items():
            means[name] = means.get(name, 0) + value.detach() / len(hidden)
    total = torch.stack([means[name] * share for name, share in weights.items()]).sum()
    if not hidden.requires_grad:
        return Loss(total, means, targets=len(hidden))
    known = [(hidden, hidden_gradient)]
    if matrix.grad is not None:
        known.append((weight, matrix.grad))
    if bias is not None and offsets is not None and offsets.grad is not None:
        known.append((bias, offsets.grad))
    inputs, gradients = zip(*known, strict=True)
    return Loss(_Known.apply(total, scale, list(gradients), *inputs), means, targets=len(hidden))
