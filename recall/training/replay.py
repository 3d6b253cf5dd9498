"""Teaching a task to all weights, beside language that keeps them from forgetting."""

from collections.abc import Iterator

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from recall.data.examples import Rows
from recall.data.tasks import Portion, ReplaySettings, ReplayStream
from recall.evaluation.retention import Plateau, Retention
from recall.models.language import LanguageModel
from recall.models.variant import Variant
from recall.objectives.head import Loss
from recall.schema import Beta, Schema, Share
from recall.training.ranks import Team
from recall.training.stage import Stage
from recall.training.whole_model import Compute, LanguageRecipe, Precision


class Subset(Schema):
    every: PositiveInt | None  # updates
    pairs: PositiveInt


class FinetuneSettings(Schema):
    pairs: str | None
    validation: str | None
    pairs_sha256: str | None
    cases: PositiveInt
    max_tokens: PositiveInt
    epochs: PositiveInt
    batch: PositiveInt
    microbatch: PositiveInt
    pool: PositiveInt
    language: ReplaySettings
    language_tokens: PositiveInt
    rate: PositiveFloat
    betas: tuple[Beta, Beta]
    weight_decay: NonNegativeFloat
    warmup: NonNegativeInt
    floor: Share
    clip: PositiveFloat
    precision: Precision
    subset: Subset
    plateau: Plateau
    retention: Retention

    @model_validator(mode="after")
    def _nothing_is_ignored(self) -> "FinetuneSettings":
        if self.pairs is None and (self.validation is not None or self.pairs_sha256 is not None):
            raise ValueError("validation and pairs_sha256 need pairs")
        return self


class Finetuning(LanguageRecipe[dict[str, Portion]]):
    def __init__(
        self,
        stage: Stage,
        stream: ReplayStream,
        model: LanguageModel,
        variant: Variant,
        settings: FinetuneSettings,
        compute: Compute,
        team: Team,
    ) -> None:
        weights = list(model.parameters())
        groups = [
            {"name": "matrices", "params": [x for x in weights if x.ndim > 1], "weight_decay": settings.weight_decay},
            {"name": "vectors", "params": [x for x in weights if x.ndim < 2], "weight_decay": 0.0},
        ]
        adam = torch.optim.AdamW(groups, settings.rate, settings.betas)
        super().__init__(stage, stream, model, [adam], team, compute, variant)
        self.size = settings.microbatch
        self.weights = {"task_ce": 1 - settings.language.weight, "language_ce": settings.language.weight}

    def losses(self, batch: dict[str, Portion]) -> Iterator[Loss]:
        """Each counts by its share of the update's targets, so neither microbatches nor ranks change the update."""
        for name, (examples, targets) in batch.items():
            for first in range(0, len(examples), self.size):
                hidden, following, scored = self.read(Rows.of(examples[first : first + self.size]))
                loss = self.cross_entropy(name, self.weights[name], hidden[scored], following[scored])
                yield loss._replace(tokens=scored.numel()).shared_by(targets / loss.targets / self.team.size)
