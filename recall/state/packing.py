"""The stored state, and the codec between it and FP32 rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from recall.errors import InputError
from recall.state.bitstream import pack_codes, unpack_codes
from recall.state.formats import MIN_STEP, StateFormat
from recall.state.heads import FLOAT_WIDTH, Heads, code_bytes, float_count, largest_code, spans
from recall.state.tables import Rule
from recall.state.window import Window

RESIDUAL_RANGE = 2**15  # of a code and its residual together, when a scale is refitted

PromptEnd = int | Sequence[int] | Tensor | None  # tokens in the prompt: of all sequences, or of each


@dataclass(frozen=True)
class State:
    """One layer's recurrent state. Channels come last, so that vector lanes run across them.

    int8    [batch, H, int8, P]            one code a byte
    int4    [batch, H, ceil(int4 / 2), P]  codes a, b of neighbouring coordinates as a + 16 b
    floats  [batch, H, rows, P]            the scale of each live tier, or all N dense coordinates
    clock   [batch, 1 or 2]                if the format needs them: the next position, and the prompt's end
    exact   [batch, H, N, P]               FP32, held only while a sequence is inside an exact prompt
    window                                 if the format has one: the tokens since the state was last rounded

    With tiers by head, `int8` and `int4` have no rows, and the heads follow each other on one axis:

    codes   [batch, bytes, P]              the bit streams of `state.bitstream`
    floats  [batch, rows, P]               for each tier in turn its scale, or its values if its width is 16

    `elapsed` is the position of all sequences, for as long as that is known without reading the clock from a device.
    """

    format: StateFormat
    int8: Tensor
    int4: Tensor
    floats: Tensor
    clock: Tensor | None = None
    exact: Tensor | None = None
    codes: Tensor | None = None
    window: Window | None = None
    elapsed: int | None = None

    @classmethod
    def zeros(
        cls,
        format: StateFormat,
        shape: tuple[int, int, int, int],
        device: torch.device | str,
        clock: Tensor | None = None,
        groups: int | None = None,
        rule: Rule = "mamba2",
    ) -> "State":
        """The state before the first token. `shape` is (batch, H, P, N). A window also needs `groups` and `rule`."""
        state = _zero_rows(format, shape, device, clock)
        if format.window is None:
            return state
        assert groups is not None
        sizes = format.window_shape(*shape[1:], groups, rule)
        return replace(state, window=sizes and Window.zeros(sizes, shape[0], device), elapsed=0)

    def named(self) -> dict[str, Tensor]:
        """Returns every tensor that the state holds, in any format. Each has the batch first, and may be empty."""
        own = {name: x for name, x in vars(self).items() if isinstance(x, Tensor)}
        return own if self.window is None else own | self.window.tensors

    def rebuilt(self, tensors: Mapping[str, Tensor]) -> "State":
        """Returns a state of this format and layer that holds `tensors`, as `named` gives them. Checks nothing."""
        own: dict[str, Any] = {"exact": None, **tensors}
        if self.window is not None:
            own["window"] = Window(self.window.shape, *map(own.pop, self.window.tensors))
        return State(self.format, **own)

    def with_tensors(self, tensors: Mapping[str, Tensor]) -> "State":
        """Is `rebuilt` for tensors from outside, of any one batch size. Kernels trust sizes, so these are checked."""
        _, H, P, N = self.shape
        wanted = {name: (x.dtype, x.shape[1:]) for name, x in self.named().items() if name != "exact"}
        if self.format.exact_prompt and "exact" in tensors:
            wanted["exact"] = (torch.float32, torch.Size([H, N, P]))
        found = {name: (x.dtype, x.shape[1:]) for name, x in tensors.items()}
        if wrong := sorted(name for name in {*wanted, *found} if wanted.get(name) != found.get(name)):
            raise InputError(f"these tensors are missing from a state in this format, or do not fit it: {wrong}")
        if len({len(x) for x in tensors.values()}) != 1:
            raise InputError("the tensors of a state differ in their number of sequences")
        return self.rebuilt({name: x.contiguous() for name, x in tensors.items()})

    @property
    def position(self) -> Tensor:
        """Of each sequence's next token, in a format that has a clock."""
        assert self.clock is not None
        return self.clock[:, 0]

    def after(self, tokens: int | Tensor) -> "State":
        """With each position moved on. Moving it back makes up for padding."""
        if self.clock is None:
            return self
        clock = self.clock.clone()
        clock[:, 0] += tokens
        elapsed = self.elapsed + tokens if self.elapsed is not None and isinstance(tokens, int) else None
        return replace(self, clock=clock, elapsed=elapsed)

    def require_prompt_end(self, prompt_end: PromptEnd) -> None:
        """A caller may repeat the prompt's end that this state began with, but not change it."""
        if prompt_end is not None and self.format.exact_prompt and self.clock is not None:
            given = new_clock(self.format, len(self.clock), self.clock.device, prompt_end)
            if given is not None and not torch.equal(given[:, 1], self.clock[:, 1]):
                raise InputError(f"this state began with prompt_end={self.clock[:, 1].tolist()}, not {prompt_end}")

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """(batch, H, P, N)"""
        (batch, H, _, P), f = self.int8.shape, self.format
        return batch, H, P, f.size or sum(f.sizes) or self.floats.shape[2]

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """Those that hold the state's values: `int8`, `int4` and `floats`, then any codes and any window."""
        codes = () if self.codes is None else (self.codes,)
        return self.int8, self.int4, self.floats, *codes, *(self.window.tensors.values() if self.window else ())

    @property
    def nbytes(self) -> int:
        """Read from the allocations, so a view of something larger would show."""
        return sum(x.untyped_storage().nbytes() for x in self.named().values())

    def decode(self) -> Tensor:
        """The carry: FP32 [batch, H, P, N]. It includes the tokens in a window."""
        carry = self._rows()
        if self.window is not None:
            carry = self._replayed(carry, self.window)
        if self.exact is not None and self.clock is not None:
            carry = torch.where((self.clock[:, 0] < self.clock[:, 1])[:, None, None, None], self.exact, carry)
        return carry.transpose(2, 3)

    def _rows(self) -> Tensor:
        """Returns what was last rounded, as FP32 [batch, H, N, P]."""
        if not self.format.tiered:
            return self.floats.to(torch.float32, copy=True)
        batch, H, P, N = self.shape
        carry = torch.zeros(batch, H, N, P, device=self.floats.device)
        if self.codes is not None:
            _fill_by_head(carry, self.format.head_tiers(H, N), self.codes, self.floats.float())
            return carry
        odd = (self.int4 + 8) >> 4
        nibbles = torch.stack([self.int4 - 16 * odd, odd], dim=3).flatten(2, 3)
        codes = torch.cat([self.int8, nibbles], dim=2)
        for tier, (span, _) in enumerate(self.format.tiers):
            carry[:, :, span] = codes[:, :, span] * self.floats[:, :, tier, None].float()
        return carry

    def _replayed(self, carry: Tensor, window: Window) -> Tensor:
        _, H, N, _ = carry.shape
        (u, key, decay), in_use = window.pending(), window.in_use(self.position)
        key, live = key.repeat_interleave(H // key.shape[2], dim=2), self.format.live_mask(H, N, carry.device)
        for slot in range(window.shape.slots):
            new = decay[:, slot, :, :, None] * carry + key[:, slot, :, :, None] * u[:, slot, :, None, :]
            carry = torch.where(in_use[:, slot, None, None, None] & live[..., None], new, carry)
        return carry


def _zero_rows(
    format: StateFormat, shape: tuple[int, int, int, int], device: torch.device | str, clock: Tensor | None = None
) -> State:
    """Returns a state of zeros without its window."""
    batch, H, P, N = shape
    heads = format.head_tiers(H, N)

    def rows(*sizes: int, dtype: torch.dtype) -> Tensor:
        return torch.zeros(batch, *sizes, P, dtype=dtype, device=device)

    int8, int4 = rows(H, format.int8, dtype=torch.int8), rows(H, (format.int4 + 1) // 2, dtype=torch.int8)
    if not format.by_head:
        floats = rows(H, len(format.tiers) if format.tiered else N, dtype=format.stored_dtype)
        return State(format, int8, int4, floats, clock)
    floats = rows(sum(map(float_count, heads)), dtype=torch.float16)
    return State(format, int8, int4, floats, clock, codes=rows(sum(map(code_bytes, heads)), dtype=torch.uint8))


def _fill_by_head(carry: Tensor, heads: Heads, stream: Tensor, floats: Tensor) -> None:
    codes = unpack_codes(stream, heads)
    for index, head in enumerate(heads):
        for span, width in spans(head):
            count = span.stop - span.start
            if width == FLOAT_WIDTH:
                carry[:, index, span], floats = floats[:, :count], floats[:, count:]
            else:
                carry[:, index, span], codes, floats = codes[:, :count] * floats[:, :1], codes[:, count:], floats[:, 1:]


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


def round_tier(values: Tensor, qmax: int, format: StateFormat, noise: Tensor | None) -> tuple[Tensor, Tensor]:
    """The rounding rule. Returns the codes of one tier's values [..., count, P], and its FP16 scales [..., 1, P]."""
    absmax = values.abs().amax(-2, keepdim=True)
    if format.refitted:
        return _refitted(values, absmax, qmax)
    # A tensor divisor: on a GPU, dividing by a Python number multiplies by its reciprocal.
    step = (absmax / torch.full_like(absmax, qmax)).clamp_min(MIN_STEP)
    z = values / (step.half().float().clamp_min(MIN_STEP) if format.stored_scale else step)
    codes = (round_half_away(z) if noise is None else (z + noise).floor()).clamp(-qmax, qmax)
    return codes, step.half()


def _refitted(values: Tensor, absmax: Tensor, qmax: int) -> tuple[Tensor, Tensor]:
    """Chooses the nearest codes under the absmax, and then the scale that brings them closest to the values.

    The residuals are rounded to whole multiples of 1 / `fine`. Both sums are then of whole numbers and below 2**24,
    so they are exact in any order.
    """
    inverse, fine = torch.full_like(absmax, qmax) / absmax.clamp_min(MIN_STEP), RESIDUAL_RANGE // (qmax + 1)
    z = values * inverse
    codes = z.round()
    along = (codes * ((z - codes) * fine).round()).sum(-2, keepdim=True)
    length = codes.square().sum(-2, keepdim=True).clamp_min(1)
    return codes, ((1 + along / (fine * length)) / inverse).half()


def encode(h: Tensor, format: StateFormat, noise: Tensor | None = None) -> State:
    """Round and pack FP32 rows [batch, H, P, N]. `noise` [batch, H, live, P] is added before rounding down.

    The result has neither a clock nor a window.
    """
    batch, H, P, N = h.shape
    state = _zero_rows(format, (batch, H, P, N), h.device)
    h = h.detach().transpose(2, 3)
    if not format.tiered:
        state.floats.copy_(h)
        return state
    if format.by_head:
        return _encode_by_head(h, state)
    codes = h.new_zeros(batch, H, format.int8 + format.int4, P, dtype=torch.int8)
    for tier, (span, qmax) in enumerate(format.tiers):
        rounded = round_tier(h[:, :, span], qmax, format, None if noise is None else noise[:, :, span])
        codes[:, :, span], state.floats[:, :, tier, None] = rounded
    nibbles = F.pad(codes[:, :, format.int8 :], (0, 0, 0, format.int4 % 2))
    state.int8.copy_(codes[:, :, : format.int8])
    state.int4.copy_(nibbles[:, :, 0::2] + 16 * nibbles[:, :, 1::2])
    return state


def _encode_by_head(h: Tensor, zeros: State) -> State:
    heads = zeros.format.head_tiers(*h.shape[1:3])
    codes, floats = [h[:, 0, :0]], [zeros.floats[:, :0]]
    for index, head in enumerate(heads):
        for span, width in spans(head):
            if width == FLOAT_WIDTH:
                floats.append(h[:, index, span].half())
                continue
            rounded, scales = round_tier(h[:, index, span], largest_code(width), zeros.format, None)
            codes.append(rounded)
            floats.append(scales)
    stream = pack_codes(torch.cat(codes, dim=1), heads)
    return replace(zeros, codes=stream.contiguous(), floats=torch.cat(floats, dim=1).contiguous())
