"""Tier sizes for each layer, under the bytes that one format would take in all of them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from recall.errors import InputError
from recall.state.formats import StateFormat, Tiers

_SIXTEENTHS = (0, 1, 2, 4, 6, 8, 10, 12, 14, 16)  # of a row: the sizes that a tier is tried at


def _bytes(sizes: Tiers) -> int:
    return StateFormat(*sizes).row_bytes


def candidates(format: StateFormat) -> list[Tiers]:
    """The format's own sizes are among them, so the budget can always be met."""
    N = sum(format.sizes)
    steps = sorted({share * N // 16 for share in _SIXTEENTHS})
    return sorted({format.sizes, *((a, b, N - a - b) for a in steps for b in steps if a + b <= N)})


def allot(errors: Sequence[Mapping[Tiers, float]], format: StateFormat) -> tuple[Tiers, ...]:
    """The least summed error, by a knapsack over the layers. Bytes left over go to the worst layers first."""
    budget = len(errors) * format.row_bytes
    best: dict[int, tuple[float, tuple[Tiers, ...]]] = {0: (0.0, ())}  # by bytes spent
    for layer in errors:
        options, grown = [(sizes, _bytes(sizes), error) for sizes, error in layer.items()], best
        best = {}
        for spent, (total, chosen) in grown.items():
            for sizes, cost, error in options:
                if spent + cost <= budget and total + error < best.get(spent + cost, (math.inf,))[0]:
                    best[spent + cost] = (total + error, (*chosen, sizes))
    spent, (_, chosen) = min(best.items(), key=lambda item: (item[1][0], -item[0]))
    layers = list(chosen)
    for index in sorted(range(len(layers)), key=lambda i: -errors[i][chosen[i]]):
        while spent < budget and (finer := next(_one_byte_more(layers[index]), None)):
            layers[index], spent = finer, spent + 1
    return tuple(layers)


def _one_byte_more(sizes: Tiers) -> Iterator[Tiers]:
    int8, int4, dropped = sizes
    for more8, more4 in ((1, 0), (0, 2), (0, 1), (2, -2), (1, -1)):
        moved = (int8 + more8, int4 + more4, dropped - more8 - more4)
        if min(moved) >= 0 and _bytes(moved) == _bytes(sizes) + 1:
            yield moved


def checked_layers(layers: Any, format: StateFormat, count: int, source: str) -> tuple[Tiers, ...] | None:
    if layers is None:
        return None
    if not format.tiered:
        raise InputError(f"{source} shares out the bytes of a tiered state, and this one is dense")
    if len(layers) != count:
        raise InputError(f"{source} gives tier sizes for {len(layers)} layers, and the model has {count}")
    checked = tuple(StateFormat(*sizes).sizes for sizes in layers)
    for sizes in checked:
        StateFormat(*sizes).live(sum(format.sizes))
    if (spent := sum(map(_bytes, checked))) > count * format.row_bytes:
        raise InputError(
            f"{source} spends {spent} bytes on a row of all layers, past the {count * format.row_bytes} of {format}"
        )
    return checked
