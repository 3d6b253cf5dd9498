"""What Recall needs to know about a recurrent model without its weights."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from recall.state.tables import Rule


@dataclass(frozen=True)
class Shape(ABC):
    """The sizes of a model's recurrent layers, which are all alike.

    A base's hash covers every field, so a new field here or in a subclass would orphan that family's exports.
    """

    layers: int  # recurrent ones only
    d_model: int
    heads: int  # H
    head_dim: int  # P
    state_size: int  # N
    groups: int  # G
    vocabulary: int
    conv_width: int = 4

    @property
    @abstractmethod
    def conv_channels(self) -> int:
        """How many channels go through a layer's convolution."""

    @property
    @abstractmethod
    def parameters(self) -> int:
        """How many parameters the whole model has."""

    @property
    def rule(self) -> Rule:
        """The recurrence that the layers run."""
        return "mamba2"

    @property
    def inner(self) -> int:
        return self.heads * self.head_dim

    @property
    def table_shape(self) -> tuple[int, int, int]:
        return self.layers, self.groups, self.state_size
