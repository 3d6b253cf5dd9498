"""Proof 4: training starts only with the receipts that it needs, such as a smoke run's."""

from typing import Any

from recall.provenance.binding import require_receipts
from recall.training.module import Hook, Recipe


class Admission(Hook):
    def __init__(self, *required: str) -> None:
        self.required = required

    def start(self, recipe: Recipe[Any]) -> None:
        require_receipts(recipe.receipts, self.required, recipe.stage.binding, recipe.stage.name)
