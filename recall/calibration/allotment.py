"""Tier sizes for each layer, under the bytes that one format would take in all of them."""

import math
from collections.abc import Iterator, Mapping, Sequence

from recall.state.formats import StateFormat, Tiers
from recall.state.layers import row_bytes

_SIXTEENTHS = (0, 1, 2, 4, 6, 8, 10, 12, 14, 16)  # of a row: the sizes that a tier is tried at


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
        options, grown = [(sizes, row_bytes(sizes), error) for sizes, error in layer.items()], best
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
        if min(moved) >= 0 and row_bytes(moved) == row_bytes(sizes) + 1:
            yield moved
