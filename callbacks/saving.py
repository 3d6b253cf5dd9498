"""Checkpoints by count, by rank 0's timer, on request and at the last update."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from recall.training.checkpoint import Checkpoint, checkpoint_path
from recall.training.module import Hook, Recipe


class Saving(Hook):
    def __init__(self, folder: Path, every: int, seconds: float, clock: Callable[[], float] = time.monotonic) -> None:
        self.folder, self.every, self.seconds, self.clock = folder, every, seconds, clock

    def start(self, recipe: Recipe[Any]) -> None:
        self.saved_at, self.saved_update = self.clock(), recipe.progress.updates

    def settled(self, recipe: Recipe[Any]) -> None:
        updates, due, recipe.save_due = recipe.progress.updates, recipe.save_due, False
        late = recipe.team.largest(recipe.team.leads and self.clock() - self.saved_at >= self.seconds)
        if due or late or updates % self.every == 0 or updates == recipe.stop_at:
            self.save(recipe)

    def save(self, recipe: Recipe[Any]) -> None:
        def write() -> None:
            for hook in recipe.hooks:
                hook.before_save()
            Checkpoint.of(recipe).write(checkpoint_path(self.folder, recipe.progress.updates))

        if recipe.progress.updates != self.saved_update:
            recipe.team.lead(write)
            self.start(recipe)
