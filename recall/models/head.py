"""The output head, which turns hidden states into logits."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Head(NamedTuple):
    """The logits are `(hidden @ weight.T + bias) * scale`, in FP32."""

    weight: Tensor  # [vocabulary, d_model]
    bias: Tensor | None = None
    scale: float = 1.0

    @property
    def device(self) -> torch.device:
        return self.weight.device

    @property
    def dtype(self) -> torch.dtype:
        return self.weight.dtype

    def __call__(self, hidden: Tensor) -> Tensor:
        return self.finish(F.linear(hidden, self.weight))

    def finish(self, products: Tensor) -> Tensor:
        """Returns the logits, given the products of hidden states and the weight."""
        logits = products.float() if self.bias is None else products.float() + self.bias
        return logits if self.scale == 1 else logits * self.scale

    def of(self, tokens: slice | Tensor) -> "Head":
        """Returns the head of some tokens alone."""
        return Head(self.weight[tokens], None if self.bias is None else self.bias[tokens], self.scale)
