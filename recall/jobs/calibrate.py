"""`+experiment=calibrate`: make the state tables, and score the quantized state against `s16`."""

from recall.evaluation.comparison import QUANTIZED
from recall.runs.arms import report_arms
from recall.runs.calibration import Calibration
from recall.runs.context import Session
from recall.runs.folder import open_workspace
from recall.runs.inputs import Study


def run(session: Session) -> None:
    study = Study.prepare(session)
    calibration = Calibration.prepare(session, study)
    with open_workspace(session, study.binding | calibration.binding | study.exam.binding) as workspace:
        report_arms(workspace, study.base, study.exam, {QUANTIZED: calibration.store(workspace)})
