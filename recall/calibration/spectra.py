"""How large each head's state is in each coordinate of a basis, and how much an error there costs.

Rounding at a token adds noise in proportion to the state, and that noise costs in proportion to the square of the
gradient to the state. So the state's second moment weights each token by the size of that gradient, and the
gradient's by the size of the state. Both are estimated from sums of rows with random signs, as in `moments`.
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from recall.calibration.reading import Piece, scored, summed_by_layer
from recall.calibration.signs import Signs
from recall.state.tables import in_basis

TINY = torch.finfo(torch.float64).tiny ** 0.25


class Spectrum(NamedTuple):
    """One layer's heads, coordinate by coordinate in a basis. Each field is [H, N]."""

    size: Tensor  # the state's mean square, relative to that of the head's other coordinates
    worth: Tensor  # the damage of noise as large as `size` = 1, added at every token
    loss: Tensor  # the damage of dropping the coordinate


def spectral_sums(pieces: Iterable[Piece], signs: Signs, tables: Tensor) -> Tensor:
    """Returns [layers, 3, H, N]: what a passage adds to each field of the spectra, in the basis that `tables` hold."""

    def sums(piece: Piece, dy: Tensor) -> Tensor:
        heads = piece.trace.by_head()
        basis = tables[piece.layer]
        state = in_basis(heads.state_rows(signs.like(dy), piece.start), basis, written=True).square_()
        gradient = in_basis(heads.gradient_rows(dy, signs.like), basis, written=False).square_()
        read = in_basis(piece.trace.C[0].transpose(0, 1), basis, written=False).square_()
        size = _over_tokens(state, gradient.sum(-1))
        worth = _over_tokens(gradient, state.sum(-1))
        state.unflatten(0, (len(read), -1)).mul_(read[:, None])
        loss = _over_tokens(state, dy[0].square().sum(-1).T)
        return torch.stack([size, worth, loss]) / dy.shape[3]

    return summed_by_layer((piece.layer, sums(piece, dy)) for piece, dy in scored(pieces))


def _over_tokens(x: Tensor, weights: Tensor) -> Tensor:
    """Returns the FP64 sum of x [H, T, N] with `weights` [H, T], which are scaled so that no product underflows."""
    largest = weights.amax(1, keepdim=True).clamp_min(torch.finfo(weights.dtype).tiny)
    return ((weights / largest)[:, None] @ x)[:, 0].double() * largest


def head_spectra(sums: Tensor) -> list[Spectrum]:
    """Returns each layer's spectrum, from the `spectral_sums` of all passages."""
    return [Spectrum(size / (size.sum(1, keepdim=True) + TINY), worth, loss) for size, worth, loss in sums]


def damage(error: Tensor, dy: Tensor) -> Tensor:
    """Returns [H]: what it costs to move each head's output [1, T, H, P] by `error`.

    That is |error|^2 |dy|^2 / P: the mean squared change of the objective, had the error pointed in a random direction.
    Its true direction would hide the loss of a whole head, because the norm that follows makes `dy` orthogonal to the
    output.
    """
    return damage_given(error, dy.square().sum(-1))


def damage_given(error: Tensor, worth: Tensor) -> Tensor:
    """Is `damage`, given |dy|^2 as `worth` [1, T, H]."""
    return (torch.linalg.vector_norm(error, dim=-1).double().square() * worth).sum((0, 1)) / error.shape[-1]
