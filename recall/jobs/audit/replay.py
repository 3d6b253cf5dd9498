"""Training each stage again from its last checkpoint but one, to see the same bits come out."""

from functools import reduce
from operator import getitem
from typing import Any

import torch

from recall.callbacks.journal import JOURNAL
from recall.callbacks.progress_bar import ProgressBar
from recall.display import say
from recall.errors import InputError, ProofError
from recall.jobs.settings import TEXT_KEYS, Settings
from recall.provenance.binding import describe, differences, flatten
from recall.provenance.documents import Document, read_rows
from recall.runs.context import Context
from recall.runs.job import Recipe
from recall.runs.stage import PARENT, FinishedStage
from recall.training.checkpoint import Checkpoint, saved_checkpoints
from recall.training.fit import fit
from recall.training.module import Hook, Row, TrainingModule


class _AgainstJournal(Hook):
    def __init__(self, stage: FinishedStage) -> None:
        self.path = stage.folder / JOURNAL
        self.rows = iter(read_rows(self.path))

    def on_attempt(self, module: TrainingModule[Any], row: Row) -> None:
        stored = next((each for each in self.rows if each["attempt"] == row["attempt"]), {})
        if changes := differences(stored | {"seconds": 0}, row | {"seconds": 0}):
            raise ProofError(f"replay: {self.path}, line {row['attempt']}: {describe(changes)}")


def _relocated(auditor: Context[Settings], stored: Settings) -> Settings:
    """The run's own settings, with the paths that the auditor gives for what has moved."""
    settings, given = stored.plain(), flatten(auditor.settings.plain())
    for key in {"run", *auditor.given} & set(TEXT_KEYS):
        *groups, name = key.split(".")
        reduce(getitem, groups, settings)[name] = given[key]
    return Settings(**settings)


def replay(
    auditor: Context[Settings],
    recipe: Recipe[Settings],
    report: Document,
    settings: Settings,
    lineage: list[tuple[FinishedStage | None, FinishedStage]],
) -> None:
    torch.set_num_threads(report["binding"]["numerics.threads"])
    root = lineage[0][1].folder.parent
    rebuilt = recipe.rebuild(auditor.with_settings(_relocated(auditor, settings)), root)
    for parent, stage in lineage:
        if stage.folder.name == PARENT:
            continue
        binding, training = stage.record["binding"], rebuilt(stage.record, parent)
        if changes := differences(binding, training.spec.binding):
            raise InputError(f"{stage.folder} cannot be replayed here: {describe(changes)}")
        earlier = [path for path in saved_checkpoints(stage.folder) if path < stage.checkpoint]
        module = training.module(Checkpoint.read(earlier[-1]) if earlier else None)
        # What the clock or a measurement decided is taken as recorded.
        first, module.limit = module.progress.updates, stage.record["progress"]["updates"]
        module.notes.replanned = stage.notes.replanned
        own = [hook for hook in training.watchers(stage.folder) if hook.writes_tensors]
        fit(module, [_AgainstJournal(stage), ProgressBar(), *own], auditor.settings.trainer.num_nodes)
        if name := Checkpoint.of(module).difference(Checkpoint.read(stage.checkpoint), "progress"):
            raise ProofError(f"replay: {name} in {stage.checkpoint} is not what training gives")
        say(f"ok: {training.spec.name}: updates {first} to {module.progress.updates} replayed bit for bit")
