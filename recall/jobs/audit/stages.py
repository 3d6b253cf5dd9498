"""Auditing one stage: its journal is rebuilt from its binding, and its files are held against each other."""

from dataclasses import asdict
from typing import Any

from recall.callbacks.final_state import require_cast_equals_export
from recall.callbacks.journal import JOURNAL
from recall.data.cases import case_ids
from recall.data.pairs import OrderSettings, PairOrder
from recall.errors import ProofError
from recall.evaluation.comparison import CONTROL
from recall.jobs.adapter_stage import stage_schedule
from recall.jobs.audit.compare import require_part, require_same
from recall.jobs.calibrate import CALIBRATION
from recall.jobs.parent import PARENT
from recall.jobs.settings import Settings
from recall.jobs.stage import RECORD, Finished
from recall.models.export import ADAPTER, MANIFEST, open_export
from recall.provenance.binding import Binding, flatten, require_receipts
from recall.provenance.documents import Document, read_rows
from recall.provenance.hashing import file_sha256
from recall.state.formats import S16
from recall.training.checkpoint import Checkpoint, saved_checkpoints
from recall.training.progress import Lineage
from recall.training.scaling import ScalerState, transition
from recall.training.schedule import Schedule

_RECEIPTS = ("smoke", "provenance", "finite_masters", "final_state")
_ADAPTER_RECEIPTS = ("scaler", "frozen_base", "parity_start", "parity_end")


def _group(binding: Binding, prefix: str) -> dict[str, Any]:
    return {key.removeprefix(prefix): value for key, value in binding.items() if key.startswith(prefix)}


def audit_stage(report: Document, settings: Settings, name: str, stage: Finished, parent: Finished | None) -> None:
    record, binding, place = stage.record, stage.record["binding"], str(stage.folder / RECORD)
    adapter = stage.exported_masters.name == ADAPTER
    if stage.folder.name != PARENT:  # a copied parent had settings and ancestors of its own
        run = report["binding"] | (flatten({"state": S16.plain()}) if name.startswith(f"{CONTROL}/") else {})
        require_part(f"{place}: binding", binding, {k: v for k, v in run.items() if k in binding})
        require_same(f"{place}: lineage", record["lineage"], asdict(parent.lineage if parent else Lineage()))
        schedule = stage_schedule(settings, parent) if adapter else settings.pretrain.schedule
        require_same(f"{place}: schedule", record["schedule"], schedule.plain())
    needed = [*_RECEIPTS, *(_ADAPTER_RECEIPTS if adapter else ())]
    needed += ["continuation"] if record["lineage"]["ancestors"] else []
    require_receipts(record["receipts"], needed, binding, place)
    require_part("the report's checks", report["checks"], {f"{name}.{k}": v for k, v in record["receipts"].items()})

    trace, totals = _audit_journal(stage, parent, adapter)
    require_same(f"{place}: totals", record["totals"], totals)
    for path in saved_checkpoints(stage.folder):
        stored = Checkpoint.read(path).record
        require_part(str(path), stored, {"binding": binding, "lineage": record["lineage"]})
        require_part(str(path), stored, trace.get(stored["progress"]["updates"], {"progress": None}))
    require_cast_equals_export(place, Checkpoint.read(stage.checkpoint), stage.exported_masters)
    if adapter:
        calibration, manifest = stage.folder.parent / CALIBRATION, open_export(stage.export)
        require_same(f"{place}: binding: calibration", binding["calibration"], file_sha256(calibration / MANIFEST))
        source = open_export(calibration)
        require_part(
            str(stage.export), manifest, {"binding": binding, "state": source["state"], "layers": source.get("layers")}
        )
        require_part(f"{stage.export}: files", manifest["files"], source["files"])
        require_part(place, binding, {"base": manifest["base"]["sha256"], **flatten({"state": manifest["state"]})})
        if parent is not None:
            require_part(place, binding, {"parent.export": parent.files[parent.export / MANIFEST]})


def _audit_journal(
    stage: Finished, parent: Finished | None, adapter: bool
) -> tuple[dict[int, Document], dict[str, int]]:
    """Returns the progress and scaler after each update, and the lineage's totals after the last."""
    record, binding, path = stage.record, stage.record["binding"], stage.folder / JOURNAL
    rows, schedule, lineage = read_rows(path), Schedule(**record["schedule"]), Lineage(**record["lineage"])
    scaler, order, rates = ScalerState(binding.get("training.scaler.initial", 1.0), 0), None, {}
    if parent is not None:
        scaler = ScalerState(**Checkpoint.read(parent.checkpoint).record["scaler"])
    elif lineage.ancestors and rows:
        scaler = ScalerState(**record["receipts"]["continuation"]["scaler"])
    if adapter:
        order = PairOrder(
            OrderSettings(**_group(binding, "training.order.")),
            binding["seed"],
            binding["trainer.ranks"],
            case_ids("train", binding["data.cases.records"], binding["data.cases.samples"]),
            binding["data.prose.count"],
            binding["data.prose.length"],
            lineage.totals,
        )
        rates = {"read": binding["training.optimizer.rate"], "router": binding["training.optimizer.router_rate"]}
    trace: dict[int, Document] = {}
    for attempt, row in enumerate(rows, start=1):
        update, factor = len(trace), schedule.factor(len(trace))
        expected = {"attempt": attempt, "update": update, "lr_factor": factor, "scaler_before": scaler._asdict()}
        if order is not None:
            scaler = transition(scaler, row["overflow"], binding["training.scaler.growth_interval"])
            expected |= order.describe(update)
            expected["rates"] = {
                name: rate * binding["training.rate_multiplier"] * factor for name, rate in rates.items()
            }
        require_part(f"{path}, line {attempt}", row, expected | {"scaler_after": scaler._asdict()})
        if not row["overflow"]:
            trace[update + 1] = {"progress": {"attempts": attempt, "updates": update + 1}, "scaler": scaler._asdict()}
    require_same(f"{path}: the number of updates", len(trace), schedule.updates)
    require_same(
        f"{stage.folder / RECORD}: progress", record["progress"], {"attempts": len(rows), "updates": len(trace)}
    )
    if len(rows) - len(trace) > binding.get("training.scaler.max_overflows", 0):
        raise ProofError(f"{path} holds {len(rows) - len(trace)} overflows, more than a stage may have")
    return trace, {"updates": lineage.updates + len(trace), **(order.totals(len(trace)) if order else {})}
