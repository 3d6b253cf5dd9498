"""Tables: per layer and group, what fills the tiers.

They are permutations [layers, G, N] of the coordinates, or an FP16 basis [layers, G, 2, N, N]: the matrix that
B is multiplied by, and its inverse transposed, for C.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from recall.errors import InputError
from recall.state.packing import State

_INVERSE_TOLERANCE = 0.05  # FP16 entries of a basis at the largest condition number allowed stay within it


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
    return ranked(totals)


def ranked(scores: Tensor) -> Tensor:
    """Descending, ties by index."""
    return _narrow(scores.argsort(dim=-1, descending=True, stable=True))


def balanced_basis(written: Tensor, read: Tensor, max_condition: float) -> Tensor:
    """The basis in which two second moments [..., N, N] are one descending diagonal: balanced truncation.

    The condition number of the result is at most the fourth root of the product of theirs, so each has its
    eigenvalues floored first.
    """

    def root(moment: Tensor) -> Tensor:
        values, vectors = torch.linalg.eigh(moment.double())
        relative = values / values[..., -1:].clamp_min(torch.finfo(values.dtype).tiny)
        return vectors * relative.clamp_min(max_condition**-2).sqrt()[..., None, :]

    of_written, of_read = root(written), root(read)
    left, shared, _ = torch.linalg.svd(of_read.mT @ of_written)
    basis = shared.rsqrt()[..., None] * (of_read @ left).mT
    # A determinant of 1 keeps the state near its own size, which the FP16 scales have to hold.
    basis = basis / (basis.slogdet().logabsdet / basis.shape[-1]).exp()[..., None, None]
    basis = basis.half().double()
    return torch.stack([basis, basis.inverse().mT], dim=-3).half()


def table_name(tables: Tensor) -> str:
    return "basis" if tables.is_floating_point() else "permutations"


def checked_tables(tables: object, shape: tuple[int, int, int], source: str) -> Tensor:
    N = shape[-1]
    if isinstance(tables, Tensor) and tables.dtype == torch.float16 and tables.shape == (*shape[:2], 2, N, N):
        for layer in tables:
            forward, backward = layer.float().unbind(1)
            if not (backward.mT @ forward - torch.eye(N)).abs().max() <= _INVERSE_TOLERANCE:
                raise InputError(f"{source}: the basis for C is not the inverse of the one for B")
        return tables
    if not isinstance(tables, Tensor) or list(tables.shape) != list(shape) or tables.is_floating_point():
        raise InputError(f"{source}: the tables must be integers of shape {list(shape)}, or an FP16 basis")
    if not torch.equal(tables.long().sort().values, identity_tables(shape).long()):
        raise InputError(f"{source}: a table is not a permutation of the {shape[-1]} coordinates")
    return _narrow(tables)
