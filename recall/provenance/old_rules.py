"""Settings that are on by default, and what a run did whose release lacked them."""

from typing import Any

_BEFORE_THEY_EXISTED = {
    "data.reading": 1,
    "drafter.rules": 1,
    "evaluation.long": None,
    "evaluation.split_ragged": False,
    "lm_eval.split_ragged": False,
    "never_zero": False,
    "pretrain.gpt.residual_convolution": False,
    "pretrain.loss.shaping.normalized": False,
    "replay_finetune.capped_batch": False,
    "replay_finetune.start_competes": False,
    "timed_continue.plain_loss": False,
}


def fill_in_old_rules(settings: dict[str, Any]) -> None:
    """Gives a report's settings each key that they lack, in the groups that they have."""
    for key, value in _BEFORE_THEY_EXISTED.items():
        *groups, name = key.split(".")
        place: Any = settings
        for each in groups:
            place = place.get(each) if isinstance(place, dict) else None
        if isinstance(place, dict):
            place.setdefault(name, value)
