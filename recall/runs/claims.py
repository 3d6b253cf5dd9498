"""What a stage's binding says that its journal must look like."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from recall.data.orders import Order
from recall.models.export import MANIFEST
from recall.provenance.binding import group
from recall.runs.stage import FinishedStage
from recall.training.progress import Lineage, Progress
from recall.training.scaling import ScalerSettings
from recall.training.schedule import Schedule

DEPLOYED_RECEIPTS = ("frozen_base", "parity_start", "parity_end")


@dataclass(frozen=True)
class Claims:
    schedule: Schedule
    rates: dict[str, float]
    scaler: ScalerSettings | None
    skipping: bool
    describe: Callable[[int], dict[str, Any]]  # the data of an update
    totals: Callable[[Progress], dict[str, int]]
    receipts: tuple[str, ...]  # beside those of every stage
    continues: bool  # whether its lineage must be that of the stage before it, or empty if there is none


def bound_claims(stage: FinishedStage, order: Callable[..., Order]) -> Claims:
    """Returns the claims of a stage whose spec `StageSpec.bound` made, with an order of this class."""
    binding = stage.record["binding"]
    scaler = group(binding, "rule.scaler")
    return Claims(
        Schedule(**group(binding, "stage")),
        stage.record["rates"],
        ScalerSettings(**scaler) if scaler else None,
        bool(binding["rule.skips"]),
        order(**group(binding, "order")).describe,
        Lineage(**stage.record["lineage"]).totals_after,
        DEPLOYED_RECEIPTS if stage.export / MANIFEST in stage.files else (),
        bool(stage.record["lineage"]["ancestors"]),
    )
