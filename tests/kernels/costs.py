"""What a Triton launch costs on a GPU, as far as the compiler and the interpreter can tell without one."""

import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from statistics import median_low
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder

from recall.kernels.pool import triton as pool_kernels
from recall.state.formats import StateFormat
from tests.kernels.pools import layer_of, new_pool, step, text_of

SECTOR = 32  # bytes: the least that a GPU's memory moves
PUBLISHED = {"Qwen3.5-27B": ("delta", (48, 128, 128, 16)), "Nemotron-3-Nano": ("mamba2", (64, 64, 128, 8))}
BATCH = 128
HEAD = ((16, 6), (96, 3))  # 3.25 bits an element, with its two scales


class Compiled(NamedTuple):
    kernel: str
    registers: int
    spilled: int  # bytes of a thread's stack
    barriers: int
    instructions: int
    warps: int  # in the whole launch


def published_layer(name, heads=None):
    """With `heads` it is one group of so many. All groups and all heads cost the same, and the interpreter is slow."""
    rule, (H, P, N, G) = PUBLISHED[name]
    H, G = (heads, 1) if heads else (H, G)
    return layer_of(rule, StateFormat(heads=(HEAD,) * H, size=N), (H, P, N, G), matrices=True)


def decode(layer, tokens=1, sequences=1):
    """Runs sequences on a pool, past their first token."""
    text = text_of(layer, 1 + tokens, seed=0, dtype=torch.bfloat16)
    requests = [(text, (1, 1 + tokens), page, [page]) for page in range(1, 1 + sequences)]
    with mock.patch.object(pool_kernels, "require_device"):
        step(pool_kernels, layer, new_pool(layer)[1].zero_(), requests)


def _binary_tool(tool, kernel, *options):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        return subprocess.run([tool.path, *options, file.name], capture_output=True, text=True, check=True).stdout


def _blocks(kernel):
    """Returns the runs of instructions between two branches. Each is its name, and its line with all its callers."""
    blocks, place, fresh = [[]], "", True
    for line in _binary_tool(triton.knobs.nvidia.nvdisasm, kernel, "-c", "-gi").splitlines():
        if source := re.search(r'## File ".*?([^/"]+)", line (\d+)', line):
            place = f"{'' if fresh else place}{source[1]}:{source[2]} "
            fresh = False
        elif name := re.match(r"\s+/\*[0-9a-f]{4,}\*/\s+(?:@\S+ )?(\w+)", line):
            blocks[-1] += [] if name[1] == "NOP" else [(name[1], place)]
            fresh = True
        if line.startswith(".L_") or " BRA " in line:
            blocks.append([])
    return [block for block in blocks if block]


def costs_of(kernel, programs):
    """Takes an entry of what `compile_triton.compiling` lists."""
    usage = _binary_tool(triton.knobs.nvidia.cuobjdump, kernel, "-res-usage")
    names = [name for block in _blocks(kernel) for name, _ in block]
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return Compiled(kernel.name, registers, stack, names.count("BAR"), len(names), programs * kernel.metadata.num_warps)


def lines_run(work):
    """Returns how often interpreted kernels run each line, by its callers. An unrolled loop counts once."""
    counts, repeats = Counter(), []
    ours = str(Path(pool_kernels.__file__).parents[1])

    def unrolled(*bounds):
        repeats.append(False)
        for index in range(*map(int, bounds)):
            yield index
            repeats[-1] = True
        repeats.pop()

    def in_kernel(frame):
        return frame.f_code.co_filename.startswith(ours) and "tl" in frame.f_globals

    def trace(frame, event, _):
        tl.static_range = unrolled  # the interpreter puts its own there at every call
        if event == "line" and not any(repeats):
            place = ""
            while frame:
                place += f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno} " if in_kernel(frame) else ""
                frame = frame.f_back
            counts[place] += 1
        return trace

    def enter(frame, *_):
        return trace if in_kernel(frame) else None

    earlier = sys.gettrace()
    sys.settrace(enter)
    try:
        work()
    finally:
        sys.settrace(earlier)
    return counts


def instructions_run(kernel, lines):
    """Weighs each block of a compiled kernel by how often its `lines` ran.

    The compiler moves some instructions out of loops and others into them, so a block takes the median.
    """
    return sum(len(block) * median_low(lines.get(place, 0) for _, place in block) for block in _blocks(kernel))


def moved_bytes(work):
    """Returns the bytes of all sectors that interpreted kernels read, plus those that they write.

    A sector that several programs read counts once, as it does if the cache holds it between them.
    """
    read, written = set(), set()
    load, store = InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store

    def noted(sectors, at, mask):
        sectors.update(np.unique(at.data[np.broadcast_to(mask.data, at.data.shape).astype(bool)] // SECTOR).tolist())

    def loading(builder, at, mask, *rest):
        noted(read, at, mask)
        return load(builder, at, mask, *rest)

    def storing(builder, at, value, mask, *rest):
        noted(written, at, mask)
        return store(builder, at, value, mask, *rest)

    with mock.patch.multiple(InterpreterBuilder, create_masked_load=loading, create_masked_store=storing):
        work()
    return SECTOR * (len(read) + len(written))


def bytes_in_a_batch(layer):
    """Returns what a step of `BATCH` sequences moves for each. All read one table, and one basis."""
    one, two = (moved_bytes(lambda count=count: decode(layer, sequences=count)) for count in (1, 2))
    return two - one + (2 * one - two) / BATCH
