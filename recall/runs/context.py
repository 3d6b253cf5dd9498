"""The context that every job is handed, and the numerical mode that it runs in."""

import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Generic, TypeVar, cast

import torch

from recall import display
from recall.kernels.scan import device_backend, find_backend
from recall.models.base import compute_dtype
from recall.provenance.binding import Binding, flatten, under
from recall.provenance.hashing import code_sha256
from recall.runs.settings import RunSettings
from recall.training.ranks import Ranks, join

S = TypeVar("S", bound=RunSettings)
S_co = TypeVar("S_co", bound=RunSettings, covariant=True)


@dataclass(frozen=True)
class Context(Generic[S_co]):
    settings: S_co
    ranks: Ranks
    program: list[str]  # how the user calls Recall
    overrides: list[str]  # and what they typed after it
    started: float  # when the job was launched, in Unix time

    def with_settings(self, settings: S) -> "Context[S]":
        return replace(cast("Context[S]", self), settings=settings)

    @property
    def given(self) -> list[str]:
        """The keys that the command line sets."""
        return [_key(override) for override in self.overrides]

    def gave(self, *names: str) -> bool:
        """Whether the command line sets one of `names`, or a key beneath one."""
        return any(under(key, names) for key in self.given)

    def resume_command(self, out: Path) -> str:
        kept = [override for override in self.overrides if _key(override) not in ("out", "resume")]
        return shlex.join([*self.program, *kept, f"out={out}", "resume=true"])

    def numerics(self) -> Binding:
        """Returns how this process computes, for a binding."""
        device = self.ranks.device
        numerics = {
            "device": device.type,
            "dtype": str(compute_dtype(self.settings.model.dtype, device)).removeprefix("torch."),
            "scan": device_backend(device),
            "matmul_precision": torch.get_float32_matmul_precision(),
            "mkl": os.environ.get("MKL_CBWR") if device.type == "cpu" else None,
            "tf32": torch.backends.cuda.matmul.allow_tf32,
            "autocast": torch.is_autocast_enabled(device.type),
            "threads": torch.get_num_threads(),
        }
        libraries = ("torch", "numba" if device.type == "cpu" else "triton")
        code = {**code_sha256(), **{library: version(library) for library in libraries}}
        return flatten({"numerics": numerics, "code": code, "trainer": {"ranks": self.ranks.size}})


def _key(override: str) -> str:
    return override.split("=")[0].lstrip("+~")


@contextmanager
def open_context(settings: S, program: list[str], overrides: list[str], started: float) -> Iterator[Context[S]]:
    """Joins the other ranks and sets torch's global modes, which are put back afterwards."""
    trainer = settings.trainer
    threads, precision = torch.get_num_threads(), torch.get_float32_matmul_precision()
    deterministic, quiet = torch.are_deterministic_algorithms_enabled(), display.console.quiet
    with join(trainer.device_type, trainer.devices, trainer.num_nodes) as ranks:
        try:
            display.console.quiet = quiet or not ranks.is_rank0
            torch.set_num_threads(settings.threads or threads)
            torch.set_float32_matmul_precision("highest")
            if ranks.device.type == "cuda":
                find_backend("auto", ranks.device)  # Triton's absence is said before a long load
                os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
                torch.use_deterministic_algorithms(True)
            yield Context(settings, ranks, program, overrides, started)
        finally:
            display.console.quiet = quiet
            torch.set_num_threads(threads)
            torch.set_float32_matmul_precision(precision)
            if ranks.device.type == "cuda":
                torch.use_deterministic_algorithms(deterministic)
