"""A pool's `Backend` on a GPU. Nothing here waits for the device, so a CUDA graph can hold any of it."""

from dataclasses import replace
from typing import Any

import torch
import triton
from torch import Tensor

from recall.kernels.pool import triton_kernels as kernels
from recall.kernels.pool.interface import Layer, Sequences, Tokens, Weights
from recall.kernels.triton.call import noise_table, require_device
from recall.kernels.triton.table import as_constants, device_table

_PLANES = {"mamba2": 2, "delta": 3, "kda": 4}  # as in `triton_tokens`
_WARP = 32  # threads
_CHANNELS_OF_A_THREAD = 4  # at most; they share its loads of keys, and its counting
_REGISTERS = 128  # of a thread, with which a multiprocessor holds 16 warps


def scan(layer: Layer, weights: Weights, tokens: Tokens, sequences: Sequences, pool: Tensor, y: Tensor) -> None:
    before = pool
    sources = sequences.sources
    if layer.format.window and not sequences.one_step:
        before = _spread_sources(tokens, sequences, pool)
        sources = torch.arange(len(sources), dtype=torch.int32, device=pool.device)
    rows = (tokens.values, tokens.keys, tokens.queries, tokens.gates, tokens.betas, y)
    strides = tuple(0 if x is None else x.stride(0) for x in rows)
    gating = layer.gating
    owners = layer.H if layer.rule == "kda" else layer.G
    scratch = pool.new_empty(len(tokens.positions), owners, _PLANES[layer.rule], layer.N)
    launch(
        kernels.scan,
        layer,
        len(sources),
        (rows, strides),
        tokens.positions,
        noise_table(layer.noise(tokens.positions)),
        (scratch, *scratch.stride()[:2]),
        tuple(weights),
        (*gating.step_limits, gating.largest_beta, gating.lowest_log_decay),
        layer.columns,
        (sequences.starts, sequences.counts, sources, sequences.kept, sequences.pages, sequences.pages.shape[1]),
        _addressed(layer, before),
        _addressed(layer, pool),
    )


def unpack(layer: Layer, pool: Tensor, pages: Tensor, positions: Tensor) -> Tensor:
    dense = pool.new_zeros(len(pages), layer.H, layer.P, layer.N)
    launch(kernels.unpack, layer, len(pages), _addressed(layer, pool), pages, positions, dense)
    return dense


def pack(layer: Layer, pool: Tensor, pages: Tensor, positions: Tensor, dense: Tensor) -> Tensor:
    if layer.format.window:
        pool.index_fill_(0, pages.long(), 0)
    poison = pool.new_empty(len(pages), layer.H * layer.P)
    noise = noise_table(layer.noise(positions))
    launch(kernels.pack, layer, len(pages), _addressed(layer, pool), pages, noise, dense.contiguous(), poison)
    return poison


def _spread_sources(tokens: Tokens, sequences: Sequences, pool: Tensor) -> Tensor:
    """Copies each sequence's state to all its pages, and returns one more copy for the kernel to read.

    The kernel then stores only what changes. A group's heads share the keys in a window, so over several tokens one
    program would overwrite those that another has yet to read.
    """
    words = pool.view(torch.int32)
    started = tokens.positions[sequences.starts.clamp_max(len(tokens.positions) - 1)] > 0
    copies = words[sequences.sources] * started[:, None]
    words[sequences.pages] = copies[:, None]
    return copies.view(torch.float32)


def _addressed(layer: Layer, pool: Tensor) -> tuple[tuple[Tensor, ...], tuple[int, ...]]:
    """Returns the parts of the first page, and for each how many of its numbers lie between two pages."""
    parts = tuple(layer.parts(pool).values())
    return parts, tuple(part.stride(0) for part in parts)


def launch(kernel: Any, layer: Layer, sequences: int, *arguments: Any) -> None:
    """Starts a program for each head of each sequence."""
    require_device(layer.order, kernel)
    sizes = (layer.H, layer.P, layer.G, layer.N)
    table, build, _ = device_table(layer.format, *sizes, layer.rule == "kda", layer.order.device)
    channels = max(triton.next_power_of_2(layer.P), _WARP)
    build = replace(build, BP=channels, WARPS=max(channels // (_WARP * _CHANNELS_OF_A_THREAD), 1), CLOCK=0)
    options = {"S": as_constants(build), "enable_fp_fusion": False, "num_warps": build.WARPS, "maxnreg": _REGISTERS}
    with torch.cuda.device_of(table):
        kernel[sequences * layer.H // layer.G, layer.G](*arguments, (layer.order, layer.scales), table, **options)
