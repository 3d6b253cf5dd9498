"""`+experiment=timed_continue`: train a parent on until a deadline, with a cosine that ends in time."""

import time
from dataclasses import dataclass
from pathlib import Path

import torch

from recall.callbacks.measuring import Measuring
from recall.callbacks.progress_file import ProgressFile
from recall.data.shards import read_windows
from recall.display import say
from recall.errors import InputError
from recall.models.base import load_base
from recall.models.gpt.model import GPT_MANIFEST, read_gpt
from recall.models.interface import LanguageModel
from recall.models.source import BUNDLED, Source
from recall.models.tokenizer import Tokenizer
from recall.models.weight_files import WEIGHTS
from recall.provenance.binding import Binding, binding_sha256, flatten, group
from recall.provenance.documents import Document
from recall.provenance.hashing import data_sha256, require_pin
from recall.recipes.pretrain import job as pretrain
from recall.recipes.pretrain.delta_model import DeltaNet
from recall.recipes.pretrain.module import Pretraining
from recall.recipes.pretrain.validation import validator
from recall.recipes.timed_continue.deadline import Deadline
from recall.recipes.timed_continue.settings import TimedRunSettings
from recall.recipes.timed_continue.windows import Passes, WindowStream
from recall.reports.tables import figures_table
from recall.runs.claims import Claims, bound_claims
from recall.runs.context import Context
from recall.runs.folder import finished_report, open_run_folder
from recall.runs.inputs import open_base, open_corpus
from recall.runs.job import RESUMABLE, TRAINING, Rebuild, Recipe
from recall.runs.stage import PARENT, FinishedStage, Stage, run_stage
from recall.runs.validation import WEIGHT_COPIES, Prose, overflow_rule
from recall.schema import overlaid
from recall.training.schedule import Schedule
from recall.training.spec import StageSpec
from recall.training.whole_model import trainable_copy

NAME = "timed_continue"
_UNBOUND = {"seconds", "until", "reserve", "train", "validation", "parent_sha256", "parent_bytes"}

clock = time.time


def _read_export(folder: Path, settings: TimedRunSettings) -> tuple[LanguageModel, Tokenizer, int | None]:
    if settings.pretrain.delta is not None:
        return *DeltaNet.read(folder, settings.pretrain.delta), None
    if (folder / GPT_MANIFEST).exists():
        return *read_gpt(folder), None
    base = load_base(Source(folder), torch.device("cpu"), "float32")
    return base.model, base.tokenizer, next(iter(base.eos), None)


def _read_data(settings: TimedRunSettings, tokenizer: Tokenizer) -> Prose:
    options = settings.timed_continue
    if options.train is None:
        return Prose.of(open_corpus(settings), tokenizer)
    train, files = read_windows(options.train, options.window + 1, tokenizer.size)
    if options.validation is None:
        return Prose(train, None, files)
    held, more = read_windows(options.validation, options.window + 1, tokenizer.size)
    return Prose(train, held, files | more)


