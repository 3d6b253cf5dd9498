"""`+experiment=audit`: check a finished run from its files alone, and stop at the first thing that is wrong."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from recall.display import say
from recall.errors import InputError
from recall.jobs.audit.scores import audit_scores
from recall.jobs.audit.stages import audit_stage
from recall.jobs.replay import relocated, replay, require_replayable
from recall.jobs.settings import TEXT_KEYS, Settings
from recall.models.export import open_export
from recall.provenance.compare import require_same
from recall.provenance.documents import Document
from recall.provenance.upgrades import require_chain
from recall.reports.closing import upgrade_notes
from recall.runs.context import Context
from recall.runs.folder import REPORT, finished_report
from recall.runs.job import Job, Recipe
from recall.runs.kept_checkpoints import account_for_checkpoints
from recall.runs.stage import PARENT, FinishedStage
from recall.training.checkpoint import Checkpoint, saved_checkpoints, update_of

Summaries = Mapping[str, Callable[[Path, Settings], Document]]  # of the jobs that have one and train nothing


def run(recipes: Mapping[str, Recipe[Settings]], summaries: Summaries, context: Context[Settings]) -> None:
    if context.settings.run is None:
        raise InputError("give the run to audit as run=DIR")
    root = Path(context.settings.run).expanduser()
    report = finished_report(root)
    settings = context.settings.changed(report["settings"], f"{root}, stored settings")
    for folder in report["exports"].values():
        open_export(root / folder)
    say(f"ok: the report's seal and the hashes of {len(report['files'])} files")
    require_chain(report["binding"], str(root / REPORT))
    for note in upgrade_notes(report["binding"]):
        say(f"note: {note}")
    stages = [FinishedStage.open(root / name) for name in report["stages"]]
    lineage = [
        (before if before and before.folder.parent == stage.folder.parent else None, stage)  # a control starts anew
        for before, stage in zip([None, *stages], stages, strict=False)
    ]
    for name, (parent, stage) in zip(report["stages"], lineage, strict=True):
        audit_stage(report, recipes[report["job"]].claims(settings, stage, parent), name, stage, parent)
        say(f"ok: {name}: lineage, receipts, schedule, data order, scaler trace, checkpoints, export")
        for note in account_for_checkpoints(stage.folder, stage.record) if name != PARENT else ():
            say(f"note: {name}: {note}")
    if "arms" in report:
        audit_scores(root, report, settings)
        say(f"ok: scores, intervals and gates of {', '.join(report['arms'])}, and the baseline's repeat")
    if "summary" in report:
        name = report["job"]
        figures = (
            summaries[name](root, settings) if name in summaries else recipes[name].summary(root, settings, stages)
        )
        require_same(f"{root / REPORT}: summary", report["summary"], figures)
        say("ok: the summary follows from the stages and the evidence")
    if context.settings.audit.replay:
        if not lineage:
            raise InputError(f"a {report['job']} run trains nothing, so there is nothing to replay")
        nodes = context.settings.trainer.num_nodes
        _replay(relocated(context, settings), recipes[report["job"]], report, lineage, nodes)
    say(f"Audit passed: {root}")


def _replay(
    context: Context[Settings],
    recipe: Recipe[Settings],
    report: Document,
    lineage: list[tuple[FinishedStage | None, FinishedStage]],
    nodes: int,
) -> None:
    """Trains each stage again from its last checkpoint but one, with today's code, whichever code made it."""
    torch.set_num_threads(report["binding"]["numerics.threads"])
    rebuild = recipe.rebuild(replace(context, resumed=report), lineage[0][1].folder.parent)
    for parent, finished in lineage:
        if finished.folder.name != PARENT:
            stage = rebuild(finished.record, parent)
            require_replayable(stage, finished.record["binding"], finished.folder)
            start = max((x for x in saved_checkpoints(finished.folder) if x < finished.checkpoint), default=None)
            end = Checkpoint.read(finished.checkpoint)
            done = replay(stage, finished.folder, None if start is None else Checkpoint.read(start), end, nodes)
            say(f"ok: {done} replayed bit for bit")
            if start is not None:
                say(f"note: {stage.spec.name}: updates 0 to {update_of(start)} were not replayed")


def job(recipes: Mapping[str, Recipe[Settings]], summaries: Summaries) -> Job[Settings]:
    """A replay also reads the paths of files that have moved."""
    return Job(
        run=partial(run, recipes, summaries),
        takes=("run", "trainer.devices", "trainer.num_nodes"),
        reads=("audit", *TEXT_KEYS),
        ignores=lambda context: () if context.settings.audit.replay else TEXT_KEYS,
    )
