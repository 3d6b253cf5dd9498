"""One stretch of training under one binding."""

from dataclasses import asdict, dataclass
from typing import Any

from recall.data.orders import Order
from recall.provenance.binding import Binding, flatten
from recall.provenance.hashing import data_sha256
from recall.training.progress import Lineage
from recall.training.scaling import ScalerSettings
from recall.training.schedule import Schedule


@dataclass(frozen=True)
class StageSpec:
    name: str
    binding: Binding
    schedule: Schedule
    lineage: Lineage
    clip: float
    scaler: ScalerSettings | None  # None: no loss scaling, so trying a batch again would not help
    skips: int = 0  # an overflow skips its batch, and this many in a row end the run; 0: it tries the batch again

    @classmethod
    def bound(
        cls,
        name: str,
        binding: Binding,
        schedule: Schedule,
        order: Order,
        clip: float,
        scaler: ScalerSettings | None = None,
        lineage: Lineage | None = None,
        skips: int = 0,
    ) -> "StageSpec":
        """Returns a spec whose binding also holds all that an audit needs to rebuild the journal."""
        lineage = lineage or Lineage()
        own: dict[str, Any] = {
            "stage": schedule.plain(),
            "order": order.plain(),
            "rule": {"clip": clip, "scaler": scaler and scaler.plain(), "skips": skips},
            "parent.lineage": data_sha256(asdict(lineage)),
        }
        return cls(name, binding | flatten(own), schedule, lineage, clip, scaler, skips)
