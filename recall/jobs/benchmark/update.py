"""Real updates of the adapter under every guard and recorder, and the share of them that is not the update."""

import shutil
import statistics
import time
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch

from recall.display import say
from recall.jobs.benchmark.layers import random_model
from recall.jobs.settings import Settings
from recall.models.base import compute_dtype
from recall.models.export import write_export
from recall.provenance.documents import Document
from recall.recipes.resurface.module import Teacher
from recall.recipes.resurface.stages import AdapterRun
from recall.reports.tables import Table
from recall.runs.folder import RunFolder
from recall.runs.memory import GIB, MemoryEstimate, available_bytes
from recall.runs.stage import stage_hooks
from recall.training.fit import fit
from recall.training.module import Hook, Row, TrainingModule

_WARM_UP = 3


class _Stopwatch(Hook):
    """An attempt times its own forward, backward and step. The rest of the way to the next is overhead."""

    def __init__(self) -> None:
        self.laps: list[tuple[float, float]] = []

    def on_attempt(self, module: TrainingModule[Any], row: Row) -> None:
        self.laps.append((time.perf_counter(), row["seconds"]))


def measure_updates(run_folder: RunFolder[Settings], prepared: AdapterRun) -> list[Document]:
    """On the base, and on a GPU also on random weights of `benchmark.gpu_geometry`."""
    settings, device = run_folder.settings, run_folder.ranks.device
    found = [{"model": "base", **_measure(run_folder, prepared)}]
    if device.type == "cuda" and (geometry := settings.benchmark.gpu_geometry) is not None:
        estimate, inputs = MemoryEstimate(settings, geometry, device), prepared.inputs
        if estimate.needed_bytes(training=True) > available_bytes(device):
            say(f"benchmark.gpu_geometry is left out: it needs about {estimate.needed_bytes(True) / GIB:.0f} GiB.")
            return found
        base = replace(inputs.base, model=random_model(geometry, device, compute_dtype(settings.model.dtype, device)))
        training = prepared.settings.model_copy(update={"recompute": estimate.recompute, "rate_multiplier": 1.0})
        inputs = replace(inputs, base=base, format=settings.state.format(geometry.state_size))
        found.append(
            {
                "model": "gpu_geometry",
                **_measure(run_folder, replace(prepared, inputs=inputs, settings=training, teacher=Teacher(base, 0))),
            }
        )
    return found


def _measure(run_folder: RunFolder[Settings], prepared: AdapterRun) -> Document:
    settings, device, base = run_folder.settings, run_folder.ranks.device, prepared.inputs.base
    root, watch = run_folder.root / ".updates", _Stopwatch()
    try:
        variant = MemoryEstimate(settings, base.model.geometry, device).variant(settings.state, "magnitude")
        write_export(root / "calibration", base, variant, prepared.binding)
        training = prepared.stage(root / "calibration", None, {})
        module = training.module()
        module.limit = _WARM_UP + settings.benchmark.updates + 1
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
        fit(module, [watch, *stage_hooks(run_folder, training, module, root)])
    finally:
        shutil.rmtree(root, ignore_errors=True)
    ends, own = zip(*watch.laps[_WARM_UP:], strict=True)
    whole = [after - before for before, after in pairwise(ends)]
    return {
        "updates": len(whole),
        "median_ms": 1000 * statistics.median(whole),
        "range_ms": [1000 * min(whole), 1000 * max(whole)],
        "overhead": 1 - sum(own[1:]) / sum(whole),
        "gpu_peak_bytes": torch.cuda.max_memory_allocated(device) if device.type == "cuda" else None,
    }


def update_table(measured: list[Document]) -> Table:
    rows = [
        [
            row["model"],
            f"{row['median_ms']:.1f}",
            "{:.1f} to {:.1f}".format(*row["range_ms"]),
            f"{row['overhead']:.1%}",
            "-" if row["gpu_peak_bytes"] is None else f"{row['gpu_peak_bytes'] / GIB:.1f}",
        ]
        for row in measured
    ]
    return Table("An update", ["model", "median ms", "range ms", "guards, logs, Lightning", "GPU GiB"], rows)
