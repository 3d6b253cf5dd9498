"""Tables: per layer and group, what fills the tiers.

They are permutations [layers, G, N] of the coordinates, or an FP16 basis [layers, G, 2, N, N]: the matrix that
B is multiplied by, and its inverse transposed, for C.
"""

import torch
from torch import Tensor

from recall.errors import InputError

_INVERSE_TOLERANCE = 0.05  # FP16 entries of a basis at the largest condition number allowed stay within it


def narrowed(tables: Tensor) -> Tensor:
    return tables.to(torch.uint8 if tables.shape[-1] <= 256 else torch.int32).contiguous()


def identity_tables(shape: tuple[int, int, int]) -> Tensor:
    return narrowed(torch.arange(shape[-1]).expand(shape))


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
    return narrowed(tables)
