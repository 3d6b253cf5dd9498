"""A format as the Triton kernels read it: what they are compiled for, and a table on the device for the rest.

With tiers by head, the table holds all that differs from layer to layer, so one compilation serves them all.
`triton.chunks` explains the chunks that it lists.
"""

from dataclasses import astuple, dataclass
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple, TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor

from recall.state.formats import StateFormat
from recall.state.heads import (
    FLOAT_WIDTH,
    MAX_TIERS,
    Head,
    Heads,
    code_bits,
    code_bytes,
    float_count,
    live_count,
    spans,
)
from recall.state.kept import kept_by_format
from recall.state.window import CHANNELS

Value: TypeAlias = tl.tensor  # a pointer, a size, a tile, or a tuple of them

FP32, FP16, BF16, TIERED, BY_HEAD = map(tl.constexpr, range(5))
SPAN = tl.constexpr(32)  # tokens between two saved states; backward recomputes the carries in between
CHUNKS = tl.constexpr(2 * MAX_TIERS)
WORD = tl.constexpr(4)  # codes that are packed together, and so the fewest rows in a chunk
_DEPTHS = 3  # that a kernel holds code for
_ROWS_OF_TWO_WARPS = 128  # a larger tile would not fit their registers

# A head's entry in the table starts with its own numbers,
SIZE, LIVE, USED, LONGEST, HAS_FLOATS, KEY_COUNT, BITS = map(tl.constexpr, range(7))
# goes on with where its part of each tensor of the state starts,
CODE_AT, FLOAT_AT, UPDATE_AT, DECAY_AT, KEY_AT = map(tl.constexpr, range(7, 12))
# then with the layer's numbers, of which the first five are the sizes of those tensors,
CODE_ROWS, FLOAT_ROWS, UPDATES, DECAYS, KEYS, WIDEST = map(tl.constexpr, range(12, 18))
_NUMBERS = 2 * CHUNKS.value  # room for all of the above
# and ends with the fields of `_Chunk` and NEXT, each for all of its chunks.
FIRST, COUNT, WIDTH, START, STOP, BIT, FLOAT, NEXT = (tl.constexpr(_NUMBERS + CHUNKS.value * i) for i in range(8))
ENTRY = tl.constexpr(NEXT.value + CHUNKS.value)


@dataclass(frozen=True)
class Build:
    """What a kernel is compiled for. Tiles and warps fix the order of sums, so they are never autotuned."""

    H: int
    P: int
    G: int
    N: int
    KDA: bool  # whether each coordinate has a decay of its own
    KIND: int
    WIDE: int  # coordinates in the INT8 tier, or in a dense row
    NARROW: int  # and in the INT4 tier; both are 0 with tiers by head
    BW: int  # the rows of their two tiles
    BN: int
    BD: int  # enough for the dropped coordinates
    BP: int  # channels of one program
    WARPS: int
    SIZES: int  # how many sizes of tile a head may have, counting none at all
    DEPTH: int  # the rows of a chunk in the smallest; each further size doubles it
    STORED: bool
    NOISY: bool
    REFIT: bool
    WINDOW: int  # 0 if there is none
    BS: int  # enough for its slots
    CLOCK: int  # numbers in a sequence's clock, if a window reads it
    UPDATE_MAX: int


class DeviceTable(NamedTuple):
    """The table, with the build that reads it."""

    entries: Tensor  # [H, ENTRY]
    build: Build
    widest: int  # the most live coordinates of any head


class _Chunk(NamedTuple):
    first: int  # coordinate
    length: int
    width: int
    start: int  # its tier has the chunks from `start` up to `stop`
    stop: int
    bit: int  # where its codes start in the head's stream
    float_row: int  # among the head's floats: of its scale, or of its first value


@kept_by_format
def device_table(format: StateFormat, H: int, P: int, G: int, N: int, kda: bool, device: torch.device) -> DeviceTable:
    entries = _entries(format.head_tiers(H, N), G, kda, _depths(N))
    on_device = torch.tensor(entries, dtype=torch.int32, device=device)
    return DeviceTable(on_device, _build(format, H, P, G, N, kda), format.live(N))


@lru_cache(maxsize=1024)
def as_constants(build: Build) -> Build:
    """Wraps each field as Triton's compiler wraps a constant argument. Its interpreter takes them plain."""
    return build if triton.knobs.runtime.interpret else Build(*map(tl.constexpr, astuple(build)))


