"""`+experiment=calibrate`: make the state tables, and score the quantized state against `s16`."""

from collections.abc import Iterator
from pathlib import Path

import torch

from recall.evaluation.comparison import QUANTIZED
from recall.jobs.arms import report_arms
from recall.jobs.session import Session
from recall.jobs.study import Study
from recall.jobs.workspace import Workspace, open_workspace
from recall.models.export import MANIFEST, open_export, write_export
from recall.models.mamba2 import Variant
from recall.provenance.binding import Binding, flatten
from recall.state.calibration import magnitude_tables
from recall.state.formats import S16
from recall.state.packing import State
from recall.training.stop import stop_if

CALIBRATION = "calibration"


def calibration_binding(session: Session) -> Binding:
    return flatten({"calibration": session.settings.calibration.plain()})


def run(session: Session) -> None:
    study = Study.prepare(session)
    with open_workspace(session, study.binding | calibration_binding(session) | study.exam.binding) as workspace:
        report_arms(workspace, study.base, study.exam, {QUANTIZED: calibrate(workspace, study)})


def calibrate(workspace: Workspace, study: Study) -> Path:
    """Returns the folder, which loads as an export without an adapter. One that is there already is kept."""
    folder = workspace.root / CALIBRATION

    def make() -> None:
        if not (folder / MANIFEST).exists():
            groups = study.base.model.geometry.groups
            tables = magnitude_tables(_carries(workspace, study), groups) if study.format.tiered else None
            binding = study.binding | calibration_binding(workspace.session)
            write_export(folder, study.base, Variant(study.format, tables), binding)

    workspace.team.lead(make)
    workspace.keep(folder / MANIFEST, open_export(folder))
    workspace.exports[QUANTIZED] = CALIBRATION
    return folder


@torch.no_grad()
def _carries(workspace: Workspace, study: Study) -> Iterator[list[State]]:
    """Every layer's carry after each token, read from the cache of the unadapted model."""
    options, model = workspace.settings.calibration, study.base.model
    ids = study.windows[: options.windows, : options.tokens].to(model.head.device)
    cache = model.new_cache(Variant(S16), len(ids))
    with workspace.progress("calibrate", options.tokens) as update:
        for done, token in enumerate(ids.split(1, dim=1), start=1):
            stop_if(workspace.stop.signal)
            model(token, Variant(S16), cache)
            yield [layer.state for layer in cache.layers]
            update(done, "")
