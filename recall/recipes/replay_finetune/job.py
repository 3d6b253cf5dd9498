"""`+experiment=replay_finetune`: teach a task to all of a base's weights, without forgetting its language."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from recall.callbacks.measuring import Measuring
from recall.callbacks.progress_file import ProgressFile
from recall.data.dev_text import OUTSIDE_CONFIRM, WITHIN_CONFIRM, Spare
from recall.data.examples import Example, Examples
from recall.data.orders import Epochs
from recall.data.tokens import Tokens
from recall.data.windows import evenly_spaced, spread
from recall.display import say, show_table
from recall.errors import InputError
from recall.evaluation.comparison import QUANTIZED
from recall.evaluation.likelihood import characters
from recall.models.base import Base, describe, load_base, open_vocabulary
from recall.models.export import MANIFEST, open_export, read_export, write_export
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
from recall.recipes.replay_finetune.settings import FinetuneRunSettings
from recall.reports.tables import Table, figures_table
from recall.runs.arms import report_arms
from recall.runs.calibration import CALIBRATION, Calibration
from recall.runs.cases import answered, unseen, with_lengths
from recall.runs.claims import bound_claims
from recall.runs.context import Context
from recall.runs.eval_set import evaluation_cases, own_suite
from recall.runs.fitting import fit_to_model
from recall.runs.folder import RunFolder, open_run_folder
from recall.runs.inputs import RunInputs, open_corpus, require_preset
from recall.runs.job import RESUMABLE, SCORING, TRAINING, Rebuild, Recipe
from recall.runs.memory import GIB, MemoryEstimate
from recall.runs.stage import EXPORT, KEPT, FinishedStage, Stage, run_stage
from recall.runs.validation import WEIGHT_COPIES, Prose, overflow_rule, score, validation_windows
from recall.tasks.encoding import encode_pairs
from recall.tasks.interface import Case
from recall.training.schedule import Schedule
from recall.training.spec import StageSpec
from recall.training.whole_model import Compute, trainable_copy

NAME, DEPLOYED = "replay_finetune", "deployed"
_BENCHMARK_CASES = 384


def _case_count(settings: FinetuneRunSettings) -> int | None:
    return settings.replay_finetune.cases or (_BENCHMARK_CASES if settings.data.task is None else None)


def _pairs(
    settings: FinetuneRunSettings, tokenizer: Tokenizer, base: Base | None
) -> tuple[Iterable[Case], Iterable[Case]]:
    """Returns the pairs to train on, and those to validate on."""
    s, task = settings.replay_finetune, settings.task

    def complete(cases: list[Case]) -> list[Case]:
        if base is not None:
            return answered(cases, settings, base)
        return [replace(x, continuation=(0,) * x.max_new_tokens) for x in with_lengths(cases, settings, tokenizer)]

    if s.pairs is None:
        chosen = spread(task.cases("train"), _case_count(settings))
        return complete(chosen), complete(task.cases("dev", settings.evaluation.samples))
    path, validation = Path(s.pairs).expanduser(), None if s.validation is None else Path(s.validation).expanduser()
    require_pin(f"{NAME}.pairs_sha256", s.pairs_sha256, file_sha256(path))
    train, held = split_pairs(path, validation, settings.data.reader)
    if settings.data.reading == 1:
        return train, held
    return unseen(train, evaluation_cases(settings) + own_suite(settings)), held


def _unscored_windows(settings: FinetuneRunSettings, held_out: Tokens) -> list[Example]:
    """Returns windows to choose an epoch on, from the evaluation text that `confirm` does not score."""
    s, options = settings.replay_finetune, settings.evaluation
    if settings.data.reading == 1:
        return []
    spare = Spare.beside_evaluation(held_out, options.window, options.windows)
    return [Example(x, 1) for x in spare.windows(s.language.window, math.ceil(s.language_tokens / s.language.window))]


@dataclass(frozen=True)
class FinetuneData:
    """The data and the plan, which need no model."""

    settings: FinetuneRunSettings
    train: Examples
    held: Examples
    prose: Prose
    language: list[Example]  # validation windows
    characters: int
    order: Epochs
    unscored: bool  # whether `language` lies outside the text that the report scores

    @classmethod
    def prepare(
        cls, settings: FinetuneRunSettings, tokenizer: Tokenizer, eos: tuple[int, ...], prose: Prose, base: Base | None
    ) -> "FinetuneData":
        """A plan has no `base` to continue the rows without an answer, and counts those at their full length."""
        s, ranks = settings.replay_finetune, settings.trainer.devices * settings.trainer.num_nodes
        own = s.pairs is not None or settings.data.task is not None
        ending = eos[:1] if own else ()  # the benchmark's answers have a fixed length
        train, held = (encode_pairs(x, tokenizer, ending, s.max_tokens) for x in _pairs(settings, tokenizer, base))
        if min(len(train), s.batch, s.language.windows if s.language.weight else ranks) < ranks:
            raise InputError(
                f"each of {ranks} rank(s) needs a pair and a language window in every update; there are {len(train)} "
                f"training pairs, batch={s.batch} and language.windows={s.language.windows}"
            )
        if len(prose.train) <= s.language.window or prose.validation is None:
            raise InputError(f"the corpus is too short: {len(prose.train)} training tokens do not fill one window")
        spare = _unscored_windows(settings, prose.validation)
        language = spare or validation_windows(prose.validation, s.language_tokens, *[s.language.window] * 2)
        order = Epochs(seed=settings.seed, count=len(train), size=s.batch, pool=s.pool)
        return cls(settings, train, held, prose, language, characters(language, tokenizer), order, bool(spare))

    @property
    def schedule(self) -> Schedule:
        s = self.settings.replay_finetune
        updates = s.epochs * self.order.per_epoch
        return Schedule(updates=updates, peak=1, end=s.floor, shape="cosine", warmup=s.warmup, decay=None)

    @property
    def binding(self) -> Binding:
        bound = self.settings.replay_finetune.model_dump(mode="json", exclude={"pairs", "validation", "pairs_sha256"})
        bound["cases"] = _case_count(self.settings)
        if self.settings.data.reading > 1:
            bound["language_text"] = OUTSIDE_CONFIRM if self.unscored else WITHIN_CONFIRM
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

    def measure(self, module: Finetuning) -> dict[str, float]:
        s, (epoch, within) = self.settings.replay_finetune, divmod(module.progress.updates, self.order.per_epoch)
        if within and (s.subset.every is None or module.progress.updates % s.subset.every):
            return {}
        chosen = evenly_spaced(len(self.held), s.subset.pairs if within else len(self.held))
        task = score(module, [self.held[number] for number in chosen])
        if within:
            return {"subset_loss": task.loss, "subset_accuracy": task.accuracy}
        bits = score(module, self.language).nll / math.log(2) / self.characters
        row = {"epoch": epoch, "task_loss": task.loss, "accuracy": task.accuracy, "bits_per_character": bits}
        return row | counters([*module.notes.having("epoch"), row], s.plateau, s.retention)


def _in_fp32(settings: FinetuneRunSettings) -> FinetuneRunSettings:
    if settings.model.dtype not in ("auto", "float32"):
        raise InputError(f"the masters are FP32; choose the type of the forward pass with {NAME}.precision")
    return settings.model_copy(update={"model": settings.model.model_copy(update={"dtype": "float32"})})


def dry_run(settings: FinetuneRunSettings, estimate: MemoryEstimate) -> None:
    source = Source(settings.model.source, settings.model.revision)
    layout = describe(source)
    words = open_vocabulary(layout, settings.model.tokenizer)
    weights = joint_sha256(map(file_sha256, layout.read()[1]))
    require_preset(settings.model, layout.geometry, weights, file_sha256(words.file))
    task = FinetuneData.prepare(
        _in_fp32(settings), words.tokenizer, words.eos, Prose.of(open_corpus(settings), words.tokenizer), None
    )
    memory = (estimate.needed_bytes(training=True) + (WEIGHT_COPIES - 1) * 4 * estimate.geometry.parameters) / GIB
    pairs = settings.replay_finetune.pairs
    hashes = {"weights_sha256": weights, "pairs_sha256": pairs and file_sha256(Path(pairs).expanduser())}
    show_table(
        *figures_table(
            "Plan", {"parameters": estimate.geometry.parameters, **task.sizes(), "memory_gib": memory, **hashes}
        )
    )


@dataclass(frozen=True)
class FinetuneRun:
    context: Context[FinetuneRunSettings]
    inputs: RunInputs
    calibration: Calibration
    task: FinetuneData

    @classmethod
    def prepare(cls, context: Context[FinetuneRunSettings]) -> "FinetuneRun":
        context = fit_to_model(context.with_settings(_in_fp32(context.settings)))
        inputs = RunInputs.prepare(context, training=True, copies=WEIGHT_COPIES, all_prose=True)
        task = FinetuneData.prepare(
            context.settings, inputs.base.tokenizer, inputs.base.eos, Prose(inputs.prose, inputs.held_out), inputs.base
        )
        return cls(context, inputs, Calibration.prepare(context, inputs), task)

    @property
    def binding(self) -> Binding:
        chunk = self.context.bound_later("pretrain.logit_chunk")  # it decides the order of a sum
        return self.inputs.binding | self.calibration.binding | self.task.binding | chunk

    def stage(self, root: Path) -> Stage:
        settings, s, task, base = (
            self.context.settings,
            self.context.settings.replay_finetune,
            self.task,
            self.inputs.base,
        )
        ranks, tables = self.context.ranks, root / CALIBRATION
        binding = self.binding | {"calibration": file_sha256(tables / MANIFEST)}
        rule = overflow_rule(settings, s.precision == "fp16")
        spec = StageSpec.bound(NAME, binding, task.schedule, task.order, s.clip, **rule)
        stream, variant = (
            ReplayStream(task.order, ranks.size, task.train, task.prose.train, s.language),
            read_export(tables, base),
        )
        recompute = MemoryEstimate(settings, base.model.geometry, ranks.device).recompute
        compute = Compute(precision=s.precision, logit_chunk=settings.pretrain.logit_chunk, recompute=recompute)

        def write(module: Finetuning, folder: Path) -> None:
            module.model.save(folder, base.tokenizer, next(iter(base.eos), None))

        return Stage(
            spec,
            lambda: Finetuning(spec, stream, trainable_copy(base.model, ranks.device), variant, s, compute, ranks),
            lambda _: task.prose.guards(base.files),
            write,
            WEIGHTS,
            None,
            lambda at: [Patience(at / KEPT, write, s.plateau, s.retention), Measuring(task.measure), ProgressFile(at)],
        )


def rebuild(context: Context[FinetuneRunSettings], root: Path) -> Rebuild:
    return lambda stage, parent: FinetuneRun.prepare(context).stage(root)


def summary(root: Path, settings: FinetuneRunSettings, stages: list[FinishedStage]) -> Document:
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


def _epochs_table(stage: FinishedStage) -> Table:
    rows = [
        [str(x["epoch"]), f"{x['task_loss']:.4f}", f"{x['accuracy']:.1%}", f"{x['bits_per_character']:.4f}"]
        for x in stage.notes.having("epoch")
    ]
    return Table("On validation data", ["epoch", "task loss", "exact match", "bits per character"], rows)


def _report_ceiling(
    run_folder: RunFolder[FinetuneRunSettings],
    job: FinetuneRun,
    stage: FinishedStage,
    tables: list[Table],
    figures: Document,
) -> None:
    """Scores the trained weights with the tables that they trained on, as an adapter would be scored."""
    tuned = load_base(Source(stage.export), run_folder.ranks.device, "float32", own_sums=job.context.own_sums)
    folder = run_folder.root / DEPLOYED
    tuned = tuned.following(job.inputs.base.tokenizer.conventions)
    tuned = replace(tuned, origin=tuned.origin | {"source": f"../{NAME}/{EXPORT}"})
    variant = read_export(run_folder.root / CALIBRATION, job.inputs.base)
    run_folder.ranks.on_rank0(lambda: write_export(folder, tuned, variant, stage.record["binding"]))
    run_folder.keep(folder / MANIFEST, open_export(folder))
    run_folder.exports[QUANTIZED] = DEPLOYED
    report_arms(run_folder, tuned, job.inputs.eval_set, {QUANTIZED: folder}, tables, lambda: figures)
    say(f"Both arms have the fine-tuned weights. {folder} loads them with their state tables.")


def run(context: Context[FinetuneRunSettings]) -> None:
    job = FinetuneRun.prepare(context)
    show_table(*figures_table("Plan", job.task.sizes()))
    with open_run_folder(job.context, job.binding | job.inputs.eval_set.binding) as run_folder:
        job.calibration.store(run_folder)
        run_folder.exports.clear()  # those tables name the base that it started from
        stage = run_stage(run_folder, job.stage(run_folder.root))
        figures = summary(run_folder.root, context.settings, [stage])
        tables = [_epochs_table(stage), figures_table("Fine-tuning", figures)]
        if job.inputs.format.tiered:
            _report_ceiling(run_folder, job, stage, tables, figures)
        else:
            run_folder.finish(tables, summary=figures)
        say(f"Use it with: model.source={stage.export}, or a folder in {stage.folder / KEPT}")
        say(
            "The task went from {accuracy_before:.1%} to {accuracy:.1%} right, and prose from "
            "{bits_per_character_before:.3f} to {bits_per_character:.3f} bits a character, ".format(**figures)
            + f"which is {'within' if figures['language_retained'] else 'past'} the limit on forgetting."
        )


RECIPE = Recipe(
    run=run,
    takes=(*RESUMABLE, "dry_run"),
    reads=(*SCORING, *TRAINING, NAME, "pretrain.logit_chunk", "max_skips"),
    dry_run=dry_run,
    rebuild=rebuild,
    claims=lambda settings, stage, parent: bound_claims(stage, Epochs),
    summary=summary,
)