def _build(format: StateFormat, H: int, P: int, G: int, N: int, kda: bool) -> Build:
    depths = _depths(N)
    wide = format.int8 if format.tiered else N
    format.require_built_in("a Triton kernel")
    window = format.window or 0
    kind = {"fp32": FP32, "fp16": FP16, "bf16": BF16, None: BY_HEAD if format.by_head else TIERED}[format.dense]
    return Build(
        H=H,
        P=P,
        G=G,
        N=N,
        KDA=kda,
        KIND=kind.value,
        WIDE=wide,
        NARROW=format.int4,
        BW=_room_for(wide),
        BN=_room_for(format.int4),
        BD=_room_for(N - wide - format.int4),
        BP=_room_for(min(P, CHANNELS)),
        WARPS=4 if format.by_head and depths[-1] * CHUNKS.value > _ROWS_OF_TWO_WARPS else 2,
        SIZES=1 + len(depths) if format.by_head else 1,
        DEPTH=depths[0],
        STORED=format.stored_scale,
        NOISY=format.noisy,
        REFIT=format.refitted,
        WINDOW=window,
        BS=_room_for(window - 1),
        CLOCK=format.clock_width if window else 0,
        UPDATE_MAX=format.update_max,
    )


def _room_for(count: int) -> int:
    """Returns the length of an axis of a tile that holds `count` things: a power of two, and at least 2."""
    return triton.next_power_of_2(max(count, 2))


def _depths(N: int) -> list[int]:
    """Returns the depths that chunks may have. The last holds any tiers, even if each wastes most of a chunk."""
    depths = [WORD.value]
    while (N + MAX_TIERS * (depths[-1] - 1)) // depths[-1] > CHUNKS.value:
        depths.append(2 * depths[-1])
    return depths[-_DEPTHS:]


def _entries(heads: Heads, G: int, kda: bool, depths: list[int]) -> list[list[int]]:
    team = len(heads) // G
    lives = [live_count(head) for head in heads]
    updates = [min(live, 1) for live in lives]
    keys = [max(lives[first : first + team]) for first in range(0, len(heads), team)]
    code_at = [0, *accumulate(map(code_bytes, heads))]
    float_at = [0, *accumulate(map(float_count, heads))]
    update_at = [0, *accumulate(updates)]
    decay_at = [0, *accumulate(lives if kda else updates)]
    key_at = [0, *accumulate(keys)]
    of_layer = [code_at[-1], float_at[-1], update_at[-1], decay_at[-1], key_at[-1], max(lives)]
    entries = []
    for index, head in enumerate(heads):
        group = index // team
        depth = next(depth for depth in depths if sum(_chunk_counts(head, depth)) <= CHUNKS.value)
        size = 1 + depths.index(depth) if head else 0
        counts = _chunk_counts(head, depth)
        has_floats = any(width == FLOAT_WIDTH for _, width in head)
        own = [size, lives[index], sum(counts), max(counts, default=0), has_floats, keys[group], code_bits(head)]
        starts = [code_at[index], float_at[index], update_at[index], decay_at[index], key_at[group]]
        numbers = own + starts + of_layer
        entries.append(numbers + [0] * (_NUMBERS - len(numbers)) + _chunk_fields(head, depth))
    return entries


def _chunk_counts(head: Head, depth: int) -> list[int]:
    """Returns how many chunks each tier takes."""
    return [-(-count // depth) for count, _ in head]


def _chunks(head: Head, depth: int) -> list[_Chunk]:
    chunks: list[_Chunk] = []
    bit = 0
    float_row = 0
    for span, width in spans(head):
        start = len(chunks)
        firsts = range(span.start, span.stop, depth)
        for first in firsts:
            length = min(depth, span.stop - first)
            chunks.append(_Chunk(first, length, width, start, start + len(firsts), bit, float_row))
            if width < FLOAT_WIDTH:
                bit += length * width
            else:
                float_row += length
        if width < FLOAT_WIDTH:
            float_row += 1
    return chunks


def _chunk_fields(head: Head, depth: int) -> list[int]:
    """Returns the fields from FIRST to NEXT. NEXT is the chunk in which the stream goes on, or -1."""
    chunks = _chunks(head, depth)
    in_stream = [index for index, chunk in enumerate(chunks) if chunk.width < FLOAT_WIDTH]
    idle = [_Chunk(0, 0, 2, index, index + 1, 0, 0) for index in range(len(chunks), CHUNKS.value)]
    following = [next((later for later in in_stream if later > index), -1) for index in range(CHUNKS.value)]
    fields = [*zip(*chunks, *idle, strict=True), following]
    return [number for field in fields for number in field]
