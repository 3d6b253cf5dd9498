"""Training a language model on an exact state: from scratch, or on from a parent."""

from collections.abc import Iterator
from typing import Literal

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator
from torch import Tensor

from recall.data.mixture import PROSE, Microbatch, MixtureSettings
from recall.data.stream import Stream
from recall.models.gpt.model import GptShape
from recall.models.language import LanguageModel
from recall.models.mamba2.geometry import Geometry
from recall.models.mamba2.initialization import Start
from recall.models.tensors import AUXILIARY
from recall.objectives.cross_entropy import Shaping
from recall.objectives.head import Loss
from recall.schema import Beta, Schema, Share
from recall.training.optimizers import AdamSettings, MuonSettings, language_optimizers
from recall.training.ranks import Team
from recall.training.schedule import Schedule
from recall.training.stage import Stage
from recall.training.whole_model import Compute, LanguageRecipe, Precision


class Weights(Schema):
    prose_ce: NonNegativeFloat
    answer_ce: NonNegativeFloat


class NextButOneSettings(Schema):
    weight: NonNegativeFloat  # at the start, against the prose's own; 0 builds no block
    chunk: PositiveInt
    until: float = Field(gt=0, le=1)


class LossOptions(Schema):
    z: NonNegativeFloat
    unigram_bias: Literal["fixed", "trained"] | None
    shaping: Shaping
    next_but_one: NextButOneSettings


class SourceSettings(Schema):
    train: str | None
    validation: str | None
    train_only: bool
    manifest: str | None
    corpus_sha256: str | None
    manifest_sha256: str | None

    @model_validator(mode="after")
    def _nothing_is_ignored(self) -> "SourceSettings":
        if self.train is None and self.validation is not None:
            raise ValueError("validation shards need train shards")
        if self.train is not None and self.validation is None and not self.train_only:
            raise ValueError("train shards need validation shards, or train_only=true")
        if self.manifest is None and self.manifest_sha256 is not None:
            raise ValueError("manifest_sha256 needs a manifest")
        return self


class ValidationSettings(Schema):
    every: PositiveInt | None
    tokens: PositiveInt
    window: PositiveInt
    stride: PositiveInt | None
    ema: Beta | None
    ema_start: Share

    @model_validator(mode="after")
    def _no_target_is_missed(self) -> "ValidationSettings":
        if (self.stride or 0) > self.window:
            raise ValueError("a stride longer than the window would miss targets")
        return self


class PretrainSettings(Schema):
    geometry: Geometry
    gpt: GptShape | None
    start: Start
    data: SourceSettings
    mixture: MixtureSettings
    weights: Weights
    loss: LossOptions
    schedule: Schedule
    optimizer: Literal["muon", "adamw"]
    muon: MuonSettings  # for the projections
    adam: AdamSettings  # for the rest
    clip: PositiveFloat
    accumulate: PositiveInt
    precision: Precision
    compile: str | None
    logit_chunk: PositiveInt
    validation: ValidationSettings

    @model_validator(mode="after")
    def _options_apply(self) -> "PretrainSettings":
        about_qkv = self.muon.split_qkv is not None or bool(self.muon.diagnose)
        if about_qkv and self.gpt is None:
            raise ValueError("muon.split_qkv and muon.diagnose are about Q, K and V, so they need a GPT")
        if self.optimizer != "muon" and (about_qkv or self.muon.hand_over is not None):
            raise ValueError("muon's options need optimizer=muon")
        if self.compile is not None and self.compile not in torch.compiler.list_backends(()):
            raise ValueError(f"pretrain.compile={self.compile} is not a back end of torch.compile, such as inductor")
        if self.loss.next_but_one.weight and self.mixture.prose_tokens < 2:
            raise ValueError("next_but_one needs rows of at least two targets")
        return self


class Pretraining(LanguageRecipe[list[Microbatch]]):
    def __init__(
        self, stage: Stage, stream: Stream[list[Microbatch]], model: LanguageModel, s: PretrainSettings, team: Team
    ) -> None:
        if model.head_bias is not None:
            model.head_bias.requires_grad_(s.loss.unigram_bias == "trained")
        optimizers = language_optimizers(model, s.muon if s.optimizer == "muon" else None, s.adam)
        compute = Compute(precision=s.precision, logit_chunk=s.logit_chunk, compile=s.compile)
        super().__init__(stage, stream, model, optimizers, team, compute)
        self.settings = s

    def losses(self, batch: list[Microbatch]) -> Iterator[Loss]:
        options, done = self.settings.loss, self.progress.updates / self.stage.schedule.updates
        shaping = options.shaping if options.shaping.enabled and done >= options.shaping.start else None
        ahead = options.next_but_one.weight * max(1 - done / options.next_but_one.until, 0)
        for name, rows in (part for microbatch in batch for part in microbatch.items()):
            hidden, following, scored = self.read(rows)
            weight = getattr(self.settings.weights, name)
            loss = self.cross_entropy(name, weight, hidden[scored], following[scored], options.z, shaping)
            if ahead and name == PROSE:
                extra = self._next_but_one(weight * ahead, hidden, following)
                loss = loss._replace(total=loss.total + extra.total, terms=loss.terms | extra.terms)
            yield loss._replace(tokens=scored.numel()).shared_by(len(batch))

    def _next_but_one(self, weight: float, hidden: Tensor, following: Tensor) -> Loss:
        """On one chunk of the row, another at each update."""
        starts = range(0, following.shape[1] - 1, chunk := self.settings.loss.next_but_one.chunk)
        start = starts[self.progress.updates % len(starts)]
        stop = min(start + chunk, following.shape[1] - 1)
        with self.autocast():
            ahead = self.model.get_submodule(AUXILIARY)(self.model, hidden[:, start:stop], following[:, start:stop])
        return self.cross_entropy(
            "next_but_one", weight, ahead.flatten(0, 1), following[:, 1:][:, start:stop].flatten()
        )
