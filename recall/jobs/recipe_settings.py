"""The settings of the recipes that have more to say than their LightningModule reads."""

from datetime import datetime
from typing import Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from recall.callbacks.deadline import Pace
from recall.schema import Schema, Share
from recall.training.drafting import DraftingSettings


class TimedSettings(Pace):
    seconds: PositiveFloat
    until: datetime | None
    parent_sha256: str | None
    parent_bytes: PositiveInt | None
    parent_updates: PositiveInt
    from_base: bool
    train: str | None
    validation: str | None
    window: PositiveInt
    windows: PositiveInt
    microbatch: PositiveInt
    warmup: NonNegativeInt
    peak: PositiveFloat
    end: NonNegativeFloat
    max_updates: PositiveInt | None

    @model_validator(mode="after")
    def _nothing_is_ignored(self) -> "TimedSettings":
        if self.train is None and self.validation is not None:
            raise ValueError("validation windows need train windows")
        return self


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
