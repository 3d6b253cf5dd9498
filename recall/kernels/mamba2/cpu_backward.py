"""Mamba-2's backward kernel: the surrogate gradient, over the carries that the forward really saw.

Each span's carries are recomputed from the block saved at its start. The heads of a group share B and C,
so each team of heads sums into its own buffer and the buffers are added in order afterwards. Teams depend
on the shape alone, which makes the result independent of the thread count.
"""

from numba import prange

from recall.kernels.blocks import copy_block, round_update
from recall.kernels.lanes import W, load, multiply_add, row_totals, splat, splat_at, store, total
from recall.kernels.launch import Array, aligned_zeros, inner, signed, threaded
from recall.kernels.layout import SPAN, Layout, Place, Shape, layout_of
from recall.kernels.mamba2.cpu_forward import Inputs, advance


@inner
def _reverse_block(
    inputs: Inputs,
    saved: Array,
    room: tuple[Array, Array, Array, Array, Array],
    gradients: tuple[Array, Array, Array, Array],
    sums: tuple[Array, Array, Array],
    shape: Shape,
    layout: Layout,
    place: Place,
    team: int,
    phase: int,
) -> None:
    u, decay, B, C, passing, _ = inputs
    dy, du, ddecay, direct = gradients
    team_B, team_C, team_direct = sums
    _, T, H, P, G, N = shape
    live, size = layout.live, layout.size
    b, head, p = place
    block, group = ((b * H + head) * P + p) // W, head // (H // G)
    spans, padded, width = (T + SPAN - 1) // SPAN, (live + W - 1) // W * W, (layout.widest + W - 1) // W * W
    h, carries, dcarry, for_B, for_C = room
    for n in range(live):
        store(dcarry, n * W, splat(0))
    for span in range(spans - 1, -1, -1):
        start, end = span * SPAN, min((span + 1) * SPAN, T)
        copy_block(saved, (block * spans + span) * size, h, 0, size)
        advance(h, inputs, shape, layout, place, (start, end, phase), None, carries)
        for t in range(end - 1, start - 1, -1):
            row, shared, slot = (b * T + t) * H + head, (b * T + t) * G + group, (t - start) * live
            x, a, dout = round_update(load(u, row * P + p), layout), splat_at(decay, row), load(dy, row * P + p)
            dx, da, dout_a = dout * splat_at(passing, shared * layout.cuts + layout.cut), splat(0), dout * a
            for n in range(live):
                carry = load(carries, (slot + n) * W)
                dh = multiply_add(dout, splat_at(C, shared * N + n), load(dcarry, n * W))
                dx = multiply_add(dh, splat_at(B, shared * N + n), dx)
                da = multiply_add(dh, carry, da)
                store(for_B, n * W, dh * x)
                store(for_C, n * W, dout_a * carry)
                store(dcarry, n * W, dh * a)
            for n in range(0, padded, W):
                at = (team * T + t) * width + n
                store(team_B, at, load(team_B, at) + row_totals(for_B, n * W))
                store(team_C, at, load(team_C, at) + row_totals(for_C, n * W))
            store(du, row * P + p, dx)
            ddecay[(b * H + head) * T + t] += total(da)
            own = total(dout * x)
            team_direct[team * T + t] += own
            if direct.size:
                direct[(b * H + head) * T + t] += own


@threaded
def backward(
    u: Array,
    decay: Array,
    B: Array,
    C: Array,
    passing: Array,
    noise: Array,
    saved: Array,
    phases: Array,
    dy: Array,
    du: Array,
    ddecay: Array,
    direct: Array,
    team_B: Array,
    team_C: Array,
    team_direct: Array,
    table: Array,
    shape: Shape,
    team_size: int,
) -> None:
    """Fills du and adds to ddecay [batch, H, T] and to the teams' sums [teams, T, ...].

    Unless it is empty, `direct` [batch, H, T] gets each head's own sum of dy * u.
    """
    batch, T, H, P, G, N = shape
    for item in prange(batch * H // team_size):
        team = signed(item)
        for head in range(team * team_size, (team + 1) * team_size):
            layout = layout_of(table, head % H)
            size, padded = layout.live * W, (layout.live + W - 1) // W * W * W
            h, carries, dcarry = aligned_zeros(layout.size), aligned_zeros(SPAN * size), aligned_zeros(size)
            for_B, for_C = aligned_zeros(padded), aligned_zeros(padded)
            for p in range(0, P, W):
                _reverse_block(
                    (u, decay, B, C, passing, noise),
                    saved,
                    (h, carries, dcarry, for_B, for_C),
                    (dy, du, ddecay, direct),
                    (team_B, team_C, team_direct),
                    (batch, T, H, P, G, N),
                    layout,
                    (head // H, head % H, p),
                    team,
                    phases[head // H] if phases.size else 0,
                )
