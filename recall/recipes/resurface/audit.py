"""What an adapter's stage claims: the published order and rates, and an export with its calibration's tables."""

from recall.models.export import MANIFEST, open_export
from recall.provenance.binding import flatten, group
from recall.provenance.compare import require_part, require_same
from recall.provenance.hashing import file_sha256
from recall.recipes.resurface.pairs import PairOrder
from recall.recipes.resurface.settings import AdapterRunSettings, OrderSettings
from recall.recipes.resurface.stages import stage_schedule
from recall.runs.calibration import CALIBRATION
from recall.runs.claims import DEPLOYED_RECEIPTS, Claims
from recall.runs.stage import PARENT, RECORD, FinishedStage
from recall.training.progress import Lineage
from recall.training.scaling import ScalerSettings
from recall.training.schedule import Schedule


def claims(settings: AdapterRunSettings, stage: FinishedStage, parent: FinishedStage | None) -> Claims:
    """Checks the stage's export too. A copied parent was scheduled by other settings than this run's."""
    _audit_export(stage, parent)
    binding, lineage = stage.record["binding"], Lineage(**stage.record["lineage"])
    order = PairOrder(
        OrderSettings(**group(binding, "training.order")),
        binding["seed"],
        binding["trainer.ranks"],
        *settings.task.training_ids(binding, bool(binding.get("training.order.fresh"))),
        binding["data.prose.count"],
        binding["data.prose.length"],
        lineage.totals,
    )
    rates = {"read": binding["training.optimizer.rate"], "router": binding["training.optimizer.router_rate"]}
    return Claims(
        Schedule(**group(binding, "stage")) if stage.folder.name == PARENT else stage_schedule(settings, parent),
        {name: rate * binding["training.rate_multiplier"] for name, rate in rates.items()},
        ScalerSettings(**group(binding, "training.scaler")),
        False,
        order.describe,
        lambda progress: {"updates": lineage.updates + progress.updates, **order.totals(progress.updates)},
        DEPLOYED_RECEIPTS,
        True,
    )


def _audit_export(stage: FinishedStage, parent: FinishedStage | None) -> None:
    binding, place, calibration = stage.record["binding"], str(stage.folder / RECORD), stage.folder.parent / CALIBRATION
    require_same(f"{place}: binding: calibration", binding["calibration"], file_sha256(calibration / MANIFEST))
    manifest, source = open_export(stage.export), open_export(calibration)
    expected = {"binding": binding, "state": source["state"], "layers": source.get("layers")}
    require_part(str(stage.export), manifest, expected)
    require_part(f"{stage.export}: files", manifest["files"], source["files"])
    require_part(place, binding, {"base": manifest["base"]["sha256"], **flatten({"state": manifest["state"]})})
    if parent is not None:
        require_part(place, binding, {"parent.export": parent.files[parent.export / MANIFEST]})
