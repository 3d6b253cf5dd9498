"""Compiles the pool's kernels for real GPUs, which needs none, through their own host code."""

import json
import sys
from dataclasses import replace
from unittest import mock

import torch

from recall.kernels.pool import triton as pool_kernels
from recall.kernels.pool.interface import Gating
from recall.state.formats import StateFormat
from recall.state.heads import WIDTHS
from tests.kernels.compile_triton import compiling
from tests.kernels.costs import costs_of, decode, published_layer
from tests.kernels.pools import layer_of, new_pool

HEADS = (((8, 8), (20, 3)), (), ((3, 2), (1, 16)), ((32, 4),))
BUILDS = [  # each recurrence, each kind of format, and each option
    (90, "delta", 128, StateFormat(heads=HEADS, size=128), {}),
    (80, "mamba2", 32, StateFormat(8, 16, 8, rounding="stochastic", window=4), {"matrices": True}),
    (80, "kda", 32, StateFormat(heads=HEADS, size=32, window=3), {"gating": Gating(lowest_log_decay=-5.0)}),
    (90, "kda", 16, StateFormat(dense="bf16"), {}),
]


def compiled(architecture, rule, N, format, options):
    layer = layer_of(rule, format, (4, 64, N, 2), **options)
    _, pool = new_pool(layer)
    one = torch.ones(1, dtype=torch.int32)
    with compiling(architecture) as found, mock.patch.object(pool_kernels, "require_device"):
        decode(layer)
        pool_kernels.pack(layer, pool, one, one.long(), pool_kernels.unpack(layer, pool, one, one.long()))
    return [costs_of(*each)._asdict() for each in found]


def published(name):
    """A step, then several tokens, and then a step in which every head has tiers of its own."""
    layer = published_layer(name)
    heads = tuple(((1 + head, WIDTHS[head % 8]), (head % 5 + 1, 2)) for head in range(layer.H))
    with compiling(90) as found:
        decode(layer)
        decode(layer, tokens=2)
        decode(replace(layer, format=StateFormat(heads=heads, size=layer.N)))
    return [costs_of(*each)._asdict() | {"hash": each[0].hash} for each in found]


if __name__ == "__main__":
    print(json.dumps(published(sys.argv[1]) if sys.argv[1:] else [compiled(*build) for build in BUILDS]))
