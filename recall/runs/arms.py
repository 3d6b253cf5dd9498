"""Scoring a run's arms from its exports on disk, and ending the run with its report."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from recall.data.windows import evenly_spaced
from recall.errors import NumericalError, ProofError
from recall.evaluation.agreement import score_agreement
from recall.evaluation.comparison import BASELINE, last_arm, results
from recall.evaluation.drift import DriftRow, measure_drift
from recall.evaluation.evidence import SCORES, Evidence, cache_sizes
from recall.evaluation.scoring import WindowRow, answer_cases, case_batches, score_window
from recall.exports.export import read_export
from recall.models.base import Base
from recall.models.variant import Variant
from recall.provenance.documents import Document
from recall.provenance.receipts import receipt
from recall.provenance.records import Record
from recall.provenance.scores import ArmState, ScoresManifest
from recall.reports.tables import Table, show_results
from recall.runs.allocator import return_freed_memory
from recall.runs.cases import with_lengths
from recall.runs.eval_set import EvalSet
from recall.runs.folder import EVALUATION, RunFolder
from recall.runs.serving import serving_of
from recall.runs.sharing import Scoring, Work, scores_sha256
from recall.settings import RunSettings
from recall.state.formats import S16
from recall.tasks.encoding import encode_cases
from recall.tasks.interface import Case, CaseRow, cases_sha256
from recall.tasks.verdicts import AGREEMENT

REPEAT = f"{BASELINE}_repeat"
_TIMED_TOKENS, _TIMED_ROUNDS = 512, 5


def report_arms(
    run_folder: RunFolder[RunSettings],
    base: Base,
    eval_set: EvalSet,
    exports: Mapping[str, Path | Variant],
    tables: Sequence[Table] = (),
    summary: Callable[[], Document] | None = None,
    elsewhere: Path | None = None,
) -> None:
    """Scores the baseline and each export, then the baseline again to show that nothing changed it.

    A variant stands for an arm that has no export. `summary` gives the job's own figures, once the evidence is stored.
    `elsewhere` is the export of the last arm, if that is in another run.
    """
    variants = {BASELINE: Variant(S16)}
    variants |= {arm: read_export(x, base) if isinstance(x, Path) else x for arm, x in exports.items()}
    arms = {arm: score_arm(run_folder, base, eval_set, arm, variant) for arm, variant in variants.items()}
    require_repeat(arms[BASELINE], score_arm(run_folder, base, eval_set, REPEAT, Variant(S16)))
    run_folder.checks["baseline_repeat"] = receipt(
        run_folder.binding, cases=len(eval_set.cases), windows=len(eval_set.windows)
    )
    states = {arm: arm_state(variant, _table_microseconds(base, variant)) for arm, variant in variants.items()}
    found = results(arms, run_folder.settings.evaluation.statistics, run_folder.settings.task.is_correct)
    serving = None
    if exports:
        last = last_arm(exports)
        export = exports[last]
        serving = serving_of(base, variants[last], export if isinstance(export, Path) else elsewhere)
    figures = summary() if summary else {}
    show_results(run_folder.finish(tables, **found._asdict(), states=states, serving=serving, summary=figures))


def arm_state(variant: Variant, table_microseconds: float | None) -> ArmState:
    layers = None if variant.layers is None else [list(layer) for layer in variant.layers]
    return ArmState(format=variant.format.plain(), layers=layers, table_microseconds=table_microseconds)


def require_repeat(first: Evidence, again: Evidence) -> None:
    cases = zip(first.cases, again.cases, strict=True)
    windows = zip(first.windows, again.windows, strict=True)
    different = [before.id for before, after in cases if before.plain() != after.plain()]
    different += [f"window {before.window}" for before, after in windows if before.plain() != after.plain()]
    if different:
        raise ProofError(f"the {BASELINE} baseline did not repeat: {different[0]} came out differently")


def _table_microseconds(base: Base, variant: Variant) -> float | None:
    """Returns the time that putting B and C in tier order adds to a token of a prefill, over all layers."""
    if variant.tables is None:
        return None
    g, times = base.model.geometry, []
    x = torch.ones(1, _TIMED_TOKENS, g.groups, g.state_size, device=variant.tables.device)
    decay = x if g.rule == "kda" else x[..., 0]
    for _ in range(_TIMED_ROUNDS):
        started = time.perf_counter()
        for layer in range(g.layers):
            *_, C = variant.arrange(layer, x, x) if g.rule == "mamba2" else variant.arrange_delta(layer, decay, x, x)
        C[0, 0, 0, 0].item()  # waits for a GPU
        times.append(time.perf_counter() - started)
    return 1e6 * min(times) / _TIMED_TOKENS


def score_arm(
    run_folder: RunFolder[RunSettings], base: Base, eval_set: EvalSet, arm: str, variant: Variant
) -> Evidence:
    """Returns an arm's evidence, which is measured unless the run has it already."""
    folder = run_folder.root / EVALUATION / arm
    if not run_folder.ranks.on_rank0((folder / SCORES).exists):
        return_freed_memory()
        tasks = [
            x for x in _works(run_folder, base, eval_set, variant) if arm != REPEAT or x.part in ("cases", "windows")
        ]
        parts: dict[str, list[Any]] = {part: [] for part in ("windows", "drift", *_cases_by_part(eval_set))}
        sha256 = scores_sha256(run_folder, base, variant, eval_set.binding | {"repeat": arm == REPEAT})
        done = Scoring(run_folder, f"evaluate {arm}", tasks, sha256).rows()
        for task, rows in zip(tasks, done, strict=True):
            parts[task.part] += rows
        for part, cases in _cases_by_part(eval_set).items():
            rows_by_id = {row.id: row for row in parts[part]}
            parts[part] = [rows_by_id[case.id] for case in cases] if rows_by_id else []
        sizes = cache_sizes(base.model.geometry, variant, base.model.new_cache(variant, 1).sizes)
        evidence = Evidence(sizes=sizes, **parts)
        if folder.name == BASELINE and evidence.overflows:
            raise NumericalError(f"the {BASELINE} baseline left the finite range, so nothing can be compared with it")
        run_folder.ranks.on_rank0(lambda: evidence.write(folder, run_folder.settings.task.is_correct))
    run_folder.keep(folder / SCORES, ScoresManifest.read(folder / SCORES).files)
    return Evidence.read(folder)


