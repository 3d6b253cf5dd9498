"""Running one stage of any recipe: smoke run, start or resume, guards, export, and the stage's record."""

import math
import shutil
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from recall.callbacks.admission import Admission
from recall.callbacks.continuation import Continuation
from recall.callbacks.exporting import Exporting
from recall.callbacks.final_state import FinalState
from recall.callbacks.journal import JOURNAL, Journal
from recall.callbacks.progress_bar import ProgressBar
from recall.callbacks.saving import Saving
from recall.callbacks.scalars import Scalars
from recall.callbacks.scaler_transition import ScalerTransition
from recall.callbacks.stopping import Stopping
from recall.display import say
from recall.errors import ProofError
from recall.runs.folder import Workspace
from recall.provenance.binding import describe, differences
from recall.provenance.documents import Document, read_bytes, read_manifest, read_rows, write_manifest
from recall.provenance.durable import write_bytes, writing
from recall.training.checkpoint import Checkpoint, checkpoint_path, saved_checkpoints
from recall.training.fit import fit
from recall.training.notes import Notes
from recall.training.progress import Lineage
from recall.training.module import Hook
from recall.training.module import Recipe
from recall.training.stage import Stage

RECORD, EXPORT, KEPT = "stage.json", "export", "kept"
PARENT = "parent"  # the folder of a copy of the stage that a run continues


def copy_listed(path: Path, manifest: Document, target: Path) -> None:
    """A manifest's files, and then the manifest."""
    for name in (*manifest["files"], path.name):
        write_bytes(target / name, read_bytes(path.parent / name))


@dataclass(frozen=True)
class Finished:
    """A finished stage on disk. Opening one checks every file against its record."""

    folder: Path
    record: Document

    @classmethod
    def open(cls, folder: Path) -> "Finished":
        return cls(folder, read_manifest(folder / RECORD, "stage"))

    @property
    def files(self) -> dict[Path, str]:
        return {self.folder / name: sha256 for name, sha256 in self.record["files"].items()}

    @property
    def checkpoint(self) -> Path:
        return checkpoint_path(self.folder, self.record["progress"]["updates"])

    @property
    def export(self) -> Path:
        return self.folder / EXPORT

    @property
    def exported_masters(self) -> Path:
        return self.export / str(self.record["masters_file"])

    @property
    def notes(self) -> Notes:
        return Notes(**self.record.get("notes", {}))

    @property
    def training_seconds(self) -> float:
        """Of the attempts alone: the clock stops for measuring and saving."""
        return math.fsum(row["seconds"] for row in read_rows(self.folder / JOURNAL))

    @property
    def lineage(self) -> Lineage:
        """What a stage that continues this one inherits."""
        return Lineage([*self.record["lineage"]["ancestors"], self.files[self.checkpoint]], self.record["totals"])

    def copied_into(self, workspace: Workspace, name: str) -> "Finished":
        """So that a run which continues it stands alone."""
        workspace.team.lead(lambda: copy_listed(self.folder / RECORD, self.record, workspace.root / name))
        copied = Finished(workspace.root / name, self.record)
        copied.add_to(workspace)
        return copied

    def add_to(self, workspace: Workspace) -> None:
        workspace.keep(self.folder / RECORD, self.record)
        workspace.stages.append(place := self.folder.relative_to(workspace.root).as_posix())
        workspace.checks |= {f"{place}.{name}": x for name, x in self.record["receipts"].items()}


@dataclass(frozen=True)
class Training:
    """What a job says about a stage."""

    stage: Stage
    build: Callable[[], Recipe[Any]]
    guards: Callable[[Path], list[Hook]]  # given the folder that the export will be in
    export: Callable[[Any, Path], None]
    masters_file: str  # within the export
    parent: Finished | None = None
    watchers: Callable[[Path], list[Hook]] = lambda folder: []  # given the stage's folder; a smoke run has none

    def recipe(self, resumed: Checkpoint | None = None) -> Recipe[Any]:
        recipe = self.build()
        if resumed is not None:
            resumed.resume_in(recipe)
        elif self.parent is not None:
            Checkpoint.read(self.parent.checkpoint).continue_in(recipe)
        return recipe


Rebuild = Callable[[Finished, Finished | None], Training]  # from a stored stage, and the one before it


def run_stage(workspace: Workspace, training: Training) -> Finished:
    stage, team = training.stage, workspace.team
    folder = workspace.root / stage.name
    latest = team.lead(lambda: _latest_checkpoint(folder))
    if team.lead((folder / RECORD).exists):
        say(f"{stage.name}: finished already")
    else:
        _train(workspace, training, folder, latest)
    finished = Finished.open(folder)
    _require_same_binding(finished.record, stage, folder)
    finished.add_to(workspace)
    return finished


