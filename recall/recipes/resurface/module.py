"""The student that trains the adapter, and its frozen teacher, over one copy of the weights."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from lightning import LightningModule
from torch import Tensor

from recall.data.examples import Example
from recall.models.adapter import Adapter
from recall.models.base import Base
from recall.models.interface import Output
from recall.models.variant import Variant
from recall.objectives.cross_entropy import cross_entropy
from recall.objectives.head import Loss, Terms, over_head
from recall.recipes.resurface.losses import closure, distillation, openness
from recall.recipes.resurface.pairs import CaseAndProse, PairStream
from recall.recipes.resurface.settings import TrainingSettings
from recall.state.formats import S16
from recall.training.module import TrainingModule
from recall.training.ranks import Ranks
from recall.training.spec import StageSpec


class Teacher(LightningModule):
    """The unadapted base with an FP16 state. Prose comes round again, so outputs are kept while `room` bytes last."""

    def __init__(self, base: Base, room: int) -> None:
        super().__init__()
        self.base, self.room = base, room
        self.seen: dict[bytes, Tensor] = {}

    @torch.no_grad()
    def forward(self, tokens: Tensor) -> Tensor:
        """Returns the hidden states of one segment, whose tokens are on the CPU."""
        key = tokens.numpy().tobytes()
        if key in self.seen:
            return self.seen[key]
        hidden = self.base.model(tokens[None].to(self.base.model.head.device), Variant(S16)).hidden[0]
        if hidden.nbytes <= self.room:
            self.seen[key], self.room = hidden, self.room - hidden.nbytes
        return hidden


def _group(key: str) -> str:
    """Returns the optimizer's group of one of an adapter's parameters."""
    return "router" if "router" in key else "read"


class Student(TrainingModule[list[CaseAndProse]]):
    """The base with the `quantized` state and a trainable adapter."""

    def __init__(
        self,
        spec: StageSpec,
        stream: PairStream,
        teacher: Teacher,
        quantized: Variant,
        adapter: Adapter,
        settings: TrainingSettings,
        ranks: Ranks,
    ) -> None:
        base = teacher.base
        adapter = adapter.to(ranks.device)
        s = settings.optimizer
        groups = [
            {
                "name": name,
                "lr": rate * (settings.rate_multiplier or 1),
                "params": [master for key, master in adapter.named_parameters() if _group(key) == name],
            }
            for name, rate in (("read", s.rate), ("router", s.router_rate))
        ]
        adam = torch.optim.AdamW(groups, betas=s.betas, eps=s.eps, weight_decay=s.weight_decay)
        super().__init__(spec, stream, adapter, [adam], ranks)
        self.base, self.settings, self.order = base, settings, stream.order
        self.variant = replace(quantized, adapter=adapter)
        self.teacher = teacher

    def configure_model(self) -> None:
        """Lightning's FSDP2 strategy shards here. The base was sharded as it was loaded, and the adapter is small."""

    def forward(self, ids: Tensor, prompt_end: int = 0, last: int | None = None) -> Output:
        model = self.base.model
        run = model if last is None else partial(model.ending, last)
        return run(ids, self.variant, recompute=bool(self.settings.recompute), prompt_end=prompt_end)

    def totals(self) -> dict[str, int]:
        return {"updates": super().totals()["updates"]} | self.order.totals(self.progress.updates)

    def losses(self, batch: list[CaseAndProse]) -> Iterator[Loss]:
        for example, segment in batch:
            yield self._answer_loss(example).shared_by(len(batch))
            yield self._prose_loss(segment).shared_by(len(batch))

    def _over_head(self, hidden: Tensor, terms: Terms, *names: str) -> Loss:
        model, weights = self.base.model, {name: getattr(self.settings.objective, name) for name in names}
        chunk, scale = self.settings.logit_chunk, self.scaler_state.scale
        return over_head(hidden, model.head, terms, weights, chunk, scale)

    def _answer_loss(self, example: Example) -> Loss:
        tokens, first = example.tokens.to(self.ranks.device), example.prompt_length
        output = self(tokens[None, :-1], first, len(tokens) - first)
        loss = self._over_head(output.hidden[0], cross_entropy("answer_ce", tokens[first:]), "answer_ce")
        return loss._replace(
            terms={**loss.terms, **openness("gate_recall", output.gate_logits)}, tokens=len(tokens) - 1
        )

    def _prose_loss(self, segment: Tensor) -> Loss:
        taught, segment = self.teacher(segment[:-1]), segment.to(self.ranks.device)
        weights, model, ids = self.settings.objective, self.base.model, segment[None, :-1]
        output, terms = self(ids), distillation(segment[1:], taught, model.head)
        loss = self._over_head(output.hidden[0], terms, "prose_ce", "kl")
        gates = output.gate_logits
        shut = closure(gates, weights.gate_budget, weights.gate_excess) if gates else loss.total.new_zeros(())
        logged = {**loss.terms, "closure": shut, **openness("gate_prose", gates)}
        return Loss(loss.total + weights.closure * shut, logged, ids.numel(), loss.targets)
