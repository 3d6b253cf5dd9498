"""The codes of a row as one stream of bits.

Each code is in two's complement, and follows the one before it from the lowest bit of a byte upwards. A head's stream
is padded with zeros to a whole byte, and the next head's follows it. Every channel has a stream of its own.
"""

from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from recall.state.heads import FLOAT_WIDTH, Heads


@lru_cache(maxsize=1024)
def _places(heads: Heads) -> tuple[list[int], list[int], int]:
    """Returns the first bit and the width of every code, and the bytes of all heads."""
    starts, widths, bit = list[int](), list[int](), 0
    for head in heads:
        for count, width in head:
            if width < FLOAT_WIDTH:
                starts += range(bit, bit + count * width, width)
                widths += [width] * count
                bit += count * width
        bit += -bit % 8
    return starts, widths, bit // 8


def _tables(heads: Heads, device: torch.device) -> tuple[Tensor, Tensor, Tensor, int]:
    """Returns each code's first byte, its shift in that byte and its width, and the bytes of all heads."""
    *lists, size = _places(heads)
    starts, widths = (torch.tensor(x, dtype=torch.int32, device=device) for x in lists)
    return starts // 8, starts[:, None] % 8, widths[:, None], size


def pack_codes(codes: Tensor, heads: Heads) -> Tensor:
    """Takes the codes of all heads [batch, codes, P] to bytes [batch, bytes, P]."""
    first, shifts, widths, size = _tables(heads, codes.device)
    bits = (codes.int() & (1 << widths) - 1) << shifts  # a code lies in two bytes at most
    stream = bits.new_zeros(len(codes), size + 1, codes.shape[2])
    stream.index_add_(1, first, bits & 0xFF).index_add_(1, first + 1, bits >> 8)
    return stream[:, :size].to(torch.uint8)


def unpack_codes(stream: Tensor, heads: Heads) -> Tensor:
    """Undoes `pack_codes`, and returns `int32`."""
    first, shifts, widths, _ = _tables(heads, stream.device)
    padded = F.pad(stream.int(), (0, 0, 0, 1))
    bits = (padded[:, first] | padded[:, first + 1] << 8) >> shifts
    half = 1 << widths - 1
    return (bits + half & 2 * half - 1) - half
