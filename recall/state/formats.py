"""What happens to a row of the state between two tokens."""

from dataclasses import dataclass
from typing import Literal

import torch

from recall.errors import InputError

INT8_MAX = 127
INT4_MAX = 7
MIN_STEP = 1e-8


@dataclass(frozen=True)
class StateFormat:
    """Either tiers (`int8`, `int4`, `dropped` coordinates, in that order) or a `dense` float row."""

    int8: int = 0
    int4: int = 0
    dropped: int = 0
    dense: Literal["fp32", "fp16"] | None = None

    def __post_init__(self) -> None:
        sizes = (self.int8, self.int4, self.dropped)
        if any(type(size) is not int or size < 0 for size in sizes):
            raise InputError(f"tier sizes must be whole numbers, zero or more; got {sizes}")
        if self.dense not in (None, "fp32", "fp16"):
            raise InputError(f"dense must be 'fp32' or 'fp16', not {self.dense!r}")
        if self.tiered == (sum(sizes) == 0):
            raise InputError("a state format has either tier sizes or a dense type")

    @property
    def tiered(self) -> bool:
        return self.dense is None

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
