"""Proof 5: after every attempt, the loss scale has moved exactly as the rule says."""

from typing import Any

from recall.errors import ProofError
from recall.training.module import Hook, Row, TrainingModule
from recall.training.scaling import transition


class ScalerTransition(Hook):
    def __init__(self, growth_interval: int) -> None:
        self.growth_interval = growth_interval

    def start(self, module: TrainingModule[Any]) -> None:
        self.expected = module.scaler_state

    def on_attempt(self, module: TrainingModule[Any], row: Row) -> None:
        if row["losses"]:
            self.expected = transition(self.expected, row["overflow"], self.growth_interval)
        if module.scaler_state != self.expected:
            raise ProofError(
                f"scaler: after attempt {row['attempt']} it is at {tuple(module.scaler_state)}, "
                f"where the rule gives {tuple(self.expected)}"
            )

    def end(self, module: TrainingModule[Any]) -> None:
        progress = module.progress
        module.attest("scaler", attempts=progress.attempts, overflows=progress.retries + progress.skipped)
