"""What a timed continuation starts from, and the settings that follow from that.

They are derived as a run begins. A resume is handed them from the run's own report.
"""

from functools import reduce
from pathlib import Path
from typing import Any

from recall.errors import InputError
from recall.models.source import BUNDLED
from recall.provenance.binding import under
from recall.provenance.documents import Document
from recall.provenance.hashing import require_pin
from recall.recipes.pretrain import job as pretrain
from recall.recipes.timed_continue.settings import NAME, TimedRunSettings
from recall.runs.context import Context
from recall.runs.folder import finished_report
from recall.runs.memory import MemoryEstimate
from recall.runs.stage import PARENT, RECORD, FinishedStage
from recall.schema import overlaid

TimedContext = Context[TimedRunSettings]
_DATA = ("data.prose", "model.dataset", f"{NAME}.train")


def starts_from_base(context: TimedContext) -> bool:
    named = context.settings.model.source != BUNDLED or not {"model", "model.source"}.isdisjoint(context.given)
    return context.settings.timed_continue.from_base or named


def inherits_data(context: TimedContext) -> bool:
    return context.settings.parent.run is not None and not any(under(key, context.given) for key in _DATA)


def _with(context: TimedContext, values: dict[str, Any]) -> TimedContext:
    """Returns the context with each of the dotted keys that the user does not set."""
    changes: dict[str, Any] = {}
    for key, value in values.items():
        if not under(key, context.given):
            changes = overlaid(changes, reduce(lambda x, name: {name: x}, reversed(key.split(".")), value))
    return context.with_settings(context.settings.changed(changes))


def _data_of(report: Document) -> dict[str, Any]:
    """Returns the keys that name what a run has trained and validated on."""
    stored, timed = report["settings"], report["job"] == NAME
    began_with_pretraining = stored["parent"]["run"] is None and not stored[NAME]["from_base"]
    own_files = timed and (stored[NAME]["train"] is not None or not began_with_pretraining)
    files = stored[NAME] if own_files else stored["pretrain"]["data"]
    validated = report["binding"][f"{NAME}.tokens.validation" if timed else "data.tokens.validation"] is not None
    return {
        "data.prose": stored["data"]["prose"],
        "model.dataset": stored["model"]["dataset"],
        f"{NAME}.train": files["train"],
        f"{NAME}.validation": files["validation"] if validated else None,
        "pretrain.data.train_only": not validated,
    }


def _inherited(context: TimedContext, report: Document) -> TimedContext:
    stored = report["settings"]
    values = {f"pretrain.{key}": x for key, x in stored["pretrain"].items() if key not in ("validation", "data")}
    values |= {"seed": stored["seed"]} | (_data_of(report) if inherits_data(context) else {})
    if report["job"] == NAME:
        values |= {f"{NAME}.{key}": stored[NAME][key] for key in ("window", "plain_loss")}
    if inherits_data(context) or context.settings.data.prose == stored["data"]["prose"]:
        values["data.reading"] = stored["data"]["reading"]  # so that the parent's corpus is split as it was
    return _with(context, values)


def _from_parent(context: TimedContext) -> tuple[TimedContext, FinishedStage]:
    """A resume needs no more than the run's own copy of its parent."""
    options, copy = context.settings.timed_continue, Path(str(context.settings.out)).expanduser() / PARENT
    if context.resumed is not None and (copy / RECORD).exists():
        parent = FinishedStage.open(copy)
    else:
        report = finished_report(root := Path(str(context.settings.parent.run)).expanduser())
        if report["job"] not in (pretrain.NAME, NAME):
            raise InputError(f"{root} is a {report['job']} run; timed_continue continues pretrain or itself")
        parent = FinishedStage.open(root / report["stages"][-1])
        if context.resumed is None:
            fixed = [x for x in context.given if under(x, ["pretrain"]) and not under(x, ["pretrain.validation"])]
            if fixed or starts_from_base(context):
                raise InputError(
                    "the model and pretrain.* come from the parent; only pretrain.validation may be set, and other "
                    f"data is given as data.prose or {NAME}.train"
                )
            context = _inherited(context, report)
    require_pin(f"{NAME}.parent_bytes", options.parent_bytes, parent.checkpoint.stat().st_size)
    require_pin(f"{NAME}.parent_sha256", options.parent_sha256, parent.files[parent.checkpoint])
    return context, parent


def _from_base(context: TimedContext) -> TimedContext:
    """The rates of `pretrain` would wreck pretrained weights, and the wider a model is, the lower a rate it bears."""
    changes = {NAME: {"from_base": True}, "model": {"dtype": "float32"}}
    context = context.with_settings(settings := context.settings.changed(changes))
    if context.resumed is not None:
        return context
    rate = settings.timed_continue.base_rate / MemoryEstimate.make(settings, context.ranks.device).geometry.d_model
    optimizer = "muon" if context.gave("pretrain.muon") else "adamw"
    return _with(context, {"pretrain.optimizer": optimizer, "pretrain.adam.rate": rate, "pretrain.muon.rate": rate})


def adopt(context: TimedContext) -> tuple[TimedContext, FinishedStage | None]:
    """Returns the settings that the run really has: a parent's, those that suit a base, or a short pretraining's."""
    options = context.settings.timed_continue
    if context.gave("state"):
        raise InputError("timed_continue trains on an exact state, so state= does not apply")
    if context.settings.parent.run is not None:
        return _from_parent(context)
    if options.parent_sha256 is not None or options.parent_bytes is not None:
        raise InputError("timed_continue.parent_sha256 and parent_bytes need parent=DIR")
    if starts_from_base(context):
        return _from_base(context), None
    if context.gave("pretrain.schedule"):
        return context, None
    short = {"updates": options.parent_updates, "warmup": options.parent_updates // 4}
    return context.with_settings(context.settings.changed({"pretrain": {"schedule": short}})), None
