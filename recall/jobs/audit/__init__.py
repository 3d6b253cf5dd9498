"""`+experiment=audit`: check a finished run from its files alone, and stop at the first thing that is wrong."""

from pathlib import Path

from recall.display import say
from recall.errors import InputError
from recall.jobs.audit.replay import replay
from recall.jobs.audit.scores import audit_scores
from recall.jobs.audit.stages import audit_stage
from recall.jobs.dispatch import job_module
from recall.jobs.settings import Settings
from recall.models.export import open_export
from recall.provenance.compare import require_same
from recall.runs.context import Context
from recall.runs.earlier import overlaid
from recall.runs.folder import REPORT, finished_report
from recall.runs.stage import FinishedStage


def run(context: Context) -> None:
    if context.settings.run is None:
        raise InputError("give the run to audit as run=DIR")
    root = Path(context.settings.run).expanduser()
    report = finished_report(root)
    settings = Settings.parse(overlaid(context.settings.plain(), report["settings"]), f"{root}, stored settings")
    for folder in report["exports"].values():
        open_export(root / folder)
    say(f"ok: the report's seal and the hashes of {len(report['files'])} files")
    stages = [FinishedStage.open(root / name) for name in report["stages"]]
    lineage = [
        (before if before and before.folder.parent == stage.folder.parent else None, stage)  # a control starts anew
        for before, stage in zip([None, *stages], stages, strict=False)
    ]
    for name, (parent, stage) in zip(report["stages"], lineage, strict=True):
        audit_stage(report, settings, name, stage, parent)
        say(f"ok: {name}: lineage, receipts, schedule, data order, scaler trace, checkpoints, export")
    if "arms" in report:
        audit_scores(root, report, settings)
        say(f"ok: scores, intervals and gates of {', '.join(report['arms'])}, and the baseline's repeat")
    if "summary" in report:
        figures = job_module(report["job"]).summary(root, settings, stages)
        require_same(f"{root / REPORT}: summary", report["summary"], figures)
        say("ok: the summary follows from the stages and the evidence")
    if context.settings.audit.replay:
        replay(context, report, settings, lineage)
    say(f"Audit passed: {root}")
