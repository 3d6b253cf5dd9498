"""The command line, and the only module that knows Hydra."""

import glob
import os
import re
import signal
import sys
import time
from difflib import get_close_matches
from pathlib import Path
from typing import Any, cast

import hydra
import psutil
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from recall.errors import InputError, RecallError
from recall.jobs.dispatch import Request, exit_status, run_job
from recall.jobs.settings import TEXT_KEYS
from recall.jobs.workers import supervise
from recall.provenance.binding import flatten
from recall.reports.sweep import SweepJob, summarize
from recall.training.ranks import external_launcher

_CONFIG = "pkg://recall.conf"
_TEXT_KEYS = (*TEXT_KEYS, "hydra.sweep.dir")  # Hydra would read `,`, `=`, `(` and `${` in them as its own syntax


def _for_hydra(argument: str, sweep: bool) -> str:
    key, equals, value = argument.partition("=")
    if key == "hydra.run.dir":
        raise InputError("a run's folder is set with out=DIR, not hydra.run.dir")
    # `parent` is a folder and also has keys of its own, which one node of a config cannot be.
    key = {"parent": "parent.run", "out": "hydra.sweep.dir" if sweep else "out"}.get(key, key)
    quoted = len(value) > 1 and value[0] == value[-1] in "'\"" and value[0] not in value[1:-1]
    if equals and key in _TEXT_KEYS and value != "null" and not quoted:
        values = value.split(",") if sweep and key not in ("prompt", "hydra.sweep.dir") else [value]
        escaped = (re.sub(r"(\\*)\$\{", r"\1\1\\${", text) for text in values)
        value = ",".join(QuotedString(text, Quote.single).with_quotes() for text in escaped)
    return key + equals + value


def _request(config: DictConfig, typed: dict[str, str]) -> Request:
    state = HydraConfig.get()
    plain = cast(dict[str, Any], OmegaConf.to_container(config, resolve=True))
    if state.mode == RunMode.MULTIRUN and plain["job"] not in ("audit", "generate"):
        plain["out"] = str(Path(state.sweep.dir) / str(state.job.num))
        if plain["resume"] is True:  # the sweep may not have reached this job
            plain["resume"] = "auto"
    if plain["resume"] == "auto":
        plain["resume"] = plain["out"] is None or Path(plain["out"]).expanduser().exists()
    if isinstance(prose := plain["data"]["prose"], str) and prose:  # so that the run finds it from anywhere
        path = Path(prose).expanduser()
        plain["data"]["prose"] = str(path.absolute() if path.exists() else glob.escape(os.getcwd()) / path)
    script = sys.argv[0]
    program = ["python", script] if script.endswith(".py") else [Path(script).name]
    program = ["python", "-m", "recall"] if script.endswith("__main__.py") else program
    started = time.time() if state.mode == RunMode.MULTIRUN else psutil.Process().create_time()
    return Request(plain, program, [typed.get(override, override) for override in state.overrides.task], started)


def _launch(request: Request, sweep: bool) -> int:
    settings = request.settings()
    if external_launcher() is not None:
        if sweep:
            raise InputError("a sweep cannot run under torchrun or srun; use trainer.devices=N, or one launch a job")
    elif (sweep or settings.trainer.devices > 1) and not settings.dry_run:
        return supervise(request, settings.trainer.devices)
    run_job(request)
    return 0


def _explain(error: Exception) -> str:
    if isinstance(error, MissingConfigException) and error.options:
        return f"there is no {error.missing_cfg_file}; choose one of: {', '.join(error.options)}"
    if unknown := re.match(r"Could not override '([^']+)'", str(error)):
        if unknown[1] == "experiment":
            return "write +experiment=NAME, with the plus"
        with hydra.initialize_config_module("recall.conf", version_base="1.3"):
            known = flatten(cast(dict[str, Any], OmegaConf.to_container(hydra.compose("config"))))
        close = get_close_matches(unknown[1], [*known, "size", "state", "model", "calibration"], n=1)
        return f"unknown key {unknown[1]}" + (f"; did you mean {close[0]}?" if close else "; see --help")
    return " ".join(str(error).split())


def _run() -> int:
    sweep = not {"-m", "--multirun"}.isdisjoint(sys.argv)
    arguments = [_for_hydra(argument, sweep) for argument in sys.argv[1:]]
    typed = dict(zip(arguments, sys.argv[1:], strict=True))
    out = next((given[4:].strip("'\"") for given in sys.argv if given.startswith("out=")), None)
    if sweep and out and Path(out).exists() and {"resume=true", "resume=auto"}.isdisjoint(map(str.lower, sys.argv)):
        raise InputError(f"{out} exists already and is never overwritten; choose another out=, or add resume=true")

    jobs: list[SweepJob] = []
    failed: list[str] = []

    @hydra.main(_CONFIG, "config", version_base="1.3")
    def job(config: DictConfig) -> None:
        swept = HydraConfig.get().mode == RunMode.MULTIRUN
        request = _request(config, typed)
        if swept:
            print(f"Job {HydraConfig.get().job.num}: {' '.join(request.overrides)}", flush=True)
        status = exit_status(lambda: _launch(request, swept))
        if swept and request.config["out"] is not None and not request.config["dry_run"]:
            jobs.append(SweepJob(Path(request.config["out"]), request.overrides, status))
        if status and (not swept or status - 128 in (signal.SIGINT, signal.SIGTERM)):
            sys.exit(status)
        if status:
            failed.append(str(HydraConfig.get().job.num))

    original, sys.argv = sys.argv, [sys.argv[0], *arguments]
    os.environ["HYDRA_FULL_ERROR"] = "1"  # so that its errors come here
    try:
        job()
    except (HydraException, OmegaConfBaseException) as error:
        raise InputError(_explain(error)) from None
    except SystemExit as stop:
        return int(stop.code or 0)
    finally:
        sys.argv = original
    summarize(jobs)
    if failed:
        raise RecallError(f"job {', '.join(failed)} of the sweep failed")
    return 0


def main() -> None:
    sys.exit(exit_status(_run))
