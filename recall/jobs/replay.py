"""Making a run's recorded updates again, to see the same bits come out. Audits and upgrades both do this."""

from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

from recall.callbacks.journal import JOURNAL
from recall.callbacks.progress_bar import ProgressBar
from recall.errors import InputError, ProofError
from recall.jobs.settings import TEXT_KEYS, Settings
from recall.provenance.binding import Binding, describe, differences, flatten
from recall.provenance.documents import read_rows
from recall.runs.context import Context
from recall.runs.stage import Stage
from recall.training.checkpoint import Checkpoint, checkpoint_path
from recall.training.fit import fit
from recall.training.module import Hook, Row, TrainingModule


class _AgainstJournal(Hook):
    """Compares each attempt with its row. A field that the journal's release did not have is not compared."""

    def __init__(self, path: Path, attempts: int) -> None:
        self.path, self.rows = path, {row["attempt"]: row for row in read_rows(path, attempts)}

    def on_attempt(self, module: TrainingModule[Any], row: Row) -> None:
        if (stored := self.rows.get(row["attempt"])) is None:
            raise ProofError(f"replay: {self.path} has no attempt {row['attempt']}")
        recorded = flatten(stored | {"seconds": row["seconds"]})
        if changes := differences(recorded, {key: x for key, x in flatten(row).items() if key in recorded}):
            raise ProofError(f"replay: {self.path}, line {row['attempt']}: {describe(changes)}")


def relocated(context: Context[Settings], stored: Settings) -> Context[Settings]:
    """Returns a context with a run's own settings, and with the paths that the user gives for what has moved."""
    settings, given = stored.plain(), flatten(context.settings.plain())
    for key in {"run", *context.given} & set(TEXT_KEYS):
        *groups, name = key.split(".")
        reduce(getitem, groups, settings)[name] = given[key]
    return context.with_settings(Settings(**settings))


def require_replayable(stage: Stage, binding: Binding, folder: Path) -> None:
    if changes := differences(binding, stage.spec.binding):
        raise InputError(f"{folder} cannot be replayed here: {describe(changes)}")


def replay(stage: Stage, folder: Path, start: Checkpoint | None, end: Checkpoint, nodes: int) -> str:
    """Trains from the checkpoint `start`, or from the stage's beginning, to the checkpoint `end`.

    Raises a `ProofError` at the first logged value or stored bit that differs. Returns what was replayed, in words.
    """
    module, progress = stage.module(start), end.record["progress"]
    first = module.progress.updates
    del start  # it is as large as the module's own tensors
    # What the clock or a measurement decided is taken as recorded.
    module.limit, module.notes.replanned = progress["updates"], end.record["notes"].get("replanned")
    own = [hook for hook in stage.watchers(folder) if hook.writes_tensors]
    fit(module, [_AgainstJournal(folder / JOURNAL, progress["attempts"]), ProgressBar(), *own], nodes)
    live = Checkpoint.of(module)
    counted = progress.items() <= live.record["progress"].items()
    if name := live.difference(end) or (None if counted else "progress"):
        raise ProofError(f"replay: {name} in {checkpoint_path(folder, progress['updates'])} is not what training gives")
    return f"{stage.spec.name}: updates {first} to {module.progress.updates}"
