"""Teaching a task to a model, beside language that keeps it from forgetting."""

import math
from collections.abc import Iterator

import torch

from recall.data.examples import Rows
from recall.models.interface import LanguageModel
from recall.models.variant import Variant
from recall.objectives.head import Loss
from recall.recipes.replay_finetune.pairs import Portion, ReplayStream
from recall.recipes.replay_finetune.settings import FinetuneSettings
from recall.training.ranks import Ranks
from recall.training.spec import StageSpec
from recall.training.whole_model import Compute, WholeModelModule


class Finetuning(WholeModelModule[dict[str, Portion]]):
    def __init__(
        self,
        spec: StageSpec,
        stream: ReplayStream,
        model: LanguageModel,
        variant: Variant,
        settings: FinetuneSettings,
        compute: Compute,
        ranks: Ranks,
    ) -> None:
        weights = list(model.parameters())
        groups = [
            {"name": "matrices", "params": [x for x in weights if x.ndim > 1], "weight_decay": settings.weight_decay},
            {"name": "vectors", "params": [x for x in weights if x.ndim < 2], "weight_decay": 0.0},
        ]
        adam = torch.optim.AdamW([x for x in groups if x["params"]], settings.rate, settings.betas)
        super().__init__(spec, stream, model, [adam], ranks, compute, variant)
        self.size = settings.microbatch
        self.weights = {"task_ce": 1 - settings.language.weight, "language_ce": settings.language.weight}

    def losses(self, batch: dict[str, Portion]) -> Iterator[Loss]:
        """Weights each loss by its share of the update's targets, so that microbatches and ranks change nothing."""
        for name, (examples, targets, idle) in batch.items():
            for first in range(0, len(examples), self.size):
                hidden, following, scored = self.read(Rows.of(examples[first : first + self.size]))
                loss = self.cross_entropy(name, self.weights[name], hidden[scored], following[scored])
                if idle:
                    yield loss._replace(targets=0).shared_by(math.inf)
                else:
                    yield loss._replace(tokens=scored.numel()).shared_by(targets / loss.targets / self.ranks.size)
