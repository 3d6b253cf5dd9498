"""The shape and options of a Mamba-2."""

from dataclasses import dataclass

from recall.errors import InputError

_SIZES = ("layers", "d_model", "heads", "head_dim", "state_size", "groups", "vocabulary", "conv_width")


@dataclass(frozen=True)
class Geometry:
    layers: int
    d_model: int
    heads: int  # H
    head_dim: int  # P
    state_size: int  # N
    groups: int  # G
    vocabulary: int
    conv_width: int = 4
    tied: bool = False
    bias: bool = False
    conv_bias: bool = True
    residual_in_fp32: bool = True
    dt_min: float = 0.0
    dt_max: float | None = None
    eps: float = 1e-5

    def __post_init__(self) -> None:
        for name in _SIZES:
            size = getattr(self, name)
            if type(size) is not int or size < 1:
                raise InputError(f"{name} must be a positive whole number, not {size!r}")
        if self.heads % self.groups:
            raise InputError(f"{self.groups} groups do not divide {self.heads} heads")
        if self.dt_max is not None and self.dt_max < self.dt_min:
            raise InputError(f"the dt limits ({self.dt_min}, {self.dt_max}) are in the wrong order")

    @property
    def inner(self) -> int:
        return self.heads * self.head_dim

    @property
    def conv_channels(self) -> int:
        """x, B and C go through the convolution together."""
        return self.inner + 2 * self.groups * self.state_size

    @property
    def table_shape(self) -> tuple[int, int, int]:
        return self.layers, self.groups, self.state_size
