"""The loss scale's rule, stated apart from the scaler that is held to it."""

from typing import NamedTuple

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from recall.schema import Schema


class ScalerSettings(Schema):
    initial: PositiveFloat
    growth_interval: PositiveInt
    max_overflows: NonNegativeInt  # in one stage


class ScalerState(NamedTuple):
    scale: float
    counter: int  # good updates towards the next doubling


def transition(before: ScalerState, overflow: bool, growth_interval: int) -> ScalerState:
    if overflow:
        return ScalerState(before.scale / 2, before.counter)
    if before.counter + 1 == growth_interval:
        return ScalerState(before.scale * 2, 0)
    return ScalerState(before.scale, before.counter + 1)
