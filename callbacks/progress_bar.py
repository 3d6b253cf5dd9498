"""A stage's progress bar, counted in updates."""

from contextlib import ExitStack
from typing import Any

from recall.display import progress
from recall.training.module import Hook, Row, TrainingModule

_SMOOTHING = 0.02


class ProgressBar(Hook):
    def __init__(self) -> None:
        self.bar = ExitStack()
        self.loss: float | None = None

    def start(self, module: TrainingModule[Any]) -> None:
        self.bar.close()
        self.total = module.stop_at
        self.update = self.bar.enter_context(progress(module.spec.name, self.total, module.progress.updates))

    def on_attempt(self, module: TrainingModule[Any], row: Row) -> None:
        if module.stop_at != self.total:  # the stage was planned anew
            self.start(module)
        if row["grad_norm"] is not None:
            loss = row["losses"]["total"]
            self.loss = loss if self.loss is None else self.loss + _SMOOTHING * (loss - self.loss)
            self.update(module.progress.updates, f"loss {self.loss:.3f}")

    def close(self) -> None:
        self.bar.close()
