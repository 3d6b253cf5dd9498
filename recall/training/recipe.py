"""The update rule, in the LightningModule that every recipe extends.

Optimization is manual: Lightning's own would count an overflowed step, advance the schedule past it,
and reset the scaler's growth counter.
"""

import math
import time
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import ParallelStrategy
from torch import Tensor, nn
from torch.optim import Optimizer

from recall.data.stream import Stream
from recall.errors import NumericalError
from recall.objectives.head import Loss
from recall.provenance.binding import Binding, receipt
from recall.training.progress import Lineage, Progress
from recall.training.scaling import ScalerSettings, ScalerState
from recall.training.schedule import Schedule
from recall.training.team import Team

Batch = TypeVar("Batch")
Row = dict[str, Any]


@dataclass(frozen=True)
class Stage:
    """One stretch of training under one binding."""

    name: str
    binding: Binding
    schedule: Schedule
    lineage: Lineage
    clip: float
    scaler: ScalerSettings | None  # None: no loss scaling, so a non-finite gradient ends the run


class Hook(Callback):
    """A Lightning callback in the terms of a recipe. Hooks are called in the order they are listed."""

    def start(self, recipe: "Recipe[Any]") -> None:
        """After DDP's set-up, which touches every parameter, and before the first attempt."""

    def on_attempt(self, recipe: "Recipe[Any]", row: Row) -> None:
        """After every attempt, overflowed or not."""

    def after_update(self, recipe: "Recipe[Any]") -> None:
        """The only moment at which the state may be saved."""

    def before_save(self) -> None:
        """On rank 0: make durable whatever the checkpoint will count on."""

    def end(self, recipe: "Recipe[Any]") -> None:
        """After the last update."""

    def close(self) -> None:
        """Always, however training ended."""

    def on_train_start(self, trainer: Trainer, recipe: Any) -> None:
        self.start(recipe)

    def on_train_batch_end(self, trainer: Trainer, recipe: Any, *_: Any) -> None:
        self.after_update(recipe)

    def on_train_end(self, trainer: Trainer, recipe: Any) -> None:
        self.end(recipe)


class Recipe(LightningModule, Generic[Batch]):
    """A subclass gives what is `trained`, its optimizers (each group has a "name"), and `losses`."""

    def __init__(
        self, stage: Stage, stream: Stream[Batch], trained: nn.Module, optimizers: list[Optimizer], team: Team
    ) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.stage, self.stream, self.trained, self.team = stage, stream, trained, team
        self.rules = optimizers
        self.masters: dict[str, Tensor] = dict(trained.named_parameters())
        self.groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        # A parent's checkpoint overwrites the groups; this stage's own settings return at every update.
        self._declared = [{k: v for k, v in group.items() if k != "params"} for group in self.groups]
        self.scaler = torch.amp.GradScaler(team.device.type, enabled=False)
        if (s := stage.scaler) is not None:
            self.scaler = torch.amp.GradScaler(team.device.type, s.initial, growth_interval=s.growth_interval)
        self.progress = Progress()
        self.stop_at = stage.schedule.updates
        self.receipts: dict[str, Row] = {}
        self.hooks: list[Hook] = []
        self._threads = torch.get_num_threads()

    def losses(self, batch: Batch) -> Iterator[Loss]:
        """Each is differentiated before the next is computed. Terms of one name are added up."""
        raise NotImplementedError

    def totals(self) -> dict[str, int]:
        """The counters that a continuation inherits."""
        return {"updates": self.stage.lineage.updates + self.progress.updates}

    def attest(self, check: str, **evidence: Any) -> None:
        self.receipts[check] = receipt(self.stage.binding, **evidence)

    @property
    def scaler_state(self) -> ScalerState:
        state = self.scaler.state_dict()
        return ScalerState(state.get("scale", 1.0), state.get("_growth_tracker", 0))

    def setup(self, stage: str) -> None:
        torch.set_num_threads(self._threads)  # Lightning's DDP launcher has just chosen its own

    def configure_optimizers(self) -> list[Optimizer]:
        return self.rules

    def train_dataloader(self) -> Iterator[int]:
        """Only indices go through Lightning: there is no sampler or RNG to restore."""
        return iter(range(self.progress.updates, self.stop_at))

    def training_step(self, index: int) -> None:
        batch = self.stream.batch(index, self.team.rank)
        while self._attempt(index, batch):  # an overflow tries the same batch again
            allowed = self.stage.scaler.max_overflows if self.stage.scaler else 0
            if self.progress.overflows > allowed:
                raise NumericalError(
                    f"{self.stage.name}: the gradient was not finite in {self.progress.overflows} attempt(s), "
                    f"the last at update {index}; {allowed} are allowed in a stage"
                )

    def _attempt(self, index: int, batch: Batch) -> bool:
        started, before, factor = time.perf_counter(), self.scaler_state, self.stage.schedule.factor(index)
        terms, tokens = self._differentiate(batch)
        for optimizer in self.rules:
            self.scaler.unscale_(optimizer)
        # A non-finite gradient of a hidden state reaches every master before it, and the average every
        # rank, so this one norm decides for all.
        norm = float(nn.utils.clip_grad_norm_(self.masters.values(), self.stage.clip))
        overflow = not math.isfinite(norm)
        if overflow:
            self.scaler.update(new_scale=before.scale / 2)  # this form leaves the growth counter alone
        else:
            for group, declared in zip(self.groups, self._declared, strict=True):
                group.update(declared, lr=declared["lr"] * factor)
            for optimizer in self.rules:
                optimizer.step()
            self.scaler.update()
            self.progress.updates += 1
        self.progress.attempts += 1
        row = {
            "attempt": self.progress.attempts,
            "update": index,
            "overflow": overflow,
            **self.stream.describe(index),
            "losses": {name: value if math.isfinite(value) else None for name, value in terms.items()},
            "grad_norm": None if overflow else norm,
            "lr_factor": factor,
            "rates": {group["name"]: group["lr"] * factor for group in self._declared},
            "scaler_before": before._asdict(),
            "scaler_after": self.scaler_state._asdict(),
            "tokens": tokens,
            "seconds": time.perf_counter() - started,
        }
        for hook in self.hooks:
            hook.on_attempt(self, row)
        return overflow

    def _differentiate(self, batch: Batch) -> tuple[dict[str, float], int]:
        """Leaves scaled gradients, averaged over the ranks. Returns the terms and the tokens read."""
        for master in self.masters.values():
            master.grad = None
        sums: dict[str, Tensor] = {}
        tokens, strategy = 0, self.trainer.strategy
        with strategy.block_backward_sync() if isinstance(strategy, ParallelStrategy) else nullcontext():
            for loss in self.losses(batch):
                self.manual_backward(self.scaler.scale(loss.total))
                tokens += loss.tokens
                for name, value in {"total": loss.total, **loss.terms}.items():
                    sums[name] = sums.get(name, 0) + value.detach()
        logged = torch.stack([*sums.values(), sums["total"].new_tensor(tokens)])
        self.team.average([logged, *(m.grad for m in self.masters.values() if m.grad is not None)])
        *values, mean_tokens = logged.tolist()
        return dict(zip(sums, values, strict=True)), round(mean_tokens * self.team.size)
