"""Making tables from measurements: rankings of the coordinates, and the balanced basis."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from recall.state.packing import State
from recall.state.tables import narrowed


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
    return narrowed(scores.argsort(dim=-1, descending=True, stable=True))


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
