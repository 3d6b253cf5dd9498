"""Auditing the evaluation: every figure of the report is computed again from the rows of evidence."""

from pathlib import Path

import torch

from recall.evaluation.comparison import BASELINE, results
from recall.evaluation.evidence import CASES, EXTRA, SCORES, WINDOWS, Evidence, cache_sizes
from recall.jobs.settings import Settings
from recall.models.export import export_shape, open_export, read_variant
from recall.models.tensors import DTYPES
from recall.models.variant import Variant
from recall.provenance.compare import require_part, require_same
from recall.provenance.documents import Document, read_document
from recall.runs.arms import REPEAT, require_repeat
from recall.runs.eval_set import evaluation_cases
from recall.runs.folder import REPORT
from recall.state.formats import S16
from recall.tasks.interface import Case, Verdict, cases_sha256
from recall.tasks.verdicts import is_right


def _audit_rows(path: Path, rows: list[Document], cases: list[Case], verdict: Verdict) -> None:
    require_same(f"{path}: the number of cases", len(rows), len(cases))
    for line, (row, case) in enumerate(zip(rows, cases, strict=True), start=1):
        expected = case.record() | {"correct": is_right(case.record() | {"output": row["output"]}, verdict)}
        require_part(f"{path}, line {line}", {"groups": case.groups} | row, expected)  # version 1 has no groups


def audit_scores(root: Path, report: Document, settings: Settings) -> None:
    binding, cpu = report["binding"], torch.device("cpu")
    if settings.data.task is None:
        cases = evaluation_cases(settings)
    else:  # an audit does not have the user's file, so the hash in the binding stands for it
        cases = list(map(Case.of, Evidence.read(root / "evaluation" / BASELINE).cases))
        require_same(f"{root / REPORT}: data.verdict", [settings.data.verdict], sorted({str(x.verdict) for x in cases}))
    require_part(f"{root / REPORT}: binding", binding, {"evaluation.cases": cases_sha256(cases)})
    arms, verdict = {}, settings.task.is_correct
    for arm in [*report["arms"], REPEAT]:
        folder = root / "evaluation" / arm
        arms[arm] = evidence = Evidence.read(folder)
        _audit_rows(folder / CASES, evidence.cases, cases, verdict)
        if arm != REPEAT:  # the suites come from text that an audit does not have, so their hash stands for them
            extra = list(map(Case.of, evidence.extra))
            require_same(
                f"{folder / EXTRA}: the hash", cases_sha256(extra) if extra else None, binding.get("evaluation.suites")
            )
            _audit_rows(folder / EXTRA, evidence.extra, extra, verdict)
        scores = evidence.scores(verdict)
        require_same(f"{folder / WINDOWS}: the number of targets", scores["targets"], binding["evaluation.targets"])
        require_part(str(folder / SCORES), read_document(folder / SCORES, "scores"), scores)
    require_repeat(arms[BASELINE], arms.pop(REPEAT))
    for arm, name in report["exports"].items():
        manifest = open_export(root / name)
        geometry, dtype = export_shape(manifest), DTYPES[binding["numerics.dtype"]]
        for each, variant in ((arm, read_variant(root / name, manifest, cpu)), (BASELINE, Variant(S16))):
            sizes = cache_sizes(geometry, variant, geometry.sequence_bytes(variant, dtype))
            require_same(f"the cache of {each}", arms[each].sizes, {key: sizes.get(key) for key in arms[each].sizes})
    require_part(str(root / REPORT), report, results(arms, settings.evaluation.statistics, verdict))
