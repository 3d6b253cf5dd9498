"""Hydra takes most of a second to compose a job, and the tests start hundreds. This remembers the steps that repeat.

Only what comes from the packaged files is remembered: a job with a config folder of its own is composed in full, and
Hydra parses and applies every override of every job. `tests/cli/test_cli.py` compares the result with Hydra's own.
"""

import io
import pickle
from contextlib import ExitStack
from unittest import mock

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.hydra import Hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf

from recall.cli import arguments

_load, _merge, _mode = OmegaConf.load, ConfigLoaderImpl._compose_config_from_defaults_list, Hydra.get_mode
_overlaid = arguments.overlaid_values
_memory, _patches = {}, ExitStack()


def _remembered(key, make):
    """Each caller gets a copy of its own, and unpickling is the quickest way to make one."""
    if key not in _memory:
        _memory[key] = pickle.dumps(make())
    return pickle.loads(_memory[key])


def _all_packaged(sources):
    return {source.path for source in sources} <= {"hydra.conf", "recall.conf", ""}  # the last is Hydra's schemas


def _parsed(file):
    if not hasattr(file, "read"):
        return _load(file)
    text = file.read()
    return _remembered(text, lambda: _load(io.StringIO(text)))


def _merged(loader, defaults, repo):
    if not _all_packaged(repo.get_sources()):
        return _merge(loader, defaults, repo)
    return _remembered(tuple((x.config_path, x.package) for x in defaults), lambda: _merge(loader, defaults, repo))


def _chosen_mode(hydra, config_name, overrides):
    """Hydra composes the whole job once more, only to read `hydra.mode`."""
    if not _all_packaged(hydra.config_loader.get_sources()) or any("hydra" in x.partition("=")[0] for x in overrides):
        return _mode(hydra, config_name, overrides)
    return _remembered(("mode", config_name), lambda: _mode(hydra, config_name, []))


def _overlaid_values():
    state = HydraConfig.get()
    if not _all_packaged(state.runtime.config_sources):
        return _overlaid()
    return _remembered(("overlaid", state.job.config_name, *state.runtime.choices.items()), _overlaid)


def remember():
    _patches.enter_context(mock.patch.object(OmegaConf, "load", staticmethod(_parsed)))
    _patches.enter_context(mock.patch.object(ConfigLoaderImpl, "_compose_config_from_defaults_list", _merged))
    _patches.enter_context(mock.patch.object(Hydra, "get_mode", _chosen_mode))
    _patches.enter_context(mock.patch.object(arguments, "overlaid_values", _overlaid_values))


def forget():
    """Leaves Hydra as it was."""
    _patches.close()
