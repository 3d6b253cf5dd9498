"""Tables: per layer and group, the order in which state coordinates fill the tiers."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from recall.errors import InputError
from recall.state.packing import State


def _narrow(tables: Tensor) -> Tensor:
    return tables.to(torch.uint8 if tables.shape[-1] <= 256 else torch.int32).contiguous()


def identity_tables(shape: tuple[int, int, int]) -> Tensor:
    return _narrow(torch.arange(shape[-1]).expand(shape))


def magnitude_tables(carries: Iterable[Sequence[State]], groups: int) -> Tensor:
    """Rank coordinates by mean |carry|, descending, ties by index. One item holds every layer's state."""
    totals = torch.zeros((), dtype=torch.float64)
    for layers in carries:
        # [batch, H, P, N] -> [G, N]; only the short sum over P is FP32.
        sums = [s.decode().abs_().sum(2).double().unflatten(1, (groups, -1)).sum((0, 2)) for s in layers]
        totals = totals + torch.stack(sums).cpu()
    return _narrow(totals.argsort(dim=-1, descending=True, stable=True))


def checked_tables(tables: object, shape: tuple[int, int, int], source: str) -> Tensor:
    if not isinstance(tables, Tensor) or list(tables.shape) != list(shape) or tables.is_floating_point():
        raise InputError(f"{source}: the tables must be integers of shape {list(shape)}")
    if not torch.equal(tables.long().sort().values, identity_tables(shape).long()):
        raise InputError(f"{source}: a table is not a permutation of the {shape[-1]} coordinates")
    return _narrow(tables)
