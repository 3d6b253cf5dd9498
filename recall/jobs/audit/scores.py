"""Auditing the evaluation: every figure of the report is computed again from the rows of evidence."""

from dataclasses import asdict
from pathlib import Path

import torch

from recall.data.cases import is_correct
from recall.evaluation.comparison import BASELINE, results
from recall.evaluation.evidence import CASES, SCORES, WINDOWS, Evidence
from recall.jobs.arms import REPEAT, require_repeat
from recall.jobs.audit.compare import require_part, require_same
from recall.jobs.plan import Plan
from recall.jobs.settings import Settings
from recall.jobs.study import evaluation_cases
from recall.jobs.workspace import REPORT
from recall.models.export import open_export
from recall.models.geometry import Geometry
from recall.provenance.documents import Document, read_document
from recall.provenance.hashing import data_sha256
from recall.state.formats import S16, StateFormat


def audit_scores(root: Path, report: Document, settings: Settings) -> None:
    cases, binding = [asdict(case) for case in evaluation_cases(settings)], report["binding"]
    require_part(f"{root / REPORT}: binding", binding, {"evaluation.cases": data_sha256(cases)})
    arms = {}
    for arm in [*report["arms"], REPEAT]:
        folder = root / "evaluation" / arm
        arms[arm] = evidence = Evidence.read(folder)
        require_same(f"{folder / CASES}: the number of cases", len(evidence.cases), len(cases))
        for line, (row, case) in enumerate(zip(evidence.cases, cases, strict=True), start=1):
            verdict = is_correct(row["output"], case["answer"])
            require_part(f"{folder / CASES}, line {line}", row, {**case, "correct": verdict})
        scores = evidence.scores()
        require_same(f"{folder / WINDOWS}: the number of targets", scores["targets"], binding["evaluation.targets"])
        require_part(str(folder / SCORES), read_document(folder / SCORES, "scores"), scores)
    require_repeat(arms[BASELINE], arms.pop(REPEAT))
    for arm, name in report["exports"].items():
        manifest = open_export(root / name)
        plan = Plan(settings, Geometry(**manifest["geometry"]), torch.device("cpu"))
        for each, format in ((arm, StateFormat(**manifest["state"])), (BASELINE, S16)):
            require_same(f"the cache of {each}", arms[each].cache_bytes, plan.cache(format).nbytes)
    require_part(str(root / REPORT), report, results(arms, settings.evaluation.statistics))
