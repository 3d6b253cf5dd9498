"""A stage's progress bar, counted in updates."""

from contextlib import ExitStack
from typing import Any

from recall.display import progress
from recall.training.recipe import Hook, Recipe, Row

_SMOOTHING = 0.02


class ProgressBar(Hook):
    def __init__(self) -> None:
        self.bar = ExitStack()
        self.loss: float | None = None

    def start(self, recipe: Recipe[Any]) -> None:
        self.update = self.bar.enter_context(progress(recipe.stage.name, recipe.stop_at, recipe.progress.updates))

    def on_attempt(self, recipe: Recipe[Any], row: Row) -> None:
        if not row["overflow"]:
            loss = row["losses"]["total"]
            self.loss = loss if self.loss is None else self.loss + _SMOOTHING * (loss - self.loss)
            self.update(recipe.progress.updates, f"loss {self.loss:.3f}")

    def close(self) -> None:
        self.bar.close()
