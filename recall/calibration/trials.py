"""Correcting the model of `designs` by really running a fixed number of its candidates.

No noise model shows that a write below half a step is swallowed, or what dropping does to the delta rule's erasing.
The heads of a layer do not meet inside its scan, so one scan tries a candidate for each of them.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from recall.calibration.designs import Ladder, ladder
from recall.calibration.passages import Piece
from recall.calibration.spectra import TINY, Spectrum, damage
from recall.errors import NumericalError
from recall.models.variant import Variant
from recall.state.formats import StateFormat
from recall.state.packing import State

NOISE_SHARES = (1 / 64, 1 / 8, 1)  # one ladder each, from many narrow coordinates to few wide ones
RUNGS = (0, 0.25, 1, 2, 3, 4, 5, 6, 8, 11, 16)  # bits an element at which each ladder is tried
# What a candidate drops is counted so many times more. Unlike noise, that error has one direction in all heads, and
# other text reads other coordinates than the calibration saw.
CAUTION = 4
_RUINED = 1e100  # the damage of a trial in which the state overflowed


class Options(NamedTuple):
    """What one layer's heads can choose from."""

    candidates: Ladder
    damage: Tensor  # [H, candidates]


def tried_options(pieces: Iterable[Piece], variant: Variant, spectra: Sequence[Spectrum]) -> list[Options]:
    """Returns each layer's candidates, with damages that are measured at the rungs and interpolated between them."""
    ladders = [[ladder(spectrum, share) for share in NOISE_SHARES] for spectrum in spectra]
    N = variant.format.size
    rungs = [[(x.row_bytes[..., None] - N / 8 * torch.tensor(RUNGS)).abs().argmin(1) for x in each] for each in ladders]

    def formats(layer: int, candidates: Ladder, chosen: Tensor) -> list[StateFormat]:
        columns = chosen.T.tolist()
        return [variant.format.in_layer(layer, tuple(map(candidates.head, range(len(x)), x))) for x in columns]

    trials = [[formats(at, *x) for x in zip(ladders[at], rungs[at], strict=True)] for at in range(len(ladders))]
    measured = _run(pieces, variant, [[format for each in layer for format in each] for layer in trials])
    options = []
    for each, chosen, tried, damages in zip(ladders, rungs, trials, measured, strict=True):
        found = (torch.stack([damages[format] for format in x], dim=1) for x in tried)
        corrected = torch.cat(list(map(_corrected, each, chosen, found)), dim=1)
        options.append(Options(Ladder(*(torch.cat(field, dim=1) for field in zip(*each, strict=True))), corrected))
    return options


def _run(
    pieces: Iterable[Piece], variant: Variant, formats: list[list[StateFormat]]
) -> list[dict[StateFormat, Tensor]]:
    """Returns the damage [H] of each format in each layer."""
    totals = [{x: torch.zeros(len(x.heads or ()), dtype=torch.float64) for x in layer} for layer in formats]
    states: list[dict[StateFormat, State]] = [{} for _ in formats]
    for kind, layer, trace, dy, start, prompt_end in pieces:
        arranged, before = trace.arranged(variant, layer), {} if start is None else states[layer]
        states[layer] = {}
        for format, total in totals[layer].items():
            try:
                y, state = arranged.rerun(format, before.get(format), prompt_end)
            except NumericalError:
                total.fill_(_RUINED)
                continue
            if kind == "long":
                states[layer][format] = state
            if dy is not None:
                total += damage(y - trace.y, dy).cpu()
    return totals


def _corrected(candidates: Ladder, rungs: Tensor, measured: Tensor) -> Tensor:
    """Returns [H, candidates]: the model's damage, times its error at the rungs, interpolated along the bytes."""
    expected = candidates.noise + candidates.loss + TINY
    errors, places = ((measured + TINY) / expected.gather(1, rungs)).log(), candidates.row_bytes.gather(1, rungs)
    between = [np.interp(*head) for head in zip(candidates.row_bytes, places, errors, strict=True)]
    return expected * torch.from_numpy(np.stack(between)).exp() + CAUTION * candidates.loss
