"""The delta rule's backward kernel: the surrogate gradient, over the carries that the forward really saw.

A span's carries are recomputed from the block saved at its start, and from the errors that the forward kept. One
thread takes all the heads that share a key, in order, so the thread count changes no bit.

With S the carry, D the gradient to the next carry and a the decay, a token going back computes

    du = D write + dy overlap      dv = beta du      dM = D + dy query^T - dv erase^T      D = dM a

The other gradients are sums over the head's channels. `sums` gathers them for each token of a span: N numbers each
of S^T dy, S^T dv, D^T u and the column sums of dM * S, then 16 lanes each of du * error and dy * u.
"""

from numba import prange

from recall.kernels.blocks import SCALE_ROWS, SPAN, Layout, Place, Shape, copy_block, noise_of
from recall.kernels.delta.cpu_steps import round_block, write_block
from recall.kernels.lanes import (
    Lanes,
    W,
    half_totals,
    halves,
    load,
    multiply_add,
    prefetch,
    splat,
    splat_at,
    store,
    total,
)
from recall.kernels.launch import Array, aligned_zeros, inner, signed, threaded

Kept = tuple[Array, Array, Array, Array, Array, Array, Array, Array]  # errors, decay, beta, 3 keys, overlap, noise


@inner
def _add(array: Array, at: int, value: Lanes) -> None:
    store(array, at, load(array, at) + value)


@inner
def _reverse_block(
    kept: Kept,
    dy: Array,
    dv: Array,
    room: tuple[Array, Array, Array, Array, Array],
    shape: Shape,
    layout: Layout,
    place: Place,
    start: int,
    stride: int,
) -> None:
    """Takes one block back through the span that begins at token `start`."""
    errors, decay, beta, write, erase, query, overlap, noise = kept
    h, dcarry, carries, products, sums = room
    _, T, H, P, G, N = shape
    live = layout[2]
    b, head, p = place
    group, end = head // (H // G), min(start + SPAN, T)
    for t in range(start, end):
        row, shared, slot = (b * T + t) * H + head, (b * T + t) * G + group, (t - start) * live * W
        prefetch(errors, (row + H) * P + p)
        prefetch(dy, row * P + p)
        round_block(h, layout, noise, noise_of(noise, shape, layout, place, max(t - 1, 0)), carries, slot)
        u = splat_at(beta, row) * load(errors, row * P + p)
        write_block(h, layout, carries, slot, (decay, row * N if stride else row, stride), u, write, shared * N)
    through = splat(0)  # D times the write key; each token's pass works it out for the token before
    for n in range(live):
        through = multiply_add(load(dcarry, n * W), splat_at(write, ((b * T + end - 1) * G + group) * N + n), through)
    for t in range(end - 1, start - 1, -1):
        row, shared, slot = (b * T + t) * H + head, (b * T + t) * G + group, (t - start) * live * W
        factors, keys, earlier = row * N if stride else row, shared * N, (shared - G * (t > 0)) * N
        error, dout = load(errors, row * P + p), load(dy, row * P + p)
        u, du = splat_at(beta, row) * error, multiply_add(dout, splat_at(overlap, shared), through)
        store(dv, row * P + p, splat_at(beta, row) * du)
        minus_dv, through = splat(0) - splat_at(beta, row) * du, splat(0)
        for n in range(live):
            carry, dnext = load(carries, slot + n * W), load(dcarry, n * W)
            dfaded = multiply_add(dout, splat_at(query, keys + n), dnext)
            dfaded = multiply_add(minus_dv, splat_at(erase, keys + n), dfaded)
            store(products, n * W, halves(carry * dout, carry * minus_dv))
            store(products, (N + n) * W, halves(dnext * u, dfaded * carry))
            dnext = dfaded * splat_at(decay, factors + stride * n)
            store(dcarry, n * W, dnext)
            through = multiply_add(dnext, splat_at(write, earlier + n), through)
        at = (t - start) * (4 * N + 2 * W)
        for pair in range(2):
            for n in range(0, live, W):
                first, second = half_totals(products, (pair * N + n) * W)
                _add(sums, at + 2 * pair * N + n, first)
                _add(sums, at + (2 * pair + 1) * N + n, second)
        _add(sums, at + 4 * N, du * error)
        _add(sums, at + 4 * N + W, dout * u)


@inner
def _finish_token(
    kept: Kept,
    gradients: tuple[Array, Array, Array, Array, Array],
    sums: Array,
    at: int,
    token: tuple[int, int, int, int],
) -> None:
    """Turns one token's `sums`, over all the channels of a head, into gradients."""
    _, decay, _, write, _, query, _, _ = kept
    ddecay, dbeta, dwrite, derase, dquery = gradients
    row, shared, N, stride = token
    dbeta[row] = total(load(sums, at + 4 * N))
    direct, da = splat(total(load(sums, at + 4 * N + W))), splat(0)
    for n in range(0, N, W):
        key, a = shared * N + n, load(decay, row * N + n) if stride else splat_at(decay, row)
        _add(dquery, key, a * load(sums, at + n) + direct * load(write, key))
        _add(derase, key, a * load(sums, at + N + n))
        _add(dwrite, key, load(sums, at + 2 * N + n) + direct * load(query, key))
        da = da + load(sums, at + 3 * N + n)
        if stride:
            store(ddecay, row * N + n, load(sums, at + 3 * N + n))
    if not stride:
        ddecay[row] = total(da)


@threaded
def backward(
    errors: Array,
    decay: Array,
    beta: Array,
    write: Array,
    erase: Array,
    query: Array,
    overlap: Array,
    noise: Array,
    saved: Array,
    dy: Array,
    dlink: Array,
    dv: Array,
    ddecay: Array,
    dbeta: Array,
    dwrite: Array,
    derase: Array,
    dquery: Array,
    shape: Shape,
    layout: Layout,
    stride: int,
) -> None:
    """Fills dv, ddecay and dbeta, and adds to the keys' gradients.

    `dlink` [batch, H, P / 16, live, 16] comes in as the gradient to the last carry, and leaves as that to the first.
    """
    batch, T, H, P, G, N = shape
    kind, int8, live, stored_scale = layout
    spans, size, width = (T + SPAN - 1) // SPAN, (live + SCALE_ROWS) * W, 4 * N + 2 * W
    for item in prange(batch * G):
        b, group = signed(item) // G, signed(item) % G
        kept = (errors, decay, beta, write, erase, query, overlap, noise)
        sizes, options = (batch, T, H, P, G, N), (kind, int8, live, stored_scale)
        h, carries = aligned_zeros(size), aligned_zeros(SPAN * live * W)
        products, sums = aligned_zeros(2 * N * W), aligned_zeros(SPAN * width)
        for head in range(group * (H // G), (group + 1) * (H // G)):
            for span in range(spans - 1, -1, -1):
                start = span * SPAN
                for at in range(0, SPAN * width, W):
                    store(sums, at, splat(0))
                for p in range(0, P, W):
                    block = ((b * H + head) * P + p) // W
                    copy_block(saved, (block * spans + span) * size, h, 0, size)
                    room = (h, dlink[block * live * W :], carries, products, sums)
                    _reverse_block(kept, dy, dv, room, sizes, options, (b, head, p), start, stride)
                for t in range(start, min(start + SPAN, T)):
                    token = ((b * T + t) * H + head, (b * T + t) * G + group, N, stride)
                    _finish_token(kept, (ddecay, dbeta, dwrite, derase, dquery), sums, (t - start) * width, token)
