"""The tokens of exact prompts. A piece of one is unpacked, scanned in FP32, and rounded once at its end.

Sequences may stand anywhere in their prompts. Their first pieces are scanned together, then their second ones, and so
on. A shorter piece is filled up with idle tokens, which leave an FP32 state as it is.
"""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from recall.kernels.cpu import converting
from recall.kernels.interface import Inputs, Recurrence, Scanned
from recall.state.formats import FP32
from recall.state.noise import draw
from recall.state.packing import State, encode


@dataclass
class PromptPass:
    """How one layer reads the prompts in one pass.

    transformers may split a pass over several scans. They share this, so that the pass is still one piece.
    """

    piece: int | None = None  # a piece also ends wherever a sequence has read a multiple of so many tokens
    unrounded: Tensor | None = None  # [batch, H, N, P], as the scan before left it


class Prompted(NamedTuple):
    """What the prompts' tokens of a call give."""

    scanned: Scanned  # a sequence's outputs past its own tokens mean nothing, and the clock has not moved
    link: Tensor | None  # to the state after them


def prompt_tokens(state: State, T: int) -> list[int]:
    """Returns how many of each sequence's next `T` tokens belong to an exact prompt, with any padding before it."""
    if not state.format.exact_prompt or state.past_prompt:
        return [0] * state.shape[0]
    assert state.clock is not None
    return [min(max(end - position, 0), T) if end else 0 for position, end in state.clock.tolist()]


def read_prompts(recurrence: Recurrence, inputs: Inputs, state: State, counts: list[int], way: PromptPass) -> Prompted:
    """Runs the first `counts` tokens of each sequence."""
    positions = state.position.tolist()
    bounds = [_bounds(position, count, way.piece) for position, count in zip(positions, counts, strict=True)]
    rounds = max(map(len, bounds))
    table = [[*own, *[own[-1]] * (rounds - len(own))] for own in bounds]
    live = state.format.live_mask(state.H, state.N, state.floats.device)[..., None]
    link = None
    finite: bool | Tensor = True
    outputs: list[Tensor] = []
    for starts, stops in pairwise(zip(*table, strict=True)):
        begun = any(position + start > 0 for position, start in zip(positions, starts, strict=True))
        start = _exact(way.unrounded if not outputs else None, state, begun)
        (y, exact, in_range), link = recurrence.piece(_taken(inputs, starts, stops), start, link)
        way.unrounded = exact.dense_values()
        state = _stored(way.unrounded, state, starts, stops)
        link = link * live if link is not None and link.requires_grad else None
        finite = finite & in_range & state.floats.isfinite().all()
        outputs.append(y)
    return Prompted(Scanned(_in_order(outputs, table), state, finite), link)


def _exact(unrounded: Tensor | None, state: State, begun: bool) -> State:
    """Returns the FP32 state that a piece starts from: the `unrounded` one if there is one."""
    if unrounded is None and not begun:
        return State.zeros(FP32, state.shape, state.floats.device)
    if unrounded is None:
        unrounded = converting.last_rounded(state) if converting.takes(state) else state.last_rounded()
    return State(FP32, state.H, state.N, state.codes[:, :0], unrounded.flatten(1, 2))


def _bounds(position: int, count: int, piece: int | None) -> list[int]:
    """Returns where the pieces of a sequence's next `count` tokens start, and where the last one stops."""
    if not count:
        return [0]
    if piece is None:
        return [0, count]
    first_end = (max(position, 0) // piece + 1) * piece
    return [0, *range(first_end - position, count, piece), count]


def _taken(inputs: Inputs, starts: tuple[int, ...], stops: tuple[int, ...]) -> Inputs:
    """Returns one piece of each sequence. An idle token has a decay of 1, and all its other inputs are 0."""
    if len(set(starts)) == len(set(stops)) == 1:
        return tuple(x[:, starts[0] : stops[0]] for x in inputs)
    longest = max(stop - start for start, stop in zip(starts, stops, strict=True))
    places = torch.tensor(starts)[:, None] + torch.arange(longest)
    idle = places >= torch.tensor(stops)[:, None]
    values, decay, *others = (_at(x, places.masked_fill(idle, 0)) for x in inputs)
    idle = idle.to(values.device)

    def filled(x: Tensor, value: float) -> Tensor:
        return x.masked_fill(idle.view(*idle.shape, *[1] * (x.ndim - 2)), value)

    return filled(values, 0), filled(decay, 1), *(filled(x, 0) for x in others)


def _at(x: Tensor, places: Tensor) -> Tensor:
    """Returns each sequence's tokens at its own `places` [batch, L]."""
    rows = torch.arange(len(x))[:, None] * x.shape[1] + places
    return x.flatten(0, 1).index_select(0, rows.flatten().to(x.device)).unflatten(0, places.shape)


def _stored(values: Tensor, state: State, starts: tuple[int, ...], stops: tuple[int, ...]) -> State:
    """Returns `state` with `values` [batch, H, N, P] rounded into it, in each sequence that has read a token."""
    format = state.format
    _, H, P, _ = state.shape
    noise = None
    if format.noisy:
        last = state.position + torch.tensor(stops, device=values.device) - 1
        noise = draw(format, last, 1, H, P)
    if converting.takes(state):
        codes, floats = converting.encoded(values, state, noise)
    else:
        rounded = encode(values.transpose(2, 3), format, None if noise is None else noise.at(0))
        codes, floats = rounded.codes, rounded.floats
    read = [start < stop for start, stop in zip(starts, stops, strict=True)]
    if not all(read):
        chosen = torch.tensor(read, device=values.device)[:, None, None]
        codes, floats = torch.where(chosen, codes, state.codes), torch.where(chosen, floats, state.floats)
    return replace(state, codes=codes, floats=floats)


def _in_order(outputs: list[Tensor], table: list[list[int]]) -> Tensor:
    """Joins the outputs of all pieces, without those of idle tokens. `table` holds each sequence's bounds."""
    y = outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)
    if len(outputs) == 1 or all(bounds == table[0] for bounds in table):
        return y
    places = torch.zeros(len(table), max(bounds[-1] for bounds in table), dtype=torch.long)
    for row, bounds in enumerate(table):
        offset = 0
        for (start, stop), output in zip(pairwise(bounds), outputs, strict=True):
            places[row, start:stop] = torch.arange(offset, offset + stop - start)
            offset += output.shape[1]
    return _at(y, places)
