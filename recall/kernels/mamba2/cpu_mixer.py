"""What a Mamba-2 layer does for one token around its two projections and its scan, fused for decoding.

Each kernel gives the bits of the operations that training runs one by one: those of `linear.ordered`, the
convolution and the norm. An empty array stands for a part that the layer does not have.
"""

from numba import prange

from recall.kernels.cpu.activation import sigmoid
from recall.kernels.cpu.lanes import W, load, multiply_add, splat, splat_at, store, through_fp16, total
from recall.kernels.cpu.launch import Array, inner, signed, threaded
from recall.kernels.linear.norm import norm_group
from recall.kernels.linear.ordered import adapt_token
from recall.kernels.mamba2.cpu_inputs import Sizes, fill_inputs


@inner
def _dot(a: Array, a_at: int, b: Array, b_at: int, count: int) -> float:
    """Sums in the order of `linear.products`."""
    sums = splat(0)
    for k in range(0, count, W):
        sums = multiply_add(load(a, a_at + k), load(b, b_at + k), sums)
    return total(sums)


@threaded
def add_and_norm(residual: Array, change: Array, bias: Array, weight: Array, out: Array, eps: float) -> None:
    """Adds the last layer's output projection and its bias to the residual stream, and norms the stream."""
    width = weight.size
    no_gate = weight[:0]
    for item in prange(residual.size // width):
        first = signed(item) * width
        for i in range(0, width if change.size else 0, W):
            added = load(change, first + i) + load(bias, i) if bias.size else load(change, first + i)
            store(residual, first + i, load(residual, first + i) + added)
        norm_group(residual, no_gate, weight, out, (first, 0, width), eps)


@inner
def _convolve(x: Array, at: int, history: Array, weight: Array, bias: Array, b: int) -> None:
    """Replaces a sequence's inputs at `at` by their activations, and moves them into its history."""
    channels = bias.size
    taps = weight.size // bias.size
    for c in range(0, channels, W):
        z = load(bias, c)
        newest = load(x, at + c)
        for tap in range(taps):
            slot = (b * taps + tap) * channels + c
            if tap + 1 < taps:
                value = load(history, slot + channels)
            else:
                value = through_fp16(newest) if history.itemsize == 2 else newest
            store(history, slot, value)
            z = multiply_add(load(weight, tap * channels + c), value, z)
        store(x, at + c, z * sigmoid(z))


@threaded
def before_scan(
    projected: Array,
    bias: Array,
    history: Array,
    conv_weight: Array,
    conv_bias: Array,
    basis: Array,
    dt_bias: Array,
    A: Array,
    D: Array,
    limits: Array,
    order: Array,
    room: Array,
    u: Array,
    decay: Array,
    B: Array,
    C: Array,
    skip: Array,
    sizes: Sizes,
) -> None:
    """Fills the scan's inputs from the input projection's z, xBC and dt. It leaves xBC convolved."""
    H, P, G, N = sizes
    width = 2 * H * P + 2 * G * N + H
    for item in prange(decay.size // H):
        b = signed(item)
        x = b * width + H * P
        for i in range(bias.size):
            projected[b * width + i] += bias[i]
        _convolve(projected, x, history, conv_weight, conv_bias, b)
        given = (projected, x, projected, (b + 1) * width - H)
        fill_inputs(b, given, (dt_bias, A, D, limits, order), room, (u, decay, B, C, skip), (H, P, G, N))
        for group in range(G if basis.size else 0):
            key = x + H * P + group * N
            to = (b * G + group) * N
            for n in range(N):
                B[to + n] = _dot(projected, key, basis, (2 * group * N + n) * N, N)
                C[to + n] = _dot(projected, key + G * N, basis, ((2 * group + 1) * N + n) * N, N)


@threaded
def after_scan(
    y: Array,
    skip: Array,
    projected: Array,
    v: Array,
    mix: Array,
    gains: Array,
    router: Array,
    router_bias: Array,
    weight: Array,
    out: Array,
    eps: float,
    sizes: Sizes,
) -> None:
    """Adds `skip` to the scan's output, applies the adapter, and fills `out` with the gated norm of that."""
    H, P, G, N = sizes
    width = 2 * H * P + 2 * G * N + H
    group_width = H * P // G
    for item in prange(y.size // (H * P)):
        b = signed(item)
        first = b * H * P
        read = y if mix.size else out
        for at in range(first, first + H * P, W):
            store(read, at, load(y, at) + load(skip, at))
        if mix.size:
            logit = splat(_dot(v, b * router.size, router, 0, router.size)) + splat_at(router_bias, 0)
            adapt_token(y, first, mix, gains, logit, out, P)
        for at in range(0, H * P, group_width):
            norm_group(out, projected, weight, out, (first + at, b * width + at, group_width), eps)
