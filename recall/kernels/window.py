"""`Window.pending` and `Window.after` as CPU kernels, with the same bits.

In torch they are some fifty small operations, which would take longer than the rest of a decode step.
"""

from functools import lru_cache

import numpy as np
import torch.nn.functional as F
from numba import prange
from torch import Tensor

from recall.kernels.blocks import coded_update, whole_lanes
from recall.kernels.lanes import (
    W,
    as_bits,
    half_at,
    load,
    load_bf16,
    of_bits,
    shift_left,
    shift_right,
    splat,
    splat_at,
    store,
    store_bf16,
    store_half,
    total,
)
from recall.kernels.launch import Array, inner, launch, signed, threaded
from recall.state.window import FRACTION_BITS, Window, WindowShape, kept_indices

Sizes = tuple[int, int, int, int, int, int]  # slots, H, P in whole lanes, a token's keys and its decays, largest code

_NO_RATES = np.empty(0, np.float32)


@lru_cache(maxsize=1024)
def _plan(shape: WindowShape, N: int) -> tuple[Array, Array, Array, Sizes]:
    """Returns the indices of the heads, keys and decays that are kept, among keys that are padded to `N`."""
    H, padded = len(shape.lives), shape._replace(N=N)
    sizes = (shape.slots, H, shape.P + -shape.P % W, shape.groups * N, H * N if shape.kda else H, shape.largest)
    heads, keys, decays = (np.array(indices, np.int64) for indices in kept_indices(padded))
    return heads, keys, decays, sizes


def _raw(window: Window) -> tuple[Array, Tensor, Tensor, Tensor]:
    updates = whole_lanes(window.updates).numpy().reshape(-1).view(np.int8)  # one compilation for both widths
    return updates, window.exponents, window.keys, window.decays


def pending(window: Window, phases: Array, N: int) -> tuple[Array, Array, Array]:
    """Returns a flat `Pending`, with its keys padded to `N`. Only what a kernel replays is filled in."""
    *kept, sizes = _plan(window.shape, N)
    slots, H, P, keys, decays, _ = sizes
    u, key, decay = (np.empty(len(phases) * slots * size, np.float32) for size in (H * P, keys, decays))
    launch(_read, *_raw(window), phases, *kept, u, key, decay, sizes)
    return u, key, decay


def after(window: Window, phases: Array, u: Tensor, rates: Tensor | None, key: Tensor, decay: Tensor) -> Window:
    """Takes a call's tokens as its kernel had them. If there are `rates` [batch, T, H], they multiply u."""
    *kept, sizes = _plan(window.shape, key.shape[3])
    extra = sizes[2] - window.shape.P
    new = Window.zeros(window.shape._replace(P=sizes[2]), len(u), u.device)
    tokens = (u, _NO_RATES if rates is None else rates, key, decay, u.shape[1])
    launch(_write, *_raw(window), phases, *kept, *tokens, *_raw(new), sizes)
    updates = F.pad(new.updates, (0, -extra)) if extra else new.updates
    return Window(window.shape, updates, new.exponents, new.keys, new.decays)


@threaded
def _read(
    updates: Array,
    exponents: Array,
    keys: Array,
    decays: Array,
    phases: Array,
    kept_heads: Array,
    kept_keys: Array,
    kept_decays: Array,
    u: Array,
    key: Array,
    decay: Array,
    sizes: Sizes,
) -> None:
    slots, H, P, key_count, decay_count, largest = sizes
    for item in prange(phases.size):
        end = (signed(item) + 1) * slots
        for slot in range(end - phases[item], end):
            for i in range(kept_heads.size):
                for p in range(0, P, W):
                    at = (slot * kept_heads.size + i) * P + p
                    codes = load(updates, at) if largest < 128 else of_bits(shift_right(load_bf16(updates, 2 * at), 16))
                    unit = shift_left(as_bits(splat(exponents[at // W])), FRACTION_BITS)
                    store(u, (slot * H + kept_heads[i]) * P + p, codes * unit)
            for i in range(kept_keys.size):
                key[slot * key_count + kept_keys[i]] = half_at(keys, slot * kept_keys.size + i)
            for i in range(kept_decays.size):
                decay[slot * decay_count + kept_decays[i]] = np.float32(1) - half_at(
                    decays, slot * kept_decays.size + i
                )


@inner
def _move(source: Array, target: Array, slot: int, ahead: int, size: int) -> None:
    """Copies the `size` numbers of the slot `ahead` of this one."""
    for i in range(slot * size, (slot + 1) * size):
        target[np.uint64(i)] = source[np.uint64(i + ahead * size)]


@threaded
def _write(
    old_updates: Array,
    old_exponents: Array,
    old_keys: Array,
    old_decays: Array,
    phases: Array,
    kept_heads: Array,
    kept_keys: Array,
    kept_decays: Array,
    u: Array,
    rates: Array,
    key: Array,
    decay: Array,
    T: int,
    updates: Array,
    exponents: Array,
    keys: Array,
    decays: Array,
    sizes: Sizes,
) -> None:
    slots, H, P, key_count, decay_count, largest = sizes
    for item in prange(phases.size):
        b = signed(item)
        for age in range(1, (phases[b] + T) % (slots + 1) + 1):
            slot, token = (b + 1) * slots - age, (b + 1) * T - age
            if age > T:
                _move(old_updates, updates, slot, T, kept_heads.size * P * (1 if largest < 128 else 2))
                _move(old_exponents, exponents, slot, T, kept_heads.size * P // W)
                _move(old_keys, keys, slot, T, kept_keys.size)
                _move(old_decays, decays, slot, T, kept_decays.size)
                continue
            for i in range(kept_heads.size):
                row = token * H + kept_heads[i]
                rate = splat_at(rates, row) if rates.size else splat(1)
                for p in range(0, P, W):
                    at = (slot * kept_heads.size + i) * P + p
                    codes, unit = coded_update(rate * load(u, row * P + p), largest)
                    if largest < 128:
                        store(updates, at, codes)
                    else:
                        store_bf16(updates, 2 * at, shift_left(as_bits(codes), 16))
                    exponents[at // W] = total(of_bits(shift_right(unit, FRACTION_BITS))) / W  # all lanes are alike
            for i in range(kept_keys.size):
                store_half(keys, slot * kept_keys.size + i, key[token * key_count + kept_keys[i]])
            for i in range(kept_decays.size):
                lost = np.float32(1) - decay[token * decay_count + kept_decays[i]]
                store_half(decays, slot * kept_decays.size + i, lost)
