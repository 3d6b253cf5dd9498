"""`+experiment=benchmark`: check that the scans agree, then time them in turn, in one run."""

import statistics
import time
from collections import deque
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from recall.display import show_table
from recall.errors import InputError, ProofError
from recall.jobs.session import Session
from recall.jobs.study import open_base
from recall.jobs.workspace import Workspace, open_workspace
from recall.kernels import chunked
from recall.kernels.scan import scan
from recall.models.generation import prefill
from recall.models.variant import Variant
from recall.provenance.binding import flatten, receipt
from recall.provenance.documents import Document
from recall.state.formats import FP32, StateFormat

Rivals = dict[str, Callable[[], object]]

_SHAPES = {"bundled base": (16, 16, 1, 128), "mamba2-130m": (24, 64, 1, 128)}  # H, P, G, N of one layer
_CHUNKS = (32, 64, 128)  # the yardstick is the fastest of these
_TOLERANCE = 1e-5
_AGREEMENT_TOKENS = 80


def run(session: Session) -> None:
    settings, options = session.settings, session.settings.benchmark
    if session.team.device.type != "cpu":
        raise InputError("the benchmark times the CPU kernel; leave out trainer.accelerator")
    formats = {shape: settings.state.format(sizes[-1]) for shape, sizes in _SHAPES.items()}
    prefills = _prefills(session)
    with open_workspace(session, flatten({"benchmark": options.plain()}) | session.numerics()) as workspace:
        timings = []
        for shape, sizes in _SHAPES.items():
            inputs = _inputs(options.tokens, *sizes)
            workspace.checks[f"agreement, {shape}"] = receipt(workspace.binding, error=_agree(inputs, formats[shape]))
            rivals = _rivals(inputs, formats[shape], settings.state.name)
            timings += _race(workspace, f"{shape} layer", rivals, yardsticks=len(_CHUNKS))
        timings += _race(workspace, "whole model", prefills, yardsticks=1)
        workspace.finish(timings=timings)
    rows = [
        (t["work"], f"{t['median_ms']:.2f}", "{:.2f} to {:.2f}".format(*t["range_ms"]), f"{t['ratio']:.2f}")
        for t in timings
    ]
    title = f"{options.tokens} tokens a layer, {torch.get_num_threads()} threads"
    show_table(title, ("work", "median ms", "range ms", "ratio"), rows)


def _race(workspace: Workspace, title: str, rivals: Rivals, yardsticks: int) -> list[Document]:
    """Rivals take turns, so that a busy moment hits them all. Ratios are to the fastest of the first few."""
    rounds = workspace.settings.benchmark.repeats + 1  # the first compiles and warms up
    times: dict[str, list[float]] = {name: [] for name in rivals}
    with workspace.progress(title, rounds) as update:
        for done in range(1, rounds + 1):
            workspace.stop_if_asked()
            for name, work in rivals.items():
                started = time.perf_counter()
                work()
                times[name].append(1000 * (time.perf_counter() - started))
            update(done, "")
    medians = [statistics.median(each[1:]) for each in times.values()]
    return [
        {
            "work": f"{title}: {name}",
            "median_ms": median,
            "range_ms": [min(each[1:]), max(each[1:])],
            "ratio": median / min(medians[:yardsticks]),
        }
        for (name, each), median in zip(times.items(), medians, strict=True)
    ]


def _prefills(session: Session) -> Rivals:
    """A long prompt, and an eighth of it."""
    base, length = open_base(session), session.settings.benchmark.prefill
    variant = Variant(session.settings.state.format(base.model.geometry.state_size))
    ids = torch.randint(base.tokenizer.size, (1, length), generator=torch.Generator().manual_seed(0))

    def work(tokens: int) -> None:
        deque(prefill(base.model, variant, ids[:, :tokens], base.model.new_cache(variant, 1)), maxlen=0)

    return {f"prefill of {tokens:,} tokens": partial(work, tokens) for tokens in (length // 8, length)}


def _inputs(T: int, H: int, P: int, G: int, N: int) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    u, B, C = (torch.randn(1, T, *shape, generator=generator) for shape in ((H, P), (G, N), (G, N)))
    return [u, 1 - 0.2 * torch.rand(1, T, H, generator=generator), B, C]


def _agree(inputs: list[Tensor], format: StateFormat) -> float:
    u, decay, B, C = (x[:, :_AGREEMENT_TOKENS] for x in inputs)
    pairs = (
        (scan(u, decay, B, C, format)[0], scan(u, decay, B, C, format, backend="reference")[0]),
        (scan(u, decay, B, C, FP32)[0], chunked.scan(u, decay, B, C)[0]),
    )
    error = max(float((found - expected).norm() / expected.norm()) for found, expected in pairs)
    if not error <= _TOLERANCE:
        raise ProofError(f"the scans disagree by {error:.3g} in relative norm, so their times mean nothing")
    return error


def _rivals(inputs: list[Tensor], format: StateFormat, name: str) -> Rivals:
    u, decay, B, C = inputs
    leaves = [x.clone().requires_grad_() for x in inputs]
    return {
        **{f"chunked exact scan, chunk {size}": partial(chunked.scan, u, decay, B, C, size) for size in _CHUNKS},
        f"{name} forward": partial(scan, u, decay, B, C, format),
        f"{name} forward and backward": lambda: torch.autograd.grad(
            scan(leaves[0], leaves[1], leaves[2], leaves[3], format)[0], leaves, u
        ),
    }
