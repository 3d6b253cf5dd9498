"""The `training` and `stages` groups of the configuration."""

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from recall.schema import Beta, Schema
from recall.training.scaling import ScalerSettings


class OrderSettings(Schema):
    case_seed: NonNegativeInt  # of the first pass over the cases; each further pass takes the next
    prose_seed: NonNegativeInt
    segment: int = Field(ge=2)
    pairs: PositiveInt  # for each rank and update
    fresh: bool | None = None  # a new case for every pair, in place of passes over the split


class Objective(Schema):
    answer_ce: NonNegativeFloat
    prose_ce: NonNegativeFloat
    kl: NonNegativeFloat
    closure: NonNegativeFloat
    gate_budget: NonNegativeFloat
    gate_excess: NonNegativeFloat


class OptimizerSettings(Schema):
    rate: PositiveFloat
    router_rate: PositiveFloat
    betas: tuple[Beta, Beta]
    eps: PositiveFloat
    weight_decay: NonNegativeFloat
    clip: PositiveFloat


class TrainingSettings(Schema):
    objective: Objective
    optimizer: OptimizerSettings
    rate_multiplier: PositiveFloat | None
    scaler: ScalerSettings
    order: OrderSettings
    router_bias: float
    logit_chunk: PositiveInt
    recompute: bool | None
    teacher_cache_mib: NonNegativeInt
    probe_tokens: PositiveInt


Factors = tuple[NonNegativeFloat, NonNegativeFloat]  # of the rates, at a stage's first and last update


class FirstStage(Schema):
    updates: PositiveInt
    factors: Factors


class NextStage(FirstStage):
    later_factors: Factors | None


class Stages(Schema):
    resurface: FirstStage
    resurface_more: NextStage
    resurface_best: FirstStage
