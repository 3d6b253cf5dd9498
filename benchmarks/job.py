"""`+experiment=benchmark`: check that the rivals agree, then time them in turn, in one run."""

import platform
import shutil
from collections.abc import Generator, Iterable
from contextlib import closing, suppress
from itertools import chain
from pathlib import Path
from typing import Any

import psutil
import torch

from benchmarks import delta, formats, hybrids, layers, llama_cpp, peers, ragged, scans
from benchmarks.formats import Formats
from benchmarks.race import Race, run_race, timings_table
from benchmarks.update import measure_updates, update_table
from benchmarks.whole_model import PEER, WholeModel, speed_table, subjects
from recall.display import say
from recall.errors import InputError
from recall.exports.export import read_export
from recall.jobs.settings import BenchmarkRunSettings, LlamaCppSettings
from recall.models.base import compute_dtype
from recall.models.mamba2.model import Mamba2
from recall.models.shape import Shape
from recall.provenance.binding import flatten
from recall.provenance.documents import Document
from recall.provenance.receipts import receipt
from recall.recipes.resurface.stages import AdapterRun
from recall.runs.calibration import Calibration
from recall.runs.context import Context
from recall.runs.folder import RunFolder, open_run_folder
from recall.runs.inputs import RunInputs

_SHAPES: dict[str, Shape | delta.Heads] = {**layers.SHAPES, **delta.SHAPES}


def hardware(device: torch.device) -> Document:
    processor = platform.processor() or platform.machine()
    with suppress(OSError, IndexError):
        processor = Path("/proc/cpuinfo").read_text().split("model name")[1].split("\n")[0].strip("\t: ")
    return {
        "processor": processor,
        "vectors": torch.backends.cpu.get_cpu_capability(),
        "cores": psutil.cpu_count(),
        "threads": torch.get_num_threads(),
        "memory_bytes": psutil.virtual_memory().total,
        "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
    }


def _races(run_folder: RunFolder[BenchmarkRunSettings], inputs: RunInputs, state: Formats) -> Generator[Race]:
    """Made one after the other, so that only one shape's weights are held.

    Whole layers and models race only if they are Recall's own Mamba-2. Of a hybrid, Recall runs just the scan.
    """
    settings, options, device = run_folder.settings, run_folder.settings.benchmark, run_folder.ranks.device
    dtype, base = compute_dtype(settings.model.dtype, device), inputs.base.model
    own_sums = run_folder.context.own_sums
    for name in options.shapes:
        g = base.geometry if name == "base" else _SHAPES[name]
        format = state.of(g.heads, g.state_size)
        if isinstance(g, Shape) and g.rule == "mamba2":
            model = base if name == "base" else layers.random_model(layers.SHAPES[name], device, dtype, own_sums)
            tensors = scans.random_inputs(options.tokens, g, device)
            error = scans.agreement(tensors, format)
            races: Iterable[Race] = [scans.scan_race(name, tensors, format)]
            if isinstance(model, Mamba2):
                error = max(error, layers.agreement(model))
                races = chain(races, layers.layer_races(name, model, format, options.tokens, options.batches))
        else:
            heads = delta.Heads(g.rule, g.heads, g.head_dim, g.state_size, g.groups)
            tensors = delta.random_inputs(options.tokens, heads, device)
            error, races = delta.agreement(tensors, g.rule, format), delta.races(name, heads, tensors, format)
        run_folder.checks[f"agreement, {name}"] = receipt(run_folder.binding, error=error)
        yield from races
    if isinstance(base, Mamba2):
        yield layers.training_race(base, options.tokens)
        yield layers.prefill_race(base, state.of(base.geometry.heads, base.geometry.state_size), options.prefill)


def _format_races(run_folder: RunFolder[BenchmarkRunSettings], base: Shape, state: Formats) -> Generator[Race]:
    options = run_folder.settings.benchmark
    for name in options.shapes:
        g = base if name == "base" else _SHAPES[name]
        if isinstance(g, Shape) and g.rule == "mamba2":
            tensors, rivals = (
                scans.random_inputs(options.tokens, g, run_folder.ranks.device),
                state.rivals(g.heads, g.state_size),
            )
            error = max(scans.agreement(tensors, format) for format in rivals.values())
            run_folder.checks[f"agreement, {name} in each format"] = receipt(run_folder.binding, error=error)
            yield from formats.races(name, tensors, rivals, options.batches)


def _hybrid_races(run_folder: RunFolder[BenchmarkRunSettings], state: Formats) -> Generator[Race]:
    settings, device = run_folder.settings, run_folder.ranks.device
    for name, layer in hybrids.SHAPES.items() if peers.versions(device)["transformers"] else ():
        both = hybrids.Rivals(layer, device, compute_dtype(settings.model.dtype, device))
        run_folder.checks[f"agreement, wrapped {name}"] = receipt(run_folder.binding, error=both.agreement())
        yield from both.races(name, state.of(layer.heads, layer.state_size), settings.benchmark.batches)


