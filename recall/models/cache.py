"""What a batch of sequences carries from one token to the next."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Self

from torch import Tensor

from recall.models.shape import SequenceBytes, Shape
from recall.models.variant import Variant
from recall.state.packing import State


@dataclass(kw_only=True)
class Cache(ABC):
    """A fixed part, which holds the packed states and no dense copy of them, and a part that grows with attention."""

    geometry: Shape
    variant: Variant
    torn: bool = False  # a forward pass failed part of the way through the layers

    @property
    @abstractmethod
    def batch_size(self) -> int: ...

    @property
    @abstractmethod
    def states(self) -> list[State]:
        """The state of each recurrent layer, as it is now. Later tokens do not change what is returned."""

    @property
    @abstractmethod
    def sizes(self) -> SequenceBytes:
        """The bytes of one sequence. The fixed ones are read from the allocations."""

    @abstractmethod
    def fork(self) -> Self:
        """Returns a cache that carries on from here by itself."""

    @property
    def attention_bytes(self) -> int:
        """What attention holds now, for all sequences."""
        return 0

    @property
    def tables(self) -> Tensor | None:
        return self.variant.tables

    @property
    def table_bytes(self) -> int:
        """All sequences share the tables."""
        return 0 if self.tables is None else self.tables.nbytes

    @property
    def sequence_bytes(self) -> int:
        """What each further sequence costs, apart from attention."""
        return self.sizes.fixed

    @property
    def prompt_bytes(self) -> int:
        """What each sequence holds besides, for as long as it is inside an exact prompt."""
        return self.geometry.prompt_bytes(self.variant)

    @property
    def fixed_bytes(self) -> int:
        """The part that does not grow: the states and convolution histories of all sequences, and the tables."""
        return self.batch_size * self.sequence_bytes + self.table_bytes

    @property
    def nbytes(self) -> int:
        """Everything resident."""
        return self.fixed_bytes + self.attention_bytes
