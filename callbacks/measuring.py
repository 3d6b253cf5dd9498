"""Validation and diagnostics: before the first update and after each, outside the time of any attempt."""

from collections.abc import Callable
from typing import Any

import torch

from recall.training.module import Hook, Recipe


class Measuring(Hook):
    """`measure` runs on every rank, and returns nothing when nothing is due."""

    def __init__(self, measure: Callable[[Any], dict[str, float]]) -> None:
        self.measure = measure

    def start(self, recipe: Recipe[Any]) -> None:
        if not recipe.progress.attempts:
            self.after_update(recipe)

    @torch.no_grad()
    def after_update(self, recipe: Recipe[Any]) -> None:
        if measured := self.measure(recipe):
            recipe.note(measured)
