"""The output head, which turns hidden states into logits."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from recall.kernels.linear import ordered

_FEW_LOGITS = 2**20


class Head(NamedTuple):
    """The logits are `(hidden @ weight.T + bias) * scale`, in FP32. A `cap` makes them `cap * tanh(logits / cap)`."""

    weight: Tensor  # [vocabulary, d_model]
    bias: Tensor | None = None
    scale: float = 1.0
    own_sums: bool = False  # the product is that of `kernels.linear.ordered`, and the weight may be narrower than FP32
    cap: float | None = None

    @property
    def device(self) -> torch.device:
        return self.weight.device

    @property
    def dtype(self) -> torch.dtype:
        """The type that the model computes in."""
        return torch.float32 if self.own_sums else self.weight.dtype

    def rows_at_once(self, chunk: int) -> int:
        """Returns the tokens whose logits are made together, where `chunk` bounds their memory.

        Recall's own sums give the same logits in any chunk, so there a small vocabulary is not cut finer than pays.
        """
        return max(chunk, _FEW_LOGITS // len(self.weight)) if self.own_sums else chunk

    def __call__(self, hidden: Tensor) -> Tensor:
        linear = ordered.linear if self.own_sums and ordered.takes(hidden) else F.linear
        return self.finish(linear(hidden, self.weight))

    def finish(self, products: Tensor) -> Tensor:
        """Returns the logits, given the products of hidden states and the weight."""
        logits = products.float() if self.bias is None else products.float() + self.bias
        logits = logits if self.scale == 1 else logits * self.scale
        return logits if self.cap is None else (logits / self.cap).tanh() * self.cap

    def of(self, tokens: slice | Tensor) -> "Head":
        """Returns the head of some tokens alone."""
        return self._replace(weight=self.weight[tokens], bias=None if self.bias is None else self.bias[tokens])
