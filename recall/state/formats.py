"""What happens to a row of the state between two tokens."""

from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

import torch

from recall.errors import InputError

INT8_MAX = 127
INT4_MAX = 7
MIN_STEP = 1e-8
_LAYER_STRIDE = 0x9E3779B1  # odd and large, so that no small seed is another one's later layer

Rounding = Literal["nearest", "stochastic", "dither"]
Tiers = tuple[int, int, int]  # int8, int4, dropped


@dataclass(frozen=True)
class StateFormat:
    """Either tiers (`int8`, `int4`, `dropped` coordinates, in that order) or a `dense` float row.

    Tiers have options. `rounding` is to the nearest code, "stochastic" under `seed`, or by a fixed "dither".
    `stored_scale` chooses codes against the FP16 scale that decodes them. `exact_prompt` carries FP32
    through a prompt, and first rounds after its last token.
    """

    int8: int = 0
    int4: int = 0
    dropped: int = 0
    dense: Literal["fp32", "fp16"] | None = None
    rounding: Rounding = "nearest"
    seed: int = 0
    stored_scale: bool = False
    exact_prompt: bool = False

    def __post_init__(self) -> None:
        sizes = (self.int8, self.int4, self.dropped)
        if any(type(size) is not int or size < 0 for size in sizes):
            raise InputError(f"tier sizes must be whole numbers, zero or more; got {sizes}")
        if self.dense not in (None, "fp32", "fp16"):
            raise InputError(f"dense must be 'fp32' or 'fp16', not {self.dense!r}")
        if self.tiered == (sum(sizes) == 0):
            raise InputError("a state format has either tier sizes or a dense type")
        if self.rounding not in get_args(Rounding):
            raise InputError(f"rounding must be one of {', '.join(get_args(Rounding))}, not {self.rounding!r}")
        if type(self.seed) is not int or not 0 <= self.seed < 2**32:
            raise InputError(f"a state's seed must be a whole number from 0 to 2**32 - 1, not {self.seed!r}")
        if self.seed and self.rounding != "stochastic":
            raise InputError("a state's seed applies to stochastic rounding only")
        if not self.tiered and (self.clock_width or self.stored_scale):
            raise InputError("rounding, stored_scale and exact_prompt apply to tiers, not to a dense state")

    def plain(self) -> dict[str, Any]:
        """Options at their defaults are left out, so a format is stored and bound alike by every release."""
        always = ("int8", "int4", "dropped", "dense")
        return {key: x for key, x in vars(self).items() if key in always or x != getattr(StateFormat, key)}

    def __str__(self) -> str:
        return " ".join(f"{key}={value}" for key, value in self.plain().items() if value)

    @property
    def tiered(self) -> bool:
        return self.dense is None

    @property
    def sizes(self) -> Tiers:
        return self.int8, self.int4, self.dropped

    @property
    def ordered(self) -> bool:
        """Whether it matters which coordinate stands where."""
        return sum(size > 0 for size in self.sizes) > 1

    @property
    def noisy(self) -> bool:
        return self.rounding != "nearest"

    @property
    def clock_width(self) -> int:
        """The counters that each sequence carries: its position, then its prompt's end."""
        return 2 if self.exact_prompt else int(self.noisy)

    @property
    def row_bytes(self) -> int:
        """Of a tiered row: codes and scales."""
        return self.int8 + (self.int4 + 1) // 2 + 2 * len(self.tiers)

    def in_layer(self, index: int, sizes: Tiers | None = None) -> "StateFormat":
        """Each layer draws its own random numbers, and may have tier `sizes` of its own."""
        format = self if sizes is None else replace(self, int8=sizes[0], int4=sizes[1], dropped=sizes[2])
        if self.rounding == "stochastic":
            format = replace(format, seed=(self.seed + index * _LAYER_STRIDE) % 2**32)
        return format

    @property
    def float_dtype(self) -> torch.dtype:
        """The type of every float that is carried: a dense row, scales, the convolution history."""
        return torch.float32 if self.dense == "fp32" else torch.float16

    @property
    def tiers(self) -> list[tuple[slice, int]]:
        """Coordinates and largest code of each tier that is live and not empty."""
        both = [(slice(0, self.int8), INT8_MAX), (slice(self.int8, self.int8 + self.int4), INT4_MAX)]
        return [(span, qmax) for span, qmax in both if span.stop > span.start]

    def live(self, size: int) -> int:
        """How many of a row's `size` coordinates are carried. Refuses tiers for another size."""
        total = self.int8 + self.int4 + self.dropped
        if self.tiered and total != size:
            raise InputError(
                f"the tiers (int8={self.int8}, int4={self.int4}, dropped={self.dropped}) "
                f"sum to {total}, but the state has N={size} coordinates"
            )
        return size - self.dropped


FP32 = StateFormat(dense="fp32")
S16 = StateFormat(dense="fp16")
