"""The two losses of a student's logits, against targets and against a teacher: a reference, and a fused CPU kernel."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numba import prange
from torch import Tensor
from torch.autograd.function import once_differentiable

from recall.kernels.cpu.activation import exp
from recall.kernels.cpu.lanes import Lanes, W, larger, largest, load, multiply_add, splat, store, total
from recall.kernels.cpu.launch import Array, inner, launch, signed, threaded, untraced

_RUN = 32 * W  # tokens of the vocabulary that are summed in FP32, before the sum goes on in FP64


@untraced
def losses(student: Tensor, teacher: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the cross-entropy and KL(teacher || student), each summed over the rows of FP32 logits."""
    if student.is_cpu and student.shape[1] % W == 0 and not teacher.requires_grad:
        return _Losses.apply(student.contiguous(), teacher.contiguous(), targets)
    return reference(student, teacher, targets)


def reference(student: Tensor, teacher: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    student = student.log_softmax(-1)
    teacher = teacher.log_softmax(-1)
    return F.nll_loss(student, targets, reduction="sum"), (teacher.exp() * (teacher - student)).sum()


@inner
def _highest(x: Array, first: int, size: int) -> Lanes:
    found = load(x, first)
    for at in range(first, first + size, W):
        found = larger(load(x, at), found)
    return largest(found)


@threaded
def _forward(student: Array, teacher: Array, ours: Array, theirs: Array, found: Array) -> None:
    """Fills `ours` and `theirs` with chances that are not yet normalised.

    `found` gets four numbers for each row: the sums of those two, the student's log of its sum of exponentials, and KL.
    """
    size = student.size // (found.size // 4)
    for item in prange(found.size // 4):
        row = signed(item)
        our_top = _highest(student, row * size, size)
        their_top = _highest(teacher, row * size, size)
        our_sum = their_sum = gap_sum = 0.0
        for first in range(row * size, (row + 1) * size, _RUN):
            a = b = gaps = splat(0)
            for at in range(first, min(first + _RUN, (row + 1) * size), W):
                our = load(student, at) - our_top
                their = load(teacher, at) - their_top
                store(ours, at, exp(our))
                store(theirs, at, exp(their))
                a = a + load(ours, at)
                b = b + load(theirs, at)
                gaps = multiply_add(load(theirs, at), their - our, gaps)
            our_sum += total(a)
            their_sum += total(b)
            gap_sum += total(gaps)
        found[4 * row] = our_sum
        found[4 * row + 1] = their_sum
        found[4 * row + 2] = np.log(our_sum) + total(our_top) / W  # the lanes are equal
        found[4 * row + 3] = gap_sum / their_sum + np.log(our_sum / their_sum)


@threaded
def _backward(ours: Array, theirs: Array, found: Array, targets: Array, of_ce: float, of_kl: float, out: Array) -> None:
    size = ours.size // targets.size
    for item in prange(targets.size):
        row = signed(item)
        our_share = splat((of_ce + of_kl) / found[4 * row])
        their_share = splat(of_kl / found[4 * row + 1])
        for at in range(row * size, (row + 1) * size, W):
            store(out, at, load(ours, at) * our_share - load(theirs, at) * their_share)
        out[row * size + targets[row]] -= of_ce


class _Losses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, student: Tensor, teacher: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        chosen = student.gather(1, targets[:, None])[:, 0]  # which refuses a target outside the vocabulary
        ours, theirs = torch.empty_like(student), torch.empty_like(teacher)
        found = torch.empty(len(student), 4, dtype=torch.float64)
        launch(_forward, student, teacher, ours, theirs, found)
        ctx.save_for_backward(ours, theirs, found, targets.contiguous())
        return (found[:, 2] - chosen).sum().float(), found[:, 3].sum().float()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_ce: Tensor, of_kl: Tensor) -> tuple[Tensor | None, ...]:
        kept = ctx.saved_tensors
        out = torch.empty_like(kept[0])
        launch(_backward, *kept, float(of_ce), float(of_kl), out)
        return out, None, None
