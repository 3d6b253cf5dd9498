"""The cache of a hybrid: transformers' own, whose recurrent states are packed rows."""

from collections.abc import Iterable, Iterator
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from recall.models.cache import Cache
from recall.models.shape import SequenceBytes
from recall.models.wrapped.rows import from_row
from recall.state.packing import State

_ATTENTION = ("keys", "values", "compressed_states", "compression_tails")


@dataclass(kw_only=True)
class HybridCache(Cache):
    """transformers allocates at the first token. Until then, the sizes are those that it is going to allocate."""

    stock: Any
    places: list[int]  # of the recurrent layers among all layers
    planned: SequenceBytes
    clock: Tensor | None  # before the first token
    padding: Tensor  # [batch]: how many of the tokens so far were padding
    length: int = 0  # tokens so far, with the padding

    @property
    def batch_size(self) -> int:
        return len(self.padding)

    @property
    def states(self) -> list[State]:
        g = self.geometry
        shape = (self.batch_size, g.heads, g.head_dim, g.state_size)
        formats, keys = map(self.variant.layer_format, range(g.layers)), (g.key_groups(self.variant), g.rule)
        if not self.length:
            return [State.zeros(format, shape, self.padding.device, self.clock, *keys) for format in formats]
        rows = (self.stock.get_recurrent_state(place).clone() for place in self.places)  # stock overwrites its own
        return [from_row(row, format, shape, *keys) for row, format in zip(rows, formats, strict=True)]

    @property
    def sizes(self) -> SequenceBytes:
        if not self.length:
            return self.planned
        state, history = (self._bytes([name]) // self.batch_size for name in ("recurrent_states", "conv_states"))
        return self.planned._replace(state=state, convolution=history)

    @property
    def attention_bytes(self) -> int:
        return self._bytes(_ATTENTION)

    def _bytes(self, names: Iterable[str]) -> int:
        return sum(x.untyped_storage().nbytes() for name in names for x in self._held(name) if x is not None)

    def _held(self, name: str) -> Iterator[Tensor | None]:
        for layer in self.stock.layers:
            found = getattr(layer, name, None)
            yield from found.values() if isinstance(found, dict) else [found]

    def fork(self) -> "HybridCache":
        return replace(self, stock=deepcopy(self.stock))

    def take(self, ids: Tensor, mask: Tensor | None) -> Tensor | None:
        """Counts the next tokens. Returns which of all tokens so far are real, or None if all are."""
        earlier, self.length = self.length, self.length + ids.shape[1]
        if mask is None and not self.padding.any():
            return None
        past = torch.arange(earlier, device=ids.device) >= self.padding[:, None]
        mask = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask
        self.padding = self.padding + (~mask).sum(1)
        return torch.cat([past, mask], dim=1)
