"""A signal on any rank stops all of them after the update in hand, with a checkpoint."""

from typing import Any

from recall.callbacks.saving import Saving
from recall.training.recipe import Hook, Recipe
from recall.training.stop import StopRequest, stop_if


class Stopping(Hook):
    def __init__(self, request: StopRequest, saving: Saving) -> None:
        self.request, self.saving = request, saving

    def start(self, recipe: Recipe[Any]) -> None:
        # Lightning has just put in its own SIGTERM handler, which exits 0 unsaved and deadlocks DDP.
        self.request.install()

    def after_update(self, recipe: Recipe[Any]) -> None:
        if number := recipe.team.largest(self.request.signal):
            self.saving.save(recipe)
            stop_if(number)
