"""How large the state is in each direction, and how much an error there costs.

Rounding at a token adds noise in proportion to the state, and that noise costs in proportion to the square of the
gradient to the state. So the state's second moment weights each token by the size of that gradient, and the
gradient's by the size of the state. Both are estimated from sums of rows with random signs, as in `sensitivity`.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from recall.calibration.passages import Kind, Piece
from recall.calibration.sensitivity import random_signs
from recall.state.tables import in_basis

TINY = torch.finfo(torch.float64).tiny ** 0.25


class Spectrum(NamedTuple):
    """One layer's heads, coordinate by coordinate in a basis. Each field is [H, N]."""

    size: Tensor  # the state's mean square, relative to that of the head's other coordinates
    worth: Tensor  # the damage of noise as large as `size` = 1, added at every token
    loss: Tensor  # the damage of dropping the coordinate


def group_moments(pieces: Iterable[Piece]) -> Tensor:
    """Returns [layers, 2, G, N, N]: the second moments of the state's rows, and of the gradient to them.

    Within a kind of text all passages count alike, so that a few hard ones do not decide the basis. Each kind counts
    by the damage that losing the whole layer would do to it.
    """
    generator = torch.Generator().manual_seed(1)
    sums: dict[int, dict[Kind, Tensor]] = defaultdict(dict)
    stakes: dict[int, dict[Kind, Tensor]] = defaultdict(dict)

    def like(x: Tensor) -> Tensor:
        return random_signs(x.shape, generator, x.device) * x.square().mean((1, 3), keepdim=True).sqrt()

    for kind, layer, trace, dy, start, _ in pieces:
        if dy is not None:
            rows = torch.stack([trace.state_rows(like(dy), start), trace.gradient_rows(dy, like)])
            moments = (rows * rows.square().sum(-1, keepdim=True).flip(0)).mT @ rows
            stake = damage(trace.y, dy).view(rows.shape[1], -1).sum(1)
            sums[layer][kind] = sums[layer].get(kind, 0) + (moments / _trace(moments)).float().cpu()
            stakes[layer][kind] = stakes[layer].get(kind, 0) + stake.cpu()[:, None, None]
    layers = ([x / _trace(x) * stakes[layer][kind] for kind, x in kinds.items()] for layer, kinds in sums.items())
    return torch.stack([torch.stack(kinds).sum(0).float() for kinds in layers])


def head_spectra(pieces: Iterable[Piece], tables: Tensor) -> list[Spectrum]:
    """Returns each layer's spectrum in the basis that `tables` hold."""
    generator = torch.Generator().manual_seed(2)
    sums: dict[int, Tensor] = {}

    def signs(x: Tensor) -> Tensor:
        return random_signs(x.shape, generator, x.device)

    for _, layer, trace, dy, start, _ in pieces:
        if dy is not None:
            heads, P = trace.by_head(), dy.shape[3]
            state = in_basis(heads.state_rows(signs(dy), start), tables[layer], written=True).square()
            gradient = in_basis(heads.gradient_rows(dy, signs), tables[layer], written=False).square()
            read = in_basis(heads.C[0].transpose(0, 1), tables[layer], written=False).square()
            parts = [
                (state * gradient.sum(-1, keepdim=True)).sum(1),
                (gradient * state.sum(-1, keepdim=True)).sum(1),
                (state * read * dy[0].square().sum(-1).T[..., None]).sum(1),
            ]
            sums[layer] = sums.get(layer, 0) + torch.stack(parts).cpu() / P
    return [Spectrum(size / (size.sum(1, keepdim=True) + TINY), worth, loss) for size, worth, loss in sums.values()]


def damage(error: Tensor, dy: Tensor) -> Tensor:
    """Returns [H]: what it costs to move each head's output [1, T, H, P] by `error`."""
    return (error.double().square().mean(-1) * dy.square().sum(-1)).sum((0, 1))


def _trace(moments: Tensor) -> Tensor:
    return moments.diagonal(dim1=-2, dim2=-1).sum(-1).double()[..., None, None] + TINY
