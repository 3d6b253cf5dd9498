"""`+experiment=evaluate`: score the arms of `run=`. Without one, it is `calibrate`."""

from recall.data.dev_text import Spare
from recall.data.windows import tokenize
from recall.errors import InputError
from recall.jobs import calibrate
from recall.models.export import MANIFEST, read_export
from recall.provenance.hashing import file_sha256
from recall.runs.arms import report_arms
from recall.runs.cases import check_task
from recall.runs.context import Context
from recall.runs.earlier import Earlier
from recall.runs.eval_set import EvalSet
from recall.runs.folder import open_run_folder
from recall.runs.inputs import open_base, open_corpus
from recall.runs.job import RESUMABLE, SCORING, Job
from recall.runs.settings import RunSettings


def _with_its_data(context: Context[RunSettings], earlier: Earlier) -> Context[RunSettings]:
    """Returns the context with the run's task and its way of reading files, unless the user sets them."""
    stored = {} if earlier.report is None else earlier.report["settings"]["data"]
    kept = {key: stored[key] for key in ("task", "verdict", "chat") if key in stored}
    if (
        not context.gave("data.prose", "data.task", "data.verdict", "data.chat")
        and "data.prose.text" in earlier.manifest["binding"]
    ):
        kept["reading"] = earlier.manifest["binding"].get("data.reading", 1)
    if context.settings.data.task is None and (context.gave("data.task") or not kept.get("task")):
        kept = {key: x for key, x in kept.items() if key == "reading"}
    settings = context.settings.changed({"data": {k: x for k, x in kept.items() if not context.gave(f"data.{k}")}})
    if earlier.report is not None and settings.data.task is not None and not context.gave("data.task", "data.chat"):
        trained_on = earlier.report["binding"].get("data.task.train")
        if trained_on not in (None, settings.task.binding["data.task.train"]):
            raise InputError(
                f"{settings.data.task} is not the task that {settings.run} was made with; name it with data.task="
            )
    return context.with_settings(settings)


def run(context: Context[RunSettings]) -> None:
    if context.settings.run is None:
        calibrate.run(context)
        return
    earlier = Earlier.open(context.settings.run)
    context, made_with = earlier.adopt(context), earlier.manifest["binding"]
    context = _with_its_data(context, earlier)
    corpus = open_corpus(context.settings)
    trained_on = made_with.get("data.prose.text", corpus.sha256)
    if corpus.sha256 != trained_on and not context.gave("data.prose"):
        raise InputError(
            f"the prose is not the text that {context.settings.run} was made with; name it with data.prose="
        )
    base = open_base(context)
    for folder in earlier.exports.values():
        read_export(folder, base)
    settings, spare = context.settings, None
    check_task(settings, base.tokenizer)
    # `dev` is scored on training text that the run left alone. A run that trains whole weights leaves none.
    if settings.evaluation.split == "dev" and "data.tokens.train" not in made_with:
        length = made_with.get("data.prose.length", settings.data.window)
        count = made_with.get("data.prose.count", settings.data.windows)
        spare = Spare.beside_training(tokenize(corpus.train, base.tokenizer), length, count)
    held_out = tokenize(corpus.evaluation, base.tokenizer)
    eval_set = EvalSet.on(settings, held_out, corpus.split, base.tokenizer, base, spare)
    binding = {f"run.{arm}": file_sha256(folder / MANIFEST) for arm, folder in earlier.exports.items()}
    binding |= {"base": base.sha256, "tokenizer": base.tokenizer_sha256} | settings.data.binding
    with open_run_folder(context, binding | eval_set.binding | context.numerics(base.numerics)) as run_folder:
        report_arms(run_folder, base, eval_set, earlier.exports)


JOB = Job(
    run=run,
    takes=(*RESUMABLE, "dry_run", "run"),
    reads=SCORING,
    ignores=lambda context: ("calibration", "data.window", "data.windows") if context.settings.run else (),
)
