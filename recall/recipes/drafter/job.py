"""`+experiment=drafter`: record a teacher's targets, distil a drafter from them, and decode with it."""

from functools import partial
from pathlib import Path

from recall.data.orders import Epochs
from recall.display import say
from recall.models.export import MANIFEST, open_export, read_export
from recall.models.generation import Sampling, generate_ids
from recall.models.speculation import speculate
from recall.models.variant import Variant
from recall.provenance.binding import receipt
from recall.provenance.documents import Document, read_rows, write_rows
from recall.recipes.drafter import admission
from recall.recipes.drafter.acceptance import AFTER, BEFORE, GATED, acceptance, in_words, require_same_text
from recall.recipes.drafter.settings import DrafterRunSettings
from recall.recipes.drafter.stages import DISTIL, RATE, START, DrafterRun
from recall.recipes.drafter.targets import Planned, Targets, open_targets
from recall.recipes.drafter.teaching import FOLDER, TEACHER
from recall.reports.tables import figures_table
from recall.runs.claims import bound_claims
from recall.runs.context import Context
from recall.runs.folder import RunFolder, open_run_folder
from recall.runs.job import RESUMABLE, SCORING, TRAINING, Rebuild, Recipe
from recall.runs.stage import FinishedStage, Stage, run_stage

TRIALS = "speculation.jsonl"


def rebuild(context: Context[DrafterRunSettings], root: Path) -> Rebuild:
    job = DrafterRun.prepare(context, root / START)

    def stage(record: Document, parent: FinishedStage | None) -> Stage:
        return job.distilling(root) if record["name"] == DISTIL else job.rating(root, FinishedStage.open(root / DISTIL))

    return stage


def summary(root: Path, settings: DrafterRunSettings, stages: list[FinishedStage]) -> Document:
    figures = {} if settings.drafter.pilot else acceptance(read_rows(root / TRIALS), settings.evaluation.statistics)
    for rows in (stage.notes.measurements for stage in stages):
        for name in (name for row in rows[:1] for name in row if name != "update"):
            figures |= {f"{name}_before": rows[0][name], name: rows[-1][name]}
    return figures


def _trial(job: DrafterRun, drafters: dict[str, tuple[Variant, float]], number: int) -> Document:
    teacher, (kind, prompt) = job.teaching.teacher, job.teaching.trials[number]
    length, found = job.context.settings.drafter.trial.tokens, {}
    (own,) = generate_ids(teacher, TEACHER, [prompt], length, Sampling())
    for name, (variant, least) in drafters.items():
        result = speculate((teacher, TEACHER), (job.inputs.base, variant), prompt, length, job.teaching.block, least)
        found[name] = result._asdict()
    text = teacher.tokenizer.continuation(prompt, own)
    return {"trial": number, "kind": kind, "text": text, "teacher": own, "drafters": found}


def _decode_trials(run_folder: RunFolder[DrafterRunSettings], job: DrafterRun, trained: Path) -> None:
    before, after = (read_export(folder, job.inputs.base) for folder in (run_folder.root / START, trained))
    least, count = job.context.settings.drafter.trial.least_confidence, len(job.teaching.trials)
    drafters = {BEFORE: (before, 0.0), AFTER: (after, 0.0)} | ({GATED: (after, least)} if least else {})
    trials = [(1, partial(_trial, job, drafters, number)) for number in range(count)]
    rows = run_folder.share_out("speculative decoding", "prompts", trials)
    for row in rows:
        require_same_text(row)
    run_folder.checks["same_text"] = receipt(run_folder.binding, prompts=count)
    run_folder.ranks.on_rank0(lambda: write_rows(run_folder.root / TRIALS, rows))
    run_folder.keep(run_folder.root / TRIALS)


def run(context: Context[DrafterRunSettings]) -> None:
    context, vouching = admission.inherit(context)
    settings, s = context.settings, context.settings.drafter
    job = DrafterRun.prepare(context, None if s.start is None else Path(s.start).expanduser())
    subject = admission.subject(job.binding)
    admitted = admission.admit(settings, vouching, job.binding) if vouching else {}
    earlier = Path(place).expanduser() / FOLDER if (place := s.targets or s.receipts) else None
    if earlier is not None:
        open_targets(earlier, job.teaching.fingerprint)
    with open_run_folder(context, job.binding) as run_folder:
        root, base, on_rank0 = run_folder.root, job.inputs.base, run_folder.ranks.on_rank0
        unadapted = read_export(job.calibration.store(run_folder), base)
        targets = Targets(job.teaching.store(run_folder, earlier), job.teaching.prompts)
        on_rank0(lambda: None if (root / START / MANIFEST).exists() else job.write_start(root))
        run_folder.keep(root / START / MANIFEST, open_export(root / START))
        found = {
            "parity": on_rank0(lambda: admission.check_parity(base, unadapted, targets, job.teaching.block)),
            "data": on_rank0(lambda: admission.check_data(job.teaching.teacher, targets)),
        }
        stages = [run_stage(run_folder, job.distilling(root))]
        if s.pilot:
            found["pilot"] = admission.check_pilot(stages[0].notes.measurements)
        else:
            stages.append(run_stage(run_folder, job.rating(root, stages[0])))
            _decode_trials(run_folder, job, stages[1].export)
        run_folder.checks |= admitted | {f"admission.{name}": receipt(subject, **x) for name, x in found.items()}
        run_folder.exports[DISTIL] = stages[-1].export.relative_to(root).as_posix()
        figures = summary(root, settings, stages)
        title = "Pilot" if s.pilot else f"Accepted tokens for each block of {job.teaching.block}, and held-out losses"
        run_folder.finish([figures_table(title, figures)], summary=figures, subject=subject)
        say(f"A formal run takes: drafter.receipts={root}" if s.pilot else f"The drafter: {root / RATE / 'export'}")
        if not s.pilot:
            say(in_words(figures))


RECIPE = Recipe(
    run=run,
    takes=RESUMABLE,
    reads=(*SCORING, *TRAINING, "drafter", "training.probe_tokens", "max_skips"),
    rebuild=rebuild,
    claims=lambda settings, stage, parent: bound_claims(stage, Epochs if settings.drafter.plan is None else Planned),
    summary=summary,
)
