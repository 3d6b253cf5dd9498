"""`+experiment=drafter`: record a teacher's targets, distil a drafter from them, and decode with it."""

from functools import partial
from pathlib import Path

from recall.display import say
from recall.jobs.settings import Settings
from recall.models.export import MANIFEST, open_export, read_export
from recall.models.generation import Sampling, generate_ids
from recall.models.speculation import speculate
from recall.models.variant import Variant
from recall.provenance.binding import receipt
from recall.provenance.documents import Document, read_rows, write_rows
from recall.recipes.drafter import admission
from recall.recipes.drafter.acceptance import AFTER, BEFORE, GATED, acceptance, require_same_text
from recall.recipes.drafter.stages import DISTIL, RATE, START, Drafting
from recall.recipes.drafter.targets import Targets, open_targets
from recall.recipes.drafter.teaching import FOLDER, TEACHER
from recall.reports.tables import figures_table
from recall.runs.context import Session
from recall.runs.folder import Workspace, open_workspace
from recall.runs.stage import Finished, Rebuild, Training, run_stage

TRIALS = "speculation.jsonl"


def rebuild(session: Session, root: Path) -> Rebuild:
    job = Drafting.prepare(session, root / START)

    def training(stage: Finished, parent: Finished | None) -> Training:
        return job.distilling(root) if stage.folder.name == DISTIL else job.rating(root, Finished.open(root / DISTIL))

    return training


def summary(root: Path, settings: Settings, stages: list[Finished]) -> Document:
    figures = {} if settings.drafter.pilot else acceptance(read_rows(root / TRIALS), settings.evaluation.statistics)
    for rows in (stage.notes.measurements for stage in stages):
        for name in (name for row in rows[:1] for name in row if name != "update"):
            figures |= {f"{name}_before": rows[0][name], name: rows[-1][name]}
    return figures


def _trial(job: Drafting, drafters: dict[str, tuple[Variant, float]], number: int) -> Document:
    teacher, (kind, prompt) = job.teaching.teacher, job.teaching.trials[number]
    length, found = job.session.settings.drafter.trial.tokens, {}
    (own,) = generate_ids(teacher, TEACHER, [prompt], length, Sampling())
    for name, (variant, least) in drafters.items():
        result = speculate((teacher, TEACHER), (job.study.base, variant), prompt, length, job.teaching.block, least)
        found[name] = result._asdict()
    text = teacher.tokenizer.continuation(prompt, own)
    return {"trial": number, "kind": kind, "text": text, "teacher": own, "drafters": found}


def _decode_trials(workspace: Workspace, job: Drafting, trained: Path) -> None:
    before, after = (read_export(folder, job.study.base) for folder in (workspace.root / START, trained))
    least, count = job.session.settings.drafter.trial.least_confidence, len(job.teaching.trials)
    drafters = {BEFORE: (before, 0.0), AFTER: (after, 0.0)} | ({GATED: (after, least)} if least else {})
    trials = [(1, partial(_trial, job, drafters, number)) for number in range(count)]
    rows = workspace.share_out("speculative decoding", "prompts", trials)
    for row in rows:
        require_same_text(row)
    workspace.checks["same_text"] = receipt(workspace.binding, prompts=count)
    workspace.team.lead(lambda: write_rows(workspace.root / TRIALS, rows))
    workspace.keep(workspace.root / TRIALS)


def run(session: Session) -> None:
    session, vouching = admission.inherit(session)
    settings, s = session.settings, session.settings.drafter
    job = Drafting.prepare(session, None if s.start is None else Path(s.start).expanduser())
    subject = admission.subject(job.binding)
    admitted = admission.admit(settings, vouching, job.binding) if vouching else {}
    earlier = Path(place).expanduser() / FOLDER if (place := s.targets or s.receipts) else None
    if earlier is not None:
        open_targets(earlier, job.teaching.fingerprint)
    with open_workspace(session, job.binding) as workspace:
        root, base, lead = workspace.root, job.study.base, workspace.team.lead
        unadapted = read_export(job.calibration.store(workspace), base)
        targets = Targets(job.teaching.store(workspace, earlier), job.teaching.prompts)
        lead(lambda: None if (root / START / MANIFEST).exists() else job.write_start(root))
        workspace.keep(root / START / MANIFEST, open_export(root / START))
        found = {
            "parity": lead(lambda: admission.check_parity(base, unadapted, targets, job.teaching.block)),
            "data": lead(lambda: admission.check_data(job.teaching.teacher, targets)),
        }
        stages = [run_stage(workspace, job.distilling(root))]
        if s.pilot:
            found["pilot"] = admission.check_pilot(stages[0].notes.measurements)
        else:
            stages.append(run_stage(workspace, job.rating(root, stages[0])))
            _decode_trials(workspace, job, stages[1].export)
        workspace.checks |= admitted | {f"admission.{name}": receipt(subject, **x) for name, x in found.items()}
        workspace.exports[DISTIL] = stages[-1].export.relative_to(root).as_posix()
        figures = summary(root, settings, stages)
        title = "Pilot" if s.pilot else f"Accepted tokens for each block of {job.teaching.block}, and held-out losses"
        workspace.finish([figures_table(title, figures)], summary=figures, subject=subject)
        say(f"A formal run takes: drafter.receipts={root}" if s.pilot else f"The drafter: {root / RATE / 'export'}")