@dataclass(frozen=True)
class TimedRun:
    context: Context[TimedRunSettings]
    first: Stage | None  # the short pretraining that makes a parent
    warm: tuple[LanguageModel, Tokenizer, int | None] | None  # or a base, which has no optimizer state
    prose: Prose
    schedule: Schedule  # until the length is fixed
    binding: Binding

    @classmethod
    def prepare(cls, context: Context[TimedRunSettings], parent: FinishedStage | None) -> "TimedRun":
        settings, options, first, warm = context.settings, context.settings.timed_continue, None, None
        if options.windows % (context.ranks.size * options.microbatch):
            raise InputError(
                f"timed_continue.windows={options.windows} does not divide over {context.ranks.size} rank(s) "
                f"and microbatches of {options.microbatch}"
            )
        if parent is not None:
            start = parent.files[parent.checkpoint]
            prose = _read_data(settings, _read_export(parent.export, settings)[1])
        elif options.from_base:
            base = open_base(context, training=True, copies=WEIGHT_COPIES)
            warm = (base.model, base.tokenizer, next(iter(base.eos), None))
            start, prose = data_sha256([base.sha256, base.tokenizer_sha256]), _read_data(settings, base.tokenizer)
        else:
            made = pretrain.prepare(context)
            if options.train is not None and settings.model.tokenizer is None:
                raise InputError("a file of windows needs parent=, model.source= or model.tokenizer= for its tokenizer")
            first, start = made.stage, binding_sha256(made.stage.spec.binding)
            if context.resumed:  # a later release may bind more keys; the first stage compares its binding itself
                start = context.resumed["binding"][f"{NAME}.start"]
            prose = made.prose if options.train is None else _read_data(settings, made.tokenizer)
        count = len(prose.train) // (options.window + 1)
        most = min(count // options.windows, options.max_updates or count)
        if most <= (least := max(options.warmup, options.measure_after)):
            raise InputError(
                f"{count} windows and max_updates allow {most} updates, which do not outlast the {least} "
                "of the warm-up and the timing"
            )
        held = Schedule(
            updates=most, peak=options.peak, end=options.peak, shape="cosine", warmup=options.warmup, decay=None
        )
        bound = options.model_dump(mode="json", exclude=_UNBOUND) | {"start": start}
        inherited = settings.pretrain.bound()
        binding = flatten({NAME: bound, "pretrain": inherited, "seed": settings.seed}) | prose.binding(f"{NAME}.tokens")
        return cls(context, first, warm, prose, held, binding | settings.data.binding | context.numerics())

    def stage(self, parent: FinishedStage | None, deadline: float) -> Stage:
        settings, options, ranks = self.context.settings, self.context.settings.timed_continue, self.context.ranks
        model, tokenizer, eos = _read_export(parent.export, settings) if parent else self.warm  # type: ignore[misc]
        length, before = options.window + 1, group(parent.record["binding"], "order") if parent else {}
        read = (
            before["first"] + before["size"] * parent.record["progress"]["updates"]
            if parent and "size" in before
            else 0
        )
        order = Passes(seed=settings.seed, count=len(self.prose.train) // length, size=options.windows, first=read)
        rule = overflow_rule(settings, settings.pretrain.precision == "fp16")
        rule["skips"] = settings.max_skips  # in any precision
        lineage = parent.lineage if parent else None
        spec = StageSpec.bound(
            NAME, self.binding, self.schedule, order, settings.pretrain.clip, lineage=lineage, **rule
        )
        stream = WindowStream(order, ranks.size, options.microbatch, self.prose.train, length)
        # What is timed as a share of the parent's run has run its course.
        over = {"loss": {"shaping": {"enabled": False}, "next_but_one": {"weight": 0}}}
        plain = settings.pretrain.changed(over)

        def build() -> Pretraining:
            copy = pretrain.with_auxiliary(trainable_copy(model, ranks.device), settings.pretrain, settings.seed)
            return Pretraining(spec, stream, copy, plain, ranks)

        validate = validator(self.prose.validation, settings.pretrain.validation)
        return Stage(
            spec,
            build,
            lambda _: self.prose.guards(parent.files if parent else {}),
            lambda module, folder: module.model.save(folder, tokenizer, eos),
            WEIGHTS,
            parent,
            lambda folder: [Deadline(deadline, options, options.end, clock), Measuring(validate), ProgressFile(folder)],
        )


def _from_base(context: Context[TimedRunSettings]) -> bool:
    named = context.settings.model.source != BUNDLED or not {"model", "model.source"}.isdisjoint(context.given)
    return context.settings.timed_continue.from_base or named


def _adopt(context: Context[TimedRunSettings]) -> tuple[Context[TimedRunSettings], FinishedStage | None]:
    """Returns the settings that the run really has: a parent's, or those of a short pretraining."""
    settings, options, parent = context.settings.plain(), context.settings.timed_continue, None
    based = _from_base(context)
    if context.gave("state"):
        raise InputError("timed_continue trains on an exact state, so state= does not apply")
    if context.settings.parent.run is not None:
        root = Path(context.settings.parent.run).expanduser()
        report = finished_report(root)
        if report["job"] not in (pretrain.NAME, NAME):
            raise InputError(f"{root} is a {report['job']} run; timed_continue continues pretrain or itself")
        if based or any(key.startswith("pretrain") and "pretrain.validation" not in key for key in context.given):
            raise InputError("the model and pretrain.* come from the parent; only pretrain.validation may be set")
        parent = FinishedStage.open(root / report["stages"][-1])
        require_pin("timed_continue.parent_bytes", options.parent_bytes, parent.checkpoint.stat().st_size)
        require_pin("timed_continue.parent_sha256", options.parent_sha256, parent.files[parent.checkpoint])
        own = {"validation": settings["pretrain"]["validation"]}
        settings["pretrain"] = overlaid(settings["pretrain"], report["settings"]["pretrain"]) | own
        stored = report["settings"]["data"]
        if stored["prose"] == settings["data"]["prose"] and not context.gave("data.reading"):
            settings["data"]["reading"] = stored["reading"]  # so that the parent's corpus is split as it was
    elif options.parent_sha256 is not None or options.parent_bytes is not None:
        raise InputError("timed_continue.parent_sha256 and parent_bytes need parent=DIR")
    elif based:
        settings[NAME]["from_base"], settings["model"]["dtype"] = True, "float32"
    elif not context.gave("pretrain.schedule"):
        settings["pretrain"]["schedule"] |= {"updates": options.parent_updates, "warmup": options.parent_updates // 4}
    return context.with_settings(context.settings.changed(settings)), parent


def rebuild(context: Context[TimedRunSettings], root: Path) -> Rebuild:
    job = TimedRun.prepare(context, FinishedStage.open(root / PARENT) if (root / PARENT).exists() else None)
    return lambda record, parent: job.first if job.first and parent is None else job.stage(parent, 0)


def summary(root: Path, settings: TimedRunSettings, stages: list[FinishedStage]) -> Document:
    stage, notes = stages[-1], stages[-1].notes
    losses = [row["validation_loss"] for row in notes.having("validation_loss")]
    return {
        "schedule_finished": notes.replanned is not None and notes.ended is None,
        "length": notes.replanned and notes.replanned["schedule"]["updates"],
        "updates": stage.record["progress"]["updates"],
        "skipped": stage.record["progress"]["skipped"],
        **{f"lineage_{name}": count for name, count in stage.record["totals"].items()},
        **({"validation_loss_before": losses[0], "validation_loss": losses[-1]} if losses else {}),
    }


def run(context: Context[TimedRunSettings]) -> None:
    options = context.settings.timed_continue
    deadline = context.launch.started + options.seconds if options.until is None else options.until.timestamp()
    if not context.settings.resume and context.ranks.on_rank0(clock) > deadline - options.reserve:
        raise InputError(f"the deadline, less {options.reserve:g} seconds of reserve, has passed already")
    context, parent = _adopt(context)
    job = TimedRun.prepare(context, parent)
    with open_run_folder(context, job.binding) as run_folder:
        parent = run_stage(run_folder, job.first) if job.first else parent and parent.copied_into(run_folder, PARENT)
        stage = run_stage(run_folder, job.stage(parent, deadline))
        figures = summary(run_folder.root, context.settings, [stage])
        run_folder.finish([figures_table("Timed continuation", figures)], summary=figures)
        size, sha256 = stage.checkpoint.stat().st_size, stage.files[stage.checkpoint]
        say(f"Weights: {stage.export}. The deadline is in {deadline - clock():.0f} seconds.")
        say(f"Continue with: parent={run_folder.root} {NAME}.parent_sha256={sha256} {NAME}.parent_bytes={size}")


def _ignores(context: Context[TimedRunSettings]) -> list[str]:
    """A run that starts from a base or a parent does no pretraining, and so reads none of its own keys."""
    own = ("geometry", "gpt", "delta", "start", "init", "data", "mixture", "syllabus", "schedule", "loss.shaping")
    started = _from_base(context) or context.settings.parent.run is not None
    return [f"{NAME}.parent_updates", *(f"pretrain.{key}" for key in own)] if started else []


def _claims(settings: TimedRunSettings, stage: FinishedStage, parent: FinishedStage | None) -> Claims:
    return (
        bound_claims(stage, Passes) if stage.record["name"] == NAME else pretrain.RECIPE.claims(settings, stage, parent)
    )


RECIPE = Recipe(
    run=run,
    takes=(*RESUMABLE, "parent.run"),
    reads=(*TRAINING, NAME, "pretrain", "model", "state", "data.prose", "data.reading", "max_skips"),
    ignores=_ignores,
    rebuild=rebuild,
    claims=_claims,
    summary=summary,
)
