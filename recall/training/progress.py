"""The only clock of a run. Lightning's counters are set from it, and never consulted."""

from dataclasses import dataclass, field


@dataclass
class Progress:
    """Counts within one stage."""

    attempts: int = 0
    updates: int = 0  # the place in the data and the schedule, so a skipped batch counts
    skipped: int = 0
    streak: int = 0  # overflows in a row
    targets: int = 0

    @property
    def retries(self) -> int:
        return self.attempts - self.updates

    def count(self, overflow: bool, stepped: bool, targets: int, skipping: bool) -> None:
        """Counts one attempt. An overflow leaves its batch to be tried again, unless the stage is `skipping`."""
        self.attempts += 1
        self.streak = self.streak + 1 if overflow else 0
        if skipping or not overflow:
            self.updates += 1
            self.skipped += not stepped
            self.targets += targets


@dataclass(frozen=True)
class Lineage:
    """What came before a stage."""

    ancestors: list[str] = field(default_factory=list)  # SHA-256 of their last checkpoints, oldest first
    totals: dict[str, int] = field(default_factory=dict)  # updates, and whatever the recipe counts

    @property
    def updates(self) -> int:
        return self.totals.get("updates", 0)

    def totals_after(self, progress: Progress) -> dict[str, int]:
        own = {"updates": progress.updates, "applied": progress.updates - progress.skipped, "targets": progress.targets}
        return {name: self.totals.get(name, 0) + count for name, count in own.items()}
