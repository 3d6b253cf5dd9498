"""The sigmoid on lanes, for the fused convolution and norm kernels."""

from recall.kernels.lanes import (
    Lanes,
    larger,
    multiply_add,
    power_of_two,
    round_half_away,
    smaller,
    splat,
)
from recall.kernels.launch import inner

_LOG2_E = 1.4426950408889634
_LN2_HEAD = 355 / 512  # few enough bits that n * head is exact
_LN2_TAIL = 1 / _LOG2_E - _LN2_HEAD
_TAYLOR = (1 / 720, 1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0)


@inner
def sigmoid(x: Lanes) -> Lanes:
    """exp(-x) is 2^n exp(r) with |r| <= ln(2) / 2, where eight Taylor terms are exact to FP32."""
    z = larger(smaller(splat(0) - x, splat(80)), splat(-80))
    n = round_half_away(z * splat(_LOG2_E))
    r = multiply_add(n, splat(-_LN2_TAIL), multiply_add(n, splat(-_LN2_HEAD), z))
    series = splat(1 / 5040)
    for coefficient in _TAYLOR:
        series = multiply_add(series, r, splat(coefficient))
    return splat(1) / multiply_add(series, power_of_two(n), splat(1))
