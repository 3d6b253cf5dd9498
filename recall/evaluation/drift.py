"""How far an arm strays from the exact state: KL by token position, and each layer's readout error."""

import math
from collections import defaultdict
from itertools import pairwise

import torch
from torch import Tensor

from recall.errors import NumericalError
from recall.evaluation.scoring import OVERFLOWED
from recall.models.interface import RecurrentModel
from recall.models.variant import Variant
from recall.provenance.documents import Document
from recall.state.formats import FP32
from recall.state.packing import State

LONG = "long"

_PIECE = 256  # tokens; every layer's trace of a piece is held at once
_FIRST_BAND = 16  # positions; each further band ends at twice the last


def measure_drift(
    model: RecurrentModel, variant: Variant, tokens: Tensor, prompt_end: int, chunk: int, long: bool = False
) -> Document:
    """KL(exact || arm) is to the unadapted base with an FP32 state, on prose. A layer's error compares its
    scan with an FP32 scan of the very same inputs, so it does not depend on the basis or on other layers.

    The row of a `long` text has no errors of layers. It has the KL over its last three quarters, block by block.
    """
    text = LONG if long else "recall" if prompt_end else "prose"
    try:
        kl, squares = _compare(model, variant, tokens, prompt_end, chunk, traced=not long)
    except NumericalError:
        return {"text": text, OVERFLOWED: True}
    edges = [0, *(_FIRST_BAND << i for i in range(max(len(kl) - 1, 0).bit_length() + 1))]
    bands = {str(stop): _summed(kl[start:stop]) for start, stop in pairwise(edges) if start < len(kl)}
    if long:
        blocks = [_summed(kl[start : start + _PIECE]) for start in range(len(kl) // 4, len(kl), _PIECE)]
        return {"text": text, "kl": bands, "from": len(kl) // 4, "blocks": blocks}
    return {"text": text, "kl": bands, "error": squares[:, 0].tolist(), "energy": squares[:, 1].tolist()}


def _summed(values: list[float]) -> list[float]:
    return [math.fsum(values), len(values)]


@torch.no_grad()
def _compare(
    model: RecurrentModel, variant: Variant, tokens: Tensor, prompt_end: int, chunk: int, traced: bool
) -> tuple[list[float], Tensor]:
    """Returns the KL at each token of prose, and each layer's summed squares [layers, 2] of its error and output."""
    ids, exact = tokens[None].to(model.head.device), Variant(FP32)
    prose = not prompt_end
    cache, reference = model.new_cache(variant, 1, prompt_end), model.new_cache(exact, 1)
    states: list[State | None] = [None] * model.geometry.layers
    squares, kl = torch.zeros(len(states), 2, dtype=torch.float64), []
    for piece in ids.split(_PIECE, dim=1):
        output = model(piece, variant, cache, traced=traced)
        for index, trace in enumerate(output.traces):
            wanted, states[index] = trace.rerun(FP32, states[index])
            squares[index] += torch.stack([trace.y - wanted, wanted]).square().sum(-1).flatten(1).double().sum(1).cpu()
        if prose:
            both = (hidden[0].split(chunk) for hidden in (model(piece, exact, reference).hidden, output.hidden))
            for rows in zip(*both, strict=True):
                p, q = (model.logits(x).double().log_softmax(-1) for x in rows)
                kl += (p.exp() * (p - q)).sum(-1).tolist()
    return kl, squares


def summarize_drift(rows: list[Document]) -> Document:
    """Mean KL in each band of positions, by its end; and each layer's relative error, by kind of text."""
    bands, texts, long = defaultdict(list), defaultdict(list), {}
    for row in (row for row in rows if OVERFLOWED not in row):
        if row["text"] == LONG:
            count = sum(n for _, n in row["blocks"])
            long = {
                "from": row["from"],
                "to": row["from"] + count,
                "kl": math.fsum(x for x, _ in row["blocks"]) / count,
            }
        else:
            texts[row["text"]].append(row)
        for stop, pair in row["kl"].items():
            bands[stop].append(pair)

    def total(key: str, rows: list[Document]) -> list[float]:
        return [math.fsum(layer) for layer in zip(*(row[key] for row in rows), strict=True)]

    return {
        "kl_by_position": {
            stop: math.fsum(x for x, _ in pairs) / sum(n for _, n in pairs) for stop, pairs in bands.items()
        },
        "long_text": long,
        "state_error": {
            text: [
                math.sqrt(a / b) if b else 0.0 for a, b in zip(total("error", each), total("energy", each), strict=True)
            ]
            for text, each in texts.items()
        },
    }
