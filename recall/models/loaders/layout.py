"""What a format's reader tells about a checkpoint, and the file reading that the formats share."""

import json
import pickle
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from recall.errors import InputError
from recall.models.geometry import Geometry
from recall.models.source import Source
from recall.models.tensors import read_safetensors

EMBEDDING, HEAD = "backbone.embeddings.weight", "lm_head.weight"

Weights = tuple[dict[str, Tensor], list[Path]]  # memory-mapped tensors, and the files behind them


@dataclass(frozen=True)
class Layout:
    geometry: Geometry
    read: Callable[[], Weights]
    stored_name: Callable[[str], str]  # from our name of a tensor to the format's
    tokenizer: Callable[[], Path]
    eos: tuple[int, ...] | None = None  # None: the tokenizer's own
    head_bias: bool = False


def read_json(path: Path) -> dict[str, Any]:
    try:
        data = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{path} is truncated or not JSON: {error}") from error
    if not isinstance(data, dict):
        raise InputError(f"{path} does not hold a JSON object")
    return data


def read_torch_file(path: Path, allowed: Sequence[Any] = ()) -> dict[str, Any]:
    """Memory-mapped. Only tensors, plain containers and the `allowed` types are ever constructed."""
    try:
        with torch.serialization.safe_globals(list(allowed)), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected pickle protocol")
            data = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        named = re.search(r"GLOBAL ([\w.]+)", str(error))
        what = named.group(1) if named else "an object"
        raise InputError(f"{path} holds {what}, which is not plain data; loading it could run code") from error
    except (OSError, RuntimeError, EOFError, ValueError) as error:
        raise InputError(f"{path} is missing, truncated or not a torch file") from error
    if not isinstance(data, dict):
        raise InputError(f"{path} does not hold a dictionary")
    return data


def only_tensors(entries: Mapping[str, Any], path: Path) -> dict[str, Tensor]:
    for name, value in entries.items():
        if not isinstance(value, Tensor):
            raise InputError(f"{path}: {name} is not a tensor")
    return dict(entries)


def read_weights(source: Source) -> Weights:
    """`model.safetensors` or `pytorch_model.bin`, whole or in shards."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        if single := source.find(name):
            paths = [single]
        elif index := source.find(f"{name}.index.json"):
            paths = [source.require(shard) for shard in _shards(index)]
        else:
            continue
        tensors: dict[str, Tensor] = {}
        for path in paths:
            part = only_tensors(read_torch_file(path), path) if name.endswith("bin") else read_safetensors(path)
            if twice := part.keys() & tensors.keys():
                raise InputError(f"{source.name}: {min(twice)} is in more than one shard")
            tensors |= part
        return tensors, paths
    raise InputError(f"{source.name} has no model.safetensors or pytorch_model.bin, whole or sharded")


def _shards(index: Path) -> list[str]:
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict) or any(name != Path(str(name)).name for name in places.values()):
        raise InputError(f"{index} needs a weight_map that names files in its own folder")
    return sorted(set(places.values()))


def require_options(options: Mapping[str, Any], supported: Mapping[str, Sequence[Any]], path: Path) -> None:
    for name, values in supported.items():
        if name in options and options[name] not in values:
            raise InputError(f"{path}: {name}={options[name]!r} is not implemented; only {values[0]!r} is")


def dt_limits(limit: Any, path: Path) -> tuple[float, float | None]:
    """Infinity is written as `Infinity`, as `{"__float__": "Infinity"}` or as null."""
    try:
        low, high = (end["__float__"] if isinstance(end, dict) else end for end in limit or [0, "inf"])
        return float(low), None if high is None or float(high) == float("inf") else float(high)
    except (TypeError, ValueError, KeyError) as error:
        raise InputError(f"{path}: the dt limit {limit!r} is not a pair of numbers") from error
