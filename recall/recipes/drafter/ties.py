"""Two picks that differ only because sums were taken in another order, as they are for one token and for a block."""

from collections.abc import Sequence

import torch
from torch import Tensor

from recall.provenance.documents import Document

# How far rounding may move a logit, as a share of the largest one, by the type that a model computes in.
ROUNDING = {torch.float32: 2**-13, torch.float16: 2**-8, torch.bfloat16: 2**-5}


def shortfall(logits: Tensor, tokens: Sequence[int], dtype: torch.dtype) -> Document:
    """Returns how far the best of `tokens` is behind the best of all, and how far rounding could have put it."""
    gap = logits.max() - logits[list(tokens)].max()
    return {"gap": float(gap), "rounding": ROUNDING[dtype] * float(logits.abs().max())}


def is_tie(found: Document) -> bool:
    return bool(found["gap"] <= found["rounding"])
