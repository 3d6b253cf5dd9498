"""Training a base from scratch, on an exact state."""

from collections.abc import Iterator

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from recall.data.mixture import MixtureSettings, MixtureStream, Rows
from recall.models.geometry import Geometry
from recall.models.initialization import Start
from recall.models.mamba2 import Mamba2
from recall.models.variant import Variant
from recall.objectives.head import Loss, over_head
from recall.objectives.terms import cross_entropy
from recall.schema import Beta, Schema
from recall.state.formats import FP32
from recall.training.muon import Muon
from recall.training.recipe import Recipe, Stage
from recall.training.schedule import Schedule
from recall.training.team import Team


class MuonSettings(Schema):
    rate: PositiveFloat
    momentum: Beta
    weight_decay: NonNegativeFloat
    steps: PositiveInt


class AdamSettings(Schema):
    rate: PositiveFloat
    betas: tuple[Beta, Beta]
    conv_decay: NonNegativeFloat  # nothing else bounds the state's size, which has to fit FP16


class Weights(Schema):
    prose_ce: NonNegativeFloat
    answer_ce: NonNegativeFloat


class PretrainSettings(Schema):
    geometry: Geometry
    start: Start
    mixture: MixtureSettings
    weights: Weights
    schedule: Schedule
    muon: MuonSettings  # for the projections
    adam: AdamSettings  # for the rest
    clip: PositiveFloat
    logit_chunk: PositiveInt


class Pretraining(Recipe[dict[str, Rows]]):
    def __init__(
        self, stage: Stage, stream: MixtureStream, model: Mamba2, settings: PretrainSettings, team: Team
    ) -> None:
        named, muon, adam = dict(model.to(team.device).named_parameters()), settings.muon, settings.adam
        matrices = [named.pop(name) for name in list(named) if name.endswith("_proj.weight")]
        taps = [named.pop(name) for name in list(named) if name.endswith("conv1d.weight")]
        groups = [
            {"name": "conv", "params": taps, "weight_decay": adam.conv_decay},
            {"name": "adam", "params": list(named.values()), "weight_decay": 0.0},
        ]
        optimizers = [
            Muon([{"name": "muon", "lr": muon.rate, "params": matrices}], muon.momentum, muon.weight_decay, muon.steps),
            torch.optim.AdamW(groups, adam.rate, adam.betas),
        ]
        super().__init__(stage, stream, model, optimizers, team)
        self.model, self.settings = model, settings

    def losses(self, batch: dict[str, Rows]) -> Iterator[Loss]:
        for name, rows in batch.items():
            tokens, scored = rows.tokens.to(self.team.device), rows.scored[:, 1:].to(self.team.device)
            hidden = self.model(tokens[:, :-1], Variant(FP32)).hidden
            weights = {name: getattr(self.settings.weights, name)}
            terms = cross_entropy(name, tokens[:, 1:][scored])
            loss = over_head(hidden[scored], self.model.head, terms, weights, self.settings.logit_chunk)
            yield loss._replace(tokens=scored.numel())
