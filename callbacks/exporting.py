"""Writes the stage's export after its last update: the only candidate there is."""

from collections.abc import Callable
from typing import Any

from recall.training.module import Hook, TrainingModule


class Exporting(Hook):
    def __init__(self, write: Callable[[], None]) -> None:
        self.write = write

    def end(self, module: TrainingModule[Any]) -> None:
        module.ranks.on_rank0(self.write)
