"""What every recurrence and back end shares: positions, noise, and the two phases of an exact prompt."""

from dataclasses import replace

import torch
from torch import Tensor

from recall.kernels.interface import Inputs, Recurrence, Scan, Scanned
from recall.state.formats import FP32
from recall.state.noise import draw
from recall.state.packing import State, encode


def run(recurrence: Recurrence, inputs: Inputs, state: State) -> Scanned:
    if state.clock is None:
        return recurrence.scan(inputs, state, None)
    if not state.format.exact_prompt:
        return _rounded(recurrence.scan, inputs, state, state.clock)
    # How many of these tokens are prompt; one more than all if the prompt goes on after them.
    cuts = (state.clock[:, 1] - state.clock[:, 0]).clamp(0, inputs[0].shape[1] + 1).tolist()
    if len(set(cuts)) == 1:
        return _from_prompt(recurrence, inputs, state, state.clock, cuts[0])
    parts = []
    for row, cut in enumerate(cuts):
        *own, int8, int4, floats, clock = (x[row, None] for x in (*inputs, *state.tensors, state.clock))
        alone = State(state.format, int8, int4, floats, clock, None if state.exact is None else state.exact[row, None])
        parts.append(_from_prompt(recurrence, tuple(own), alone, clock, cut))
    return _joined(parts)


def _rounded(scan: Scan, inputs: Inputs, state: State, clock: Tensor) -> Scanned:
    _, T, H, P = inputs[0].shape
    y, new, finite = scan(inputs, state, draw(state.format, clock[:, 0], T, H, P) if state.format.noisy else None)
    return Scanned(y, replace(new, clock=clock).after(T), finite)


def _from_prompt(recurrence: Recurrence, inputs: Inputs, state: State, clock: Tensor, cut: int) -> Scanned:
    if not cut:
        return _rounded(recurrence.scan, inputs, replace(state, exact=None), clock)
    (_, T, H, P), format = inputs[0].shape, state.format
    before, later = tuple(x[:, :cut] for x in inputs), tuple(x[:, cut:] for x in inputs)
    start = State.zeros(FP32, state.shape, clock.device)
    start = start if state.exact is None else replace(start, floats=state.exact)
    (y, exact, finite), after = recurrence.prompt(before, start)
    if cut > T:
        return Scanned(y, replace(state, exact=exact.floats).after(T), finite)
    noise = draw(format, clock[:, 1] - 1, 1, H, P).at(0) if format.noisy else None
    state = replace(encode(exact.floats.transpose(2, 3), format, noise), clock=clock).after(cut)
    finite = finite & state.floats.isfinite().all()
    if cut == T:
        return Scanned(y, state, finite)
    assert state.clock is not None
    rest, state, still_finite = _rounded(after, later, state, state.clock)
    return Scanned(torch.cat([y, rest], dim=1), state, finite & still_finite)


def _joined(parts: list[Scanned]) -> Scanned:
    states = [part.state for part in parts]
    held = next((state.exact for state in states if state.exact is not None), None)
    exact = None if held is None else torch.cat([0 * held if s.exact is None else s.exact for s in states])
    int8, int4, floats, clock = map(torch.cat, zip(*((*s.tensors, s.clock) for s in states), strict=True))
    state = State(states[0].format, int8, int4, floats, clock, exact)
    return Scanned(torch.cat([part.y for part in parts]), state, all(part.finite for part in parts))
