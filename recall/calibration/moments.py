"""What the state's coordinates are worth to a model's predictions: the measurements that tables are made from.

A sum of the state's rows with random signs has their second moment as its expected square, and a trace gives such
sums without any state being formed. The same holds for the rows of the gradient to the state.
"""

from collections.abc import Iterable
from typing import NamedTuple, get_args

import torch
from torch import Tensor

from recall.calibration.passages import Kind
from recall.calibration.passes import Sums
from recall.calibration.reading import Piece, scored, summed_by_layer
from recall.calibration.signs import Signs
from recall.calibration.spectra import TINY, damage


class Moments(NamedTuple):
    """Second moments, each [layers, G, N, N]."""

    written: Tensor  # of the state's rows
    read: Tensor  # of the gradient to them


def readout_energies(pieces: Iterable[Piece], signs: Signs) -> Tensor:
    """Returns [layers, G, N]: the summed square of `carry * C`. Each passage counts by its weight in the gradient."""

    def energy(piece: Piece, dy: Tensor) -> Tensor:
        probe = signs.like(dy) * dy.square().mean().sqrt()
        return (piece.trace.state_rows(probe, piece.start).double() * piece.trace.C[0].transpose(0, 1)).square().sum(1)

    return summed_by_layer((piece.layer, energy(piece, dy)) for piece, dy in scored(pieces))


def gramians(pieces: Iterable[Piece], signs: Signs) -> Tensor:
    """Returns [layers, 2, G, N, N]: both `Moments`, in which all tokens count alike.

    A head's state counts by how much its output matters, and its gradient by how much it writes.
    """

    def products(piece: Piece, dy: Tensor) -> Tensor:
        rows = _probed_rows(piece, dy, signs)
        return rows.mT @ rows

    return summed_by_layer((piece.layer, products(piece, dy)) for piece, dy in scored(pieces))


def moment_sums(pieces: Iterable[Piece], signs: Signs) -> Sums:
    """Returns what a passage adds to the moments of its kind of text, and to the damage of losing each group.

    Each token of one moment counts by the size of the other, as the cost of rounding does. Within a kind of text all
    passages count alike, so that a few hard ones do not decide the basis.
    """
    shares: dict[int, Tensor] = {}
    stakes: dict[int, Tensor] = {}
    for piece, dy in scored(pieces):
        rows = _probed_rows(piece, dy, signs)
        products = (rows * rows.square().sum(-1, keepdim=True).flip(0)).mT @ rows
        shares[piece.layer] = shares.get(piece.layer, 0) + (products / _total_variance(products)).float()
        stakes[piece.layer] = stakes.get(piece.layer, 0) + damage(piece.trace.y, dy).view(rows.shape[1], -1).sum(1)
    return {f"{piece.kind}.{name}": torch.stack([*x.values()]) for name, x in (("shares", shares), ("stakes", stakes))}


def group_moments(sums: Sums) -> Moments:
    """Returns the moments, from the `moment_sums` of all passages. Each kind of text counts by its damage."""
    kinds = [kind for kind in get_args(Kind) if f"{kind}.shares" in sums]

    def weighted(kind: Kind, layer: int) -> Tensor:
        total = sums[f"{kind}.shares"][layer]
        return total / _total_variance(total) * sums[f"{kind}.stakes"][layer, :, None, None]

    count = len(sums[f"{kinds[0]}.shares"])
    layers = [torch.stack([weighted(kind, layer) for kind in kinds]).sum(0).float() for layer in range(count)]
    return Moments(*torch.stack(layers).unbind(1))


def _probed_rows(piece: Piece, dy: Tensor, signs: Signs) -> Tensor:
    """Returns [2, G, T, N]: a random sum of the state's rows at each token, and one of its gradient's."""

    def like(x: Tensor) -> Tensor:
        return signs.like(x) * x.square().mean((1, 3), keepdim=True).sqrt()

    state = piece.trace.state_rows(like(dy), piece.start)
    gradient = piece.trace.gradient_rows(dy, like)
    return torch.stack([state, gradient]).double()


def _total_variance(moments: Tensor) -> Tensor:
    return moments.diagonal(dim1=-2, dim2=-1).sum(-1).double()[..., None, None] + TINY
