"""An exponential moving average of the masters, which begins as a copy of them."""

from typing import Any

import torch

from recall.training.module import Hook, Recipe


class Averaging(Hook):
    writes_tensors = True

    def __init__(self, decay: float, first_update: int) -> None:
        self.decay, self.first_update = decay, first_update

    @torch.no_grad()
    def after_update(self, recipe: Recipe[Any]) -> None:
        if recipe.progress.updates >= self.first_update:
            for name, master in recipe.masters.items():
                if name in recipe.averages:
                    recipe.averages[name].lerp_(master, 1 - self.decay)
                else:
                    recipe.averages[name] = master.clone()
