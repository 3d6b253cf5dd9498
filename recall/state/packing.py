"""The stored state, and the codec between it and FP32 rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from recall.errors import InputError
from recall.state.formats import MIN_STEP, StateFormat

PromptEnd = int | Sequence[int] | Tensor | None  # tokens in the prompt: of all sequences, or of each


@dataclass(frozen=True)
class State:
    """One layer's recurrent state. Channels come last, so that vector lanes run across them.

    int8    [batch, H, int8, P]            one code a byte
    int4    [batch, H, ceil(int4 / 2), P]  codes a, b of neighbouring coordinates as a + 16 b
    floats  [batch, H, rows, P]            the scale of each live tier, or all N dense coordinates
    clock   [batch, 1 or 2]                if the format needs them: the next position, and the prompt's end
    exact   [batch, H, N, P]               FP32, held only while a sequence is inside an exact prompt
    """

    format: StateFormat
    int8: Tensor
    int4: Tensor
    floats: Tensor
    clock: Tensor | None = None
    exact: Tensor | None = None

    @classmethod
    def zeros(
        cls,
        format: StateFormat,
        shape: tuple[int, int, int, int],
        device: torch.device | str,
        clock: Tensor | None = None,
    ) -> "State":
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
            clock,
        )

    def after(self, tokens: int | Tensor) -> "State":
        """With each position moved on. Moving it back makes up for padding."""
        if self.clock is None:
            return self
        clock = self.clock.clone()
        clock[:, 0] += tokens
        return replace(self, clock=clock)

    def require_prompt_end(self, prompt_end: PromptEnd) -> None:
        """A caller may repeat the prompt's end that this state began with, but not change it."""
        if prompt_end is not None and self.format.exact_prompt and self.clock is not None:
            given = new_clock(self.format, len(self.clock), self.clock.device, prompt_end)
            if given is not None and not torch.equal(given[:, 1], self.clock[:, 1]):
                raise InputError(f"this state began with prompt_end={self.clock[:, 1].tolist()}, not {prompt_end}")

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
        return sum(x.untyped_storage().nbytes() for x in (*self.tensors, self.clock, self.exact) if x is not None)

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
        if self.exact is not None and self.clock is not None:
            carry = torch.where((self.clock[:, 0] < self.clock[:, 1])[:, None, None, None], self.exact, carry)
        return carry.transpose(2, 3)


def new_clock(format: StateFormat, batch: int, device: torch.device | str, prompt_end: PromptEnd) -> Tensor | None:
    """At position 0. Only an exact prompt reads `prompt_end`, and it cannot do without."""
    if not format.clock_width:
        return None
    clock = torch.zeros(batch, format.clock_width, dtype=torch.int32)
    if format.exact_prompt:
        problem = f"an exact prompt needs prompt_end: its length in tokens, one for all {batch} sequence(s) or each"
        try:
            ends = torch.as_tensor(prompt_end).cpu().expand(batch)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"{problem}; got {prompt_end!r}") from error
        if ends.is_floating_point() or not 0 <= int(ends.min()) <= int(ends.max()) < 2**31:
            raise InputError(f"{problem}; got {prompt_end!r}")
        clock[:, 1] = ends
    return clock.to(device)


def round_half_away(z: Tensor) -> Tensor:
    """Adding 0.5 and truncating would send the float just under 0.5 to 1."""
    whole = z.trunc()
    return whole + z.sign() * ((z - whole).abs() >= 0.5)


def encode(h: Tensor, format: StateFormat, noise: Tensor | None = None) -> State:
    """Round and pack FP32 rows [batch, H, P, N]. `noise` [batch, H, live, P] is added before rounding down."""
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
        divisor = step.half().float().clamp_min(MIN_STEP) if format.stored_scale else step
        z = h[:, :, span] / divisor[:, :, None]
        rounded = round_half_away(z) if noise is None else (z + noise[:, :, span]).floor()
        codes[:, :, span] = rounded.clamp(-qmax, qmax)
        state.floats[:, :, tier] = step
    nibbles = F.pad(codes[:, :, format.int8 :], (0, 0, 0, format.int4 % 2))
    state.int8.copy_(codes[:, :, : format.int8])
    state.int4.copy_(nibbles[:, :, 0::2] + 16 * nibbles[:, :, 1::2])
    return state