def _whole_model_races(
    run_folder: RunFolder[BenchmarkRunSettings], state: Formats, found: dict[str, str | None]
) -> Generator[Race]:
    """Enters the version of each build of llama.cpp in `found`, or says why it is left out."""
    settings, options = run_folder.settings, run_folder.settings.benchmark.llama_cpp
    assert options is not None
    if (
        reason := _without_llama_cpp(options)
        if run_folder.ranks.device.type == "cpu"
        else "it is a peer on the CPU only"
    ):
        say(f"{PEER} is left out: {reason}.")
        found[PEER] = None
        return
    names = [f"{PEER} in {each or 'PATH'}" for each in options.folders] if options.folders[1:] else [PEER]
    threads = torch.get_num_threads()
    builds = {name: llama_cpp.LlamaCpp(each, threads) for name, each in zip(names, options.folders, strict=True)}
    folder = run_folder.root / ".whole_model"
    for subject in subjects(options):
        try:
            subject.write(folder)
            both = WholeModel(folder, subject, state.of, builds)
            for name, build in builds.items():
                found[name] = found.get(name) or build.version(both.file)
                error = both.agreement(name)
                run_folder.checks[f"agreement, {name} {subject.checked}"] = receipt(run_folder.binding, error=error)
            yield from both.races(settings.benchmark.tokens, options)
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def _without_llama_cpp(options: LlamaCppSettings) -> str | None:
    """Returns why llama.cpp cannot run. Every folder is looked into, so that a wrong one is refused at once."""
    reasons = [llama_cpp.missing(folder) for folder in options.folders]
    return next(filter(None, reasons), None)


def _check(settings: BenchmarkRunSettings, base: Shape) -> None:
    """Refuses what would fail only after minutes of timing."""
    options = settings.benchmark
    sizes = [_SHAPES[shape].state_size for shape in options.shapes if shape != "base"]
    if "hybrids" in options.parts:
        sizes += [layer.state_size for layer in hybrids.SHAPES.values()]
    if "llama_cpp" in options.parts:
        if options.llama_cpp is None:
            raise InputError("benchmark.llama_cpp is null; take llama_cpp out of benchmark.parts instead")
        if _without_llama_cpp(options.llama_cpp) is None:
            sizes += [subject.state_size for subject in subjects(options.llama_cpp)]
    for size in sizes:
        settings.state.format(size)
        if settings.state.bits is not None and size != base.state_size:
            raise InputError(
                f"state.bits is spent on this model's rows of {base.state_size} coordinates, so its tiers fit no "
                f"shape with {size}; set benchmark.shapes=[base], and take hybrids and llama_cpp out of benchmark.parts"
            )


def run(context: Context[BenchmarkRunSettings]) -> None:
    settings, device, parts = context.settings, context.ranks.device, context.settings.benchmark.parts
    prepared = AdapterRun.prepare(context)
    base, g = prepared.inputs.base, prepared.inputs.base.model.geometry
    _check(settings, g)
    calibration = None if settings.state.bits is None else Calibration.prepare(context, prepared.inputs)
    binding = flatten({"benchmark": settings.benchmark.plain()}) | prepared.inputs.binding
    binding |= calibration.binding if calibration else {}
    with open_run_folder(context, binding) as run_folder:
        picked: Any = calibration and read_export(calibration.store(run_folder), base).layers
        state = Formats(settings.state, picked)
        found, timings = peers.versions(device), list[Document]()
        for name in (name for name, version in found.items() if version is None):
            say(f"{name} is left out: it is not installed" + (", or there is no GPU." if name == "mamba-ssm" else "."))
        sections = {  # a generator does nothing until it is asked for a race
            "shapes": _races(run_folder, prepared.inputs, state),
            "formats": _format_races(run_folder, g, state),
            "hybrids": _hybrid_races(run_folder, state),
            "llama_cpp": _whole_model_races(run_folder, state, found),
            "ragged": ragged.races(base, state.of(g.heads, g.state_size), settings.benchmark.tokens),
        }
        for races in (races for name, races in sections.items() if name in parts):
            with closing(races):
                timings += [row for race in races for row in run_race(run_folder, race)]
        measured, machine = measure_updates(run_folder, prepared, state), hardware(device)
        title = f"{machine['gpu'] or machine['processor']} ({machine['vectors']}), {machine['threads']} threads"
        tables = [
            timings_table(f"{title}; state {settings.state.name}", timings),
            speed_table(found, timings),
            update_table(measured),
        ]
        filled = [table for table in tables if table.rows]
        run_folder.finish(filled, hardware=machine, peers=found, timings=timings, updates=measured)
