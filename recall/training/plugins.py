"""The user's own Lightning callbacks and loggers. They may watch and log, but not change what is trained."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import wraps
from pathlib import Path
from typing import Any

import torch
from lightning import Callback
from lightning.pytorch import callbacks as stock
from lightning.pytorch.loggers import Logger
from torch import Tensor

from recall.errors import InputError, ProofError
from recall.training.module import TrainingModule

_REFUSED: dict[type[Callback], str] = {
    stock.GradientAccumulationScheduler: "the recipe fixes the batch of an update",
    stock.BatchSizeFinder: "the recipe fixes the batch of an update",
    stock.LearningRateFinder: "the stage's schedule fixes the rates; sweep them instead",
    stock.StochasticWeightAveraging: "the export must be the weights that the last update left",
    stock.WeightAveraging: "the export must be the weights that the last update left",
    stock.ModelPruning: "only the optimizers may change the weights",
    stock.BaseFinetuning: "the recipe fixes which weights are trained",
    stock.EarlyStopping: "a stage runs to the end of its schedule",
}
_BEFORE_AN_UPDATE = ("on_train_start", "on_train_epoch_start", "on_train_batch_start")
_HOOKS = [name for name in vars(Callback) if name.startswith("on_") or name in ("setup", "teardown")]


@dataclass(frozen=True)
class Plugins:
    callbacks: dict[str, Callable[[], Callback]] = field(default_factory=dict)  # by config key; made for each stage
    loggers: list[Callable[[Path], Logger]] = field(default_factory=list)  # made once, given the run's folder


def require_harmless(key: str, callback: Callback) -> None:
    """Refuses those of Lightning's callbacks whose purpose is to change the update rule."""
    reasons = [reason for kind, reason in _REFUSED.items() if isinstance(callback, kind)]
    if isinstance(callback, stock.Timer) and callback.time_remaining() is not None:
        reasons.append("a stage runs to the end of its schedule; timed_continue trains until a deadline")
    if reasons:
        raise InputError(f"{key}: {type(callback).__name__} would break the update rule, because {reasons[0]}")


def _checksums(tensors: list[Tensor | None]) -> list[int | None]:
    """A version counter would miss a write through `.data`, so this sums the bits of each FP32 tensor."""
    sums = [x.detach().view(torch.int32).sum() for x in tensors if x is not None]
    found = iter(torch.stack(sums).tolist() if sums else ())
    return [None if x is None else next(found) for x in tensors]


def _watched_state(module: TrainingModule[Any]) -> dict[str, Any]:
    masters = list(module.masters.values())
    moments = [x for each in module.raw_optimizers for state in each.state.values() for x in state.values()]
    return {
        "the weights": (_checksums([*masters]), [master.requires_grad for master in masters]),
        "the gradients": _checksums([master.grad for master in masters]),
        "the optimizer's state": [(id(x), x._version) for x in moments],
        "the optimizer's settings": [{k: x for k, x in group.items() if k != "params"} for group in module.groups],
        "when training stops": module.trainer.should_stop,
    }


def confine(key: str, callback: Callback, module: TrainingModule[Any]) -> Callback:
    """Makes each hook that the callback defines raise if it changes the training, and returns the callback."""

    def confined(name: str, hook: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(hook)
        def call(*args: Any, **kwargs: Any) -> Any:
            with module.coming_rates() if name in _BEFORE_AN_UPDATE else nullcontext():
                before = _watched_state(module)
                result = hook(*args, **kwargs)
                changed = [what for what, now in _watched_state(module).items() if now != before[what]]
            if changed:
                raise ProofError(
                    f"{key}: {type(callback).__name__}.{name} changed {changed[0]}, which breaks the update rule; "
                    "resume the run without it"
                )
            return result

        return call

    for name in _HOOKS:
        hook = getattr(callback, name)
        if getattr(hook, "__func__", None) is not getattr(Callback, name):
            setattr(callback, name, confined(name, hook))
    return callback
