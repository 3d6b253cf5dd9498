"""The stored state, and the codec between it and FP32 rows."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from recall.state.formats import MIN_STEP, StateFormat


@dataclass(frozen=True)
class State:
    """One layer's recurrent state. Channels come last, so that vector lanes run across them.

    int8    [batch, H, int8, P]            one code a byte
    int4    [batch, H, ceil(int4 / 2), P]  codes a, b of neighbouring coordinates as a + 16 b
    floats  [batch, H, rows, P]            the scale of each live tier, or all N dense coordinates
    """

    format: StateFormat
    int8: Tensor
    int4: Tensor
    floats: Tensor

    @classmethod
    def zeros(cls, format: StateFormat, shape: tuple[int, int, int, int], device: torch.device | str) -> "State":
        """The state before the first token. `shape` is (batch, H, P, N)."""
        batch, H, P, N = shape
        format.live(N)

        def rows(count: int, dtype: torch.dtype) -> Tensor:
            return torch.zeros(batch, H, count, P, dtype=dtype, device=device)

        return cls(
            format,
            rows(format.int8, torch.int8),
            rows((format.int4 + 1) // 2, torch.int8),
            rows(len(format.tiers) if format.tiered else N, format.float_dtype),
        )

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """(batch, H, P, N)"""
        batch, H, rows, P = self.floats.shape
        f = self.format
        return batch, H, P, f.int8 + f.int4 + f.dropped if f.tiered else rows

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.int8, self.int4, self.floats

    @property
    def nbytes(self) -> int:
        """Read from the allocations, so a view of something larger would show."""
        return sum(tensor.untyped_storage().nbytes() for tensor in self.tensors)

    def decode(self) -> Tensor:
        """The carry: FP32 [batch, H, P, N]."""
        if not self.format.tiered:
            return self.floats.to(torch.float32, copy=True).transpose(2, 3)
        odd = (self.int4 + 8) >> 4
        nibbles = torch.stack([self.int4 - 16 * odd, odd], dim=3).flatten(2, 3)
        codes = torch.cat([self.int8, nibbles], dim=2)
        batch, H, P, N = self.shape
        carry = torch.zeros(batch, H, N, P, device=codes.device)
        for tier, (span, _) in enumerate(self.format.tiers):
            carry[:, :, span] = codes[:, :, span] * self.floats[:, :, tier, None].float()
        return carry.transpose(2, 3)


def round_half_away(z: Tensor) -> Tensor:
    """Adding 0.5 and truncating would send the float just under 0.5 to 1."""
    whole = z.trunc()
    return whole + z.sign() * ((z - whole).abs() >= 0.5)


def encode(h: Tensor, format: StateFormat) -> State:
    """Round and pack FP32 rows [batch, H, P, N]."""
    batch, H, P, N = h.shape
    state = State.zeros(format, (batch, H, P, N), h.device)
    h = h.detach().transpose(2, 3)
    if not format.tiered:
        state.floats.copy_(h)
        return state
    codes = h.new_zeros(batch, H, format.int8 + format.int4, P, dtype=torch.int8)
    for tier, (span, qmax) in enumerate(format.tiers):
        absmax = h[:, :, span].abs().amax(2)
        # A tensor divisor: on a GPU, dividing by a Python number multiplies by its reciprocal.
        step = (absmax / torch.full_like(absmax, qmax)).clamp_min(MIN_STEP)
        codes[:, :, span] = round_half_away(h[:, :, span] / step[:, :, None]).clamp(-qmax, qmax)
        state.floats[:, :, tier] = step
    nibbles = F.pad(codes[:, :, format.int8 :], (0, 0, 0, format.int4 % 2))
    state.int8.copy_(codes[:, :, : format.int8])
    state.int4.copy_(nibbles[:, :, 0::2] + 16 * nibbles[:, :, 1::2])
    return state
