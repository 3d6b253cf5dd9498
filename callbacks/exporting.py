"""Writes the stage's export after its last update: the only candidate there is."""

from collections.abc import Callable
from typing import Any

from recall.training.module import Hook, Recipe


class Exporting(Hook):
    def __init__(self, write: Callable[[], None]) -> None:
        self.write = write

    def end(self, recipe: Recipe[Any]) -> None:
        recipe.team.lead(self.write)
