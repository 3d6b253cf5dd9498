"""A signal on any rank, or too many overflows in a row, stops all ranks after the update in hand, with a checkpoint."""

from typing import Any

from recall.callbacks.saving import Saving
from recall.errors import NumericalError
from recall.training.module import Hook, Recipe
from recall.training.stop import StopRequest, stop_if


class Stopping(Hook):
    def __init__(self, request: StopRequest, saving: Saving) -> None:
        self.request, self.saving = request, saving

    def start(self, recipe: Recipe[Any]) -> None:
        # Lightning has just put in its own SIGTERM handler, which exits 0 unsaved and deadlocks DDP.
        self.request.install()

    def settled(self, recipe: Recipe[Any]) -> None:
        if recipe.progress.streak >= recipe.stage.skips > 0:
            self.saving.save(recipe)
            raise NumericalError(
                f"{recipe.stage.name}: the gradient was not finite in {recipe.progress.streak} batches in a row; "
                "a checkpoint is saved, and nothing is exported"
            )
        if number := recipe.team.largest(self.request.signal):
            self.saving.save(recipe)
            stop_if(number)
