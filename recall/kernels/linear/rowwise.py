"""Operations that give a token the same bits however many tokens are computed with it.

One differing bit can flip a code and persist in the state. On a CPU, torch's `silu`, `softplus` and
`sigmoid` round differently in a tensor's vector body and in its tail, while `exp` and `log1p` do not,
and a matrix product picks its kernel by the number of rows and by their strides.
"""

from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

_BLOCK = 4
_EXP_LIMIT = 80.0  # exp stays finite, so that no gradient is 0 * inf
_SOFTPLUS_LINEAR = 20.0  # above it, softplus(x) rounds to x


class Operations(Protocol):
    """What this module does in torch's order of sums, and `linear.ordered` in Recall's own."""

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor: ...
    def adapted(self, y: Tensor, matrix: Tensor, gains: Tensor, logits: Tensor) -> Tensor: ...


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    rows = x.contiguous().view(-1, x.shape[-1])
    count = len(rows)
    columns = -x.shape[-1] % _BLOCK
    if columns:  # or rows would start at different alignments
        rows = F.pad(rows, (0, columns))
        weight = F.pad(weight, (0, columns))
    spare = -count % _BLOCK
    out = F.linear(F.pad(rows, (0, 0, 0, spare)), weight)[:count] if spare else F.linear(rows, weight)
    out = out.view(*x.shape[:-1], -1)
    return out if bias is None else out + bias


def sigmoid(x: Tensor) -> Tensor:
    return 1 / (1 + (-x).clamp_max(_EXP_LIMIT).exp())


def silu(x: Tensor) -> Tensor:
    return x * sigmoid(x)


def softplus(x: Tensor) -> Tensor:
    return torch.where(x > _SOFTPLUS_LINEAR, x, x.clamp_max(_SOFTPLUS_LINEAR).exp().log1p())


def adapted(y: Tensor, matrix: Tensor, gains: Tensor, logits: Tensor) -> Tensor:
    """Adds to y [batch, T, H, P] the mixtures of its heads that the rows of `matrix` [H, H] give.

    Each is scaled by its head's gain, and by the sigmoid of its token's logit [batch, T, 1].
    """
    mixed = linear(y.transpose(2, 3), matrix).transpose(2, 3)
    return y + (sigmoid(logits).to(y.dtype) * gains)[..., None] * mixed
