"""What every back end shares: positions, noise, and the two phases of an exact prompt."""

from dataclasses import replace

import torch
from torch import Tensor

from recall.kernels.reference import Backend, Scanned
from recall.state.formats import FP32
from recall.state.noise import draw
from recall.state.packing import State, encode

Inputs = tuple[Tensor, Tensor, Tensor, Tensor]  # u, decay, B, C


def run(backend: Backend, inputs: Inputs, state: State) -> Scanned:
    if state.clock is None:
        return backend(*inputs, state, None)
    if not state.format.exact_prompt:
        return _rounded(backend, inputs, state, state.clock)
    # How many of these tokens are prompt; one more than all if the prompt goes on after them.
    cuts = (state.clock[:, 1] - state.clock[:, 0]).clamp(0, inputs[0].shape[1] + 1).tolist()
    if len(set(cuts)) == 1:
        return _from_prompt(backend, inputs, state, state.clock, cuts[0])
    parts = []
    for row, cut in enumerate(cuts):
        u, decay, B, C, int8, int4, floats, clock = (x[row, None] for x in (*inputs, *state.tensors, state.clock))
        alone = State(state.format, int8, int4, floats, clock, None if state.exact is None else state.exact[row, None])
        parts.append(_from_prompt(backend, (u, decay, B, C), alone, clock, cut))
    return _joined(parts)


def _rounded(backend: Backend, inputs: Inputs, state: State, clock: Tensor) -> Scanned:
    _, T, H, P = inputs[0].shape
    y, new, finite = backend(*inputs, state, draw(state.format, clock[:, 0], T, H, P) if state.format.noisy else None)
    return Scanned(y, replace(new, clock=clock).after(T), finite)


def _from_prompt(backend: Backend, inputs: Inputs, state: State, clock: Tensor, cut: int) -> Scanned:
    if not cut:
        return _rounded(backend, inputs, replace(state, exact=None), clock)
    (_, T, H, P), format = inputs[0].shape, state.format
    before, later = _tokens(inputs, slice(cut)), _tokens(inputs, slice(cut, None))
    start = State.zeros(FP32, state.shape, clock.device)
    start = start if state.exact is None else replace(start, floats=state.exact)
    y, exact, finite = backend(*before, start, None)
    if cut > T:
        return Scanned(y, replace(state, exact=exact.floats).after(T), finite)
    noise = draw(format, clock[:, 1] - 1, 1, H, P).at(0) if format.noisy else None
    state = replace(encode(exact.floats.transpose(2, 3), format, noise), clock=clock).after(cut)
    finite = finite & state.floats.isfinite().all()
    if cut == T:
        return Scanned(y, state, finite)
    assert state.clock is not None
    rest, state, still_finite = _rounded(backend, later, state, state.clock)
    if y.requires_grad:
        rest = rest - _bridge(before, later, start.floats, format.int8 + format.int4)
    return Scanned(torch.cat([y, rest], dim=1), state, finite & still_finite)


def _tokens(inputs: Inputs, span: slice) -> Inputs:
    u, decay, B, C = (x[:, span] for x in inputs)
    return u, decay, B, C


def _bridge(before: Inputs, later: Inputs, start: Tensor, live: int) -> Tensor:
    """Zeros whose gradient, subtracted, is the surrogate's through the carry at the prompt's end.

    No kernel differentiates its state, but later outputs are linear in that carry, and it has a closed form.
    """
    (u, decay, B, _), G = before, before[2].shape[2]
    kept = torch.cat([decay, torch.ones_like(decay[:, :1])], dim=1).flip(1).cumprod(1).flip(1)
    written = torch.einsum("btgjp,btgn->bgjnp", (u * kept[:, 1:, :, None]).unflatten(2, (G, -1)), B[..., :live])
    carry = written + (kept[:, 0, :, None, None] * start[:, :, :live]).unflatten(1, (G, -1))
    read = torch.einsum("bgjnp,btgn->btgjp", carry, later[3].detach()[..., :live]).flatten(2, 3)
    read = read * later[1].detach().cumprod(1)[..., None]
    return read.detach() - read


def _joined(parts: list[Scanned]) -> Scanned:
    states = [part.state for part in parts]
    held = next((state.exact for state in states if state.exact is not None), None)
    exact = None if held is None else torch.cat([0 * held if s.exact is None else s.exact for s in states])
    int8, int4, floats, clock = map(torch.cat, zip(*((*s.tensors, s.clock) for s in states), strict=True))
    state = State(states[0].format, int8, int4, floats, clock, exact)
    return Scanned(torch.cat([part.y for part in parts]), state, all(part.finite for part in parts))