def _cases_by_part(eval_set: EvalSet) -> dict[str, list[Case]]:
    return {
        "cases": eval_set.cases,
        "extra": eval_set.extra,
        "decoded_cases": eval_set.cases,
        "decoded_extra": eval_set.extra,
    }


def score_cases(
    run_folder: RunFolder[RunSettings], base: Base, variant: Variant, cases: list[Case], title: str
) -> list[CaseRow]:
    """Returns a row of evidence for each case, in their order."""
    cases = with_lengths(cases, run_folder.settings, base.tokenizer)
    works = list(_case_works(run_folder, base, variant, "cases", cases))
    sha256 = scores_sha256(run_folder, base, variant, {"further_cases": cases_sha256(cases)})
    done = Scoring(run_folder, title, works, sha256).rows()
    rows = {row.id: row for batch in done for row in batch}
    return [rows[case.id] for case in cases]


def _case_works(
    run_folder: RunFolder[RunSettings], base: Base, variant: Variant, part: str, cases: list[Case]
) -> Iterator[Work]:
    settings = run_folder.settings

    def agreement(batch: list[tuple[Case, list[int]]]) -> list[CaseRow]:
        return [score_agreement(base, variant, case, settings.training.logit_chunk) for case, _ in batch]

    for batch in case_batches([x for x in cases if x.verdict != AGREEMENT], base, settings.evaluation.batch_size):
        answers = partial(answer_cases, base, variant, batch, settings.task.is_correct)
        yield Work(part, CaseRow, sum(len(ids) for _, ids in batch), answers)
    for batch in case_batches([x for x in cases if x.verdict == AGREEMENT], base, settings.evaluation.batch_size):
        yield Work(part, CaseRow, sum(len(ids) for _, ids in batch), partial(agreement, batch))


def _works(run_folder: RunFolder[RunSettings], base: Base, eval_set: EvalSet, variant: Variant) -> Iterator[Work]:
    options = run_folder.settings.evaluation
    chunk = base.model.head.rows_at_once(run_folder.settings.training.logit_chunk)

    def one(measure: Callable[..., Record], *arguments: object) -> list[Record]:
        return [measure(base.model, variant, *arguments, chunk)]

    for index, window in enumerate(eval_set.windows):
        yield Work("windows", WindowRow, len(window), partial(one, score_window, index, window))
    for part, cases in _cases_by_part(eval_set).items():
        if part in ("cases", "extra"):
            yield from _case_works(run_folder, base, variant, part, cases)
        elif variant.format.exact_prompt:
            yield from _case_works(run_folder, base, variant.rounding_every_token(), part, cases)
    for index in evenly_spaced(len(eval_set.windows), options.drift):
        window = eval_set.windows[index]
        yield Work("drift", DriftRow, len(window), partial(one, measure_drift, window[:-1], 0))
    if eval_set.long is not None:
        measure = partial(measure_drift, long=True)
        yield Work("drift", DriftRow, len(eval_set.long), partial(one, measure, eval_set.long, 0))
    asked = [case for case in eval_set.cases if not case.removed]
    for tokens, end in encode_cases((asked[index] for index in evenly_spaced(len(asked), options.drift)), base):
        yield Work("drift", DriftRow, end, partial(one, measure_drift, tokens, end))
