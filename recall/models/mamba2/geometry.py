"""The shape and options of a Mamba-2."""

from dataclasses import dataclass

from recall.errors import InputError
from recall.models.shape import Shape

_SIZES = ("layers", "d_model", "heads", "head_dim", "state_size", "groups", "vocabulary", "conv_width")


@dataclass(frozen=True)
class Geometry(Shape):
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
    def conv_channels(self) -> int:
        """x, B and C go through the convolution together."""
        return self.inner + 2 * self.groups * self.state_size

    @property
    def parameters(self) -> int:
        projected = self.inner + self.conv_channels + self.heads
        projections = (projected + self.inner) * self.d_model + self.bias * (projected + self.d_model)
        convolution = self.conv_channels * (self.conv_width + self.conv_bias)
        layer = projections + convolution + 3 * self.heads + self.inner + self.d_model
        return self.layers * layer + (2 - self.tied) * self.vocabulary * self.d_model + self.d_model
