"""What a batch of sequences carries from one token to the next."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from recall.models.shape import Shape
from recall.models.variant import Variant
from recall.state.formats import StateFormat
from recall.state.packing import PromptEnd, State, new_clock


@dataclass(frozen=True)
class LayerCache:
    history: Tensor  # [batch, taps, channels]: the convolution's last inputs
    state: State

    @classmethod
    def zeros(
        cls, geometry: Shape, format: StateFormat, batch: int, device: torch.device, clock: Tensor | None
    ) -> "LayerCache":
        g = geometry
        history = torch.zeros(batch, g.conv_width, g.conv_channels, dtype=format.float_dtype, device=device)
        own = None if clock is None else clock.clone()
        return cls(history, State.zeros(format, (batch, g.heads, g.head_dim, g.state_size), device, own))


@dataclass
class Cache:
    """A forward pass replaces `layers`. No dense copy of a packed state is kept."""

    layers: list[LayerCache]
    tables: Tensor | None  # shared by all sequences
    torn: bool = False  # a forward pass failed part of the way through the layers

    @classmethod
    def zeros(
        cls, geometry: Shape, variant: Variant, batch: int, device: torch.device, prompt_end: PromptEnd = 0
    ) -> "Cache":
        clock = new_clock(variant.format, batch, device, prompt_end)
        formats = map(variant.layer_format, range(geometry.layers))
        return cls([LayerCache.zeros(geometry, format, batch, device, clock) for format in formats], variant.tables)

    @property
    def batch_size(self) -> int:
        return len(self.layers[0].history)

    @property
    def sequence_bytes(self) -> int:
        """What each further sequence costs."""
        held = sum(layer.history.untyped_storage().nbytes() + layer.state.nbytes for layer in self.layers)
        return held // self.batch_size

    @property
    def prompt_bytes(self) -> int:
        """What each sequence holds besides, for as long as it is inside an exact prompt."""
        return sum(4 * math.prod(layer.state.shape[1:]) for layer in self.layers if layer.state.format.exact_prompt)

    @property
    def nbytes(self) -> int:
        """Everything resident, read from the allocations: all sequences, and the tables once."""
        return self.batch_size * self.sequence_bytes + (0 if self.tables is None else self.tables.nbytes)
