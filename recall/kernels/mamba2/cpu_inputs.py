"""The inputs of Mamba-2's scan from its convolution's output, in one kernel each way and in Recall's own order of sums.

Decoding runs `fill_inputs` too, which gives it the bits of training.
"""

from typing import Any

import torch
from numba import prange
from numba import uint64 as unsigned  # an index that needs no test for a negative value
from torch import Tensor
from torch.autograd.function import once_differentiable

from recall.kernels.cpu.activation import exp, sigmoid, softplus
from recall.kernels.cpu.lanes import W, larger, load, multiply_add, smaller, splat, splat_at, store, total
from recall.kernels.cpu.launch import Array, inner, launch, signed, threaded, untraced

Sizes = tuple[int, int, int, int]  # H, P, G, N
Constants = tuple[Array, Array, Array, Array, Array]  # dt's bias, A, D, dt's two limits, and the order of B and C
Outputs = tuple[Array, Array, Array, Array, Array]  # u, the decay, B, C, and D times x

_RAW, _STEP, _DECAY = range(3)  # the parts of a token's room


def new_room(tokens: int, H: int) -> Tensor:
    """Returns room for each token's biased dt, its time step and its decay, in whole lanes."""
    return torch.zeros(tokens, 3, H + -H % W)


@inner
def _in_room(row: int, part: int, H: int) -> int:
    return (3 * row + part) * ((H + W - 1) // W * W)


@inner
def fill_inputs(
    row: int, given: tuple[Array, int, Array, int], constants: Constants, room: Array, outputs: Outputs, sizes: Sizes
) -> None:
    """Fills the outputs of one token. `given` holds xBC and dt, each with where that token's starts."""
    xBC, x, dt, dt_at = given
    bias, A, D, limits, order = constants
    u, decay, B, C, skip = outputs
    H, P, G, N = sizes
    raw, steps, decays = _in_room(row, _RAW, H), _in_room(row, _STEP, H), _in_room(row, _DECAY, H)
    for head in range(H):
        room[raw + head] = dt[dt_at + head] + bias[head]
        room[decays + head] = A[head]
    for head in range(0, H, W):
        step = smaller(splat_at(limits, 1), larger(splat_at(limits, 0), softplus(load(room, raw + head))))
        store(room, steps + head, step)
        store(room, decays + head, exp(step * load(room, decays + head)))
    for i in range(G * N):
        B[unsigned(row * G * N + i)] = xBC[unsigned(x + H * P + order[i])]
        C[unsigned(row * G * N + i)] = xBC[unsigned(x + H * P + G * N + order[i])]
    for head in range(H):
        decay[row * H + head] = room[decays + head]
        for p in range(head * P, (head + 1) * P, W):
            store(u, row * H * P + p, splat_at(room, steps + head) * load(xBC, x + p))
            store(skip, row * H * P + p, splat_at(D, head) * load(xBC, x + p))


@threaded
def _forward(
    xBC: Array,
    dt: Array,
    bias: Array,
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
    H, P, G, N = sizes
    for item in prange(dt.size // H):
        row = signed(item)
        given = (xBC, row * (H * P + 2 * G * N), dt, row * H)
        fill_inputs(row, given, (bias, A, D, limits, order), room, (u, decay, B, C, skip), (H, P, G, N))


@threaded
def _backward(
    xBC: Array,
    A: Array,
    D: Array,
    limits: Array,
    order: Array,
    room: Array,
    du: Array,
    ddecay: Array,
    dB: Array,
    dC: Array,
    dskip: Array,
    dxBC: Array,
    ddt: Array,
    sizes: Sizes,
) -> None:
    """`ddt` has whole lanes for each token."""
    H, P, G, N = sizes
    lanes = (H + W - 1) // W * W
    for item in prange(ddecay.size // H):
        row = signed(item)
        x = row * (H * P + 2 * G * N)
        raw, steps, decays = _in_room(row, _RAW, H), _in_room(row, _STEP, H), _in_room(row, _DECAY, H)
        for head in range(H):
            along = splat(0)
            for p in range(head * P, (head + 1) * P, W):
                given = load(du, row * H * P + p)
                skipped = splat_at(D, head) * load(dskip, row * H * P + p)
                store(dxBC, x + p, multiply_add(splat_at(room, steps + head), given, skipped))
                along = multiply_add(given, load(xBC, x + p), along)
            if limits[0] < room[steps + head] < limits[1]:
                ddt[row * lanes + head] = total(along) + ddecay[row * H + head] * room[decays + head] * A[head]
        for i in range(G * N):
            dxBC[unsigned(x + H * P + order[i])] = dB[unsigned(row * G * N + i)]
            dxBC[unsigned(x + H * P + G * N + order[i])] = dC[unsigned(row * G * N + i)]
        for head in range(0, H, W):
            store(ddt, row * lanes + head, load(ddt, row * lanes + head) * sigmoid(load(room, raw + head)))


class _Inputs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sizes: Sizes, xBC: Tensor, dt: Tensor, *constants: Tensor) -> tuple[Tensor, ...]:
        H, P, G, N = ctx.sizes = sizes
        room = new_room(dt.numel() // H, H)
        outputs = [xBC.new_empty(*dt.shape[:2], *shape) for shape in ((H, P), (H,), (G, N), (G, N), (H, P))]
        launch(_forward, xBC, dt, *constants, room, *outputs, sizes)
        ctx.save_for_backward(xBC, *constants[1:], room)
        return tuple(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *given: Tensor) -> tuple[Tensor | None, ...]:
        xBC, *_, room = kept = ctx.saved_tensors
        H, P, _, _ = ctx.sizes
        _, ddecay, _, _, dskip = given
        dxBC = torch.empty_like(xBC)
        ddt = xBC.new_zeros(*xBC.shape[:2], room.shape[2])
        launch(_backward, *kept, *(x.contiguous() for x in given), dxBC, ddt, ctx.sizes)
        ddt = ddt[..., :H]
        for_bias, for_A, for_D = ctx.needs_input_grad[3:6]
        dbias = ddt.sum((0, 1)) if for_bias else None
        dA = (ddecay.flatten(0, 1) * room[:, _DECAY, :H] * room[:, _STEP, :H]).sum(0) if for_A else None
        dD = (dskip * xBC[..., : H * P].unflatten(2, (H, P))).sum((0, 1, 3)) if for_D else None
        return None, dxBC, ddt, dbias, dA, dD, None, None


@untraced
def scan_inputs(xBC: Tensor, dt: Tensor, constants: tuple[Tensor, ...], sizes: Sizes) -> tuple[Tensor, ...]:
    """Returns the `Outputs` of contiguous xBC [batch, T, channels] and dt [batch, T, H], given the `Constants`.

    The order is a permutation of all groups' coordinates together.
    """
    return _Inputs.apply(sizes, xBC, dt, *constants)
