"""The one learning-rate schedule."""

import math
from typing import Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from recall.schema import Schema


class Schedule(Schema):
    """Linear warm-up to `peak`, a hold, then a fall to `end` over the last `decay` share of the updates.

    With no `decay`, the fall begins where the warm-up ends.
    """

    updates: PositiveInt
    peak: NonNegativeFloat
    end: NonNegativeFloat
    shape: Literal["cosine", "linear"]
    warmup: NonNegativeInt = 0
    decay: float | None = Field(default=1.0, gt=0, le=1)

    def factor(self, update: int) -> float:
        """What every group's own rate is multiplied by. The last update has `end`."""
        span = max(self.updates - self.warmup, 0) if self.decay is None else self.decay * (self.updates - 1)
        done = max(update - (self.updates - 1 - span), 0) / span if span else 0.0
        left = (1 + math.cos(math.pi * done)) / 2 if self.shape == "cosine" else 1 - done
        return (self.end + (self.peak - self.end) * left) * min((update + 1) / max(self.warmup, 1), 1)
