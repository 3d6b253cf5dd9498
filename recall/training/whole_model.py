"""What the recipes that train all of a model's weights share: FP32 masters, and a forward pass in any precision."""

from copy import deepcopy
from functools import partial
from typing import Literal, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from recall.data.examples import Rows
from recall.data.stream import Stream
from recall.models.interface import LanguageModel
from recall.models.variant import EXACT, Variant
from recall.objectives.cross_entropy import Shaping, language_loss
from recall.objectives.head import Loss
from recall.schema import Schema
from recall.training.module import TrainingModule
from recall.training.ranks import Ranks
from recall.training.spec import StageSpec

Batch = TypeVar("Batch")
Precision = Literal["fp32", "bf16", "fp16"]
_TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class Compute(Schema):
    precision: Precision
    logit_chunk: int
    compile: str | None = None  # a back end of torch.compile
    recompute: bool = False


class WholeModelModule(TrainingModule[Batch]):
    def __init__(
        self,
        spec: StageSpec,
        stream: Stream[Batch],
        model: LanguageModel,
        optimizers: list[Optimizer],
        ranks: Ranks,
        compute: Compute,
        variant: Variant = EXACT,
    ) -> None:
        super().__init__(spec, stream, model, optimizers, ranks)
        self.model, self.variant, self.compute, self.low = model, variant, compute, _TYPES[compute.precision]
        forward = torch.compile(model.forward, backend=compute.compile) if compute.compile else model.forward
        self._forward = partial(forward, variant=variant, recompute=compute.recompute)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.ranks.device.type, self.low, enabled=self.low != torch.float32)

    def read(self, rows: Rows) -> tuple[Tensor, Tensor, Tensor]:
        """Hidden states, the token that follows each, and whether that is scored."""
        tokens, scored = rows.tokens.to(self.ranks.device), rows.scored[:, 1:].to(self.ranks.device)
        with self.autocast():
            return self._forward(tokens[:, :-1], prompt_end=rows.prompt_ends).hidden, tokens[:, 1:], scored

    def cross_entropy(
        self, name: str, weight: float, hidden: Tensor, targets: Tensor, z: float = 0.0, shaping: Shaping | None = None
    ) -> Loss:
        head, chunk = self.model.head._replace(weight=self.model.head.weight.to(self.low)), self.compute.logit_chunk
        scale = self.scaler_state.scale
        return language_loss(name, weight, hidden.to(self.low), head, targets, chunk, scale, z, shaping)


def trainable_copy(model: LanguageModel, device: torch.device) -> LanguageModel:
    return deepcopy(model).to(device, torch.float32).requires_grad_()
