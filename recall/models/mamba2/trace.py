"""The trace of a Mamba-2 scan, and the measurements that calibration takes from it."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from recall.kernels.scan import scan
from recall.models.variant import Variant
from recall.state.formats import FP32, StateFormat
from recall.state.packing import PromptEnd, State, encode


class Mamba2Trace(NamedTuple):
    """A `Trace`."""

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
        transposed = None if start is None else encode(start.decode().transpose(2, 3), FP32)
        return _carried_rows(self.u, self.decay, self.B, probe, transposed)

    def gradient_rows(self, dy: Tensor, like: Callable[[Tensor], Tensor]) -> Tensor:
        """The state's gradient is itself such a state. It runs back in time, and is written with dy and C."""
        values, decay, C, probe = (x.flip(1) for x in (dy, self.decay.roll(-1, 1), self.C, like(self.u)))
        return _carried_rows(values, decay, C, probe).flip(1)


def _carried_rows(u: Tensor, decay: Tensor, B: Tensor, probe: Tensor, start: State | None = None) -> Tensor:
    """Returns [G, T, N]: the rows of the state, summed with `probe`, by a scan of the transposed state.

    It leaves out what a token adds itself, which no rounding touches.
    """
    G = B.shape[2]
    heads = u.shape[2] // G
    read, _ = scan(B.repeat_interleave(heads, dim=2) if heads > 1 else B, decay, u, probe, FP32, start)
    direct = torch.linalg.vecdot(u, probe).unflatten(2, (G, heads)).sum(-1, keepdim=True)
    rows = read.unflatten(2, (G, heads)).sum(3) if heads > 1 else read
    return rows.addcmul_(direct, B, value=-1)[0].transpose(0, 1)
