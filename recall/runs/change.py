"""The score of each validation example before and after a stage, and the interval of a figure's change."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from recall.evaluation.comparison import Statistics, paired
from recall.evaluation.likelihood import Score
from recall.provenance.documents import Document, read_rows, write_rows
from recall.training.module import TrainingModule


@dataclass(frozen=True)
class Scored:
    """The files in a stage's `folder` that have a row for each `unit`: a window or a pair."""

    folder: Path
    unit: str

    def _path(self, side: str) -> Path:
        return self.folder / "validation" / side / f"{self.unit}s.jsonl"

    def write(self, module: TrainingModule[Any], scores: list[Score]) -> None:
        """Each later measurement replaces the one before it, unless that was the first."""
        rows = [{self.unit: n, "nll": x.nll, "targets": x.targets, "exact": x.exact} for n, x in enumerate(scores)]
        module.ranks.on_rank0(lambda: write_rows(self._path("after" if module.progress.updates else "before"), rows))

    @property
    def files(self) -> list[Path]:
        """Both or none: a run may have no validation data, and earlier releases kept no such files."""
        files = [self._path("before"), self._path("after")]
        return files if all(map(Path.exists, files)) else []

    def change(self, name: str, field: str, per: Callable[[Document], float], settings: Statistics) -> dict[str, float]:
        """Returns the change of a field's sum, over the sum of `per` before the stage, with a bootstrap interval."""
        sides = [read_rows(path) for path in self.files]
        if not (sides and all(sides) and (scale := fmean(map(per, sides[0])))):
            return {}
        before, after = ({str(number): row[field] / scale for number, row in enumerate(rows)} for rows in sides)
        found = paired(after, before, settings)
        low, high = found["interval"]
        return {name: found["difference"], f"{name}_low": low, f"{name}_high": high}
