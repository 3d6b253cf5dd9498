"""The only clock of a run. Lightning's own counters are never consulted."""

from dataclasses import dataclass, field


@dataclass
class Progress:
    """Counts within one stage."""

    attempts: int = 0
    updates: int = 0

    @property
    def overflows(self) -> int:
        return self.attempts - self.updates


@dataclass(frozen=True)
class Lineage:
    """What came before a stage."""

    ancestors: list[str] = field(default_factory=list)  # SHA-256 of their last checkpoints, oldest first
    totals: dict[str, int] = field(default_factory=dict)  # updates, and whatever the recipe counts

    @property
    def updates(self) -> int:
        return self.totals.get("updates", 0)
