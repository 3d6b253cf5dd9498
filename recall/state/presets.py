"""State formats by name, as `conf/state` defines them for the command line and for Python alike."""

from importlib.resources import files
from typing import Any

import yaml
from pydantic import NonNegativeInt, model_validator

from recall.errors import InputError
from recall.schema import Schema
from recall.state.formats import Dense, Rounding, StateFormat, Tiers
from recall.state.layers import checked_layers


class Shares(Schema):
    int8: NonNegativeInt
    int4: NonNegativeInt
    dropped: NonNegativeInt


class StatePreset(Schema):
    name: str
    dense: Dense | None = None
    shares: Shares | None = None
    int8: NonNegativeInt | None = None
    int4: NonNegativeInt | None = None
    dropped: NonNegativeInt | None = None
    layers: list[Tiers] | None = None  # sizes for each layer, within the bytes of the sizes above
    rounding: Rounding | None = None
    seed: int | None = None
    stored_scale: bool | None = None
    exact_prompt: bool | None = None
    refit: bool | None = None
    window: int | None = None
    bits: float | None = None  # a budget, within which a calibration chooses the tiers of each head

    @model_validator(mode="after")
    def _a_budget_has_no_tiers(self) -> "StatePreset":
        given = self.model_dump(include={"dense", "shares", "int8", "int4", "dropped", "layers"}, exclude_none=True)
        if self.bits is not None and given:
            other = f"state={self.name}" if self.dense or self.shares else f"state.{next(iter(given))}"
            raise ValueError(f"state.bits leaves the tiers to the calibration, so it cannot go with {other}")
        return self

    def format(self, size: int) -> StateFormat:
        """The format for rows of `size` coordinates. Shares round down; the rest is dropped."""
        tiers: dict[str, Any] = {}
        if self.bits is not None:
            tiers = {"heads": (), "size": size}
        elif self.shares is not None:
            whole = max(sum(self.shares.plain().values()), 1)
            int8, int4 = self.shares.int8 * size // whole, self.shares.int4 * size // whole
            tiers = {"int8": int8, "int4": int4, "dropped": size - int8 - int4}
        format = StateFormat(**tiers | self.model_dump(exclude={"name", "shares", "layers", "bits"}, exclude_none=True))
        format.live(size)
        return format

    def layer_sizes(self, size: int, count: int) -> tuple[Tiers, ...] | None:
        return checked_layers(self.layers, self.format(size), count, "state.layers")


def presets() -> dict[str, StatePreset]:
    found = [
        StatePreset.parse(yaml.safe_load(file.read_text(encoding="utf-8")), file.name)
        for file in sorted((files("recall.conf") / "state").iterdir(), key=str)
    ]
    return {preset.name: preset for preset in found}


def resolve(state: str | StateFormat, size: int) -> StateFormat:
    if isinstance(state, StateFormat):
        state.live(size)
        return state
    known = presets()
    if not isinstance(state, str) or state not in known:
        raise InputError(f"unknown state {state!r}; give a StateFormat or one of {', '.join(known)}")
    return known[state].format(size)
