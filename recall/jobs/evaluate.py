"""`+experiment=evaluate`: score the arms of `run=`. Without one, it is `calibrate`."""

from recall.errors import InputError
from recall.jobs import calibrate
from recall.models.export import MANIFEST, read_export
from recall.provenance.hashing import file_sha256
from recall.runs.arms import report_arms
from recall.runs.context import Session
from recall.runs.earlier import Earlier
from recall.runs.eval_set import Exam
from recall.runs.folder import open_workspace
from recall.runs.inputs import open_base, open_corpus


def run(session: Session) -> None:
    if session.settings.run is None:
        calibrate.run(session)
        return
    earlier = Earlier.open(session.settings.run)
    session = earlier.adopt(session)
    corpus = open_corpus(session.settings)
    trained_on = earlier.manifest["binding"].get("data.prose.text", corpus.sha256)
    if corpus.sha256 != trained_on and not session.gave("data.prose"):
        raise InputError(
            f"the prose is not the text that {session.settings.run} was made with; name it with data.prose="
        )
    base = open_base(session)
    for folder in earlier.exports.values():
        read_export(folder, base)
    exam = Exam.prepare(session.settings, corpus, base.tokenizer)
    binding = {f"run.{arm}": file_sha256(folder / MANIFEST) for arm, folder in earlier.exports.items()}
    binding |= {"base": base.sha256, "tokenizer": base.tokenizer_sha256}
    with open_workspace(session, binding | exam.binding | session.numerics()) as workspace:
        report_arms(workspace, base, exam, earlier.exports)
