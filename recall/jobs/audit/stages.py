"""Auditing one stage: its journal is rebuilt from its binding, and its files are held against each other."""

from dataclasses import asdict, replace

from recall.callbacks.final_state import require_cast_equals_export
from recall.callbacks.journal import JOURNAL
from recall.errors import ProofError
from recall.evaluation.comparison import CONTROL
from recall.provenance.binding import UPGRADES, flatten, require_receipts
from recall.provenance.compare import require_part, require_same
from recall.provenance.documents import Document, read_rows
from recall.provenance.hashing import data_sha256
from recall.provenance.upgrades import require_earlier, with_upgrades
from recall.runs.claims import Claims
from recall.runs.stage import PARENT, RECORD, FinishedStage
from recall.state.formats import S16
from recall.training.checkpoint import Checkpoint, saved_checkpoints
from recall.training.progress import Lineage, Progress
from recall.training.scaling import ScalerState, transition

_RECEIPTS = ("smoke", "provenance", "finite_masters", "final_state")


def audit_stage(
    report: Document, claims: Claims, name: str, stage: FinishedStage, parent: FinishedStage | None
) -> None:
    """`parent` is the stage before it, whether or not it continues that one."""
    record, binding, place = stage.record, stage.record["binding"], str(stage.folder / RECORD)
    continued = bool(record["lineage"]["ancestors"])
    if stage.folder.name != PARENT:  # a copied parent had settings and ancestors of its own
        run = report["binding"] | (flatten({"state": S16.plain()}) if name.startswith(f"{CONTROL}/") else {})
        require_part(f"{place}: binding", binding, {k: v for k, v in run.items() if k in binding and k != UPGRADES})
        require_earlier(binding, run, place)
        if claims.continues:
            require_same(f"{place}: lineage", record["lineage"], asdict(parent.lineage if parent else Lineage()))
    require_same(f"{place}: the hash of its lineage", binding["parent.lineage"], data_sha256(record["lineage"]))
    require_same(f"{place}: schedule", record["schedule"], claims.schedule.plain())
    needed = [*_RECEIPTS, *claims.receipts, *["scaler"] * bool(claims.scaler), *["continuation"] * continued]
    require_receipts(record["receipts"], needed, binding, place)
    require_part("the report's checks", report["checks"], {f"{name}.{k}": v for k, v in record["receipts"].items()})

    trace = _audit_journal(stage, parent if continued else None, claims)
    for path in saved_checkpoints(stage.folder):
        stored = Checkpoint.read(path).record
        require_earlier(stored["binding"], binding, str(path))
        stored["binding"] = with_upgrades(stored["binding"], binding)
        require_part(str(path), stored, {"binding": binding, "lineage": record["lineage"]})
        progress, scaler = trace.get(stored["progress"]["updates"], (Progress(), None))
        _require_progress(str(path), stored["progress"], progress)
        require_same(f"{path}: scaler", stored["scaler"], scaler)
    last = Checkpoint.read(stage.checkpoint)
    require_same(f"{place}: notes", record.get("notes", {}), last.record["notes"])
    require_cast_equals_export(place, last, stage.exported_masters)


def _require_progress(place: str, stored: Document, rebuilt: Progress) -> None:
    counted = {"attempts", "updates", *stored}  # version 1 has no others
    require_same(f"{place}: progress", stored, {key: x for key, x in asdict(rebuilt).items() if key in counted})


def _first_scaler(stage: FinishedStage, parent: FinishedStage | None, claims: Claims) -> ScalerState:
    if parent is not None:
        return ScalerState(**Checkpoint.read(parent.checkpoint).record["scaler"])
    if stage.record["lineage"]["ancestors"]:
        return ScalerState(**stage.record["receipts"]["continuation"]["scaler"])
    return ScalerState(claims.scaler.initial if claims.scaler else 1.0, 0)


def _audit_journal(
    stage: FinishedStage, parent: FinishedStage | None, claims: Claims
) -> dict[int, tuple[Progress, Document]]:
    """Returns the progress and scaler after each update."""
    path, place, notes = stage.folder / JOURNAL, str(stage.folder / RECORD), stage.notes
    progress, scaler, trace = Progress(), _first_scaler(stage, parent, claims), {}
    for attempt, row in enumerate(read_rows(path), start=1):
        update, before = progress.updates, scaler
        factor = notes.schedule_at(update, claims.schedule).factor(update)
        if claims.scaler is not None and row["losses"]:
            scaler = transition(scaler, row["overflow"], claims.scaler.growth_interval)
        expected = {"attempt": attempt, "update": update, "lr_factor": factor, **claims.describe(update)}
        expected["rates"] = {name: rate * factor for name, rate in claims.rates.items()}
        expected |= {"scaler_before": before._asdict(), "scaler_after": scaler._asdict()}
        require_part(f"{path}, line {attempt}", row, expected)
        progress.count(row["overflow"], row["grad_norm"] is not None, row.get("targets", 0), claims.skipping)
        if progress.updates > update:
            trace[progress.updates] = (replace(progress), scaler._asdict())
    planned = notes.schedule_at(progress.updates, claims.schedule).updates
    require_same(
        f"{path}: the number of updates", progress.updates, min(progress.updates, planned) if notes.ended else planned
    )
    _require_progress(place, stage.record["progress"], progress)
    if progress.retries > (claims.scaler.max_overflows if claims.scaler else 0):
        raise ProofError(f"{path} holds {progress.retries} overflows, more than a stage may have")
    require_same(f"{place}: totals", stage.record["totals"], claims.totals(progress))
    return trace
