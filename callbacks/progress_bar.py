"""A stage's progress bar, counted in updates."""

from contextlib import ExitStack
from typing import Any

from recall.display import progress
from recall.training.module import Hook, Recipe, Row

_SMOOTHING = 0.02


class ProgressBar(Hook):
    def __init__(self) -> None:
        self.bar = ExitStack()
        self.loss: float | None = None

    def start(self, recipe: Recipe[Any]) -> None:
        self.bar.close()
        self.total = recipe.stop_at
        self.update = self.bar.enter_context(progress(recipe.stage.name, self.total, recipe.progress.updates))

    def on_attempt(self, recipe: Recipe[Any], row: Row) -> None:
        if recipe.stop_at != self.total:  # the stage was planned anew
            self.start(recipe)
        if row["grad_norm"] is not None:
            loss = row["losses"]["total"]
            self.loss = loss if self.loss is None else self.loss + _SMOOTHING * (loss - self.loss)
            self.update(recipe.progress.updates, f"loss {self.loss:.3f}")

    def close(self) -> None:
        self.bar.close()
