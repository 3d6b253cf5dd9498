"""Stored data of earlier releases. All that knows their formats is here, and is applied as a document is read.

The tensors of a saved cache are converted beside this, in `cache_migration`.
"""

from collections.abc import Callable
from typing import Any

from recall.provenance.binding import RETIRED, Binding

Document = dict[str, Any]

MIGRATED_FROM = "migrated_from"  # the field in which a migrated document names the version that it was stored in

# Keys that are no settings any more. Each chose between today's behaviour and an earlier release's.
RETIRED_KEYS = (
    "data.reading",
    "drafter.rules",
    "evaluation.split_ragged",
    "frontier.dev.evaluation.split_ragged",
    "lm_eval.split_ragged",
    "model.sums",
    "never_zero",
    "pretrain.gpt.residual_convolution",
    "pretrain.loss.shaping.normalized",
    "replay_finetune.capped_batch",
    "replay_finetune.start_competes",
    "timed_continue.plain_loss",
)

# What a run did whose release lacked a key. Any other key that it lacks takes today's default.
BEFORE_THEY_EXISTED: dict[str, Any] = {
    "benchmark.llama_cpp.hybrid": None,
    "calibration.own_weight": 0.0,
    "calibration.piece": None,
    "checkpoint.keep": "all",
    "data.chat": False,
    "data.prompt_piece": None,
    "data.task": None,
    "data.verdict": "prefix",
    "drafter.longest_prompt": None,
    "evaluation.long": None,
    "pretrain.validation.batch": 1,
    "state.bits": None,
}

# Until version 3 a report stored the settings of every job. These are the jobs that each other key belongs to.
_ADAPTER_JOBS = ("resurface", "resurface_more", "resurface_best", "benchmark")
_JOBS_OF_A_KEY = {
    "audit": (),
    "benchmark": ("benchmark",),
    "drafter": ("drafter",),
    "frontier": ("frontier",),
    "generate": ("generate",),
    "lm_eval": ("lm_eval",),
    "pretrain": ("pretrain", "timed_continue", "replay_finetune"),
    "prompt": ("generate",),
    "prompts": ("generate",),
    "published": ("import_adapter",),
    "replay_finetune": ("replay_finetune",),
    "stages": _ADAPTER_JOBS,
    "timed_continue": ("timed_continue",),
    "training.objective": _ADAPTER_JOBS,
    "training.optimizer": _ADAPTER_JOBS,
    "training.order.case_seed": _ADAPTER_JOBS,
    "training.order.fresh": _ADAPTER_JOBS,
    "training.order.pairs": _ADAPTER_JOBS,
    "training.order.prose_seed": _ADAPTER_JOBS,
    "training.rate_multiplier": _ADAPTER_JOBS,
    "training.router_bias": _ADAPTER_JOBS,
    "training.teacher_cache_mib": _ADAPTER_JOBS,
}


def migrate(kind: str, version: int, document: Document) -> Document:
    """Returns a document of an earlier `version` as today's readers expect it. `document` is changed in place."""
    for last_version, step in _STEPS.get(kind, ()):
        if version <= last_version:
            step(document)
    return document | {MIGRATED_FROM: version}


def _holder(settings: Document, key: str) -> Document | None:
    """Returns the group of nested settings in which a dotted key belongs, if there is one."""
    place: Any = settings
    for name in key.split(".")[:-1]:
        place = place.get(name) if isinstance(place, dict) else None
    return place if isinstance(place, dict) else None


def _settings_of_today(report: Document) -> None:
    for key in RETIRED_KEYS:
        holder = _holder(report["settings"], key)
        if holder is not None:
            holder.pop(key.rpartition(".")[2], None)
    for key, value in BEFORE_THEY_EXISTED.items():
        holder = _holder(report["settings"], key)
        if holder is not None:
            holder.setdefault(key.rpartition(".")[2], value)


def _settings_of_its_job(report: Document) -> None:
    settings = report["settings"]
    for key, jobs in _JOBS_OF_A_KEY.items():
        holder = _holder(settings, key)
        if holder is not None and report["job"] not in jobs:
            holder.pop(key.rpartition(".")[2], None)
    pretrain = settings.get("pretrain")
    if report["job"] == "replay_finetune" and isinstance(pretrain, dict):
        settings["pretrain"] = {name: value for name, value in pretrain.items() if name == "logit_chunk"}


def _retire(binding: Binding) -> None:
    """Sets the retired keys aside. They are kept because receipts name the binding by a hash that covers them."""
    retired = {key: binding.pop(key) for key in RETIRED_KEYS if key in binding}
    if retired:
        binding[RETIRED] = retired


def _binding_of_today(document: Document) -> None:
    _retire(document["binding"])
    if isinstance(document.get("subject"), dict):  # what a drafter's receipts are tied to
        _retire(document["subject"])


def _with_a_candidate(report: Document) -> None:
    """A frontier named the format that dev picked as its choice, whether or not it was confirmed."""
    summary = report.get("summary", {})
    if "choice" in summary:
        settings = report["settings"]
        margin = settings["evaluation"]["statistics"]["perplexity_margin"]
        summary["candidate"] = summary["choice"]
        summary["limits"] = {"loss": settings["frontier"]["tolerance"], "kl": None, "perplexity": margin}
        summary["more_rows"] = None
        summary["confirmation"] = None


def _with_all_sizes(scores: Document) -> None:
    scores.setdefault("payback_batch", None)
    scores.setdefault("crossover_tokens", None)


def _with_all_sizes_of_arms(report: Document) -> None:
    for scores in report.get("arms", {}).values():
        _with_all_sizes(scores)


def _with_notes(document: Document) -> None:
    document.setdefault("notes", {})


def _with_rates(stage: Document) -> None:
    """Version 1 trained only adapters, whose rates its binding gives."""
    binding = stage["binding"]
    keys = {"read": "training.optimizer.rate", "router": "training.optimizer.router_rate"}
    factors = [binding.get(key) for key in ("training.rate_multiplier", *keys.values())]
    if all(isinstance(factor, int | float) for factor in factors):
        stage["rates"] = {name: binding[key] * binding["training.rate_multiplier"] for name, key in keys.items()}


def _with_tokens(export: Document) -> None:
    """An export that names no conventions was made without BOS, and with no EOS but its base's."""
    export.setdefault("tokens", {"bos": [], "eos": []})


def _with_layers(export: Document) -> None:
    export.setdefault("layers", None)


def _with_its_convolution(gpt: Document) -> None:
    """A GPT that does not say so has its convolutions inside the normed branches."""
    gpt["shape"].setdefault("residual_convolution", False)


# Each step comes with the last version that needs it.
_STEPS: dict[str, list[tuple[int, Callable[[Document], None]]]] = {
    "report": [
        (3, _settings_of_today),
        (3, _settings_of_its_job),
        (3, _binding_of_today),
        (3, _with_a_candidate),
        (3, _with_all_sizes_of_arms),
    ],
    "stage": [(1, _with_notes), (1, _with_rates), (3, _binding_of_today)],
    "checkpoint": [(1, _with_notes), (3, _binding_of_today)],
    "export": [(3, _binding_of_today), (3, _with_tokens), (3, _with_layers)],
    "scores": [(3, _with_all_sizes)],
    "gpt": [(1, _with_its_convolution)],
}
