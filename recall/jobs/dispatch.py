"""From a configuration to a job, and from its errors to one message and an exit status."""

import signal
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from recall.errors import InputError, Interrupted, RecallError
from recall.jobs.registry import JOBS
from recall.jobs.settings import Settings
from recall.provenance.binding import flatten
from recall.runs.context import open_context
from recall.runs.folder import check_out
from recall.runs.memory import MemoryEstimate

# Keys that only some jobs act on, with the value that asks for nothing. Elsewhere they are refused.
_OPTIONAL: dict[str, Any] = {
    "out": None,
    "resume": False,
    "dry_run": False,
    "trainer.devices": 1,
    "trainer.num_nodes": 1,
    "run": None,
    "parent.run": None,
    "parent.allow_changed": [],
    "prompt": None,
    "prompts": None,
    "control": False,
}


@dataclass(frozen=True)
class Request:
    """One job as the command line gave it, in plain data that can go to another process."""

    config: dict[str, Any]
    program: list[str]
    overrides: list[str]
    started: float = 0.0

    def settings(self) -> Settings:
        if self.config.get("job") not in JOBS:
            raise InputError(f"choose what to run with +experiment=NAME, one of: {', '.join(JOBS)}")
        settings = Settings.parse(self.config, "bad setting")
        given = flatten(self.config)
        for key, nothing in _OPTIONAL.items():
            if given[key] != nothing and key not in JOBS[settings.job].takes:
                users = ", ".join(name for name, job in JOBS.items() if key in job.takes)
                raise InputError(f"{key.removesuffix('.run')}= does not apply to {settings.job}, only to {users}")
        if settings.parent.allow_changed and settings.parent.run is None:
            raise InputError("parent.allow_changed needs parent=DIR")
        if settings.control and settings.parent.run is not None:
            raise InputError("a control trains from the start, so it cannot go with parent=")
        if settings.dry_run and settings.run is not None:
            raise InputError("dry_run=true plans for model=, not for run=")
        return settings


def run_job(request: Request) -> None:
    settings = request.settings()
    if settings.dry_run:  # for the device that is asked for, whether or not this machine has it
        estimate = MemoryEstimate.make(settings, torch.device(settings.trainer.device_type))
        JOBS[settings.job].dry_run(settings, estimate)
        return
    with open_context(settings, request.program, request.overrides, request.started) as context:
        context.ranks.on_rank0(lambda: check_out(settings))
        JOBS[settings.job].run(context)


def complain(message: str) -> None:
    print(message, file=sys.stderr)


def exit_status(work: Callable[[], int | None], tell: Callable[[str], object] = complain) -> int:
    """Runs `work`. Anything but a `RecallError` is a fault in Recall, and keeps its traceback."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: complain(f"warning: {message}")
        try:
            return work() or 0
        except KeyboardInterrupt:
            tell("stopped by SIGINT")
            return 128 + signal.SIGINT
        except Interrupted as stop:
            tell(str(stop))
            return 128 + stop.signal
        except RecallError as error:
            tell(f"error: {error}")
            return 1
