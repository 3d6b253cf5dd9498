"""Fixes a stage's length once, from its measured speed, and ends it if time runs out all the same."""

import statistics
from collections.abc import Callable
from typing import Any

from pydantic import Field, NonNegativeFloat

from recall.display import say
from recall.errors import InputError
from recall.schema import Schema
from recall.training.module import Hook, TrainingModule

OUT_OF_TIME = "the deadline came"
_SLOW_START = 3  # updates that compile and fill caches


class Pace(Schema):
    measure_after: int = Field(gt=_SLOW_START)  # updates
    reserve: NonNegativeFloat  # seconds for the last save, the export and the report
    safety: float = Field(ge=1)


class Deadline(Hook):
    """The stage's own schedule holds at its peak for as long as the data lasts; the fixed one falls to `end`.

    Only rank 0's `clock` and `deadline` are read, so all ranks decide alike.
    """

    def __init__(self, deadline: float, pace: Pace, end: float, clock: Callable[[], float]) -> None:
        self.deadline, self.pace, self.end_factor, self.clock = deadline, pace, end, clock

    def _seconds_left(self, module: TrainingModule[Any]) -> float:
        return module.ranks.on_rank0(lambda: self.deadline - self.pace.reserve - self.clock())

    def start(self, module: TrainingModule[Any]) -> None:
        self.left = self._seconds_left(module)
        if self.left <= 0 and module.progress.updates < module.stop_at:
            raise InputError("no time is left for training; resume with a later deadline")

    def after_update(self, module: TrainingModule[Any]) -> None:
        notes, done, held = module.notes, module.progress.updates, module.spec.schedule
        before, self.left = self.left, self._seconds_left(module)
        if notes.replanned is None:
            notes.laps.append(before - self.left)
        lap = max(statistics.median(notes.laps[_SLOW_START:] or notes.laps), 1e-9)
        if notes.replanned is None and (done >= self.pace.measure_after or self.left <= 0):
            length = min(done + max(int(self.left / lap / self.pace.safety), 0), held.updates)
            if length <= held.warmup:
                raise InputError(
                    f"only {length} updates of {lap:.2f} s fit before the deadline, and the warm-up takes "
                    f"{held.warmup}; give it more time, or a shorter warm-up"
                )
            if length == done:
                notes.ended = OUT_OF_TIME
                return
            notes.replan(done, held.model_copy(update={"updates": length, "end": self.end_factor}))
            module.save_due = True
            say(f"{module.spec.name}: an update takes {lap:.2f} s, so the length is fixed at {length} updates.")
        elif notes.replanned is not None and self.left < lap and done < module.stop_at:
            notes.ended = OUT_OF_TIME