def _require_same_binding(record: Document, stage: Stage, path: Path) -> None:
    if changes := differences(record["binding"], stage.binding):
        raise ProofError(f"{path} was made under another binding: {describe(changes)}")


def _latest_checkpoint(folder: Path) -> Path | None:
    for path in reversed(saved_checkpoints(folder)):
        try:
            Checkpoint.read(path)
        except ProofError as error:
            say(f"{error}. It is set aside, and the stage goes back to the checkpoint before it, or to its start.")
            with writing(folder):
                (folder / RECORD).unlink(missing_ok=True)
                path.replace(path.with_suffix(".damaged"))
        else:
            return path
    return None


def _train(workspace: Workspace, training: Training, folder: Path, latest: Path | None) -> None:
    stage, options = training.stage, workspace.settings.trainer
    if latest is None:
        evidence = _smoke_run(workspace, training)
        recipe = training.recipe()
        recipe.attest("smoke", **evidence)
    else:
        checkpoint = Checkpoint.read(latest)
        _require_same_binding(checkpoint.record, stage, latest)
        recipe = training.recipe(checkpoint)
        say(f"{stage.name}: resuming after update {recipe.progress.updates}")
    fit(recipe, [Admission("smoke"), *stage_hooks(workspace, training, recipe, workspace.root)], options.num_nodes)
    record = {
        "name": stage.name,
        "progress": asdict(recipe.progress),
        "schedule": stage.schedule.plain(),
        "rates": recipe.rates,
        "notes": asdict(recipe.notes),
        "lineage": asdict(stage.lineage),
        "totals": recipe.totals(),
        "masters_file": training.masters_file,
        "receipts": dict(sorted(recipe.receipts.items())),
        "binding": stage.binding,
    }
    files = [folder / JOURNAL, checkpoint_path(folder, recipe.progress.updates)]

    def write() -> None:
        models = [folder / EXPORT, *(path for path in (folder / KEPT).glob("*") if not path.is_symlink())]
        write_manifest(folder / RECORD, "stage", record, [*files, *(x for each in models for x in each.glob("[!.]*"))])

    workspace.team.lead(write)


def stage_hooks(workspace: Workspace, training: Training, recipe: Recipe[Any], root: Path) -> list[Hook]:
    """Recorders come before guards, so that a faulty attempt is in the journal."""
    options, folder = workspace.settings.trainer, root / training.stage.name
    saving, recorders = _saving(workspace, folder), list[Hook]()
    if workspace.team.leads:
        recorders = [Journal(folder), Scalars(root / "tensorboard", folder / JOURNAL, options.log_every_n_steps)]
        recorders += [ProgressBar()] if options.enable_progress_bar else []
    guarded = _guarded(training, recipe, folder, saving)
    return [Stopping(workspace.stop, saving), *recorders, *guarded, *training.watchers(folder)]


def _saving(workspace: Workspace, folder: Path) -> Saving:
    return Saving(folder, workspace.settings.checkpoint.every, workspace.settings.checkpoint.seconds)


def _guarded(training: Training, recipe: Recipe[Any], folder: Path, saving: Saving) -> list[Hook]:
    """The export is written first, so that each guard's last look is at the files on disk."""
    export = folder / EXPORT
    hooks: list[Hook] = [Exporting(lambda: training.export(recipe, export))]
    if (parent := training.parent) is not None:
        hooks.append(Continuation(parent.checkpoint, parent.exported_masters))
    if training.stage.scaler is not None:
        hooks.append(ScalerTransition(training.stage.scaler.growth_interval))
    return [*hooks, *training.guards(export), saving, FinalState(folder, export / training.masters_file)]


def _smoke_run(workspace: Workspace, training: Training) -> dict[str, Any]:
    """One update under every guard, in a folder that is thrown away."""
    folder, recipe = workspace.root / ".smoke", training.recipe()
    recipe.limit, saving = 1, _saving(workspace, folder)
    try:
        hooks = [Stopping(workspace.stop, saving), *_guarded(training, recipe, folder, saving)]
        fit(recipe, hooks, workspace.settings.trainer.num_nodes)
        checks = workspace.team.gather(sorted(recipe.receipts))[0]  # and every rank is done with the folder
    finally:
        if workspace.team.leads:
            shutil.rmtree(folder, ignore_errors=True)
    return {"checks": checks, "attempts": recipe.progress.attempts}
