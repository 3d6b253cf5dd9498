"""The `drafter` group of the configuration."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from recall.recipes.drafter.losses import Divergence
from recall.runs.settings import RunSettings
from recall.schema import Schema, Share


class DraftingSettings(Schema):
    """What a formal run inherits from its pilot."""

    rank: PositiveInt
    loss: Divergence
    positions: list[NonNegativeFloat] = Field(min_length=1)  # the weight of each token of a block
    fallback: NonNegativeFloat
    rate: PositiveFloat
    confidence_rate: PositiveFloat
    weight_decay: NonNegativeFloat
    warmup: NonNegativeInt
    clip: PositiveFloat
    batch: PositiveInt
    pool: PositiveInt
    vocabulary_chunk: PositiveInt


class TeacherSettings(Schema):
    blocks: PositiveInt
    temperature: NonNegativeFloat
    seed: NonNegativeInt
    top_share: Share


class TrialSettings(Schema):
    prompts: PositiveInt
    tokens: PositiveInt
    least_confidence: Share


class DrafterSettings(Schema):
    model: str | None
    prompts: str | None
    prose: NonNegativeInt
    prose_tokens: PositiveInt
    cases: NonNegativeInt
    teacher: TeacherSettings
    targets: str | None
    start: str | None
    plan: str | None
    training: DraftingSettings
    epochs: PositiveInt
    confidence_epochs: PositiveInt
    trial: TrialSettings
    pilot: bool
    pilot_updates: int = Field(ge=2)
    receipts: str | None
    require: list[Literal["parity", "data", "pilot"]]


class DrafterRunSettings(RunSettings):
    drafter: DrafterSettings
