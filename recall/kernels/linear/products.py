"""Recall's own matrix product on the CPU, whose order of sums depends on nothing but the length of a row.

An output is summed in 16 lanes along K, and the lanes are then added by one fixed tree. So the number of rows, the
threads, the tile and the type that the weight is stored in change no bit. The weight is read where it lies, as
[outputs, K], and 16-bit weights are widened in registers.
"""

from numba import prange

from recall.kernels.cpu.lanes import W
from recall.kernels.cpu.launch import Array, Kernel, cpu_features, inner, signed, threaded
from recall.kernels.linear.product_tiles import tile

WIDE = "+avx512f" in cpu_features()  # it has 32 registers of 16 lanes, and other machines have room for 8
_BLOCK = (96 if WIDE else 64) * 1024  # elements of x that stay in the second-level cache while the weight passes by
_AHEAD = 512  # bytes between what a single stripe reads and what it asks for


def _streamed(rows: int, columns: int) -> Kernel:
    """Returns what fills one thread's share of the columns for few rows, when the time goes into reading the weight.

    Each column of a tile runs through its own stretch of the weight, because a core fetches more from several places
    than from one. The stretches overlap by what is left over, and so does a last stripe with the one before it.
    """
    fill = tile(rows, columns, columns)

    def share(x: Array, weight: Array, out: Array, K: int, part: int, parts: int) -> None:
        M = x.size // K
        N = weight.size // K
        gap = N // columns
        count = N - gap * (columns - 1)
        stripes = (M + rows - 1) // rows
        step = (W + stripes - 1) // stripes  # the stripes ask for the next tile between them
        for n in range(count * part // parts, count * (part + 1) // parts):
            ahead = K if stripes > 1 else _AHEAD // weight.itemsize
            for stripe in range(stripes):
                fill(x, weight, out, (min(stripe * rows, M - rows), n, gap, N, K), (ahead, step))
                ahead += step * (K // W)

    return inner(share)


def _blocked(rows: int, columns: int) -> Kernel:
    """Returns the same for many rows. A last tile moves back to overlap the one before it."""
    fill = tile(rows, columns, 1)

    def share(x: Array, weight: Array, out: Array, K: int, part: int, parts: int) -> None:
        M = x.size // K
        N = weight.size // K
        tiles = (N + columns - 1) // columns
        stripes = (M + rows - 1) // rows
        blocks = (M * K + _BLOCK - 1) // _BLOCK
        for block in range(blocks):
            first = stripes * block // blocks
            last = stripes * (block + 1) // blocks
            step = columns * W // max(last - first, 1)
            for index in range(tiles * part // parts, tiles * (part + 1) // parts):
                ahead = columns * K
                for stripe in range(first, last):
                    place = (min(stripe * rows, M - rows), min(index * columns, N - columns), 1, N, K)
                    fill(x, weight, out, place, (ahead, step))
                    ahead += step * (K // W)

    return inner(share)


_single = _streamed(1, 1)
_one_row = _streamed(1, 4)
_two_rows = _streamed(2, 4 if WIDE else 3)
_four_rows = _streamed(4, 4) if WIDE else _two_rows
_eight_rows = _streamed(8, 3) if WIDE else _two_rows
_many_rows = _blocked(4, 6) if WIDE else _blocked(2, 3)


@threaded
def multiply(x: Array, weight: Array, out: Array, K: int, parts: int) -> None:
    """Fills out [M, N] with x [M, K] times the transpose of weight [N, K]. K is a multiple of 16."""
    M = x.size // K
    for item in prange(parts):
        part = signed(item)
        if weight.size < 6 * K:
            _single(x, weight, out, K, part, parts)
        elif M == 1:
            _one_row(x, weight, out, K, part, parts)
        elif M < 4:
            _two_rows(x, weight, out, K, part, parts)
        elif M <= 24 and M % 8 == 0:
            _eight_rows(x, weight, out, K, part, parts)
        elif M <= 24:
            _four_rows(x, weight, out, K, part, parts)
        else:
            _many_rows(x, weight, out, K, part, parts)
