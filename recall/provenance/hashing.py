"""SHA-256 of files, plain data, tensors, and the code that decides a run's numbers."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from recall.errors import InputError

_NUMERICAL_PACKAGES = ("state", "kernels", "models", "data", "objectives", "evaluation", "training")


def file_sha256(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error


def data_sha256(data: Any) -> str:
    """Of JSON-like data, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(data, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def joint_sha256(hashes: Iterable[str]) -> str:
    """What `sha256sum` gives for a single file; for shards, the hash of their hashes."""
    listed = list(hashes)
    return listed[0] if len(listed) == 1 else data_sha256(listed)


def text_sha256(pieces: Iterable[str]) -> str:
    """`data_sha256` of the pieces joined, without holding them."""
    digest = hashlib.sha256(b'"')
    for piece in pieces:
        digest.update(json.dumps(piece)[1:-1].encode())
    digest.update(b'"')
    return digest.hexdigest()


def require_pin(key: str, pinned: str | int | None, found: str | int) -> None:
    if pinned is not None and str(pinned).lower() != str(found):
        raise InputError(f"{key} is pinned to {pinned}, but it is {found}")


def tensors_sha256(tensors: Mapping[str, Tensor]) -> str:
    """Of names, types, shapes and bytes."""
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


@cache
def code_sha256() -> dict[str, str]:
    """One hash per numerical package, taken once: later edits do not reach the running process."""
    root = Path(__file__).parents[1]
    return {
        package: data_sha256(
            {
                path.relative_to(root).as_posix(): path.read_text(encoding="utf-8")
                for path in (root / package).rglob("*.py")
            }
        )
        for package in _NUMERICAL_PACKAGES
    }
