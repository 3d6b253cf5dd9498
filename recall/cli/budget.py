"""`state.bits` and `calibration=best` imply each other, which Hydra's defaults cannot say."""

from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

_PUBLISHED_BITS = 3.25  # those of sq3p25


def with_best_calibration(config: DictConfig, given: list[str]) -> DictConfig:
    """Composes the config again, with `calibration=best`, if it has a budget and the user names no calibration."""
    state = HydraConfig.get()
    if OmegaConf.select(config, "state.bits") is None or "calibration" in given:
        return config
    return hydra.compose(state.job.config_name, ["calibration=best", *state.overrides.task])


def budgeted_state(config: dict[str, Any], given: list[str]) -> dict[str, Any]:
    """Returns the `state` keys with a budget in place of the default preset, if one or `calibration=best` is given."""
    state = config["state"]
    if "state" in given or (state["bits"] is None and config["calibration"]["method"] != "best"):
        return state
    bits = _PUBLISHED_BITS if state["bits"] is None else state["bits"]
    return state | {"bits": bits, "shares": None} | ({} if "state.name" in given else {"name": f"{bits} bits"})
