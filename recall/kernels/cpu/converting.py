"""`packing.encode` and `State.last_rounded` as CPU kernels, for the ends of an exact prompt's pieces."""

import torch
from numba import prange
from torch import Tensor

from recall.kernels.cpu.blocks import measure_block, noise_table
from recall.kernels.cpu.lanes import W, load, splat, store
from recall.kernels.cpu.launch import Array, aligned_zeros, launch, signed, threaded
from recall.kernels.cpu.packed import StateMemory
from recall.kernels.cpu.storage import pack, unpack
from recall.kernels.cpu.table import Shape, first_block, place_of, spec_of
from recall.state.noise import Noise
from recall.state.packing import State


def takes(state: State) -> bool:
    return state.floats.is_cpu and state.shape[2] % W == 0 and not state.format.by_plugin


@threaded
def _convert(values: Array, where: Array, noise: Array, table: Array, shape: Shape, packs: bool, parts: int) -> None:
    batch, T, H, P, G, N = shape
    for part in prange(parts):
        sizes = (batch, T, H, P, G, N)  # a parallel loop takes in no tuples
        h = aligned_zeros(spec_of(table, 0).size)
        spare = aligned_zeros(spec_of(table, 0).size)
        first = first_block(table, sizes, signed(part), parts)
        for block in range(first, first_block(table, sizes, signed(part) + 1, parts)):
            place = place_of(block, sizes)
            spec = spec_of(table, place[1])
            at = (place[0] * H + place[1]) * N * P + place[2]
            if packs:
                for n in range(spec.live):
                    store(h, n * W, load(values, at + n * P))
                measure_block(h, spec)
                pack(h, spare, where, noise, sizes, spec, place, 0)
            else:
                unpack(h, spare, where, spec, P, place)
                for n in range(N):
                    store(values, at + n * P, load(h, n * W) if n < spec.live else splat(0))


def _launch(values: Tensor, like: State, rows: dict[str, Tensor], noise: Noise | None, packs: bool) -> None:
    batch, H, P, N = like.shape
    memory = StateMemory.of_tensors(like, rows)
    sizes = (batch, 1, H, P, 1, N)
    launch(
        _convert, values, memory.where, noise_table(noise), memory.table.numbers, sizes, packs, torch.get_num_threads()
    )


def encoded(values: Tensor, like: State, noise: Noise | None) -> tuple[Tensor, Tensor]:
    """Returns the codes and the floats of FP32 `values` [batch, H, N, P], in the format of `like`."""
    rows = {"codes": like.codes.new_empty(like.codes.shape), "floats": like.floats.new_empty(like.floats.shape)}
    _launch(values.detach().contiguous(), like, rows, noise, True)
    return rows["codes"], rows["floats"]


def last_rounded(state: State) -> Tensor:
    batch, H, P, N = state.shape
    values = torch.empty(batch, H, N, P, dtype=torch.float32)
    _launch(values, state, {"codes": state.codes.contiguous(), "floats": state.floats.contiguous()}, None, False)
    return values
