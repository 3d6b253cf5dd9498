"""`+experiment=resurface` and `resurface_more`: calibrate, train the adapter, continue it, and score it all."""

from recall.display import say
from recall.jobs.adapter_stage import FIRST, NEXT, AdapterProtocol
from recall.jobs.arms import report_arms
from recall.jobs.calibrate import calibrate, calibration_binding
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
    changes = parent.changes(binding, settings.parent.allow_changed) if parent else {}
    if changes:
        say(f"Recorded as different from the parent: {describe(changes)}.")
    say(f"Learning rates: {protocol.settings.rate_multiplier:g} times training.optimizer's.")
    binding |= study.exam.binding | flatten({"stages": settings.stages.plain()})
    binding |= {"parent.report": parent.report_sha256} if parent else calibration_binding(session)

    with open_workspace(session, binding) as workspace:
        copied = parent.copy_into(workspace) if parent else None
        calibration = calibrate(workspace, study)
        first = copied or run_stage(workspace, protocol.training(calibration, None, {}))
        _add_arm(workspace, FIRST if first.record["name"] == FIRST else PARENT, first)
        if settings.job == NEXT:
            _add_arm(workspace, NEXT, run_stage(workspace, protocol.training(calibration, first, changes)))
        exports = {arm: workspace.root / folder for arm, folder in workspace.exports.items()}
        report_arms(workspace, study.base, study.exam, exports)


def _add_arm(workspace: Workspace, arm: str, stage: Finished) -> None:
    workspace.exports[arm] = stage.export.relative_to(workspace.root).as_posix()
