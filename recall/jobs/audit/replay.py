"""Training each stage again from its last checkpoint but one, to see the same bits come out."""

from dataclasses import replace
from typing import Any

import torch

from recall.callbacks.journal import JOURNAL
from recall.callbacks.progress_bar import ProgressBar
from recall.display import say
from recall.errors import InputError, ProofError
from recall.jobs import pretrain
from recall.jobs.adapter_stage import AdapterProtocol
from recall.jobs.calibrate import CALIBRATION
from recall.jobs.earlier import Earlier
from recall.jobs.parent import PARENT
from recall.jobs.session import Session
from recall.jobs.settings import Settings
from recall.jobs.stage import Finished
from recall.provenance.binding import describe, differences
from recall.provenance.documents import Document, read_rows
from recall.training.checkpoint import Checkpoint, saved_checkpoints
from recall.training.fit import fit
from recall.training.recipe import Hook, Recipe, Row


class _AgainstJournal(Hook):
    def __init__(self, stage: Finished) -> None:
        self.path = stage.folder / JOURNAL
        self.rows = iter(read_rows(self.path))

    def on_attempt(self, recipe: Recipe[Any], row: Row) -> None:
        stored = next((each for each in self.rows if each["attempt"] == row["attempt"]), {})
        if changes := differences(stored | {"seconds": 0}, row | {"seconds": 0}):
            raise ProofError(f"replay: {self.path}, line {row['attempt']}: {describe(changes)}")


def replay(
    auditor: Session, report: Document, settings: Settings, lineage: list[tuple[Finished | None, Finished]]
) -> None:
    if not lineage:
        raise InputError(f"a {report['job']} run trains nothing, so there is nothing to replay")
    torch.set_num_threads(report["binding"]["numerics.threads"])
    moved = auditor.settings if auditor.gave("data.prose") else settings
    data = settings.data.model_copy(update={"prose": moved.data.prose})
    session = replace(auditor, settings=settings.model_copy(update={"data": data}), overrides=[])
    protocol = None
    if report["job"] != "pretrain":
        model = Earlier.open(str(auditor.settings.run)).adopt(auditor).settings.model
        located = settings.model.model_copy(update=model.model_dump(include={"source", "revision", "tokenizer"}))
        protocol = AdapterProtocol.prepare(
            session.with_settings(session.settings.model_copy(update={"model": located}))
        )
    for parent, stage in lineage:
        if stage.folder.name == PARENT:
            continue
        binding = stage.record["binding"]
        if protocol is None:
            training = pretrain.prepare(session)[0]
        else:
            own = protocol if stage.record["name"] == stage.folder.name else protocol.control()
            training = own.training(stage.folder.parent / CALIBRATION, parent, binding["parent.changed"])
        if changes := differences(binding, training.stage.binding):
            raise InputError(f"{stage.folder} cannot be replayed here: {describe(changes)}")
        earlier = [path for path in saved_checkpoints(stage.folder) if path < stage.checkpoint]
        recipe = training.recipe(Checkpoint.read(earlier[-1]) if earlier else None)
        first = recipe.progress.updates
        fit(recipe, [_AgainstJournal(stage), ProgressBar()], auditor.settings.trainer.num_nodes)
        if name := Checkpoint.of(recipe).difference(Checkpoint.read(stage.checkpoint), "progress"):
            raise ProofError(f"replay: {name} in {stage.checkpoint} is not what training gives")
        say(f"ok: {training.stage.name}: updates {first} to {recipe.progress.updates} replayed bit for bit")
