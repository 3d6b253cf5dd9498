"""The delta rule's forward kernel. P and N are multiples of 16, and `stride` is that of `cpu_steps.Factors`.

The output is the decayed carry times the query, plus u times `overlap`, the product of the write key and the query.
That covers the dropped coordinates, and saves reading the block again after the write.
"""

from numba import prange

from recall.kernels.blocks import (
    FP32,
    SCALE_ROWS,
    SPAN,
    Layout,
    Place,
    Shape,
    copy_block,
    noise_of,
    pack,
    tier_of,
    unpack,
)
from recall.kernels.delta.cpu_steps import read_tier, round_block, write_block
from recall.kernels.lanes import W, load, prefetch, splat, splat_at, store, total
from recall.kernels.launch import Array, aligned_zeros, inner, signed, threaded

_AHEAD = 2  # tokens; a token's rows are too far apart for the processor to foresee


@inner
def _run_block(
    h: Array,
    inputs: tuple[Array, Array, Array, Array, Array, Array, Array, Array],
    outputs: tuple[Array, Array, Array],
    shape: Shape,
    layout: Layout,
    place: Place,
    stride: int,
) -> float:
    """Runs every token on one block. Returns NaN on overflow."""
    v, decay, beta, write, erase, query, overlap, noise = inputs
    y, errors, saved = outputs
    _, T, H, P, G, N = shape
    kind, _, live, _ = layout
    b, head, p = place
    block, group = ((b * H + head) * P + p) // W, head // (H // G)
    spans, size = (T + SPAN - 1) // SPAN, (live + SCALE_ROWS) * W
    terms, zero = aligned_zeros(size), splat(0)
    poison = zero
    for t in range(T):
        row, shared = (b * T + t) * H + head, (b * T + t) * G + group
        factors, at = (decay, row * N if stride else row, stride), row * P + p
        prefetch(v, at + _AHEAD * H * P)
        for n in range(0, live, W):
            prefetch(write, (shared + _AHEAD * G) * N + n)
            prefetch(erase, (shared + _AHEAD * G) * N + n)
            prefetch(query, (shared + _AHEAD * G) * N + n)
        if saved.size and t % SPAN == 0:
            copy_block(h, 0, saved, (block * spans + t // SPAN) * size, size)
        if kind != FP32:
            round_block(h, layout, noise, noise_of(noise, shape, layout, place, max(t - 1, 0)), h, 0)
        held, out = zero, zero
        for index in range(2):
            erased, read = read_tier((h, factors, erase, query, shared * N), tier_of(layout, index), terms)
            held, out = held + erased, out + read
        error = load(v, at) - held
        u = splat_at(beta, row) * error
        out = out + u * splat_at(overlap, shared)
        store(y, at, out)
        if errors.size:
            store(errors, at, error)
        poison = poison + out * zero + write_block(h, layout, h, 0, factors, u, write, shared * N) * zero
    return total(poison)


@threaded
def forward(
    v: Array,
    decay: Array,
    beta: Array,
    write: Array,
    erase: Array,
    query: Array,
    noise: Array,
    old8: Array,
    old4: Array,
    old_floats: Array,
    new8: Array,
    new4: Array,
    new_floats: Array,
    y: Array,
    overlap: Array,
    errors: Array,
    saved: Array,
    poison: Array,
    shape: Shape,
    layout: Layout,
    stride: int,
) -> None:
    """Fills the new state, y, `overlap` and `poison` (NaN on overflow).

    Unless they are empty it also fills `errors`, which is v less what the state held, and `saved`, for backward.
    """
    batch, T, H, P, G, N = shape
    kind, int8, live, stored_scale = layout
    blocks = P // W
    for shared in range(batch * T * G):
        products = splat(0)
        for n in range(shared * N, (shared + 1) * N, W):
            products = products + load(write, n) * load(query, n)
        overlap[shared] = total(products)
    for item in prange(batch * H * blocks):
        block = signed(item)
        head, p = block // blocks, block % blocks * W
        h = aligned_zeros((live + SCALE_ROWS) * W)
        # A parallel loop takes in no tuples, so they are made again here.
        sizes, options, place = (batch, T, H, P, G, N), (kind, int8, live, stored_scale), (head // H, head % H, p)
        unpack(h, (old8, old4, old_floats), options, head, P, p)
        inputs = (v, decay, beta, write, erase, query, overlap, noise)
        flag = _run_block(h, inputs, (y, errors, saved), sizes, options, place, stride)
        poison[block] = flag + pack(h, (new8, new4, new_floats), noise, sizes, options, place)
