"""A variant: the state format, tables and trained additions that a base is run with."""

from dataclasses import dataclass

import torch
from torch import Tensor

from recall.kernels import rowwise
from recall.models.adapter import Adapter
from recall.models.lora import Confidence, Lora
from recall.state.formats import FP32, StateFormat, Tiers


@dataclass(frozen=True)
class Variant:
    format: StateFormat
    tables: Tensor | None = None  # see `state.tables`
    adapter: Adapter | None = None
    layers: tuple[Tiers, ...] | None = None  # each layer's own tier sizes, within the bytes of `format`'s
    lora: Lora | None = None
    confidence: Confidence | None = None

    def layer_format(self, index: int) -> StateFormat:
        return self.format.in_layer(index, self.layers[index] if self.layers else None)

    def arrange(self, index: int, B: Tensor, C: Tensor) -> tuple[Tensor, Tensor]:
        """Puts [batch, T, G, N] in tier order. An exact recurrence would not notice."""
        if self.tables is None:
            return B, C
        table = self.tables[index]
        if table.is_floating_point():
            return _multiplied(B, table[:, 0]), _multiplied(C, table[:, 1])
        order = table.long().expand_as(B)
        return B.gather(3, order), C.gather(3, order)


EXACT = Variant(FP32)


def _multiplied(x: Tensor, matrices: Tensor) -> Tensor:
    return torch.stack([rowwise.linear(*each) for each in zip(x.unbind(2), matrices.float(), strict=True)], dim=2)
