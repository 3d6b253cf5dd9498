"""The loss of each validation window before and after the stage, and the interval of its change."""

from pathlib import Path
from typing import Any

from recall.errors import ProofError
from recall.evaluation.comparison import Statistics, paired
from recall.evaluation.likelihood import Score
from recall.provenance.documents import read_rows, write_rows
from recall.training.module import TrainingModule

_BEFORE, _AFTER = "validation/before/windows.jsonl", "validation/after/windows.jsonl"


def write_evidence(folder: Path, module: TrainingModule[Any], windows: list[Score]) -> None:
    if (done := module.progress.updates) in (0, module.stop_at):
        rows = [{"window": number, "nll": x.nll, "targets": x.targets} for number, x in enumerate(windows)]
        module.ranks.on_rank0(lambda: write_rows(folder / (_AFTER if done else _BEFORE), rows))


def evidence_files(folder: Path) -> list[Path]:
    """Returns both or none: a run may have no validation data, and earlier releases kept no evidence."""
    files = [folder / _BEFORE, folder / _AFTER]
    return files if all(map(Path.exists, files)) else []


def change(folder: Path, settings: Statistics) -> dict[str, float]:
    """Returns the change of the validation loss, with a bootstrap interval over the windows."""
    sides = [read_rows(path) for path in evidence_files(folder)]
    if not sides:
        return {}
    if not (targets := sum(row["targets"] for row in sides[0])):
        raise ProofError(f"{folder / _BEFORE} has no targets")
    before, after = ({str(x["window"]): x["nll"] * len(rows) / targets for x in rows} for rows in sides)
    found = paired(after, before, settings)
    low, high = found["interval"]
    return {"validation_change": found["difference"], "validation_change_low": low, "validation_change_high": high}
