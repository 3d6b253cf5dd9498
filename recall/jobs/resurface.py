"""`+experiment=resurface`, `resurface_more` and `resurface_best`: calibrate, train the adapter, score it all."""

from dataclasses import replace
from typing import Any

from recall.display import say
from recall.evaluation.comparison import CONTROL
from recall.jobs.adapter_stage import NEXT, AdapterProtocol
from recall.jobs.arms import report_arms
from recall.jobs.calibrate import Calibration
from recall.jobs.parent import PARENT, Parent
from recall.jobs.session import Session
from recall.jobs.stage import Finished, run_stage
from recall.jobs.workspace import Workspace, open_workspace
from recall.provenance.binding import describe, flatten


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
