"""What a stage has measured and decided on its way. It is saved with the weights, so each entry is made once."""

from dataclasses import dataclass, field
from typing import Any

from recall.training.schedule import Schedule


@dataclass
class Notes:
    measurements: list[dict[str, Any]] = field(default_factory=list)  # each has the `update` that it followed
    laps: list[float] = field(default_factory=list)  # seconds for each update, while a plan is being made
    replanned: dict[str, Any] | None = None  # the `schedule` that holds from an `update` on
    ended: str | None = None  # why the stage ends before its schedule does

    def replan(self, update: int, schedule: Schedule) -> None:
        self.replanned = {"update": update, "schedule": schedule.plain()}

    def schedule_at(self, update: int, first: Schedule) -> Schedule:
        changed = self.replanned
        return Schedule(**changed["schedule"]) if changed and update >= changed["update"] else first

    def having(self, name: str) -> list[dict[str, Any]]:
        return [row for row in self.measurements if name in row]
