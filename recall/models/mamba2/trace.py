"""The trace of a Mamba-2 scan, and the measurements that calibration takes from the scan's own backward pass."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from recall.kernels.scan import scan
from recall.models.variant import Variant
from recall.state.formats import FP32, StateFormat
from recall.state.packing import PromptEnd, State


class Mamba2Trace(NamedTuple):
    """A `Trace`. The gradient of C mixes the state's rows, and that of B the rows of the state's gradient."""

    u: Tensor
    decay: Tensor
    B: Tensor
    C: Tensor
    y: Tensor

    def detached(self) -> "Mamba2Trace":
        return Mamba2Trace(*(x.detach() for x in self))

    def arranged(self, variant: Variant, layer: int) -> "Mamba2Trace":
        B, C = variant.arrange(layer, self.B, self.C)
        return self._replace(B=B, C=C)

    def rerun(
        self, format: StateFormat, state: State | None = None, prompt_end: PromptEnd = None
    ) -> tuple[Tensor, State]:
        return scan(self.u, self.decay, self.B, self.C, format, state, prompt_end=prompt_end)

    def by_head(self) -> "Mamba2Trace":
        B, C = (x.repeat_interleave(self.u.shape[2] // x.shape[2], dim=2) for x in (self.B, self.C))
        return self._replace(B=B, C=C)

    def state_rows(self, probe: Tensor, start: State | None = None) -> Tensor:
        return self._carried_gradients(self.u, probe, start)[1]

    def gradient_rows(self, dy: Tensor, like: Callable[[Tensor], Tensor]) -> Tensor:
        return self._carried_gradients(like(self.u), dy)[0]

    def _carried_gradients(self, u: Tensor, dy: Tensor, start: State | None = None) -> tuple[Tensor, Tensor]:
        """Returns those of B and C, without what a token adds to its own output, which no rounding touches."""
        B, C = (x.clone().requires_grad_() for x in (self.B, self.C))
        dB, dC = torch.autograd.grad(scan(u, self.decay, B, C, FP32, start)[0], [B, C], dy)
        direct = (u * dy).sum(-1).unflatten(2, (B.shape[2], -1)).sum(-1, keepdim=True)
        return (dB - direct * self.C)[0].transpose(0, 1).double(), (dC - direct * self.B)[0].transpose(0, 1).double()
