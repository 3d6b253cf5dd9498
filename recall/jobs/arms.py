"""Scoring a run's arms from its exports on disk, and ending the run with its report."""

from collections.abc import Iterator
from pathlib import Path

from recall.errors import ProofError
from recall.evaluation.comparison import BASELINE, results
from recall.evaluation.evidence import SCORES, Evidence
from recall.evaluation.scoring import answer_cases, case_batches, score_window
from recall.evaluation.tables import show_results
from recall.jobs.study import Exam
from recall.jobs.workspace import Workspace
from recall.models.base import Base
from recall.models.export import read_export
from recall.models.mamba2 import Variant
from recall.provenance.binding import receipt
from recall.provenance.documents import Document, read_document
from recall.state.formats import S16

REPEAT = f"{BASELINE}_repeat"


def report_arms(workspace: Workspace, base: Base, exam: Exam, exports: dict[str, Path]) -> None:
    """The baseline, each export, then the baseline again: nothing in between may have changed it."""
    variants = {BASELINE: Variant(S16)} | {arm: read_export(folder, base) for arm, folder in exports.items()}
    arms = {arm: _evidence(workspace, base, exam, arm, variant) for arm, variant in variants.items()}
    require_repeat(arms[BASELINE], _evidence(workspace, base, exam, REPEAT, Variant(S16)))
    workspace.checks["baseline_repeat"] = receipt(workspace.binding, cases=len(exam.cases), windows=len(exam.windows))
    show_results(workspace.finish(**results(arms, workspace.settings.evaluation.statistics)))


def require_repeat(first: Evidence, again: Evidence) -> None:
    for before, after in zip(first.cases + first.windows, again.cases + again.windows, strict=True):
        if before != after:
            place = before.get("id") or f"window {before['window']}"
            raise ProofError(f"the {BASELINE} baseline did not repeat: {place} came out differently")


def _evidence(workspace: Workspace, base: Base, exam: Exam, arm: str, variant: Variant) -> Evidence:
    folder = workspace.root / "evaluation" / arm
    if not workspace.team.lead((folder / SCORES).exists):
        mine = list(_rows(workspace, base, exam, arm, variant))
        rows = {row.get("id", row.get("window")): row for part in workspace.team.gather(mine) for row in part}
        evidence = Evidence(
            [rows[case.id] for case in exam.cases],
            [rows[index] for index in range(len(exam.windows))],
            base.model.new_cache(variant, 1).nbytes,
        )
        workspace.team.lead(lambda: evidence.write(folder))
    workspace.keep(folder / SCORES, read_document(folder / SCORES, "scores"))
    return Evidence.read(folder)


def _rows(workspace: Workspace, base: Base, exam: Exam, arm: str, variant: Variant) -> Iterator[Document]:
    """This rank's share. Whole batches are dealt out, so each is the same for any number of ranks."""
    settings, team = workspace.settings, workspace.team
    batches = case_batches(exam.cases, base, settings.evaluation.batch_size)
    sizes = [len(window) for window in exam.windows] + [sum(len(ids) for _, ids in batch) for batch in batches]
    with workspace.progress(f"evaluate {arm}", sum(sizes)) as update:
        for first in range(0, len(sizes), team.size):
            workspace.stop_if_asked()
            index = first + team.rank
            if index < len(exam.windows):
                yield score_window(base.model, variant, index, exam.windows[index], settings.training.logit_chunk)
            elif index < len(sizes):
                batch = batches[index - len(exam.windows)]
                yield from answer_cases(base, variant, batch, settings.evaluation.max_new_tokens)
            update(sum(sizes[: first + team.size]), "tokens")
