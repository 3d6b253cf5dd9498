"""`+experiment=resurface`, `resurface_more` and `resurface_best`: calibrate, train the adapter, score it all."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from recall.display import say
from recall.evaluation.comparison import CONTROL
from recall.provenance.binding import describe, flatten
from recall.recipes.resurface.parent import Parent
from recall.recipes.resurface.stages import NEXT, AdapterProtocol
from recall.runs.arms import report_arms
from recall.runs.calibration import CALIBRATION, Calibration
from recall.runs.context import Session
from recall.runs.earlier import Earlier
from recall.runs.folder import Workspace, open_workspace
from recall.runs.stage import PARENT, Finished, Rebuild, Training, run_stage


def run(session: Session) -> None:
    parent = None if session.settings.parent.run is None else Parent.open(session.settings.parent.run)
    session = parent.adopt(session) if parent else session
    settings = session.settings
    protocol = AdapterProtocol.prepare(session)
    study, binding = protocol.study, protocol.binding
    calibration, changes = Calibration.prepare(session, study), {}
    if parent is not None:
        parent.require_calibration(session, calibration.binding)
        if changes := parent.changes(binding, settings.parent.allow_changed):
            say(f"Recorded as different from the parent: {describe(changes)}.")
    say(f"Learning rates: {protocol.settings.rate_multiplier:g} times training.optimizer's.")
    binding |= study.exam.binding | flatten({"stages": settings.stages.plain(), "control": settings.control})
    binding |= {"parent.report": parent.report_sha256} if parent else calibration.binding

    with open_workspace(session, binding) as workspace:
        arms = _train(workspace, protocol, calibration, parent.copy_into(workspace) if parent else None, changes)
        if settings.control:
            exact = protocol.control()
            *_, arms[CONTROL] = _train(workspace, exact, replace(calibration, study=exact.study), None, {}).values()
        workspace.exports |= {arm: stage.export.relative_to(workspace.root).as_posix() for arm, stage in arms.items()}
        exports = {arm: workspace.root / folder for arm, folder in workspace.exports.items()}
        report_arms(workspace, study.base, study.exam, exports)


def rebuild(session: Session, root: Path) -> Rebuild:
    located = Earlier.open(str(root)).adopt(session).settings.model
    model = session.settings.model.model_copy(update=located.model_dump(include={"source", "revision", "tokenizer"}))
    protocol = AdapterProtocol.prepare(session.with_settings(session.settings.model_copy(update={"model": model})))

    def training(stage: Finished, parent: Finished | None) -> Training:
        own = protocol if stage.record["name"] == stage.folder.name else protocol.control()
        return own.training(stage.folder.parent / CALIBRATION, parent, stage.record["binding"]["parent.changed"])

    return training


def _train(
    workspace: Workspace,
    protocol: AdapterProtocol,
    calibration: Calibration,
    parent: Finished | None,
    changes: dict[str, list[Any]],
) -> dict[str, Finished]:
    """One lineage's stages, by arm."""
    tables = calibration.store(workspace, protocol.place)
    first = parent or run_stage(workspace, protocol.training(tables, None, {}))
    arms = {PARENT if first.record["name"] == NEXT else first.record["name"]: first}
    if workspace.settings.job == NEXT:
        arms[NEXT] = run_stage(workspace, protocol.training(tables, first, changes))
    return arms
