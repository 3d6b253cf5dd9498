"""SHA-256 of files, plain data, tensors, and Recall's own code."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from recall.errors import InputError

_PACKAGE = Path(__file__).parents[1]


def file_sha256(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error


def data_sha256(data: Any) -> str:
    """Returns the hash of JSON-like data, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(data, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def joint_sha256(hashes: Iterable[str]) -> str:
    """Returns what `sha256sum` gives for a single file, and for several files the hash of their hashes."""
    listed = list(hashes)
    return listed[0] if len(listed) == 1 else data_sha256(listed)


def text_sha256(pieces: Iterable[str]) -> str:
    """Returns `data_sha256` of the pieces joined, without holding them all in memory."""
    digest = hashlib.sha256(b'"')
    for piece in pieces:
        digest.update(json.dumps(piece)[1:-1].encode())
    digest.update(b'"')
    return digest.hexdigest()


def require_pin(key: str, pinned: str | int | None, found: str | int) -> None:
    if pinned is not None and str(pinned).lower() != str(found):
        raise InputError(f"{key} is pinned to {pinned}, but it is {found}")


def tensors_sha256(tensors: Mapping[str, Tensor]) -> str:
    """Returns one hash of the tensors' names, types, shapes and bytes."""
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


@cache
def code_sha256(root: Path = _PACKAGE) -> dict[str, str]:
    """Returns a hash for each folder of code or configuration in the package, and `recall` for its top-level files.

    They are taken once, because later edits do not reach the running process.
    """
    folders = {path.name: [*path.rglob("*.py"), *path.rglob("*.yaml")] for path in sorted(root.iterdir())}
    return {
        name: data_sha256({path.relative_to(root).as_posix(): path.read_text(encoding="utf-8") for path in files})
        for name, files in (folders | {"recall": [*root.glob("*.py")]}).items()
        if files
    }
