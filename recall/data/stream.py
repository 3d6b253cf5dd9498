"""The contract between data and training: a batch is a pure function of (index, rank)."""

from typing import Any, Protocol, TypeVar

import torch

from recall.provenance.hashing import data_sha256

Batch_co = TypeVar("Batch_co", covariant=True)


class Stream(Protocol[Batch_co]):
    def batch(self, index: int, rank: int) -> Batch_co: ...

    def describe(self, index: int) -> dict[str, Any]:
        """Returns what all ranks read at `index`, for the journal."""


def derive_seed(*parts: int | str) -> int:
    return int(data_sha256(parts)[:15], 16)


def permutation(size: int, base_seed: int, seed: int) -> list[int]:
    """Run seed 0 uses `base_seed` itself; any other derives a new order from it."""
    generator = torch.Generator().manual_seed(derive_seed(base_seed, seed) if seed else base_seed)
    return torch.randperm(size, generator=generator).tolist()
