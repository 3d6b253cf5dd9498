"""What a model will cost, worked out from its geometry alone."""

from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from recall.display import say, show_table
from recall.errors import InputError
from recall.models.adapter import Adapter
from recall.models.base import compute_dtype, describe
from recall.models.cache import Cache
from recall.models.mamba2.cache import Mamba2Cache
from recall.models.shape import Shape
from recall.models.source import Source
from recall.models.variant import Variant
from recall.runs.settings import RunSettings
from recall.state.formats import FP32, S16
from recall.state.presets import StatePreset, presets
from recall.state.tables import basis_shape, identity_tables

GIB = 2**30
_RUNTIME = 0.7 * GIB  # the interpreter, torch, the compiled kernels and the corpus
_KEEP_ACTIVATIONS = 0.25 * GIB  # past this, layers are recomputed in backward
_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")


@dataclass(frozen=True)
class MemoryEstimate:
    settings: RunSettings
    geometry: Shape
    device: torch.device

    @classmethod
    def make(cls, settings: RunSettings, device: torch.device) -> "MemoryEstimate":
        """A preset carries its geometry, so it needs no download."""
        model = settings.model
        estimate = cls(settings, model.geometry or describe(Source(model.source, model.revision)).geometry, device)
        estimate.variant(settings.state)
        return estimate

    def variant(self, preset: StatePreset, method: str | None = None) -> Variant:
        """With tables of the size that calibration will give, and no content."""
        g, method = self.geometry, method or self.settings.calibration.method
        format, layers = preset.format(g.state_size), preset.layer_sizes(g.state_size, g.layers)
        tables = identity_tables(g.table_shape) if format.ordered or layers else None
        if format.tiered and method == "balanced":
            tables = torch.empty(basis_shape(g.table_shape, g.rule), dtype=torch.float16, device="meta")
        return Variant(format, tables, layers=layers)

    def cache(self, variant: Variant) -> Cache:
        return Mamba2Cache.zeros(self.geometry, variant, 1, torch.device("meta"))

    @property
    def weight_bytes(self) -> int:
        return self.geometry.parameters * compute_dtype(self.settings.model.dtype, self.device).itemsize

    @property
    def _tokens(self) -> int:
        s = self.settings
        return max(s.training.order.segment, s.task.longest)

    @property
    def _layer_bytes(self) -> float:
        """What one layer keeps for backward. The scan keeps a state every 32 tokens."""
        g = self.geometry
        states = g.state_size / 32
        return 4 * self._tokens * (3 * g.d_model + 3 * g.conv_channels + (8 + states) * g.inner)

    @property
    def recompute(self) -> bool:
        chosen = self.settings.training.recompute
        return self.geometry.layers * self._layer_bytes > _KEEP_ACTIVATIONS if chosen is None else chosen

    def needed_bytes(self, training: bool) -> int:
        g, s = self.geometry, self.settings
        logits = 8 * 4 * s.training.logit_chunk * g.vocabulary
        working = (
            s.evaluation.batch_size * self.cache(Variant(FP32 if s.state.exact_prompt else S16)).nbytes
            + 2 * self._layer_bytes
        )
        if training:
            kept = 4 * self._tokens * g.d_model if self.recompute else self._layer_bytes
            working = max(working, g.layers * kept + 2 * self._layer_bytes) + s.kept_bytes(g.d_model)
        return int(_RUNTIME + self.weight_bytes + logits + working)

    def require_memory(self, training: bool, copies: int = 1) -> None:
        """Of the weights, counting gradients and moments."""
        needed = self.needed_bytes(training) + (copies - 1) * self.weight_bytes
        require_room(self.settings, self.device, self.settings.model.source, needed)

    def show(self) -> None:
        g, s = self.geometry, self.settings
        with torch.device("meta"):
            adapter = sum(parameter.numel() for parameter in Adapter(g, 0).parameters())
        say(
            f"{s.model.source}: {g.layers} layers, d_model {g.d_model}, H {g.heads}, P {g.head_dim}, "
            f"N {g.state_size}, G {g.groups}; {self.geometry.parameters:,} parameters, and {adapter:,} in the adapter"
        )
        rows = []
        for name, preset in (presets() | {s.state.name: s.state}).items():
            cache = self.cache(self.variant(preset))
            each, tables = cache.sequence_bytes, cache.nbytes - cache.sequence_bytes
            rows.append((name, f"{each:,}", f"{tables:,}", f"{cache.nbytes:,}", f"{(GIB - tables) // each:,}"))
        show_table("Cache", ("state", "bytes a sequence", "shared tables", "at batch 1", "sequences per GiB"), rows)
        say(
            f"Estimated memory on {self.device.type}: {self.needed_bytes(True) / GIB:.1f} GiB for training and "
            f"{self.needed_bytes(False) / GIB:.1f} GiB for evaluation, of which {self.weight_bytes / GIB:.1f} GiB "
            f"are weights. Layers are {'recomputed in' if self.recompute else 'kept for'} backward."
        )


def require_room(settings: RunSettings, device: torch.device, what: str, needed: int) -> None:
    needed, free = needed * (settings.trainer.devices if device.type == "cpu" else 1), available_bytes(device)
    if settings.check_memory and needed > free:
        raise InputError(
            f"{what} needs about {needed / GIB:.1f} GiB on {device}, and {free / GIB:.1f} GiB are available; "
            "check_memory=false tries anyway"
        )


def available_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    free = psutil.virtual_memory().available + psutil.Process().memory_info().rss
    limit = _CGROUP_LIMIT.read_text().strip() if _CGROUP_LIMIT.exists() else "max"  # a container's own limit
    return int(free if limit == "max" else min(free, int(limit)))
