"""Tables: per layer and group, what fills the tiers.

They are permutations [layers, G, N] of the coordinates, or a basis in FP16, whose form depends on the recurrence:

    mamba2      [layers, G, 2, N, N]  the matrix that B is multiplied by, and its inverse transposed, for C
    delta       [layers, G, 1, N, N]  a rotation, of both the keys and the queries
    delta, kda  [layers, G, 2, N]     a permutation, and a scale for each coordinate in its new place

The delta rule reads its own state back. Once coordinates of a general basis are dropped, that loop can amplify the
state at every token. A rotation or a scaled permutation cannot, and only under the latter does KDA's decay stay a
vector. Rounding still can, unless the scales are all 1, as calibration makes them. Stored exports may hold others.
"""

from typing import Literal

import torch
from torch import Tensor

from recall.errors import InputError

Rule = Literal["mamba2", "delta", "kda"]  # the recurrences; "delta" is the gated delta rule

_ROTATION_TOLERANCE = 0.002  # twice what FP16 entries can cost a product of two rows
_INVERSE_TOLERANCE = 0.05  # FP16 entries of a basis at the largest condition number allowed stay within it


def narrowed(tables: Tensor) -> Tensor:
    return tables.to(torch.uint8 if tables.shape[-1] <= 256 else torch.int32).contiguous()


def identity_tables(shape: tuple[int, int, int]) -> Tensor:
    return narrowed(torch.arange(shape[-1]).expand(shape))


def basis_shape(shape: tuple[int, int, int], rule: Rule, rotated: bool = False) -> tuple[int, ...]:
    """Returns the shape of a basis for a model whose permutations have `shape`. Only "delta" can be `rotated`."""
    layers, G, N = shape
    if rule == "mamba2":
        return (layers, G, 2, N, N)
    return (layers, G, 1, N, N) if rotated and rule == "delta" else (layers, G, 2, N)


def in_basis(rows: Tensor, basis: Tensor, written: bool) -> Tensor:
    """Returns vectors [H, T, N] in one layer's basis. They are either `written` to the state, or read it."""
    groups = rows.unflatten(0, (len(basis), -1))
    if basis.ndim == 4:
        return (groups @ basis[:, None, 0 if written else -1].to(rows.dtype).mT).flatten(0, 1)
    order, scales = basis[:, :, None, None].unbind(1)
    permuted = groups.gather(3, order.long().expand_as(groups))
    factors = scales.to(rows.dtype) ** (1 if written else -1)
    return (permuted * factors).flatten(0, 1)


def table_name(tables: Tensor) -> str:
    return "basis" if tables.is_floating_point() else "permutations"


def checked_tables(tables: object, shape: tuple[int, int, int], source: str, rule: Rule = "mamba2") -> Tensor:
    """Returns tables read from `source`, once they are found to suit the model and to be stable under its rule."""
    wanted = basis_shape(shape, rule, rotated=isinstance(tables, Tensor) and tables.ndim == 5)
    if isinstance(tables, Tensor) and tables.dtype == torch.float16 and tables.shape == wanted:
        for layer in tables:
            _require_basis(layer.float(), rule, source)
        return tables
    if not isinstance(tables, Tensor) or list(tables.shape) != list(shape) or tables.is_floating_point():
        raise InputError(
            f"{source}: the tables must be integers of shape {list(shape)}, or an FP16 basis of shape {list(wanted)}"
        )
    _require_permutations(tables.long(), source)
    return narrowed(tables)


def _require_basis(layer: Tensor, rule: Rule, source: str) -> None:
    if rule == "mamba2":
        _require_inverses(layer[:, 0], layer[:, 1], source)
    elif layer.ndim == 4:
        _require_rotations(layer[:, 0], source)
    else:
        _require_scaled_permutations(layer[:, 0], layer[:, 1], source)


def _require_rotations(matrices: Tensor, source: str) -> None:
    if not (matrices @ matrices.mT - torch.eye(matrices.shape[-1])).abs().max() <= _ROTATION_TOLERANCE:
        raise InputError(f"{source}: the basis for the delta rule is not a rotation")


def _require_permutations(orders: Tensor, source: str) -> None:
    if not (orders.sort().values == torch.arange(orders.shape[-1])).all():
        raise InputError(f"{source}: a table is not a permutation of the {orders.shape[-1]} coordinates")


def _require_inverses(forward: Tensor, backward: Tensor, source: str) -> None:
    if not (backward.mT @ forward - torch.eye(forward.shape[-1])).abs().max() <= _INVERSE_TOLERANCE:
        raise InputError(f"{source}: the basis for C is not the inverse of the one for B")


def _require_scaled_permutations(orders: Tensor, scales: Tensor, source: str) -> None:
    _require_permutations(orders, source)
    if not (scales.isfinite() & (scales > 0)).all():
        raise InputError(f"{source}: the scales of the basis must be positive and finite")
