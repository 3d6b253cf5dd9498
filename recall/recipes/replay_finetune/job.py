"""`+experiment=replay_finetune`: teach a task to all of a base's weights, without forgetting its language."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

from recall.callbacks.measuring import Measuring
from recall.callbacks.progress_file import ProgressFile
from recall.data.examples import Example, Examples
from recall.data.orders import Epochs
from recall.data.windows import evenly_spaced
from recall.display import say, show_table
from recall.errors import InputError
from recall.evaluation.comparison import QUANTIZED
from recall.evaluation.likelihood import characters
from recall.jobs.settings import Settings
from recall.models.base import describe, load_base, open_vocabulary
from recall.models.export import MANIFEST, open_export, read_export, write_export
from recall.models.language import trainable_copy, write_model
from recall.models.source import Source
from recall.models.tokenizer import Tokenizer
from recall.models.weight_files import WEIGHTS
from recall.provenance.binding import Binding, flatten
from recall.provenance.documents import Document
from recall.provenance.hashing import file_sha256, joint_sha256, require_pin
from recall.recipes.replay_finetune.module import Finetuning
from recall.recipes.replay_finetune.pairs import ReplayStream, split_pairs
from recall.recipes.replay_finetune.patience import Patience, epoch_folder
from recall.recipes.replay_finetune.retention import best_epochs, counters, reason_to_stop
from recall.reports.tables import Table, figures_table
from recall.runs.arms import report_arms
from recall.runs.calibration import CALIBRATION, Calibration
from recall.runs.context import Session
from recall.runs.folder import Workspace, open_workspace
from recall.runs.inputs import Study, open_corpus, require_preset
from recall.runs.memory import GIB, Plan
from recall.runs.stage import EXPORT, KEPT, Finished, Rebuild, Training, run_stage
from recall.runs.validation import WEIGHT_COPIES, Prose, overflow_rule, score, validation_windows
from recall.tasks.benchmark import make_cases
from recall.tasks.encoding import case_pairs, encode_pairs
from recall.training.schedule import Schedule
from recall.training.stage import Stage
from recall.training.whole_model import Compute

NAME, DEPLOYED = "replay_finetune", "deployed"


@dataclass(frozen=True)
class Task:
    """The data and the plan, which need no model."""

    settings: Settings
    train: Examples
    held: Examples
    prose: Prose
    language: list[Example]  # validation windows
    characters: int
    order: Epochs

    @classmethod
    def prepare(cls, settings: Settings, tokenizer: Tokenizer, eos: tuple[int, ...], prose: Prose) -> "Task":
        s, ranks = settings.replay_finetune, settings.trainer.devices * settings.trainer.num_nodes
        if s.pairs is None:
            cases = make_cases("train", settings.data.cases.train)
            chosen = case_pairs(cases[index] for index in evenly_spaced(len(cases), s.cases))
            parts = iter(chosen), case_pairs(make_cases("dev", settings.data.cases.dev, settings.evaluation.samples))
        else:
            path = Path(s.pairs).expanduser()
            require_pin(f"{NAME}.pairs_sha256", s.pairs_sha256, file_sha256(path))
            parts = split_pairs(path, None if s.validation is None else Path(s.validation).expanduser())
        ending = list(eos[:1]) if s.pairs else []  # the benchmark's answers have a fixed length
        train, held = (encode_pairs(part, tokenizer, ending, s.max_tokens) for part in parts)
        if min(len(train), s.batch, s.language.windows if s.language.weight else ranks) < ranks:
            raise InputError(
                f"each of {ranks} rank(s) needs a pair and a language window in every update; there are {len(train)} "
                f"training pairs, batch={s.batch} and language.windows={s.language.windows}"
            )
        if len(prose.train) <= s.language.window or prose.validation is None:
            raise InputError(f"the corpus is too short: {len(prose.train)} training tokens do not fill one window")
        language = validation_windows(prose.validation, s.language_tokens, s.language.window, s.language.window)
        order = Epochs(seed=settings.seed, count=len(train), size=s.batch, pool=s.pool)
        return cls(settings, train, held, prose, language, characters(language, tokenizer), order)

    @property
    def schedule(self) -> Schedule:
        s = self.settings.replay_finetune
        updates = s.epochs * self.order.per_epoch
        return Schedule(updates=updates, peak=1, end=s.floor, shape="cosine", warmup=s.warmup, decay=None)

    @property
    def binding(self) -> Binding:
        bound = self.settings.replay_finetune.model_dump(mode="json", exclude={"pairs", "validation", "pairs_sha256"})
        hashes = {"task": {"train": self.train.sha256, "validation": self.held.sha256}, "seed": self.settings.seed}
        return flatten({NAME: bound, **hashes}) | self.prose.binding("data.tokens")

    def sizes(self) -> Document:
        return {
            "training_pairs": len(self.train),
            "training_tokens": len(self.train.tokens),
            "longest_pair": int(self.train.lengths[-1]),
            "validation_pairs": len(self.held),
            "language_tokens": len(self.prose.train),
            "updates_an_epoch": self.order.per_epoch,
            "updates": self.schedule.updates,
        }

    def measure(self, recipe: Finetuning) -> dict[str, float]:
        s, (epoch, within) = self.settings.replay_finetune, divmod(recipe.progress.updates, self.order.per_epoch)
        if within and (s.subset.every is None or recipe.progress.updates % s.subset.every):
            return {}
        chosen = evenly_spaced(len(self.held), s.subset.pairs if within else len(self.held))
        task = score(recipe, [self.held[number] for number in chosen])
        if within:
            return {"subset_loss": task.loss, "subset_accuracy": task.accuracy}
        bits = score(recipe, self.language).nll / math.log(2) / self.characters
        row = {"epoch": epoch, "task_loss": task.loss, "accuracy": task.accuracy, "bits_per_character": bits}
        return row | counters([*recipe.notes.having("epoch"), row], s.plateau, s.retention)


def _in_fp32(settings: Settings) -> Settings:
    if settings.model.dtype not in ("auto", "float32"):
        raise InputError(f"the masters are FP32; choose the type of the forward pass with {NAME}.precision")
    return settings.model_copy(update={"model": settings.model.model_copy(update={"dtype": "float32"})})


def dry_run(plan: Plan) -> None:
    settings = plan.settings
    source = Source(settings.model.source, settings.model.revision)
    layout = describe(source)
    words = open_vocabulary(layout, settings.model.tokenizer)
    weights = joint_sha256(map(file_sha256, layout.read()[1]))
    require_preset(settings.model, layout.geometry, weights, file_sha256(words.file))
    task = Task.prepare(
        _in_fp32(settings), words.tokenizer, words.eos, Prose.of(open_corpus(settings), words.tokenizer)
    )
    memory = (plan.needed_bytes(training=True) + (WEIGHT_COPIES - 1) * 4 * plan.parameters) / GIB
    pairs = settings.replay_finetune.pairs
    hashes = {"weights_sha256": weights, "pairs_sha256": pairs and file_sha256(Path(pairs).expanduser())}
    show_table(*figures_table("Plan", {"parameters": plan.parameters, **task.sizes(), "memory_gib": memory, **hashes}))


@dataclass(frozen=True)
class Job:
    session: Session
    study: Study
    calibration: Calibration
    task: Task

    @classmethod
    def prepare(cls, session: Session) -> "Job":
        session = session.with_settings(_in_fp32(session.settings))
        study = Study.prepare(session, training=True, copies=WEIGHT_COPIES)
        task = Task.prepare(session.settings, study.base.tokenizer, study.base.eos, Prose(study.prose, study.held_out))
        return cls(session, study, Calibration.prepare(session, study), task)

    @property
    def binding(self) -> Binding:
        return self.study.binding | self.calibration.binding | self.task.binding

    def training(self, root: Path) -> Training:
        settings, s, task, base = (
            self.session.settings,
            self.session.settings.replay_finetune,
            self.task,
            self.study.base,
        )
        team, tables = self.session.team, root / CALIBRATION
        binding = self.binding | {"calibration": file_sha256(tables / MANIFEST)}
        rule = overflow_rule(settings, s.precision == "fp16")
        stage = Stage.bound(NAME, binding, task.schedule, task.order, s.clip, **rule)
        stream, variant = (
            ReplayStream(task.order, team.size, task.train, task.prose.train, s.language),
            read_export(tables, base),
        )
        recompute = Plan(settings, base.model.geometry, team.device).recompute
        compute = Compute(precision=s.precision, logit_chunk=settings.pretrain.logit_chunk, recompute=recompute)

        def write(recipe: Finetuning, folder: Path) -> None:
            write_model(folder, recipe.model, base.tokenizer, next(iter(base.eos), None))

        return Training(
            stage,
            lambda: Finetuning(stage, stream, trainable_copy(base.model, team.device), variant, s, compute, team),
            lambda _: task.prose.guards(base.files),
            write,
            WEIGHTS,
            None,
            lambda at: [Patience(at / KEPT, write, s.plateau, s.retention), Measuring(task.measure), ProgressFile(at)],
        )


def rebuild(session: Session, root: Path) -> Rebuild:
    return lambda stage, parent: Job.prepare(session).training(root)


def summary(root: Path, settings: Settings, stages: list[Finished]) -> Document:
    s, epochs = settings.replay_finetune, stages[0].notes.having("epoch")
    first, last = epochs[0], epochs[-1] | counters(epochs, s.plateau, s.retention)
    return {
        "accuracy_before": first["accuracy"],
        "accuracy": last["accuracy"],
        "bits_per_character_before": first["bits_per_character"],
        "bits_per_character": last["bits_per_character"],
        "language_retained": s.retention.holds(first, last),
        "stopped": reason_to_stop(last, s.plateau, s.retention),
        **{name: epoch_folder(epoch) for name, epoch in best_epochs(epochs, s.retention).items()},
    }


def _epochs_table(stage: Finished) -> Table:
    rows = [
        [str(x["epoch"]), f"{x['task_loss']:.4f}", f"{x['accuracy']:.1%}", f"{x['bits_per_character']:.4f}"]
        for x in stage.notes.having("epoch")
    ]
    return Table("On validation data", ["epoch", "task loss", "exact match", "bits per character"], rows)


def _report_ceiling(workspace: Workspace, job: Job, stage: Finished, tables: list[Table], figures: Document) -> None:
    """The trained weights with the tables that they trained on, scored as the adapter is."""
    tuned, folder = load_base(Source(stage.export), workspace.team.device, "float32"), workspace.root / DEPLOYED
    tuned = replace(tuned, origin=tuned.origin | {"source": f"../{NAME}/{EXPORT}"})
    variant = read_export(workspace.root / CALIBRATION, job.study.base)
    workspace.team.lead(lambda: write_export(folder, tuned, variant, stage.record["binding"]))
    workspace.keep(folder / MANIFEST, open_export(folder))
    workspace.exports[QUANTIZED] = DEPLOYED
    report_arms(workspace, tuned, job.study.exam, {QUANTIZED: folder}, tables, figures)
    say(f"Both arms have the fine-tuned weights. {folder} loads them with their state tables.")


def run(session: Session) -> None:
    job = Job.prepare(session)
    show_table(*figures_table("Plan", job.task.sizes()))
    with open_workspace(job.session, job.binding | job.study.exam.binding) as workspace:
        job.calibration.store(workspace)
        workspace.exports.clear()  # those tables name the base that it started from
        stage = run_stage(workspace, job.training(workspace.root))
        figures = summary(workspace.root, session.settings, [stage])
        tables = [_epochs_table(stage), figures_table("Fine-tuning", figures)]
        if job.study.format.tiered:
            _report_ceiling(workspace, job, stage, tables, figures)
        else:
            workspace.finish(tables, summary=figures)
        say(f"Use it with: model.source={stage.export}, or a folder in {stage.folder / KEPT}")
