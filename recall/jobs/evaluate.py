"""`+experiment=evaluate`: score the arms of `run=`. Without one, it is `calibrate`."""

from recall.errors import InputError
from recall.jobs import calibrate
from recall.models.export import MANIFEST, read_export
from recall.provenance.hashing import file_sha256
from recall.runs.arms import report_arms
from recall.runs.context import Context
from recall.runs.earlier import Earlier
from recall.runs.eval_set import EvalSet
from recall.runs.folder import open_run_folder
from recall.runs.inputs import open_base, open_corpus
from recall.runs.job import RESUMABLE, SCORING, Job
from recall.runs.settings import RunSettings


def run(context: Context[RunSettings]) -> None:
    if context.settings.run is None:
        calibrate.run(context)
        return
    earlier = Earlier.open(context.settings.run)
    context = earlier.adopt(context)
    corpus = open_corpus(context.settings)
    trained_on = earlier.manifest["binding"].get("data.prose.text", corpus.sha256)
    if corpus.sha256 != trained_on and not context.gave("data.prose"):
        raise InputError(
            f"the prose is not the text that {context.settings.run} was made with; name it with data.prose="
        )
    base = open_base(context)
    for folder in earlier.exports.values():
        read_export(folder, base)
    eval_set = EvalSet.prepare(context.settings, corpus, base)
    binding = {f"run.{arm}": file_sha256(folder / MANIFEST) for arm, folder in earlier.exports.items()}
    binding |= {"base": base.sha256, "tokenizer": base.tokenizer_sha256}
    with open_run_folder(context, binding | eval_set.binding | context.numerics(base.numerics)) as run_folder:
        report_arms(run_folder, base, eval_set, earlier.exports)


JOB = Job(
    run=run,
    takes=(*RESUMABLE, "dry_run", "run"),
    reads=SCORING,
    ignores=lambda context: ("calibration", "data.window", "data.windows") if context.settings.run else (),
)
